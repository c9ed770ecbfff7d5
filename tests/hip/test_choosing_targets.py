"""Which GPUs a build from source is for."""

import subprocess
from types import SimpleNamespace

import choose_targets
import pytest

EVERY_AMD = "gfx1100;gfx1151;gfx11-generic;gfx12-generic"


@pytest.fixture
def choose(monkeypatch):
    def choose(radeons=(), smi=None, amd="native", nvidia="native", has_nvcc=True):
        """`smi` is nvidia-smi's status and answer, if it is installed."""
        cards = [SimpleNamespace(architecture=name) for name in radeons]
        monkeypatch.setattr(choose_targets, "find_radeons", lambda: cards)
        monkeypatch.setattr(choose_targets.shutil, "which", lambda _: smi)
        monkeypatch.setattr(
            subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, *smi)
        )
        return choose_targets.choose(amd, nvidia, has_nvcc)

    return choose


@pytest.mark.parametrize(
    ("machine", "chosen"),
    [
        ({"radeons": ["gfx1100", "gfx1036"]}, ("gfx1100", "")),
        ({"radeons": ["gfx1102", "gfx1103", "gfx1201"]}, ("gfx11-generic;gfx12-generic", "")),
        ({"smi": (0, "8.9\n12.0\n")}, ("", "80,90")),
        ({"radeons": ["gfx1151"], "smi": (0, "9.0\n")}, ("gfx1151", "90")),
        ({"radeons": ["gfx1100"], "amd": "all", "nvidia": "all"}, (EVERY_AMD, "80,90")),
        ({"radeons": ["gfx1100"], "amd": "gfx1102;gfx1151", "nvidia": "86"}, ("gfx1102;gfx1151", "86")),
        ({"amd": "", "nvidia": ""}, ("", "")),
    ],
)
def test_the_cards_here_or_those_named(choose, machine, chosen):
    assert choose(**machine) == chosen


@pytest.mark.parametrize(
    "machine",
    [{}, {"radeons": ["gfx1030", None]}, {"smi": (0, "7.5\n[N/A]\n")}, {"smi": (9, "No devices were found")}],
)
def test_all_if_there_is_no_card_to_build_for(choose, machine):
    assert choose(**machine) == (EVERY_AMD, "80,90")


def test_an_nvidia_card_does_not_count_without_nvcc(choose):
    assert choose(smi=(0, "9.0\n"), has_nvcc=False) == (EVERY_AMD, "")


def test_a_chip_without_kernels_is_refused(choose):
    with pytest.raises(SystemExit, match="HRX_GFX11_ARCHS has 'gfx1030'; native, all, or some of"):
        choose(amd="gfx1100;gfx1030")
