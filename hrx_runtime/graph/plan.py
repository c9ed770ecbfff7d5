"""A compiled graph."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from ..dispatch import switches
from ..dispatch.frameworks import Array
from ..dispatch.targets import target_of
from . import report
from .anchors import Held
from .fusions import fuse
from .lowering import Lowering
from .order import Order
from .refusals import check_owners, check_recording
from .regions import Region


class GraphPlan:
    """What `Graph.compile` returns. It prints as a table. docs/graphs.md has the full reference."""

    def __init__(self, order: Order, inputs: Mapping[str, Region], held: Sequence[Held]) -> None:
        check_recording(order)
        fuse(order)
        check_owners(order)
        lowering = Lowering(order, inputs, held)
        self._replay, self._owners, self._device = lowering.replay, lowering.owners, lowering.device
        self.nodes = report.rows_of(order, lowering.device)
        """In running order, each with its kernels, its fusions and the reasons for what was not done."""
        self.census = report.census_of(self.nodes)
        self.workspace_bytes = lowering.workspace_bytes
        self.launches = lowering.launches
        """Of the built-in kernels, for `hrx.raw_kernel`."""
        switches.log(self)

    @property
    def kernels(self) -> list[str]:
        """Kernel names, in launch order."""
        return [kernel for node in self.nodes for kernel in node.kernels]

    def run(self, /, **inputs: Array) -> None:
        """Runs the step on the current stream. Each keyword replaces that input, for this run alone."""
        self._replay.run(inputs)

    def save_picture(self, path: str | PathLike[str]) -> None:
        """Writes the nodes, and the values that pass between them, as SVG."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"path is {str(path)!r}; a name that ends in .svg is wanted")
        Path(path).write_text(report.picture(self.nodes), encoding="utf-8")

    def __repr__(self) -> str:
        title = f"graph on {target_of(self._device).architecture}"
        return f"{title}: {self.census}, workspace {self.workspace_bytes} bytes\n{report.table(self.nodes)}"
