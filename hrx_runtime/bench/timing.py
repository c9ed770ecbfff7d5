"""The measurements. docs/performance.md gives the method."""

import statistics
import time
from collections.abc import Callable

import torch

from ..dispatch.frameworks import Array

FLUSH_BYTES = 256 << 20
EAGER_CALLS = 300


def device_microseconds(call: Callable[[], Array], replays: int) -> tuple[float, Array]:
    """The median time of a graph replay on a cold L2 cache, and what the replays wrote."""
    for _ in range(2):  # compilation and module loading stay out of the graph
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(replays)]
    graph.replay()
    for start, end in spans:
        flush.zero_()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return 1000 * float(statistics.median(start.elapsed_time(end) for start, end in spans)), result


def host_microseconds(call: Callable[[], Array]) -> float:
    """Wall time to issue one eager call."""
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(EAGER_CALLS):
        call()
    elapsed = time.perf_counter() - start
    torch.cuda.synchronize()
    return 1e6 * elapsed / EAGER_CALLS


def scratch_bytes(call: Callable[[], Array]) -> int:
    """The most memory that a call holds beyond what it returns."""
    torch.cuda.reset_peak_memory_stats()
    result = call()
    scratch = int(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
    del result
    return scratch
