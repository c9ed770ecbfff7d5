"""Which images an AMD card gets, and what its owner is told when there are none."""

import os
import platform
import re

import pytest

import hrx_runtime as hrx
from hrx_runtime import _native
from hrx_runtime.dispatch import hip_runtime, targets
from hrx_runtime.dispatch.operand import Device, Platform

COPY = targets.instances("gfx11")["copy"]


@pytest.fixture
def image_for(tmp_path, monkeypatch):
    """In an install with only the `built` targets, and an empty folder that an earlier build left."""
    monkeypatch.setattr(targets, "KERNEL_FOLDER", tmp_path)

    def find(architecture, built):
        (tmp_path / architecture).mkdir()
        for folder in built:
            (tmp_path / folder).mkdir(exist_ok=True)
            (tmp_path / folder / "copy.hsaco").touch()
        return targets.built_image(targets.target_for(architecture), COPY)

    return find


@pytest.mark.parametrize(
    ("architecture", "built", "folder"),
    [
        ("gfx1100", ["gfx1100", "gfx11-generic"], "gfx1100"),
        ("gfx1100", ["gfx1151", "gfx11-generic"], "gfx11-generic"),
        ("gfx1102", ["gfx1102"], "gfx1102"),
        ("gfx1200", ["gfx11-generic", "gfx12-generic"], "gfx12-generic"),
        ("gfx1201", ["gfx1201", "gfx12-generic"], "gfx1201"),
    ],
)
def test_a_card_takes_its_own_images_or_else_its_generations(image_for, architecture, built, folder):
    assert image_for(architecture, built).parent.name == folder


@pytest.mark.parametrize(
    ("architecture", "built"), [("gfx1101", ["gfx1100", "gfx12-generic"]), ("gfx1201", ["gfx11-generic"])]
)
def test_a_card_without_images_is_told_what_to_build(image_for, architecture, built):
    with pytest.raises(hrx.UnsupportedError, match=f"for {architecture}; .*HRX_GFX11_ARCHS=all`"):
        image_for(architecture, built)


LINUX, WSL = ("Linux", "6.18.0-generic"), ("Linux", "6.6.87.2-microsoft-standard-WSL2")


@pytest.mark.parametrize(
    ("system", "node", "permitted", "advice"),
    [
        (LINUX, "dxg", False, r" There is no .*kfd: load the amdgpu driver.*"),
        (LINUX, "kfd", False, r" This user may not open .*usermod -aG render.*"),
        (LINUX, "kfd", True, ""),
        (WSL, "kfd", False, r" There is no .*dxg: use WSL 2.*"),
        (WSL, "dxg", False, r" Under WSL, ROCm reaches the card through AMD's librocdxg.*"),
        (("Windows", "11"), "dxg", False, r" Check that AMD's current display driver is installed\."),
    ],
)
def test_why_hip_finds_no_device(tmp_path_factory, monkeypatch, system, node, permitted, advice):
    def open_hip(*_):
        raise RuntimeError("no device.")

    nodes = tmp_path_factory.mktemp("dev")
    (nodes / node).touch()
    monkeypatch.setattr(_native, "open_hip", open_hip)
    monkeypatch.setattr(hip_runtime, "open_runtime", lambda: None)
    monkeypatch.setattr(hip_runtime, "LINUX_NODE", nodes / "kfd")
    monkeypatch.setattr(hip_runtime, "WSL_NODE", nodes / "dxg")
    monkeypatch.setattr(platform, "system", lambda: system[0])
    monkeypatch.setattr(platform, "release", lambda: system[1])
    monkeypatch.setattr(os, "access", lambda *_: permitted)  # a file's mode would not stop root
    with pytest.raises(RuntimeError) as refusal:
        targets.driver_of(Device(Platform.ROCM, 99))
    assert re.fullmatch(rf"no device\.{advice}", str(refusal.value))
    assert system == LINUX or "kfd" not in str(refusal.value)
