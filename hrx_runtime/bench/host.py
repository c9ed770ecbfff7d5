"""The host's cost of an eager call and of a replayed graph. docs/graphs.md gives the method."""

import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from rich.console import Console
from rich.table import Table

from ..attn.api import attention, sink_rescale
from ..cache.api import append_kv, rope
from ..delta.api import gated_delta_rule
from ..dispatch.frameworks import Array
from ..graph.recording import Graph
from ..integrations.switch import enable
from . import card
from .case import normal
from .delta import K_HEADS, V_HEADS, WIDTH, flash_linear_attention
from .timing import EAGER_CALLS, host_microseconds

EAGER_TARGET, NEW_TOTAL_TARGET, REPLAY_TARGET, LEFT_TARGET = 15.0, 30.0, 3.0, 10.0
ROUNDS, REPLAYS, LAYERS = 7, 101, 24


@dataclass(frozen=True)
class HostCost:
    call: str
    microseconds: float
    target: float
    peer: str | None = None
    peer_microseconds: float | None = None
    """None too if the peer is not installed."""


def _eager(title: str, ours: Callable[[], Array], peer: str, theirs: Callable[[], Array]) -> HostCost:
    def typical(call: Callable[[], Array]) -> float:
        return statistics.median(host_microseconds(call) for _ in range(ROUNDS))

    try:
        peer_microseconds = typical(theirs)
    except ImportError:
        peer_microseconds = None
    return HostCost(title, typical(ours), EAGER_TARGET, peer, peer_microseconds)


def _attention(title: str, q_len: int) -> HostCost:
    q, k, v = normal(1, q_len, 16, 128), normal(1, 1024, 8, 128), normal(1, 1024, 8, 128)
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]
    sdpa = torch.nn.functional.scaled_dot_product_attention
    theirs = partial(sdpa, *heads_first, is_causal=q_len > 1, enable_gqa=True)
    return _eager(title, partial(attention, q, k, v, causal=q_len > 1), "SDPA", theirs)


def _server_step() -> list[HostCost]:
    """Decodes beside one prompt, on a paged cache. The prompt's length gives each call its token total.

    A window keeps the device's work short, so that the host never waits for a full launch queue.
    """
    sequences, pages, page_size = 8, 512, 16
    totals = range(1025, 1025 + ROUNDS * (EAGER_CALLS + 1))
    q, (k, v) = normal(totals[-1], 16, 128), normal(2, sequences * pages, page_size, 8, 128)
    table = torch.arange(sequences * pages, device="cuda").view(sequences, pages)
    kv_lens = torch.full((sequences,), totals[-1], device="cuda")
    offsets = torch.tensor([[*range(sequences), total] for total in totals], device="cuda")
    steps = [(q[:total], ends) for total, ends in zip(totals, offsets, strict=True)]

    def typical(upcoming: Iterator[tuple[Array, Array]]) -> float:
        def call() -> Array:
            rows, ends = next(upcoming)
            return attention(
                rows, k, v, window_size=(127, 0), cu_seqlens_q=ends, kv_lens=kv_lens, block_table=table
            )

        return statistics.median(host_microseconds(call) for _ in range(ROUNDS))

    return [
        HostCost("packed attention, a new token total each call", typical(iter(steps)), NEW_TOTAL_TARGET),
        HostCost("packed attention, repeated", typical(itertools.repeat(steps[0])), EAGER_TARGET),
    ]


def _delta_rule(title: str, tokens: int) -> HostCost:
    q, k, v = normal(1, tokens, 2 * K_HEADS + V_HEADS, WIDTH).split([K_HEADS, K_HEADS, V_HEADS], dim=2)
    g, beta = -normal(1, tokens, V_HEADS, dtype=torch.float32).abs(), normal(1, tokens, V_HEADS).sigmoid()
    state = normal(1, V_HEADS, WIDTH, WIDTH, dtype=torch.float32)
    ours = partial(gated_delta_rule, q, k, v, g, beta, initial_state=state, l2norm=True)
    return _eager(title, ours, "FLA", partial(flash_linear_attention, q, k, v, g, beta, state))


def _replay() -> list[HostCost]:
    """The attention of gpt-oss's layers, without their projections."""
    qkv, caches, sinks = normal(1, 1, 80, 64), normal(LAYERS, 2, 1, 1024, 8, 64), normal(64)
    position, kv_lens = torch.tensor([[999]], device="cuda"), torch.tensor([1000], device="cuda")
    out, k, v = qkv.split([64, 8, 8], dim=2)
    with Graph() as graph:
        for k_cache, v_cache in caches:
            append_kv(rope(k, position), v, k_cache, v_cache, position)
            out, lse = attention(rope(out, position), k_cache, v_cache, kv_lens=kv_lens, return_lse=True)
            sink_rescale(out, sinks, lse=lse)
    plan = graph.compile(outputs=[out], inputs={"qkv": qkv})
    others = [qkv.clone(), qkv.clone()]

    def per_kernel(run: Callable[[int], None]) -> float:
        # One run at a time: a full launch queue would make the host wait for the device.
        seconds = []
        for index in range(REPLAYS):
            torch.cuda.synchronize()
            start = time.perf_counter()
            run(index)
            seconds.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        return 1e6 * statistics.median(seconds) / plan.census.launches

    title = f"replay of {plan.census.launches} kernels, for each"
    return [
        HostCost(title, per_kernel(lambda _: plan.run()), REPLAY_TARGET),
        HostCost(
            f"{title}, on a new input", per_kernel(lambda i: plan.run(qkv=others[i % 2])), REPLAY_TARGET
        ),
    ]


def left_call() -> HostCost:
    """With CPU tensors, so that no device adds to it. torch's own time comes first: the override stays."""
    x = torch.zeros(1, 1, 1, 8, dtype=torch.float64)
    call = partial(torch.nn.functional.scaled_dot_product_attention, x, x, x)

    def typical() -> float:
        seconds = timeit.repeat(call, number=EAGER_CALLS, repeat=REPLAYS)
        return 1e6 * statistics.median(seconds) / EAGER_CALLS

    stock = typical()
    with enable(simulator=True):
        return HostCost("added to a call that hrx.enable leaves", typical() - stock, LEFT_TARGET)


def measure() -> list[HostCost]:
    with torch.no_grad():
        return [
            _attention("attention, decode on 1024 keys", 1),
            _attention("attention, prefill of 1024 tokens", 1024),
            *_server_step(),
            _delta_rule("delta rule, decode", 1),
            _delta_rule("delta rule, prefill of 512 tokens", 512),
            *_replay(),
            left_call(),
        ]


def run() -> list[HostCost]:
    """Measures on the current GPU, and prints a table."""
    costs = measure()
    table = Table(
        "call",
        "host µs",
        "target" if card.has_targets() else "",
        "peer, µs",
        title=f"{torch.cuda.get_device_name()}, torch {torch.__version__}",
    )
    for cost in costs:
        verdict = "[green]met" if cost.microseconds <= cost.target else "[yellow]missed"
        peer = "is not installed" if cost.peer_microseconds is None else f"{cost.peer_microseconds:.1f}"
        table.add_row(
            cost.call,
            f"{cost.microseconds:.2f}",
            f"{cost.target:g} {verdict}" if card.has_targets() else "",
            cost.peer and f"{cost.peer} {peer}",
        )
    Console().print(table)
    return costs
