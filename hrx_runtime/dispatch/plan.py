"""A plan: the launches that a call comes to, and why. Matchers build one; `hrx.explain` shows it."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from .. import _native
from .errors import UnsupportedError
from .operand import HOST, VECTOR_BYTES, Device, Operand, ceil_div, packed_stride_bytes
from .strides import ELEMENTS, Access, stride_fault
from .targets import Instance, Target, instances

RUN_ELEMENTS = 8
"""Kernels move the last axis in runs of this many elements."""
MAX_THREADS = 2**32 - 1
"""HIP's limit for one launch."""
UPLOAD_BYTES = _native.layouts()["UploadParams"][1]["source"][1]


class Inline(NamedTuple):
    """Elements of a host array that travel inside a launch's arguments."""

    slot: int
    first_element: int
    elements: int


class PerToken(int):
    """A grid or a field that is a multiple of the token total, and must be that of each call's own."""


FieldValue = Operand | Inline | int | float | None


@dataclass(frozen=True)
class Step:
    kernel: Instance
    groups: int
    layout: str
    """The name of the kernel's argument struct."""
    fields: Mapping[str, FieldValue]
    launcher: Callable[[int, Sequence[int]], None] | None = None
    """For a user's kernel: launches it on a stream, given the address of each of `fields`."""


@dataclass(frozen=True)
class Buffer:
    operand: Operand
    workspace_offset_bytes: int | None
    """None for a result, which is an array of its own."""


@dataclass(frozen=True)
class ContentCheck:
    """`check(shapes, *values)` raises ValueError for bad values.

    It gets each call's own shapes, by argument name, because one plan serves many lengths.
    """

    operands: tuple[Operand, ...]
    check: Callable[..., None]


@dataclass(repr=False)
class Plan:
    operation: str
    target: Target
    device: Device
    argument_count: int
    steps: list[Step] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)
    """Kernel to the reason why it did not take the call."""
    densified: dict[str, str] = field(default_factory=dict)
    """Argument to the reason why it is copied."""
    workspace_bytes: int = 0
    buffers: list[Buffer] = field(default_factory=list)
    results: list[Operand] = field(default_factory=list)
    written: list[Operand] = field(default_factory=list)
    in_place: list[tuple[Operand, Operand]] = field(default_factory=list)
    """(written, read) pairs that may be the very same view."""
    content_checks: list[ContentCheck] = field(default_factory=list)
    any_length: bool = True
    """Whether the plan holds for every length of the growing axes up to the next power of two."""
    any_total: bool = True
    """Whether it holds for fewer tokens too: its counts are upper bounds, or `PerToken`."""
    token_axes: Mapping[str, int] = field(default_factory=dict)
    """The operation's, if the plan was made for a bucket of token totals."""
    most_tokens: int = 0
    """In that bucket."""
    matcher: str = ""
    """The name of the one that took the call."""
    workspace_in_use_bytes: int = 0
    _copy_backs: list[tuple[Operand, Operand]] = field(default_factory=list)

    @property
    def kernels(self) -> list[str]:
        """Kernel names, in launch order."""
        return [step.kernel.name for step in self.steps]

    def __repr__(self) -> str:
        lines = [f"{self.operation} on {self.target.architecture}"]
        lines += [
            f"  launch     {step.kernel.name}: {step.groups} x {step.kernel.threads} threads"
            for step in self.steps
        ] or ["  launch     nothing: the result is empty"]
        lines += [f"  densified  {name}: {reason}" for name, reason in self.densified.items()]
        if self.most_tokens:
            lines.append(f"  tokens     up to {self.most_tokens}")
        if self.workspace_bytes:
            lines.append(f"  workspace  {self.workspace_bytes} bytes")
        lines += [f"  declined   {name}: {reason}" for name, reason in self.declined.items()]
        return "\n".join(lines)

    def fork(self) -> Self:
        """A copy for one matcher to go on with."""
        forked = copy.copy(self)
        vars(forked).update(
            {key: copy.copy(v) for key, v in vars(self).items() if isinstance(v, list | dict)}
        )
        return forked

    def instance(self, name: str) -> Instance:
        return instances(self.target.family)[name]

    def launch(self, kernel: Instance, groups: int, layout: str, /, **fields: FieldValue) -> None:
        if groups * kernel.threads > MAX_THREADS:
            raise UnsupportedError(
                f"{kernel.name} would need {groups * kernel.threads} threads, and a launch is limited to "
                f"{MAX_THREADS}; split the batch"
            )
        if groups:
            self.steps.append(Step(kernel, groups, layout, fields))

    def launch_over_runs(self, name: str, rows: Operand, layout: str, /, **fields: FieldValue) -> None:
        """Launches a kernel that gives a thread to each run of `rows`."""
        kernel = self.instance(name)
        channels = rows.shape[-1] if rows.shape else 1
        runs = rows.size and rows.size // channels * ceil_div(channels, RUN_ELEMENTS)
        self.launch(kernel, ceil_div(runs, kernel.threads), layout, **fields)

    def result(self, name: str, dtype: str, shape: tuple[int, ...], given: Operand | None = None) -> Operand:
        """The call's next result: the caller's own array, if one was given, or else a new one."""
        if given:
            self.declare_written(given)
        self.results.append(given or self._buffer(name, dtype, shape, None))
        return self.results[-1]

    def declare_written(self, operand: Operand) -> None:
        if not operand.writable:
            raise ValueError(f"{operand.name} is read-only; a writable array is wanted")
        self.written.append(operand)

    def temporary(self, name: str, dtype: str, shape: tuple[int, ...]) -> Operand:
        operand = self._buffer(name, dtype, shape, self.workspace_in_use_bytes)
        self.workspace_in_use_bytes += (
            ceil_div(operand.size * operand.element_bytes, VECTOR_BYTES) * VECTOR_BYTES
        )
        self.workspace_bytes = max(self.workspace_bytes, self.workspace_in_use_bytes)
        return operand

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """Temporaries made inside are for the launches made inside; later ones reuse their memory."""
        in_use_bytes = self.workspace_in_use_bytes
        yield
        self.workspace_in_use_bytes = in_use_bytes

    def read(self, operand: Operand, access: Access = ELEMENTS) -> Operand:
        """The operand as a kernel can read it: itself, or a copy that is made first."""
        if operand.device != self.device:
            return self._upload(operand)
        dense = self._stand_in(operand, access)
        if dense is not operand:
            self.copy(operand, dense)
        return dense

    def read_flat_as(self, operand: Operand, shape: tuple[int, ...]) -> Operand:
        """Reads an operand that has this shape, or else is a vector of as many elements."""
        if operand.shape == shape:
            return self.read(operand)
        if len(shape) == 2 and 1 in shape:
            return self.read(operand).with_new_axis(shape.index(1))
        source = self.read(operand)
        # A launch's fields cannot split an axis, so the packed copy gets a second slot.
        shaped = self._buffer(operand.name, operand.dtype, shape, self.workspace_bytes)
        self.copy(source, self.temporary(operand.name, operand.dtype, operand.shape))
        return shaped

    def read_optional(self, operand: Operand | None, access: Access = ELEMENTS) -> Operand | None:
        return operand and self.read(operand, access)

    def write(self, operand: Operand, access: Access = ELEMENTS, *, keep: bool = False) -> Operand:
        """The operand as a kernel can write it. With `keep`, a stand-in starts with its contents."""
        dense = self.read(operand, access) if keep else self._stand_in(operand, access)
        if dense is not operand:
            self._copy_backs.append((dense, operand))
        return dense

    def finish(self) -> None:
        while self._copy_backs:
            self.copy(*self._copy_backs.pop())

    def copy(self, source: Operand, destination: Operand) -> None:
        offsets = [source.element_bytes]
        for side in (source, destination):
            offsets += [side.alignment_bytes, *side.stride_bytes]
        self.launch_over_runs(
            "copy",
            destination,
            "CopyParams",
            source=source,
            destination=destination,
            element_bytes=source.element_bytes,
            word_bytes=math.gcd(*offsets),
        )

    def check_contents(self, check: Callable[..., None], *operands: Operand) -> None:
        self.content_checks.append(ContentCheck(operands, check))

    def _buffer(self, name: str, dtype: str, shape: tuple[int, ...], offset_bytes: int | None) -> Operand:
        slot = self.argument_count + len(self.buffers)
        operand = Operand(name, slot, dtype, shape, packed_stride_bytes(shape, dtype), device=self.device)
        self.buffers.append(Buffer(operand, offset_bytes))
        return operand

    def _stand_in(self, operand: Operand, access: Access) -> Operand:
        fault = stride_fault(operand, access)
        if fault is None:
            return operand
        self.densified[operand.name] = fault
        self.any_length = False
        return self.temporary(operand.name, operand.dtype, operand.shape)

    def _upload(self, operand: Operand) -> Operand:
        assert operand.device == HOST
        uploaded = self.temporary(operand.name, operand.dtype, operand.shape)
        per_launch = UPLOAD_BYTES // operand.element_bytes
        for first in range(0, operand.size, per_launch):
            elements = min(per_launch, operand.size - first)
            self.launch(
                self.instance("upload"),
                1,
                "UploadParams",
                destination=replace(uploaded, slot_axes=(0,)),  # only its address counts
                first_byte=first * operand.element_bytes,
                byte_count=elements * operand.element_bytes,
                source=Inline(operand.slot, first, elements),
            )
        return uploaded
