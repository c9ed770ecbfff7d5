"""gfx12: every kernel on a simulator with its layouts and its rounding."""

import subprocess
import sys
from pathlib import Path

import pytest

from hrx_runtime.dispatch.targets import KERNEL_FOLDER
from hrx_runtime.isa.figures import read_figures

SIMULATOR = KERNEL_FOLDER / "simulator_gfx12.so"
PREFILL = "attention_prefill_d64_float16"

pytestmark = pytest.mark.skipif(not SIMULATOR.exists(), reason="built without HRX_TESTS")


def test_kernels_run_on_its_layouts():
    # In a process of its own, because cached plans keep the kernels that they were made with.
    cases = Path(__file__).with_name("gfx12_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", cases, f"--simulator={SIMULATOR}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_it_is_spared_the_sign_split():
    """gfx11 multiplies by V's positive and negative entries separately where a row hides a key."""

    def products(architecture):
        return (KERNEL_FOLDER / "listings" / architecture / f"{PREFILL}.s").read_text().count("v_wmma")

    loop = read_figures("gfx12-generic")[PREFILL].hot_loop
    assert loop.mix["wmma"] == loop.instructions["ds_load_b128"] == products("gfx12-generic")
    assert products("gfx1100") == 2 * loop.mix["wmma"]
