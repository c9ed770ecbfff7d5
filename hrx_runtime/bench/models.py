"""Tokens per second of a few real-sized layers, patched against stock. docs/transformers.md has more."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from rich.table import Table

from ..dispatch.frameworks import Array
from ..integrations.patching import patch
from ..integrations.transformers import Cache

PROMPT_TOKENS = 18_782
DECODE_TOKENS = 16
LAYERS = 4
REPEATS = 3
CACHE_FORMATS = (None, "q8_0")
EAGER_PIECE_TOKENS = 2048
"""Eager attention's scores for the whole prompt would take 45 GB, several times over."""
EAGER_PIECE_BYTES = 32 << 30
"""What such pieces need. With less memory they are shorter."""
DIFFERENCE_BOUND = 0.4
"""Rounding flips random experts, so stock bfloat16 itself can be 0.2 from float32. A lost window gives 1."""


@dataclass(frozen=True)
class Model:
    name: str
    model_type: str
    sizes: Mapping[str, Any]
    """Where they differ from the defaults of transformers' config."""
    stock_attention: Sequence[str]
    in_pieces: bool = False
    """Its stock indexer holds every head's scores, as eager attention does."""


MODELS = (
    Model("gpt-oss-20b", "gpt_oss", {"num_local_experts": 32}, ("flex_attention", "eager")),
    Model(
        "Qwen3.5-27B",
        "qwen3_5_text",
        {
            "hidden_size": 5120,
            "intermediate_size": 17408,
            "num_attention_heads": 24,
            "linear_num_value_heads": 48,
        },
        ("sdpa",),
    ),
    Model(
        "Kimi-Linear-48B",
        "kimi_linear",
        {"num_local_experts": 32, "layer_types": ["linear_attention"] * (LAYERS - 1) + ["full_attention"]},
        ("sdpa",),
    ),
    Model("DeepSeek-V3.2", "deepseek_v32", {"first_k_dense_replace": LAYERS}, ("sdpa",), in_pieces=True),
)


@dataclass(frozen=True)
class Row:
    model: str
    backend: str
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    peak_bytes: int
    """Beyond the weights."""
    difference: float
    """From the patched model: the median relative difference of a token's last hidden state."""

    @property
    def agrees(self) -> bool:
        return self.difference < DIFFERENCE_BOUND


def run(
    models: Sequence[Model] = MODELS, *, compiled_peers: bool = True, memory_bytes: int = EAGER_PIECE_BYTES
) -> list[Row]:
    """For each model that transformers has, rows for the patched one and then one for each stock backend.

    `flex_attention` and FLA take minutes to compile and tune on first use. `compiled_peers=False` skips them.
    """
    eager_tokens = EAGER_PIECE_TOKENS // (1 if memory_bytes >= EAGER_PIECE_BYTES else 8)
    models = [model for model in models if model.model_type in transformers.CONFIG_MAPPING]
    rows: list[Row] = []
    for model in models:
        try:
            with torch.no_grad():
                rows += _measure(model, compiled_peers, eager_tokens)
        except torch.OutOfMemoryError:
            print(f"Left out, for want of room: some rows of {model.name}")
    return rows


def table(rows: Sequence[Row]) -> Table:
    shown = Table("model", "backend", title=f"{LAYERS} layers", caption="In brackets: ours over this row's.")
    for heading in ("prefill tokens/s", "decode tokens/s", "peak GiB", "difference"):
        shown.add_column(heading, justify="right")
    for row in rows:
        ours = next(first for first in rows if first.model == row.model)
        shown.add_row(
            row.model,
            row.backend,
            *(
                f"{getattr(row, rate):,.0f} ({getattr(ours, rate) / getattr(row, rate):.2f})"
                for rate in ("prefill_tokens_per_second", "decode_tokens_per_second")
            ),
            f"{row.peak_bytes / 2**30:.1f}",
            f"{row.difference:.3f}" + ("" if row.agrees else " [red]WRONG"),
        )
    return shown


def _measure(spec: Model, compiled_peers: bool, eager_tokens: int) -> Iterator[Row]:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(spec.model_type, num_hidden_layers=LAYERS, **spec.sizes)
    with torch.device("cuda"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
        tokens = torch.randint(config.vocab_size, (1, PROMPT_TOKENS + DECODE_TOKENS))

    patched = patch(model)
    figures, ours = _time(model, tokens, PROMPT_TOKENS)
    yield Row(spec.name, "hrx.patch", *figures, difference=0.0)
    for kv in () if hasattr(config, "kv_lora_rank") else CACHE_FORMATS:  # `Cache` does not serve latents
        figures, states = _time(model, tokens, PROMPT_TOKENS, partial(Cache, kv=kv))
        yield Row(spec.name, f"hrx.patch, {kv or '16-bit'} Cache", *figures, _difference(states, ours))
    patched.undo()

    has_delta_net = "linear_attention" in (getattr(config, "layer_types", None) or ())
    uses_fla = has_delta_net and all(map(importlib.util.find_spec, ("fla", "triton")))
    for backend in spec.stock_attention:
        if not compiled_peers and (uses_fla or backend == "flex_attention"):
            continue
        model.set_attn_implementation(backend)
        in_pieces = spec.in_pieces or backend == "eager"
        figures, stock = _time(model, tokens, eager_tokens if in_pieces else PROMPT_TOKENS)
        if has_delta_net:
            backend += " + FLA" if uses_fla else " + torch delta rule"
        yield Row(spec.name, backend, *figures, _difference(stock, ours))


def _difference(states: Array, ours: Array) -> float:
    return float(((states - ours).norm(dim=-1) / ours.norm(dim=-1)).median())


def _time(
    model: Any, tokens: Array, piece_tokens: int, new_cache: Callable[..., Any] = transformers.DynamicCache
) -> tuple[tuple[float, float, int], Array]:
    """The two rates, the peak memory, and the last hidden states of the prompt's end and of the decode."""
    prompt, rest = tokens[:, :-DECODE_TOKENS], tokens[:, -DECODE_TOKENS:]
    prefill_seconds: list[float] = []
    decode_seconds: list[float] = []
    for _ in range(1 + REPEATS):  # the first one compiles and tunes
        torch.cuda.reset_peak_memory_stats()
        held_bytes = torch.cuda.memory_allocated()
        cache, states = new_cache(config=model.config), []
        for seconds, pieces in (
            (prefill_seconds, prompt.split(piece_tokens, 1)),
            (decode_seconds, rest.split(1, 1)),
        ):
            torch.cuda.synchronize()
            start = time.perf_counter()
            # The fourth argument is the cache, whose name differs between versions of transformers.
            last = [model(piece, None, None, cache)[0][0, -DECODE_TOKENS:].float() for piece in pieces]
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
            states.append(torch.cat(last)[-DECODE_TOKENS:])
    figures = (
        prompt.shape[1] / statistics.median(prefill_seconds[1:]),
        DECODE_TOKENS / statistics.median(decode_seconds[1:]),
        torch.cuda.max_memory_allocated() - held_bytes,
    )
    return figures, torch.cat(states)
