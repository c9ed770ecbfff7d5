"""The kernels that were built, the targets that they were built for, and loading them onto a device."""

import json
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from .. import _native
from . import hip_runtime
from .architectures import GENERIC_TARGETS
from .errors import UnsupportedError
from .operand import Device, Platform

KERNEL_FOLDER = Path(_native.__file__).with_name("kernels")


@dataclass(frozen=True)
class Instance:
    """One compiled kernel: a row of the instance table for one family of targets."""

    name: str
    group: str
    element: str | None
    constants: Mapping[str, int]

    @property
    def threads(self) -> int:
        return self.constants["threads"]


@cache
def instances(family: str) -> dict[str, Instance]:
    table = json.loads((KERNEL_FOLDER / "instances.json").read_text())
    return {
        name: Instance(name, row["group"], row["element"], row[family])
        for name, row in table.items()
        if family in row
    }


def kernel_names() -> set[str]:
    """Of every family of targets."""
    return {*instances("gfx11"), *instances("nvidia")}


@dataclass(frozen=True)
class Target:
    architecture: str
    family: str
    """Whose tile shapes it uses: "gfx11" or "nvidia"."""
    images: str
    """Under KERNEL_FOLDER, with {} for the kernel's name."""
    compute_units: int = 48
    """RDNA's workgroup processors (WGPs), or NVIDIA's SMs. Without a device, a gfx1100's or an H100's."""
    l2_bytes: int = 6 << 20

    def image_path(self, instance: Instance) -> Path:
        return KERNEL_FOLDER / self.images.format(instance.name)


SIMULATOR = Target("simulator", "gfx11", "simulator.dll" if sys.platform == "win32" else "simulator.so")

HOPPER = "sm_90"
"""The architecture that runs the table's `hopper_only` kernels."""

FIRST_ROCM_WITH_GENERIC_IMAGES = (6, 4)


def built_images() -> dict[str, int]:
    """Each GPU target that this install has, with its number of kernels."""
    images = [*KERNEL_FOLDER.glob("*/*.hsaco"), *KERNEL_FOLDER.glob("*/*.fatbin")]
    return Counter(sorted(image.parent.name for image in images))


def target_for(architecture: str) -> Target:
    """Whether the target was built matters only once a kernel is loaded, so plans can be made for any."""
    architecture = architecture.partition(":")[0]  # images are built for either setting of each feature
    if architecture == SIMULATOR.architecture:
        return SIMULATOR
    if generic := GENERIC_TARGETS.get(architecture):
        folder = architecture if architecture in built_images() else generic
        return Target(architecture, "gfx11", folder + "/{}.hsaco")
    if architecture.startswith("sm_") and int(architecture[3:]) >= 80:
        return Target(architecture, "nvidia", "nvidia/{}.fatbin", 132, 50 << 20)
    raise UnsupportedError(
        f"no kernel is built for this GPU ({architecture}); they run on {', '.join(GENERIC_TARGETS)} and on "
        "NVIDIA sm_80 or later. If the machine has one of those too, choose it with HIP_VISIBLE_DEVICES or "
        "CUDA_VISIBLE_DEVICES. Host arrays run on the CPU simulator."
    )


@cache
def driver_of(device: Device) -> _native.Driver:
    if device.platform == Platform.CPU:
        return _native.open_simulator()
    if device.platform == Platform.CUDA:
        return _native.open_cuda(device.ordinal)
    runtime = hip_runtime.open_runtime()
    try:
        return _native.open_hip(device.ordinal, runtime)
    except RuntimeError as error:
        raise RuntimeError(f"{error}{hip_runtime.driver_advice()}") from None


@cache
def target_of(device: Device) -> Target:
    driver = driver_of(device)
    facts = driver.facts()
    return replace(
        target_for(driver.architecture()), compute_units=facts.compute_units, l2_bytes=facts.l2_bytes
    )


def _build_with(option: str) -> str:
    """The install may be a wheel, and Windows has no other kind."""
    if sys.platform == "win32":
        return f"install a wheel built with `scripts/build-wheels -D{option}`, in the source tree under Linux"
    return f"install from the source tree with `pip install . -C cmake.define.{option}`"


def built_image(target: Target, instance: Instance) -> Path:
    image = target.image_path(instance)
    if image.exists():
        return image
    if target.family == "nvidia":
        remedy = f"with nvcc on PATH, {_build_with('HRX_CUDA_ARCHS=all')}"
    else:
        remedy = f"a wheel has every AMD target, or {_build_with('HRX_GFX11_ARCHS=all')}"
    raise UnsupportedError(f"this install has no kernels for {target.architecture}; {remedy}")


@cache
def load_kernel(device: Device, name: str) -> _native.Kernel:
    target = target_of(device)
    instance = instances(target.family)[name]
    image = built_image(target, instance)
    nvidia = target.family == "nvidia"
    shared_bytes = json.loads(image.with_suffix(".json").read_text())["shared_bytes"] if nvidia else 0
    overlaps_previous = bool(instance.constants.get("overlaps_previous"))
    try:
        return driver_of(device).load(str(image), name, instance.threads, shared_bytes, overlaps_previous)
    except RuntimeError as error:
        version = driver_of(device).runtime_version()
        if image.parent.name not in GENERIC_TARGETS.values() or version >= FIRST_ROCM_WITH_GENERIC_IMAGES:
            raise
        needed, found = (".".join(map(str, numbers)) for numbers in (FIRST_ROCM_WITH_GENERIC_IMAGES, version))
        raise RuntimeError(
            f"{error} Generic images need ROCm {needed} or later, and this is {found}: update it (with "
            f"torch, install a newer ROCm build), or {_build_with(f'HRX_GFX11_ARCHS={target.architecture}')}."
        ) from None
