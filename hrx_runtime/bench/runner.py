"""Runs benchmark cases and reports them as a table and as JSON."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

from . import attention, caches, delta
from .case import Case, Contender
from .timing import device_microseconds, host_microseconds, scratch_bytes

CASES: list[Case] = [*attention.CASES, *caches.CASES, *delta.CASES]


@dataclass(frozen=True)
class Timing:
    microseconds: float
    error: float


@dataclass(frozen=True)
class Row:
    id: str
    shape: str
    ours: Timing
    accurate: bool
    peers: dict[str, Timing]
    refusals: dict[str, str]
    ratios: dict[str, float]
    """Each peer's time over ours."""
    best_rival: str | None
    target: float
    tflops: float
    gigabytes_per_second: float
    host_microseconds: float
    scratch_bytes: int


def _time(contender: Contender, replays: int) -> Timing:
    microseconds, result = device_microseconds(contender.call, replays)
    return Timing(microseconds, contender.error(result))


def measure(case: Case, replays: int) -> Row:
    torch.manual_seed(0)
    contest = case.prepare()
    ours = _time(contest.ours, replays)
    peers, refusals = {}, {}
    for name, peer in contest.peers.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                peers[name] = _time(peer, replays)
        except (RuntimeError, ImportError) as refusal:
            refusals[name] = str(refusal).partition("\n")[0]
    rivals = [name for name in peers if contest.peers[name].rival]
    return Row(
        id=case.id,
        shape=case.shape,
        ours=ours,
        accurate=ours.error < contest.error_bound,
        peers=peers,
        refusals=refusals,
        ratios={name: peer.microseconds / ours.microseconds for name, peer in peers.items()},
        best_rival=min(rivals, key=lambda name: peers[name].microseconds, default=None),
        target=case.target,
        tflops=contest.flops / ours.microseconds / 1e6,
        gigabytes_per_second=contest.least_bytes / ours.microseconds / 1e3,
        host_microseconds=host_microseconds(contest.ours.call),
        scratch_bytes=scratch_bytes(contest.ours.call),
    )


def table(rows: Sequence[Row], title: str) -> Table:
    shown = Table(
        "id", "shape", title=title, caption="A ratio is the peer's time over ours: above 1, we are faster."
    )
    for heading in ("µs", "TFLOP/s", "GB/s", "host µs", "peers: µs (ratio)", "best rival / target", "error"):
        shown.add_column(heading, justify="right")
    for row in rows:
        peers = [
            f"{name} {peer.microseconds:.1f} ({row.ratios[name]:.2f})" for name, peer in row.peers.items()
        ]
        peers += [f"{name} refuses" for name in row.refusals]
        verdict = "no rival"
        if row.best_rival:
            ratio = row.ratios[row.best_rival]
            verdict = f"{ratio:.2f} / {row.target:.2f} " + (
                "[green]met" if ratio >= row.target else "[yellow]missed"
            )
        shown.add_row(
            row.id,
            row.shape,
            f"{row.ours.microseconds:.1f}",
            f"{row.tflops:.0f}",
            f"{row.gigabytes_per_second:.0f}",
            f"{row.host_microseconds:.1f}",
            "\n".join(peers),
            verdict,
            f"{row.ours.error:.1e}" + ("" if row.accurate else " [red]WRONG"),
        )
    return shown


def select(ids: Sequence[str]) -> list[Case]:
    known = {case.id: case for case in CASES}
    if unknown := [name for name in ids if name.upper() not in known]:
        raise ValueError(f"there is no benchmark {', '.join(unknown)}; choose from {', '.join(known)}")
    return [known[name.upper()] for name in ids] or CASES


def run(cases: Sequence[Case], json_path: Path | None = None, replays: int = 25) -> bool:
    """Returns whether all of our results were accurate."""
    if not torch.cuda.is_available():
        raise ValueError(
            "the benchmark needs a GPU and a ROCm or CUDA build of torch; torch sees no GPU here"
        )
    with torch.no_grad():
        rows = [measure(case, replays) for case in track(cases, "Timing", console=Console(stderr=True))]
    gpu = torch.cuda.get_device_name()
    Console().print(table(rows, f"{gpu}, torch {torch.__version__}"))
    if json_path:
        report = {
            "gpu": gpu,
            "torch": torch.__version__,
            "replays": replays,
            "rows": [asdict(row) for row in rows],
        }
        json_path.write_text(json.dumps(report, indent=1) + "\n")
    return all(row.accurate for row in rows)
