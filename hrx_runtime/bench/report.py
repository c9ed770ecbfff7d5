"""Benchmark results as a table and as a chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.table import Table

WINNING_COLOUR, LOSING_COLOUR = "#2a7f62", "#c8553d"
NEAR_ENOUGH = 0.97
"""Of a target, as ratios move by that much from run to run."""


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
    target: float | None
    """None on any card but the one that it was set for."""
    tflops: float
    gigabytes_per_second: float
    share_of_limit: float
    """Of the card's measured product or copy rate, whichever binds."""
    host_microseconds: float
    scratch_bytes: int

    @property
    def ratio(self) -> float | None:
        return self.ratios[self.best_rival] if self.best_rival else None


def table(rows: Sequence[Row], title: str) -> Table:
    shown = Table(
        "id", "shape", title=title, caption="A ratio is the peer's time over ours: above 1, we are faster."
    )
    for heading in (
        "µs",
        "TFLOP/s",
        "GB/s",
        "of limit",
        "host µs",
        "peers: µs (ratio)",
        "best rival" + " / target" * any(row.target for row in rows),
        "error",
    ):
        shown.add_column(heading, justify="right")
    for row in rows:
        peers = [
            f"{name} {peer.microseconds:.1f} ({row.ratios[name]:.2f})" for name, peer in row.peers.items()
        ]
        peers += [f"{name} refuses" for name in row.refusals]
        verdict = f"{row.ratio:.2f}" if row.ratio else "no rival"
        if row.ratio and row.target:
            verdict += f" / {row.target:.2f} " + (
                "[green]met" if row.ratio >= NEAR_ENOUGH * row.target else "[yellow]missed"
            )
        shown.add_row(
            row.id,
            row.shape,
            f"{row.ours.microseconds:.1f}",
            f"{row.tflops:.0f}",
            f"{row.gigabytes_per_second:.0f}",
            f"{row.share_of_limit:.0%}",
            f"{row.host_microseconds:.1f}",
            "\n".join(peers),
            verdict,
            f"{row.ours.error:.1e}" + ("" if row.accurate else " [red]WRONG"),
        )
    return shown


def draw_chart(rows: Sequence[Row], title: str, path: Path) -> None:
    """A bar for each row that has a rival. The format follows the file's suffix."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rated = [(row, row.ratio) for row in rows if row.ratio]
    labels = [f"{row.id}  {row.shape}" for row, _ in rated]
    figure = Figure(figsize=(9, 1.4 + 0.3 * len(rated)), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        labels,
        [ratio for _, ratio in rated],
        color=[WINNING_COLOUR if ratio >= 1 else LOSING_COLOUR for _, ratio in rated],
    )
    if any(targets := [row.target for row, _ in rated]):
        axes.scatter(targets, labels, marker="|", s=160, color="black", label="target")
        axes.legend(loc="upper right")
    for label, (row, ratio) in zip(labels, rated, strict=True):
        axes.text(
            max(ratio, row.target or 0) + 0.03, label, f"{ratio:.2f} of {row.best_rival}", va="center", size=8
        )
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.margins(x=0.25, y=0.01)
    axes.invert_yaxis()
    axes.set(title=title, xlabel="the best peer's time over ours; red bars lose")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
