"""`hrx selftest`."""

import time
from collections.abc import Sequence
from pathlib import Path

from ..dispatch.operand import HOST
from .busy import load_on
from .cases import CASES
from .libraries import MissingTypeError, find_library
from .machine import Machine, describe
from .problem import Source
from .promises import Trial, Verdict
from .replay import check_replay
from .report import Report
from .speed import WORKLOADS, time_workload
from .worker import CallError, CrashError, Worker

START_SECONDS = 300
"""For a first import of torch from a slow disk."""
CHECK_SECONDS = 120
"""Far more than any check takes."""
MAX_CRASHES = 3
REPLAY = "graph replayed on a side stream"


def run_check(name: str, library_name: str, quick: bool) -> Verdict | str:
    """Or why the check cannot be made with this library."""
    library, _ = find_library(library_name)
    if name in WORKLOADS:
        return time_workload(WORKLOADS[name](Source(quick)), library)
    if name == REPLAY:
        return check_replay(library)
    try:
        trial = Trial(CASES[name](Source(quick)), library)
    except MissingTypeError as error:
        return str(error)
    return trial.verdict(None if library.device == HOST else load_on(library, quick))


def select(words: Sequence[str], *, on_gpu: bool) -> list[str]:
    """The checks with all of `words` in their names. Timing the simulator would say nothing."""
    names = [*CASES, *((REPLAY, *WORKLOADS) if on_gpu else ())]
    if chosen := [name for name in names if set(words) <= set(name.split())]:
        return chosen
    known = dict.fromkeys(word for name in names for word in name.split())
    raise ValueError(f"no check is named by {' '.join(words)!r}; the words here are {', '.join(known)}")


def _find_machine(worker: Worker, library: str | None) -> Machine:
    try:
        machine = worker.call(START_SECONDS, describe, library)
    except (CallError, CrashError) as error:
        raise ValueError(f"the GPU could not be opened: {error}") from None
    if machine.obstacle:
        raise ValueError(machine.obstacle)
    return machine


def run(words: Sequence[str], library: str | None, report_path: Path, *, quick: bool) -> bool:
    """Returns whether every check passed."""
    start, worker = time.monotonic(), Worker()
    try:
        machine = _find_machine(worker, library)
        names, quick = select(words, on_gpu=machine.on_gpu), quick or not machine.on_gpu
        report = Report(report_path)
        report.say(f"hrx selftest, at {'quick' if quick else 'full'} size\n\n{machine}\n")
        passed, skipped, crashes = 0, 0, 0
        kernels: set[str] = set()
        for name in names:
            if crashes == MAX_CRASHES:
                report.say(f"Stopped after {crashes} crashes. Name other checks to run those.")
                break
            try:
                verdict = worker.call(CHECK_SECONDS, run_check, name, machine.library, quick)
            except CallError as error:
                report.row("FAILED", name, str(error))
            except CrashError as error:
                report.row("CRASHED", name, str(error))
                crashes, worker = crashes + 1, Worker()
            else:
                if isinstance(verdict, str):
                    report.row("skipped", name, verdict)
                    skipped += 1
                    continue
                report.verdict(name, verdict)
                kernels.update(verdict.kernels)
                passed += not verdict.broken
    finally:
        worker.close()
    tried = len(names) - skipped
    report.say(
        f"\n{'PASSED' if passed == tried else 'FAILED'}: {passed} of {tried} checks passed, "
        f"over {len(kernels)} kernels, in {time.monotonic() - start:.0f} s."
        + f" {skipped} could not be made."
        * bool(skipped)
    )
    if not machine.on_gpu:
        report.say("No GPU was tested: this was the smaller run, on the CPU simulator.")
        report.say("To test a GPU, install its build of torch or CuPy; `hrx info` shows what is missing.")
    print(f"The report is in {report_path}.")
    return passed == tried
