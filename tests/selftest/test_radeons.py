"""What `hrx info` and `hrx demo` say of a card that Linux has and torch does not."""

import re

import pytest
import torch

from hrx_runtime.cli import main
from hrx_runtime.demo import generation
from hrx_runtime.dispatch import hip_runtime
from hrx_runtime.selftest import libraries, radeons

NODE = "class/kfd/kfd/topology/nodes"
CARD = "bus/pci/devices/0000:c3:00.0"


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    monkeypatch.setattr(radeons, "SYSTEM", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.delitem(libraries.LIBRARIES, "cupy")
    libraries.find_library.cache_clear()

    def plug(version=110501, mes=0x80, device_class="0x038000"):
        files = {f"{CARD}/vendor": "0x1002", f"{CARD}/class": device_class}
        if version:
            files |= {
                f"{CARD}/drm/renderD128/dev": "226:128",
                f"{CARD}/fw_version/mes_fw_version": f"{mes:#010x}",
                f"{NODE}/0/properties": "gfx_target_version 0\ndrm_render_minor 0",
                f"{NODE}/1/properties": f"gfx_target_version {version}\ndrm_render_minor 128",
                f"{NODE}/1/caches/0/properties": "level 2\nsize 2048\nsibling_map 1,0",
                f"{NODE}/1/caches/1/properties": "level 3\nsize 32768",
                "module/amdgpu/parameters/cwsr_enable": "1",
            }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    yield plug
    libraries.find_library.cache_clear()


def info(capsys):
    assert main(["info"]) == 0
    return capsys.readouterr().out


def test_the_card_its_firmware_and_its_driver_are_shown(plug_in, capsys):
    plug_in()
    shown = info(capsys)
    assert re.search(
        r"Radeon 0 +gfx1151, L2 2048 KiB, L3 32768 KiB, MES firmware 0x80\namdgpu +cwsr_enable=1", shown
    )
    assert re.search(r"Advice .*\(gfx1151\), but torch is a CPU build.*--index-url \S+/rocm", shown)


@pytest.mark.parametrize(
    ("card", "build", "advice"),
    [
        ({}, {"cuda": "13.0"}, "torch is a CUDA build"),
        ({}, {"hip": "7.2"}, "torch's ROCm 7.2 does not see it"),
        ({"version": 100300}, {}, "(gfx1030), but the kernels need gfx11 or gfx12"),
        ({"version": None}, {}, "has an AMD GPU, but torch is a CPU build"),
    ],
)
def test_advice(plug_in, capsys, monkeypatch, card, build, advice):
    plug_in(**card)
    for name, version in build.items():
        monkeypatch.setattr(torch.version, name, version)
    assert advice in info(capsys)


def test_an_amd_device_that_is_no_gpu_gets_no_advice(plug_in, capsys):
    plug_in(device_class="0x040300")
    assert not re.search(r"^(Radeon|amdgpu|Advice)", info(capsys), re.MULTILINE)


@pytest.mark.parametrize(
    ("version", "mes", "broken"), [(110501, 0x83, True), (110501, 0x86, False), (110000, 0x83, False)]
)
def test_strix_halos_broken_firmware_is_named(plug_in, capsys, version, mes, broken):
    plug_in(version, mes)
    assert ("hangs or faults" in info(capsys)) == broken


def test_the_demo_says_that_it_leaves_a_card_unused(plug_in, capsys, monkeypatch):
    monkeypatch.setattr(generation, "run", lambda *_: True)
    assert main(["demo"]) == 0
    assert not capsys.readouterr().err
    plug_in()
    assert main(["demo"]) == 0
    assert "running on the CPU simulator. This machine has an AMD GPU (gfx1151)" in capsys.readouterr().err


@pytest.mark.parametrize(("system", "advised"), [("WSL", True), ("Linux", False)])
def test_wsl_shows_no_card_so_a_rocm_torch_is_sign_enough(plug_in, capsys, monkeypatch, system, advised):
    monkeypatch.setattr(hip_runtime, "system_name", lambda: system)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    assert bool(re.search(r"Advice +torch's ROCm 7.2 sees no GPU.*WSL", info(capsys))) == advised
