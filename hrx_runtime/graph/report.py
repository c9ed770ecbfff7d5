"""What became of a graph: its census, its table and its picture."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields
from xml.etree.ElementTree import Element, SubElement, tostring

from ..dispatch.operand import Device
from .nodes import Call, Node
from .order import Order


@dataclass(frozen=True)
class Row:
    """One node of a plan."""

    numbers: tuple[int, ...]
    """The recorded nodes that it covers, counted from 0."""
    operation: str
    foreign: bool
    off_device: bool
    kernels: tuple[str, ...]
    fusions: tuple[str, ...]
    not_fused: dict[str, str]
    densified: dict[str, str]
    declined: dict[str, str]
    sources: tuple[int, ...]
    """The rows whose results it reads."""

    @property
    def label(self) -> str:
        return "+".join(map(str, self.numbers)) or "torch"

    @property
    def runs_as(self) -> str:
        work = "foreign" if self.foreign else ", ".join(self.kernels) or "nothing"
        return work + " (off the device)" * self.off_device


@dataclass(frozen=True)
class Census:
    nodes: int
    launches: int
    fusions: int
    densified: int
    off_device: int
    splits: int
    """How often foreign nodes, or nodes off the device, come between two launches."""

    def __str__(self) -> str:
        return ", ".join(
            f"{field.name.replace('_', ' ')} {getattr(self, field.name)}" for field in fields(self)
        )


def rows_of(order: Order, device: Device) -> list[Row]:
    sources: dict[Node, list[int]] = {node: [] for node in order.nodes}
    for index, node in enumerate(order.nodes):
        for consumer in order.consumers(node):
            sources[consumer].append(index)

    def row(node: Node) -> Row:
        call = node if isinstance(node, Call) else None
        return Row(
            numbers=node.numbers,
            operation=node.name,
            foreign=not call,
            off_device=node.device not in (None, device),
            kernels=tuple(call.plan.kernels) if call else (),
            fusions=call.fusions if call else (),
            not_fused=call.not_fused if call else {},
            densified=call.plan.densified if call else {},
            declined=call.plan.declined if call else {},
            sources=tuple(sources[node]),
        )

    return list(map(row, order.nodes))


def census_of(rows: Sequence[Row]) -> Census:
    native = [not (row.foreign or row.off_device) for row in rows if row.foreign or row.kernels]
    return Census(
        nodes=sum(len(row.numbers) for row in rows),
        launches=sum(len(row.kernels) for row in rows),
        fusions=sum(len(row.fusions) for row in rows),
        densified=sum(len(row.densified) for row in rows),
        off_device=sum(len(row.numbers) for row in rows if row.off_device),
        splits=max(sum(launches for launches, _ in itertools.groupby(native)) - 1, 0),
    )


def table(rows: Sequence[Row]) -> str:
    lines = [("node", "operation", "runs as")]
    for row in rows:
        notes = [f"with {', '.join(row.fusions)}"] if row.fusions else []
        notes += [f"densified {name}: {reason}" for name, reason in row.densified.items()]
        notes += [f"no {name}: {reason}" for name, reason in row.not_fused.items()]
        lines += [(row.label, row.operation, row.runs_as), *(("", "", f"  {note}") for note in notes)]
    label_width, name_width = (max(len(line[column]) for line in lines) for column in (0, 1))
    return "\n".join(f"{label:{label_width}}  {name:{name_width}}  {work}" for label, name, work in lines)


def picture(rows: Sequence[Row]) -> str:
    """SVG: a box for each node, top to bottom in running order, and an arc for each value that is passed."""
    pitch, height, margin, letter = 54, 42, 10, 7.3  # pixels
    texts = [
        (
            f"{row.label}  {' '.join((row.operation, *(f.replace('fuse_', '+ ') for f in row.fusions)))}",
            row.runs_as,
        )
        for row in rows
    ]
    width = round(letter * max((len(text) for pair in texts for text in pair), default=0)) + 2 * margin
    arcs = [
        (source, index, 14 * (index - source) ** 0.5 + 8)
        for index, row in enumerate(rows)
        for source in row.sources
    ]
    size = {
        "width": width + 3 * margin + max((2 * bow for *_, bow in arcs), default=0),
        "height": pitch * len(rows) + margin,
    }

    def add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
        child = SubElement(
            parent, tag, {key.replace("_", "-"): str(value) for key, value in attributes.items()}
        )
        child.text = text
        return child

    svg = Element(
        "svg", {key: str(round(value)) for key, value in size.items()}, xmlns="http://www.w3.org/2000/svg"
    )
    add(svg, "rect", width="100%", height="100%", fill="white")
    for index, (row, (title, work)) in enumerate(zip(rows, texts, strict=True)):
        top = margin + index * pitch
        fill = (
            "#f9d5d0"
            if row.off_device
            else "#e6e6e6"
            if row.foreign
            else "#cfebd4"
            if row.fusions
            else "#d6e4f7"
        )
        box = add(svg, "g", font_family="monospace", font_size=12)
        add(box, "rect", x=margin, y=top, width=width, height=height, rx=6, fill=fill, stroke="#555")
        add(box, "text", title, x=2 * margin, y=top + 17, font_weight="bold")
        add(box, "text", work, x=2 * margin, y=top + 33)
    right = margin + width
    for source, index, bow in arcs:
        start, end = margin + source * pitch + height - 12, margin + index * pitch + 12
        curve = f"M{right},{start} C{right + 2 * bow:.0f},{start} {right + 2 * bow:.0f},{end} {right},{end}"
        add(svg, "path", d=f"{curve} l7,-4 m-7,4 l7,4", fill="none", stroke="#555")
    return tostring(svg, encoding="unicode")
