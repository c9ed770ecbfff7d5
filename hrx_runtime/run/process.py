"""The part of `hrx run` that runs in each of the program's processes, once that has imported torch."""

import atexit
import contextlib
import json
import os
import sys
import uuid
from pathlib import Path

from ..integrations.switch import Switch, enable

COUNTS_FOLDER = "HRX_RUN_COUNTS"
SIMULATOR = "HRX_RUN_SIMULATOR"


def start() -> None:
    switch = enable(simulator=bool(os.environ.get(SIMULATOR)))
    file = Path(os.environ[COUNTS_FOLDER], uuid.uuid4().hex)  # Windows soon reuses a process's id
    _leave_counts(file, None)
    atexit.register(_leave_counts, file, switch)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: atexit.unregister(_leave_counts))


def _leave_counts(file: Path, switch: Switch | None) -> None:
    """An empty file stands for a process that has not ended."""
    counts = "" if switch is None else json.dumps({"taken": switch.taken, "left": switch.left})
    with contextlib.suppress(FileNotFoundError):  # a process may outlive `hrx run`, and its folder
        file.write_text(counts)
