"""What a turn of attention's loop costs with pages, masks and quantised caches, and the rates that follow."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..attn.prepasses import SUMMARY_WORD_KEYS
from ..dispatch.cache_formats import BLOCK_BYTES, BLOCK_CHANNELS, CacheFormat
from ..dispatch.targets import Instance, instances
from .chips import SUSTAINED, Chip
from .figures import WAVE_SIZE, Figures, HotLoop

CHANNEL_BYTES = {
    "16-bit": 2,
    "q8_0": BLOCK_BYTES[CacheFormat.Q8_0] / BLOCK_CHANNELS,
    "q4_0": BLOCK_BYTES[CacheFormat.Q4_0] / BLOCK_CHANNELS,
    "fp8": 1,
}
MASK_SCAN_ROWS = 8
"""That one pass of `sight_key`'s unrolled loop reads."""
PAGE_RUN_KEYS = 16
"""A scan finds one place for so many keys, where the page size is a multiple of that."""
# Work that is done once for a call is shared out as for 512 queries with 32:8 heads.
MASK_READERS = 32
KEY_READERS = 2048


@dataclass(frozen=True)
class Path:
    """One wave's turn, with its part of whatever is done less often."""

    kernel: Instance
    cache_format: str
    wmma_cycles: int
    issue_cycles: float
    lds_cycles: float
    repacked: bool = False

    @property
    def wmma_share(self) -> float:
        return self.wmma_cycles / max(self.issue_cycles, self.lds_cycles)

    def estimates(self, chip: Chip) -> dict[str, float]:
        """A rate if the kernel does prefill, and its cycles over its bytes' time if it does decode."""
        shape = self.kernel.constants
        waves = self.kernel.threads // WAVE_SIZE
        issue, lds = chip.seconds(waves * self.issue_cycles), chip.seconds(waves * self.lds_cycles)
        channels = shape["head_dim"] + (0 if shape["values_in_keys"] else shape["value_dim"])
        byte_seconds = shape["keys"] * channels / chip.memory_bytes_per_second
        read = CHANNEL_BYTES[self.cache_format] * byte_seconds
        estimates = {}
        decodes = self.kernel.group.startswith(("attention_decode", "attention_drafts"))
        if not decodes:
            copy = (read + CHANNEL_BYTES["16-bit"] * byte_seconds) * shape["rows"] / KEY_READERS
            # Each slice of V computes the scores again, which is no useful work.
            depth = shape["value_dim" if shape["slices_values"] else "head_dim"]
            flop = 2 * shape["rows"] * shape["keys"] * (depth + shape["value_dim"])
            estimates["tflops"] = flop / (max(issue, lds) / SUSTAINED + self.repacked * copy) / 1e12
        if decodes or shape["takes_lists"]:
            estimates |= {"issue_over_bytes": issue / read, "lds_over_bytes": lds / read}
        return estimates


def dense_path(kernel: Instance, kernels: dict[str, Figures]) -> Path:
    """The plain turn of this kernel, or of its twin for 16-bit caches."""
    twin = instances("gfx11")[kernel.name.replace("_quantized", "")]
    loop = kernels[twin.name].hot_loop
    assert loop
    return Path(twin, "16-bit", loop.wmma_cycles, loop.issue_cycles, loop.lds_cycles)


def paths(name: str, kernels: dict[str, Figures]) -> dict[str, Path]:
    """Empty but for attention on the matrix units. The first is the kernel's plain turn."""
    loop = kernels[name].hot_loop
    return dict(_paths(instances("gfx11")[name], loop, kernels)) if loop and loop.turns else {}


def _name(cache_format: str, way: str) -> str:
    return way if cache_format == "16-bit" else f"{cache_format} {way}"


def _paths(kernel: Instance, loop: HotLoop, kernels: dict[str, Figures]) -> Iterator[tuple[str, Path]]:
    def path(cache_format: str, keys: str, extras: dict[str, float]) -> Path:
        issue, lds = (
            cycles + sum(times * loop.extras[extra][unit] for extra, times in extras.items())
            for unit, cycles in enumerate(loop.turns[cache_format][keys])
        )
        return Path(kernel, cache_format, loop.wmma_cycles, issue, lds)

    # In a scan each thread takes one key, one run of a page's keys, or one word of the summary.
    scans = kernel.constants["keys"] / kernel.threads
    prefill = kernel.group.startswith("attention_prefill")
    for cache_format in loop.turns:
        yield _name(cache_format, "dense"), path(cache_format, "adjacent", {})
        yield _name(cache_format, "paged"), path(cache_format, "scattered", {"scan": scans / PAGE_RUN_KEYS})
        if prefill:
            copied = replace(dense_path(kernel, kernels), cache_format=cache_format, repacked=True)
            yield _name(cache_format, "repacked"), copied
    if not prefill:
        return

    cache_format = next(iter(loop.turns))
    mask_scans = scans * kernel.constants["rows"] / MASK_SCAN_ROWS
    shared = {"sighted keys": 1, "summary": scans / SUMMARY_WORD_KEYS, "mask scan": mask_scans / MASK_READERS}
    for name, extras in {
        "shared mask": shared,
        "shared additive mask": shared | {"scale and bias": 1},
        "shared bias": shared | {"scale and bias": 1, "mask": 1},
        "mask for each head": {"sighted keys": 1, "scan": scans, "mask scan": mask_scans},
    }.items():
        yield _name(cache_format, name), path(cache_format, "adjacent", extras)
