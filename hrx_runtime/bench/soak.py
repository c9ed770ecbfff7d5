"""Whether memory stays flat over many calls of changing lengths. Runs on the GPU, else on the simulator."""

import ctypes
import platform
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import psutil
import torch

from ..attn.api import attention
from ..cache.api import append_kv
from ..delta.api import gated_delta_rule

HOST_SLACK_BYTES = 4 << 20
"""The plan cache fills and empties. Over 100,000 calls, this still shows a leak of 64 bytes a call."""
READINGS = 10
WARM_READINGS = 2


class ProcessBytes(NamedTuple):
    mapped: int
    resident: int


def process_bytes() -> ProcessBytes:
    memory = psutil.Process().memory_info()
    return ProcessBytes(memory.vms, memory.rss)


@dataclass(frozen=True)
class Soak:
    calls: int
    seconds: float
    host_bytes: list[int]
    """The resident set, after each tenth of the calls."""
    device_bytes: list[int]
    """What is in use on the GPU, as its driver counts it: torch's pool, and other processes too."""

    @property
    def growth_bytes(self) -> tuple[int, int]:
        """On the host and on the device, from the end of the warm-up to the highest later reading."""
        host, device = (
            max(readings[WARM_READINGS:]) - max(readings[:WARM_READINGS])
            for readings in (self.host_bytes, self.device_bytes)
        )
        return host, device

    @property
    def flat(self) -> bool:
        host, device = self.growth_bytes
        return host <= HOST_SLACK_BYTES and device <= 0

    def __str__(self) -> str:
        host, device = (growth / 2**20 for growth in self.growth_bytes)
        return (
            f"{self.calls:,} calls in {self.seconds:.0f} s. After the first fifth, host memory grew by "
            f"{host:.2f} MiB and device memory by {device:.2f} MiB: {'flat' if self.flat else 'NOT FLAT'}"
        )


def run(calls: int = 100_000) -> Soak:
    on_gpu = torch.cuda.is_available()
    call = _random_call("cuda", longest=8192) if on_gpu else _random_call("cpu", longest=64)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # a leak would first fill what earlier work freed and left resident
    host_bytes, device_bytes, start = [], [], time.perf_counter()
    for _ in range(READINGS):
        for _ in range(calls // READINGS):
            call()
        host_bytes.append(process_bytes().resident)
        device_bytes.append(_device_bytes() if on_gpu else 0)
    return Soak(calls // READINGS * READINGS, time.perf_counter() - start, host_bytes, device_bytes)


def _device_bytes() -> int:
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return int(total - free)


def _random_call(device: str, longest: int) -> Callable[[], object]:
    """Mostly what a decode does. The prefills have more shapes than the plan cache has room for."""
    rng = random.Random(0)
    q, k, v, cache = torch.randn(4, 1, longest, 2, 64, device=device, dtype=torch.bfloat16)
    gates = torch.rand(1, longest, 2, device=device)
    decays, pages, table = -gates, cache.view(-1, 16, 2, 64), torch.arange(longest // 16, device=device)[None]
    choices: list[tuple[int, Callable[[int], object]]] = [
        (40, lambda n: attention(q[:, :1], k[:, :n], v[:, :n])),
        (30, lambda n: attention(q[:, :1], pages, pages, block_table=table, kv_lens=[n])),
        (20, lambda n: append_kv(k[0, :1], None, pages, None, [n - 1])),
        (5, lambda n: attention(q[:, :n], k[:, :n], v[:, :n], causal=True)),
        (5, lambda n: gated_delta_rule(*(x[:, :n] for x in (q, k, v, decays, gates)), l2norm=True)),
    ]
    weighted = [function for weight, function in choices for _ in range(weight)]
    return lambda: rng.choice(weighted)(rng.randint(1, longest))
