"""What the build read from each AMD kernel's listing, and the occupancy that follows from it."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from ..dispatch.operand import ceil_div
from ..dispatch.targets import KERNEL_FOLDER, instances

# A workgroup processor (WGP) is two compute units.
WGP_SIMDS = 4
WGP_LDS_BYTES = 128 << 10
LDS_GRANULE_BYTES = 1024
SIMD_WAVES = 16
WAVE_SIZE = 32


class RegisterFile(NamedTuple):
    vgprs: int
    """For each lane of a SIMD."""
    granule_vgprs: int


REGISTER_FILES = {"large": RegisterFile(1536, 24), "small": RegisterFile(1024, 16)}
LARGE_FILE_ONLY = ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201", "gfx12-generic")


def register_files(architecture: str) -> list[str]:
    """Those of the chips that run this architecture's code."""
    if architecture == "gfx11-generic":
        return list(REGISTER_FILES)
    return ["large" if architecture in LARGE_FILE_ONLY else "small"]


class Occupancy(NamedTuple):
    workgroups_per_wgp: int
    waves_per_simd: float


@dataclass(frozen=True)
class HotLoop:
    mix: dict[str, int]
    """Instructions in one turn, by kind."""
    wmma_cycles: int
    issue_cycles: int
    lds_cycles: int
    wmma_share: float
    """WMMA's cycles over the larger of the other two."""
    wmmas_over_lds_loads: int
    """WMMAs that issue while an LDS load is in flight."""
    wmmas_over_global_loads: int
    instructions: dict[str, int]
    side_paths: list[str]
    """Branches of the loop that are not counted."""
    turns: dict[str, dict[str, list[int]]]
    """Attention's issue and LDS cycles in each cache format, for "adjacent" and for "scattered" keys."""
    extras: dict[str, list[int]]
    """What one pass through a side path adds to those."""


@dataclass(frozen=True)
class Figures:
    threads: int
    vgprs: int
    sgprs: int
    vgpr_spills: int
    sgpr_spills: int
    lds_bytes: int
    scratch_bytes: int
    hot_loop: HotLoop | None

    def occupancy(self, register_file: str) -> Occupancy:
        """Workgroups are resident whole, so a few spare registers may add no wave."""
        vgprs, granule = REGISTER_FILES[register_file]
        waves = ceil_div(self.threads, WAVE_SIZE)
        simd_waves = min(vgprs // granule // ceil_div(self.vgprs, granule), SIMD_WAVES)
        by_lds = WGP_LDS_BYTES // LDS_GRANULE_BYTES // max(ceil_div(self.lds_bytes, LDS_GRANULE_BYTES), 1)
        workgroups = min(simd_waves * WGP_SIMDS // waves, by_lds)
        return Occupancy(workgroups, workgroups * waves / WGP_SIMDS)


def built_architectures() -> list[str]:
    return sorted(
        {path.parent.name for path in KERNEL_FOLDER.glob("gfx*/*.json")}, key=lambda name: ("-" in name, name)
    )


def read_figures(architecture: str) -> dict[str, Figures]:
    """By kernel name."""
    figures = {}
    for name in instances("gfx11"):
        path = KERNEL_FOLDER / architecture / f"{name}.json"
        if path.exists():
            fields = json.loads(path.read_text())
            loop = fields.pop("hot_loop")
            figures[name] = Figures(**fields, hot_loop=loop and HotLoop(**loop))
    return figures
