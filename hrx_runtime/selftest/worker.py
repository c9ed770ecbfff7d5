"""Runs functions in a child process, because a GPU fault aborts or hangs the process that caused it."""

import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")
LAST_LINES = 8
DYING_SECONDS = 5
"""A process that waits for a hung GPU may never end."""


class CallError(Exception):
    """The function raised; the worker can go on."""


class CrashError(Exception):
    """The worker is gone."""


def _serve(connection: Connection, log_path: Path) -> None:
    os.dup2(os.open(log_path, os.O_WRONLY), sys.stderr.fileno())  # where ROCm describes a fault
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((function(*arguments), None))
        except Exception as error:
            connection.send((None, "".join(traceback.format_exception_only(error)).strip()))


def cause_of_death(exit_code: int) -> str:
    """Windows has no signals to die of. A fault's code there, such as 0xc0000005, is known in hexadecimal."""
    if exit_code < 0:
        return str(signal.strsignal(-exit_code))
    return f"status {exit_code:#x}" if exit_code > 0xFF else f"status {exit_code}"


class Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        # Windows would not let the child open a NamedTemporaryFile.
        self._folder = tempfile.TemporaryDirectory(prefix="hrx-selftest-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "errors.log")
        self._log.touch()
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._log), daemon=True)
        self._process.start()
        theirs.close()

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(seconds):
                raise self._crash(f"no answer in {seconds:g} s")
            result: Result
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(seconds)
            raise self._crash(f"the process died ({cause_of_death(self._process.exitcode or 0)})") from None
        if error:
            raise CallError(error)
        return result

    def close(self) -> None:
        self._process.kill()
        self._connection.close()
        self._process.join(DYING_SECONDS)  # on Windows the log cannot be removed while it is open
        self._folder.cleanup()

    def _crash(self, cause: str) -> CrashError:
        last_words = self._log.read_text(errors="replace").splitlines()[-LAST_LINES:]
        self.close()
        return CrashError("\n".join([cause, *last_words]))
