"""The chips for which rates are estimated. docs/gfx11.md sets the estimate against published timings."""

from typing import NamedTuple

from .figures import WGP_SIMDS

SUSTAINED = 2 / 3
"""The part of peak rate times share that published attention kernels reach. The rest is waits and clocks."""


class Chip(NamedTuple):
    wgps: int
    clock_hz: float
    memory_bytes_per_second: float

    def seconds(self, wave_cycles: float) -> float:
        """For cycles that are spread over every SIMD."""
        return wave_cycles / (self.wgps * WGP_SIMDS * self.clock_hz)


CHIPS = {"gfx1100": Chip(48, 2.5e9, 960e9), "gfx1151": Chip(20, 2.9e9, 256e9)}


def chips(architecture: str) -> dict[str, Chip]:
    """Those that run this architecture's code."""
    return {name: chip for name, chip in CHIPS.items() if architecture in (name, "gfx11-generic")}
