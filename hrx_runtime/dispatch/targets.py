"""The kernels that were built, the targets that they were built for, and loading them onto a device."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from .. import _native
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


SIMULATOR = Target("simulator", "gfx11", "simulator.so")

HOPPER = "sm_90"
"""The architecture that runs the table's `hopper_only` kernels."""

# What LLVM's generic targets cover.
GFX11 = ("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153")
GFX12 = ("gfx1200", "gfx1201")
GENERIC_TARGETS = dict.fromkeys(GFX11, "gfx11-generic") | dict.fromkeys(GFX12, "gfx12-generic")
FIRST_ROCM_WITH_GENERIC_IMAGES = (6, 4)

AMD_DRIVER_NODE = Path("/dev/kfd")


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


def amd_driver_advice() -> str:
    """HIP reports no device for either of these faults, and does not say why."""
    if not AMD_DRIVER_NODE.exists():
        return (
            f" There is no {AMD_DRIVER_NODE}: load the amdgpu driver, or start the container with "
            f"`--device {AMD_DRIVER_NODE} --device /dev/dri`."
        )
    if not os.access(AMD_DRIVER_NODE, os.R_OK | os.W_OK):
        return (
            f" This user may not open {AMD_DRIVER_NODE}: run `sudo usermod -aG render,video $USER`, "
            "then log in again."
        )
    return ""


@cache
def driver_of(device: Device) -> _native.Driver:
    if device.platform == Platform.CPU:
        return _native.open_simulator()
    if device.platform == Platform.CUDA:
        return _native.open_cuda(device.ordinal)
    try:
        return _native.open_hip(device.ordinal)
    except RuntimeError as error:
        raise RuntimeError(f"{error}{amd_driver_advice()}") from None


@cache
def target_of(device: Device) -> Target:
    driver = driver_of(device)
    facts = driver.facts()
    return replace(
        target_for(driver.architecture()), compute_units=facts.compute_units, l2_bytes=facts.l2_bytes
    )


def _reinstall_for(amd_target: str) -> str:
    return f"reinstall with `pip install . -C cmake.define.HRX_GFX11_ARCHS={amd_target}`"


def built_image(target: Target, instance: Instance) -> Path:
    image = target.image_path(instance)
    if image.exists():
        return image
    if target.family == "nvidia":
        remedy = "reinstall with nvcc on PATH"
    else:
        remedy = _reinstall_for(image.parent.name if target.architecture in GFX12 else target.architecture)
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
            f"torch, install a newer ROCm build), or {_reinstall_for(target.architecture)}."
        ) from None
