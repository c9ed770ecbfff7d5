"""The AMD GPUs that the system knows of, whether or not any library can use them.

The build reads this file too, so it imports nothing from the package.
"""

import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

SYSTEM = Path("/sys")
AMD_VENDOR, DISPLAY_CLASS = "0x1002", "0x03"
WINDOWS_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
FIRMWARE = ("mes", "mec", "rlc", "sdma")
DRIVER_SETTINGS = ("cwsr_enable", "mes", "noretry", "lockup_timeout")
STRIX_HALO, BROKEN_MES = "gfx1151", 0x83


@dataclass(frozen=True)
class Radeon:
    architecture: str | None
    """None until the amdgpu driver has taken it, and on Windows."""
    cache_kib: dict[int, int]
    """The largest cache of each level. The third is the Infinity Cache, which HIP does not report."""
    firmware: dict[str, int]
    product: str | None = None
    """Its name and its driver's version, which is all that Windows tells."""

    @property
    def name(self) -> str:
        detail = self.architecture or self.product
        return f"an AMD GPU ({detail})" if detail else "an AMD GPU"

    def __str__(self) -> str:
        caches = [f"L{level} {kib} KiB" for level, kib in sorted(self.cache_kib.items())]
        firmware = [f"{part.upper()} firmware {version:#x}" for part, version in self.firmware.items()]
        chip = self.architecture or self.product or "not known to the compute driver"
        return ", ".join([chip, *caches, *firmware])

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


if sys.platform == "win32":
    import winreg

    def _in_the_registry() -> list[Radeon]:
        radeons = []
        with (
            suppress(OSError),
            winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, WINDOWS_DISPLAY_ADAPTERS) as adapters,
        ):
            for index in range(winreg.QueryInfoKey(adapters)[0]):
                # Some of the keys are not adapters, and some may not be read.
                with suppress(OSError), winreg.OpenKey(adapters, winreg.EnumKey(adapters, index)) as adapter:
                    names = ("MatchingDeviceId", "DriverDesc", "DriverVersion")
                    device, product, version = (winreg.QueryValueEx(adapter, name)[0] for name in names)
                    if f"ven_{AMD_VENDOR[2:]}" in device.lower():
                        radeons.append(Radeon(None, {}, {}, f"{product}, driver {version}"))
        return radeons


def find_radeons() -> list[Radeon]:
    """WSL shows none."""
    if sys.platform == "win32":
        return _in_the_registry()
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
