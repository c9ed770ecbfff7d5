"""`hrx selftest` and `hrx info` on this machine. tests/hip has them on cards that fail."""

import re
from pathlib import Path

import pytest
import torch
from support import needs_gpu

from hrx_runtime.cli import main
from hrx_runtime.selftest.cases import CASES
from hrx_runtime.selftest.report import without_folders
from hrx_runtime.selftest.worker import cause_of_death


def test_every_check_passes_on_the_simulator_and_says_where_it_ran(tmp_path):
    report = tmp_path / "report.txt"
    assert main(["selftest", "--library", "numpy", "--report", str(report)]) == 0
    assert f"PASSED: {len(CASES)} of {len(CASES)} checks" in report.read_text()
    assert "No GPU was tested" in report.read_text()


@needs_gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_every_check_passes_on_the_gpu(tmp_path, library):
    report = tmp_path / "report.txt"
    assert main(["selftest", "--quick", "--library", library, "--report", str(report)]) == 0
    assert "speed of attention decode" in report.read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_info_says_why_there_is_no_gpu(capsys):
    assert main(["info"]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"^torch +no GPU: .*\n^cupy +no GPU: .*\n^AMD .*\n^NVIDIA ", shown, re.MULTILINE)
    assert "the CPU wave simulator, through numpy" in shown
    assert main(["info", "--library", "torch"]) == 2
    assert "torch has no GPU" in capsys.readouterr().err


def test_refusals(tmp_path, capsys):
    report = tmp_path / "report.txt"
    assert main(["selftest", "rope", "paged", "--library", "numpy", "--report", str(report)]) == 2
    assert "no check is named by 'rope paged'; the words here are attention" in capsys.readouterr().err
    assert not report.exists()
    with pytest.raises(SystemExit):
        main(["selftest", "--report", str(tmp_path)])
    assert "not a file name" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("load /srv/secret/env/gfx1100/rope.hsaco: bad", "load .../rope.hsaco: bad"),
        ("in '/home/Ann Lee/work/a.py' and /home/Ann Lee", "in '.../a.py' and .../..."),
        ("HRX_X=/srv/secret/a.so", "HRX_X=.../a.so"),
        (r"load C:\Users\Ann Lee\env\rope.hsaco: bad", "load .../rope.hsaco: bad"),
        (r"in 'D:\\secret\\a.py' and \\host\share\b.py", "in '.../a.py' and .../b.py"),
        ("HRX_X=C:/secret/a.dll", "HRX_X=.../a.dll"),
        ("300 GB/s; no /dev/dri/renderD128", "300 GB/s; no /dev/dri/renderD128"),
    ],
)
def test_a_report_names_no_folder(monkeypatch, text, shown):
    monkeypatch.setattr(Path, "home", lambda: Path("/home/Ann Lee"))
    assert without_folders(text) == shown


@pytest.mark.parametrize(
    ("code", "cause"), [(-6, "Aborted"), (3, "status 3"), (0xC0000005, "status 0xc0000005")]
)
def test_a_workers_death_is_named_as_its_system_names_it(code, cause):
    assert cause_of_death(code) == cause
