"""The AMD GPUs that Linux knows of, whether or not any library can use them."""

from dataclasses import dataclass
from pathlib import Path

SYSTEM = Path("/sys")
AMD_VENDOR, DISPLAY_CLASS = "0x1002", "0x03"
FIRMWARE = ("mes", "mec", "rlc", "sdma")
DRIVER_SETTINGS = ("cwsr_enable", "mes", "noretry", "lockup_timeout")
STRIX_HALO, BROKEN_MES = "gfx1151", 0x83


@dataclass(frozen=True)
class Radeon:
    architecture: str | None
    """None until the amdgpu driver has taken it."""
    cache_kib: dict[int, int]
    """The largest cache of each level. The third is the Infinity Cache, which HIP does not report."""
    firmware: dict[str, int]

    @property
    def name(self) -> str:
        return f"an AMD GPU ({self.architecture})" if self.architecture else "an AMD GPU"

    def __str__(self) -> str:
        caches = [f"L{level} {kib} KiB" for level, kib in sorted(self.cache_kib.items())]
        firmware = [f"{part.upper()} firmware {version:#x}" for part, version in self.firmware.items()]
        return ", ".join([self.architecture or "not known to the compute driver", *caches, *firmware])

    def known_fault(self) -> str | None:
        # The low 12 bits are the scheduler's version.
        if self.architecture == STRIX_HALO and self.firmware.get("mes", 0) & 0xFFF == BROKEN_MES:
            return (
                f"MES firmware {BROKEN_MES:#x} hangs or faults any program on Strix Halo. Install another "
                "version of linux-firmware, and remove amdgpu-dkms-firmware."
            )
        return None


def _read(path: Path) -> str:
    """Empty where a kernel lacks the file, or a container may not read it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _properties(folder: Path) -> dict[str, int]:
    lines = (line.partition(" ") for line in _read(folder / "properties").splitlines())
    return {name: int(value) for name, _, value in lines if value.isdecimal()}


def _radeon(device: Path) -> Radeon:
    versions = {part: _read(device / "fw_version" / f"{part}_fw_version") for part in FIRMWARE}
    firmware = {part: int(version, 16) for part, version in versions.items() if version}
    for node in SYSTEM.glob("class/kfd/kfd/topology/nodes/*"):
        properties = _properties(node)
        if (device / "drm" / f"renderD{properties.get('drm_render_minor')}").exists():
            version = properties["gfx_target_version"]
            caches = sorted(
                (one["size"], one["level"]) for one in map(_properties, node.glob("caches/*")) if one
            )
            architecture = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            return Radeon(architecture, {level: kib for kib, level in caches}, firmware)
    return Radeon(None, {}, firmware)


def find_radeons() -> list[Radeon]:
    return [
        _radeon(device)
        for device in sorted(SYSTEM.glob("bus/pci/devices/*"))
        if _read(device / "vendor") == AMD_VENDOR and _read(device / "class").startswith(DISPLAY_CLASS)
    ]


def driver_settings() -> str:
    module = SYSTEM / "module/amdgpu"
    settings = {"version": _read(module / "version")}  # only a DKMS build has one
    settings |= {name: _read(module / "parameters" / name) for name in DRIVER_SETTINGS}
    shown = " ".join(f"{name}={value}" for name, value in settings.items() if value)
    return shown or "not loaded"
