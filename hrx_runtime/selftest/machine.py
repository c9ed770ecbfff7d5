"""`hrx info`: what was built, and what was found on this machine."""

import os
import platform
import sys
from dataclasses import dataclass

from .. import __version__
from ..dispatch import hip_runtime, targets
from ..dispatch.architectures import GENERIC_TARGETS
from ..dispatch.operand import HOST, Device, Platform
from .libraries import find_library
from .radeons import driver_settings, find_radeons

VARIABLE_PREFIXES = (
    "HRX_",
    "HIP_",
    "HSA_",
    "ROCR_",
    "AMD_",
    "GPU_",
    "DEBUG_CLR_",
    "DEBUG_HIP_",
    "TORCH_ROCM_",
    "PYTORCH_HIP_",
    "CUDA_VISIBLE",
)
ROCM_TORCH = "pip install --force-reinstall " + (
    '"torch[device-all]" --index-url https://stable.repo.amd.com/rocm/whl-next/'
    if sys.platform == "win32"
    else "torch --index-url https://download.pytorch.org/whl/rocm7.2"
)
"""PyTorch's own index has ROCm builds for Linux alone."""


@dataclass(frozen=True)
class Machine:
    facts: dict[str, str]
    library: str
    on_gpu: bool
    obstacle: str | None
    """Why the kernels cannot run on the GPU that the library sees."""

    def __str__(self) -> str:
        return "\n".join(f"{label:<12} {fact}" for label, fact in self.facts.items())


def _kernels_for(device: Device) -> tuple[str, bool]:
    """Which images the device takes or why it takes none, and whether they load."""
    try:
        target = targets.target_of(device)
        targets.load_kernel(device, "copy")
    except (RuntimeError, ValueError) as error:
        return str(error), False
    shown = f"{targets.driver_of(device).architecture()}, kernels from {target.images.split('/')[0]}"
    if device != HOST:
        units, runtime = ("WGPs", "HIP") if device.platform == Platform.ROCM else ("SMs", "CUDA")
        major, minor = targets.driver_of(device).runtime_version()
        shown += f"; {target.compute_units} {units}, {target.l2_bytes / 2**20:g} MiB of L2"
        shown += f", {runtime} {major}.{minor}"
    return shown, True


def why_torch_misses_the_radeon() -> str | None:
    """For a torch that was imported, or could not be, and sees no GPU. None if there is no card to miss."""
    radeons, torch = find_radeons(), sys.modules.get("torch")
    if not radeons:
        if hip_runtime.system_name() == "WSL" and torch and torch.version.hip:  # there no card shows
            return f"torch's ROCm {torch.version.hip} sees no GPU.{hip_runtime.driver_advice()}"
        return None
    radeon = max(radeons, key=lambda one: one.architecture in GENERIC_TARGETS)
    if radeon.architecture and radeon.architecture not in GENERIC_TARGETS:
        return f"This machine has {radeon.name}, but the kernels need gfx11 or gfx12."
    if torch and torch.version.hip:
        advice = (
            f"{hip_runtime.driver_advice()} Check HIP_VISIBLE_DEVICES, and that this torch is built for it."
        )
        return (
            f"This machine has {radeon.name}, but torch's ROCm {torch.version.hip} does not see it.{advice}"
        )
    build = "missing or broken" if not torch else "a CUDA build" if torch.version.cuda else "a CPU build"
    return f"This machine has {radeon.name}, but torch is {build}. To use the card: `{ROCM_TORCH}`."


def _radeon_facts() -> dict[str, str]:
    facts = {}
    for number, radeon in enumerate(find_radeons()):
        fault = radeon.known_fault()
        facts[f"Radeon {number}"] = f"{radeon}. {fault}" if fault else str(radeon)
    if facts and sys.platform == "linux":
        facts["amdgpu"] = driver_settings()
    return facts


def describe(wanted_library: str | None) -> Machine:
    """The library comes first, so that the GPU runtime which is then opened is its copy."""
    library, without_gpu = find_library(wanted_library)
    built = [f"{folder} ({count} kernels)" for folder, count in targets.built_images().items()]
    facts = {
        "hrx_runtime": __version__,
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "Built": ", ".join([*built, "simulator"]),
    }
    if variables := [f"{key}={os.environ[key]}" for key in os.environ if key.startswith(VARIABLE_PREFIXES)]:
        facts["Environment"] = " ".join(sorted(variables))
    facts |= _radeon_facts()
    facts |= {name: f"no GPU: {reason}" for name, reason in without_gpu.items()}
    on_gpu = library.device != HOST
    if not on_gpu and not wanted_library:
        facts["AMD"], _ = _kernels_for(Device(Platform.ROCM, 0))
        facts["NVIDIA"], _ = _kernels_for(Device(Platform.CUDA, 0))
    facts["Device"] = f"{library.device_name}, through {library.name} {library.version}"
    facts["Target"], usable = _kernels_for(library.device)
    if not on_gpu and "torch" in without_gpu and (advice := why_torch_misses_the_radeon()):
        facts["Advice"] = advice
    return Machine(facts, library.name, on_gpu, None if usable else facts["Target"])
