"""Runs benchmark cases and reports them as a table and as JSON."""

import gc
import json
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track

from . import attention, caches, card, delta, gradients, host, shared, soak, sparse, sweep
from .case import Case
from .report import Row, Timing, draw_chart, table
from .timing import Limits, capture, device_microseconds, host_microseconds, measure_limits, scratch_bytes

SHARED: list[Case] = [*shared.CASES, *delta.SHARED, *sparse.CASES, *gradients.CASES]
CASES: list[Case] = [*SHARED, *attention.CASES, *caches.CASES, *delta.CASES]
SWEEP: list[Case] = [*sweep.CASES, *delta.SWEEP]
OURS = "ours"
DEFAULT_PATH = "ours with Hopper's kernels"
WRONG_PEER = 100
"""A peer that misses our error bound by this factor has done other work, such as ignoring a window."""


def measure(case: Case, replays: int, limits: Limits) -> Row:
    torch.manual_seed(0)
    contest = case.prepare()
    captured, refusals = {}, {}
    contenders = {OURS: contest.ours, **contest.peers}
    if case.shared and card.has_own_kernels():
        contenders[DEFAULT_PATH] = replace(contest.ours, rival=False)
        captured[DEFAULT_PATH] = capture(contest.ours.call)
    with card.shared_kernels_only() if case.shared else nullcontext():
        captured[OURS] = capture(contest.ours.call)
        host_time, scratch = host_microseconds(contest.ours.call), scratch_bytes(contest.ours.call)
        for name, peer in contest.peers.items():
            try:
                with warnings.catch_warnings(action="ignore"):
                    captured[name] = capture(peer.call)
            except Exception as refusal:  # Triton's and Inductor's errors have no narrower base
                refusals[name] = (
                    "out of memory"
                    if isinstance(refusal, torch.OutOfMemoryError)
                    else str(refusal).partition("\n")[0]
                )
    # Our two paths never share a round: right after the same kernels, a call is some 5 microseconds faster.
    times: dict[str, float] = {}
    for left_out in (OURS, DEFAULT_PATH) if DEFAULT_PATH in captured else (None,):
        names = [name for name in captured if name != left_out]
        times |= zip(names, device_microseconds([captured[name] for name in names], replays), strict=True)
    peers = {name: Timing(times[name], contenders[name].error(captured[name].result)) for name in captured}
    ours = peers.pop(OURS)
    for name in [name for name, peer in peers.items() if not peer.error < WRONG_PEER * contest.error_bound]:
        refusals[name] = f"its result is wrong, with an error of {peers.pop(name).error:.2g}"
    rivals = [name for name in peers if contenders[name].rival]
    rivals = [name for name in rivals if name in (case.rivals or ())] or rivals
    return Row(
        id=case.id,
        shape=case.shape,
        ours=ours,
        accurate=ours.error < contest.error_bound,
        peers=peers,
        refusals=refusals,
        ratios={name: peer.microseconds / ours.microseconds for name, peer in peers.items()},
        best_rival=min(rivals, key=lambda name: peers[name].microseconds, default=None),
        target=case.target if card.has_targets() else None,
        tflops=contest.flops / ours.microseconds / 1e6,
        gigabytes_per_second=contest.least_bytes / ours.microseconds / 1e3,
        share_of_limit=limits.least_microseconds(contest.flops, contest.least_bytes) / ours.microseconds,
        host_microseconds=host_time,
        scratch_bytes=scratch,
    )


def select(ids: Sequence[str], shared_kernels: bool = False) -> list[Case]:
    """With `shared_kernels`, every row is timed on those; one whose target is not for them then has none."""
    groups = {"SWEEP": SWEEP, "SHARED": SHARED, "GRADIENTS": gradients.CASES}
    known = {case.id: [case] for case in (*CASES, *SWEEP)} | groups
    if unknown := [name for name in ids if name.upper() not in known]:
        choices = ", ".join(case.id for case in CASES)
        raise ValueError(
            f"there is no benchmark {', '.join(unknown)}; choose from {choices}, "
            "gradients, shared, sweep or its rows"
        )
    cases = [case for name in ids for case in known[name.upper()]] or CASES
    return [
        replace(case, shared=True, target=None) if shared_kernels and not case.shared else case
        for case in cases
    ]


def run_suite(name: str, memory_gib: float | None = None) -> bool:
    """Returns False if the patched models disagreed with the stock ones, or if memory grew."""
    with card.prepared(memory_gib) as memory_bytes:
        if name == "host":
            host.run()
            return True
        if name == "soak":
            print(result := soak.run())
            return result.flat
        if name == "training":
            from . import training  # only this one needs peft

            Console().print(training.table(steps := training.run()))
            return all(step.agrees for step in steps)
        from . import models  # which needs transformers

        rows = models.run(memory_bytes=memory_bytes)
    Console().print(models.table(rows))
    return all(row.agrees for row in rows)


def run(
    cases: Sequence[Case],
    json_path: Path | None = None,
    replays: int = 25,
    chart_path: Path | None = None,
    memory_gib: float | None = None,
) -> bool:
    """Returns whether all of our results were accurate."""
    rows, too_large = [], []
    with card.prepared(memory_gib) as memory_bytes:
        limits = measure_limits(replays)
        for case in track(cases, "Timing", console=Console(stderr=True)):
            gc.collect()  # the last row's graphs hold their memory
            torch.cuda.empty_cache()
            try:
                rows.append(measure(case, replays, limits))
            except torch.OutOfMemoryError:
                too_large.append(case.id)
    gpu = torch.cuda.get_device_name()
    title = f"{gpu}, torch {torch.__version__}"
    rates = f"{limits.tflops:.0f} TFLOP/s and {limits.gigabytes_per_second:.0f} GB/s"
    Console().print(table(rows, f"{title}; limits {rates}"))
    if too_large:
        print(f"Left out, for want of room in {memory_bytes / 2**30:.1f} GiB: {', '.join(too_large)}")
    if json_path:
        report = {
            "gpu": gpu,
            "torch": torch.__version__,
            "replays": replays,
            "limits": asdict(limits),
            "rows": [asdict(row) for row in rows],
            "too_large": too_large,
        }
        json_path.write_text(json.dumps(report, indent=1) + "\n")
    if chart_path:
        draw_chart(rows, title, chart_path)
    return all(row.accurate for row in rows)
