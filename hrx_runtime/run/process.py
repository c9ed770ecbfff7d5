"""The part of `hrx run` that runs in each of the program's processes, once that has imported torch."""

import atexit
import contextlib
import json
import os
from pathlib import Path

from ..integrations.switch import Switch, enable

COUNTS_FOLDER = "HRX_RUN_COUNTS"
SIMULATOR = "HRX_RUN_SIMULATOR"


def start() -> None:
    switch = enable(simulator=bool(os.environ.get(SIMULATOR)))
    _leave_counts(None)
    atexit.register(_leave_counts, switch)
    os.register_at_fork(after_in_child=lambda: atexit.unregister(_leave_counts))


def _leave_counts(switch: Switch | None) -> None:
    """An empty file stands for a process that has not ended."""
    counts = "" if switch is None else json.dumps({"taken": switch.taken, "left": switch.left})
    with contextlib.suppress(FileNotFoundError):  # a process may outlive `hrx run`, and its folder
        Path(os.environ[COUNTS_FOLDER], str(os.getpid())).write_text(counts)
