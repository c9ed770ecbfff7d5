"""What only Windows does. `scripts/test-wine` runs these."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hrx_runtime.selftest import machine, radeons

winreg = pytest.importorskip("winreg")

ADAPTERS = r"Software\hrx_runtime_tests"


@pytest.fixture
def plug_in(monkeypatch):
    """The adapters go under the user's own key, since the machine's are not a test's to change."""
    monkeypatch.setattr(winreg, "HKEY_LOCAL_MACHINE", winreg.HKEY_CURRENT_USER)
    monkeypatch.setattr(radeons, "WINDOWS_DISPLAY_ADAPTERS", ADAPTERS)

    def plug(key, **values):
        with winreg.CreateKey(adapters, key) as adapter:
            for name, value in values.items():
                winreg.SetValueEx(adapter, name, 0, winreg.REG_SZ, value)

    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, ADAPTERS) as adapters:
        yield plug
        while winreg.QueryInfoKey(adapters)[0]:
            winreg.DeleteKey(adapters, winreg.EnumKey(adapters, 0))
    winreg.DeleteKey(winreg.HKEY_CURRENT_USER, ADAPTERS)


def test_a_radeon_is_told_from_other_adapters_and_sent_to_amds_torch(plug_in):
    plug_in("0000", MatchingDeviceId=r"PCI\VEN_8086&DEV_A780", DriverDesc="Intel UHD", DriverVersion="31.0")
    plug_in("0001")
    assert machine.why_torch_misses_the_radeon() is None
    plug_in("0002", MatchingDeviceId=r"PCI\VEN_1002&DEV_744C", DriverDesc="RX 7900", DriverVersion="32.0")
    assert [str(radeon) for radeon in radeons.find_radeons()] == ["RX 7900, driver 32.0"]
    assert re.search(r"\(RX 7900, driver 32.0\), but torch .*amd.com", machine.why_torch_misses_the_radeon())


def test_a_runtime_in_the_working_folder_is_not_loaded(card, runtime):
    shutil.copy(runtime, card.folder)
    card.search(Path(sys.prefix))
    load = "from hrx_runtime.dispatch import hip_runtime; hip_runtime.open_runtime()"
    assert "Install AMD's ROCm build of torch" in card.python(load, status=1)
    card.search(card.folder)
    card.python(load)


def hrx(*arguments, **environment):
    command = [sys.executable, "-m", "hrx_runtime", *arguments]
    return subprocess.run(command, capture_output=True, env=os.environ | environment, check=False)


def test_run_passes_on_a_faults_code():
    done = hrx("run", "-m", "timeit", "import ctypes; ctypes.windll.kernel32.ExitProcess(0xC0000005)")
    assert done.returncode == 0xC0000005
    assert b"never imported torch" in done.stderr


def test_output_goes_through_a_code_page_that_lacks_its_characters():
    done = hrx("info", PYTHONIOENCODING="cp1252", HRX_NOTE="轮")
    assert done.returncode == 0, done.stderr
    assert rb"HRX_NOTE=\u8f6e" in done.stdout
    assert b"kfd" not in done.stdout
