"""What a graph records: calls of the library's operations, and the user's own callables."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from .. import _native
from ..dispatch.lowering import alias_rule
from ..dispatch.operand import Device
from ..dispatch.plan import Plan
from ..dispatch.registry import Operation
from .regions import Region


@dataclass(eq=False)
class Node:
    name: str
    numbers: tuple[int, ...]
    """Its place in the recording; for a fused node, that of each call that it covers."""
    site: str
    """The file and line that recorded it."""
    arrays: Mapping[str, Region]
    """Arguments and results, by name."""
    written: frozenset[str]
    updated: frozenset[str]
    """Those of `written` whose old contents matter."""

    def __str__(self) -> str:
        return f"node {self.label} ({self.name})"

    def naming(self, array: str) -> str:
        return f"{array} of {self} at {self.site}"

    @property
    def label(self) -> str:
        return "+".join(map(str, self.numbers)) or "torch"

    @property
    def device(self) -> Device | None:
        """Where its results lie."""
        return next((region.device for region in (*self.writes, *self.reads)), None)

    @cached_property
    def reads(self) -> list[Region]:
        return [r for name, r in self.arrays.items() if name in self.updated or name not in self.written]

    @cached_property
    def writes(self) -> list[Region]:
        return [region for name, region in self.arrays.items() if name in self.written]

    def reads_from(self, region: Region) -> bool:
        return any(map(region.overlaps, self.reads))

    def writes_to(self, region: Region) -> bool:
        return any(map(region.overlaps, self.writes))

    def overwrites(self, region: Region) -> bool:
        return any(self.arrays[name].contains(region) for name in self.written - self.updated)

    def conflicts_with(self, other: "Node") -> bool:
        """Whether the two must keep their order. Callables always do: they may have other effects."""
        return (
            (isinstance(self, Foreign) and isinstance(other, Foreign))
            or any(other.reads_from(region) or other.writes_to(region) for region in self.writes)
            or any(map(other.writes_to, self.reads))
        )


@dataclass(eq=False)
class Foreign(Node):
    function: Callable[..., object]


@dataclass(eq=False)
class TorchStep(Foreign):
    """An operation that torch ran during the recording. It has no number."""

    fills: bool
    """It does not read what it changes in place."""
    decides: bool
    """Python got a value or a shape from it that depends on contents."""
    opaque: bool
    """Some of its tensors are of a kind that has no region."""
    source: str = "its arguments"
    """The recorded array on which it depends, if there is one."""

    def __str__(self) -> str:
        return f"torch's {self.name}"

    @property
    def results(self) -> list[Region]:
        return [self.arrays[name] for name in self.written - self.updated]


class Call(Node):
    """Making one validates it. `arrays` holds its results too."""

    def __init__(
        self,
        operation: Operation[Any],
        arrays: Mapping[str, Region],
        options: Mapping[str, Any],
        numbers: tuple[int, ...],
        site: str,
    ) -> None:
        self.operation, self.options = operation, options
        self.fusions: tuple[str, ...] = ()
        self.not_fused: dict[str, str] = {}
        """Fusion to the reason why it passed this call over."""
        self._described = [
            arrays[name].native if name in arrays else _native.describe(None, name)
            for name in operation.names
        ]
        self._request = operation.operands(self._described), tuple(options[n] for n in operation.option_names)
        self._start, _ = operation.validated(*self._request)
        written = frozenset(operand.name for operand in (*self._start.written, *self._start.results))
        updated = written & {parameter.name for parameter in operation.parameters if parameter.updated}
        super().__init__(operation.name, numbers, site, arrays, written, updated)

    @cached_property
    def plan(self) -> Plan:
        """What the matchers make of the call. Raises UnsupportedError if none takes it."""
        return self.operation.plan(*self._request)

    def check_aliases(self) -> None:
        alias_rule(self._start, self.operation.names).check(self._described)


def call_site() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("hrx_runtime", "torch"):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "an unknown line"
