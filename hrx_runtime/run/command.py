"""Starts the program with `boot/` on its path, and reports on all of its processes when it ends."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..integrations.switch import report
from .process import COUNTS_FOLDER, SIMULATOR

BOOT_FOLDER = Path(__file__).with_name("boot")


def run(program: Sequence[str], is_module: bool, simulator: bool) -> int:
    """Returns the program's exit status."""
    if not program:
        raise ValueError("no program is named; `hrx run SCRIPT [ARG ...]` or `hrx run -m MODULE` is wanted")
    if not is_module and not Path(program[0]).exists():
        raise ValueError(f"there is no script {program[0]!r}; for an installed module, use `hrx run -m NAME`")
    with tempfile.TemporaryDirectory(prefix="hrx-run-", ignore_cleanup_errors=True) as folder:
        path = os.pathsep.join(filter(None, [str(BOOT_FOLDER), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, COUNTS_FOLDER: folder, SIMULATOR: "1" * simulator}
        status = _wait_for([*_python(), *["-m"] * is_module, *program], environment)
        print(_report_on([file.read_text() for file in Path(folder).iterdir()]), file=sys.stderr)
    if sys.platform == "win32":
        return ctypes.c_int32(status).value  # a fault's code, such as 0xc0000005, is too large for sys.exit
    return status if status >= 0 else 128 - status


def _python() -> list[str]:
    is_embedded = any(Path(sys.executable).parent.glob("*._pth"))
    return [sys.executable, str(BOOT_FOLDER / "start_embedded.py")] if is_embedded else [sys.executable]


def _wait_for(command: Sequence[str], environment: dict[str, str]) -> int:
    with subprocess.Popen(command, env=environment, close_fds=False) as program:
        handlers = {
            signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),  # Ctrl-C reaches the program itself
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: program.terminate()),
        }
        if sys.platform == "win32":
            handlers[signal.SIGBREAK] = signal.signal(signal.SIGBREAK, signal.SIG_IGN)  # so does Ctrl-Break
        try:
            return program.wait()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def _report_on(processes: Sequence[str]) -> str:
    if not processes:
        return "hrx: the program never imported torch, so nothing ran on the kernels"
    counts = [json.loads(text) for text in processes if text]
    left = sum((Counter(process["left"]) for process in counts), Counter[str]())
    lines = [report(sum(process["taken"] for process in counts), left)]
    if uncounted := len(processes) - len(counts):
        lines.append(f"  not counted: {uncounted} of its processes, which were killed or are still running")
    return "\n".join(lines)
