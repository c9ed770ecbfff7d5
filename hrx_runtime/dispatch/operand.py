"""Descriptions of arrays. They hold no pointer, so planning is a pure function and needs no device."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Self

ELEMENT_BYTES = {
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "int32": 4,
    "int64": 8,
    "bool": 1,
    "uint8": 1,
    "float8_e4m3fn": 1,
}
VECTOR_BYTES = 16


class Platform(IntEnum):
    """The numbers are DLPack's device types."""

    CPU = 1
    CUDA = 2
    ROCM = 10


class Device(NamedTuple):
    platform: Platform
    ordinal: int

    def __str__(self) -> str:
        return "the host" if self == HOST else f"{self.platform.name.lower()}:{self.ordinal}"


HOST = Device(Platform.CPU, 0)


@dataclass(frozen=True)
class Operand:
    name: str
    slot: int
    """Which array of the plan this is: the call's arguments come first, then the plan's buffers."""
    dtype: str
    shape: tuple[int, ...]
    stride_bytes: tuple[int, ...]
    alignment_bytes: int = VECTOR_BYTES
    device: Device = HOST
    writable: bool = True
    starts_at: str | None = None
    """The argument that it may be a view of, if the two do start at one address."""
    slot_axes: tuple[int, ...] | None = None
    """For a rearranged view: the slot's axis behind each axis, or -1 for an added one."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def axes(self) -> tuple[int, ...]:
        return self.slot_axes or tuple(range(self.rank))

    def permuted(self, *order: int) -> Self:
        shape, stride_bytes, axes = (
            tuple(values[axis] for axis in order) for values in (self.shape, self.stride_bytes, self.axes)
        )
        return replace(self, shape=shape, stride_bytes=stride_bytes, slot_axes=axes)

    def with_new_axis(self, position: int) -> Self:
        def inserted(values: tuple[int, ...], value: int) -> tuple[int, ...]:
            return (*values[:position], value, *values[position:])

        return replace(
            self,
            shape=inserted(self.shape, 1),
            stride_bytes=inserted(self.stride_bytes, 0),
            slot_axes=inserted(self.axes, -1),
        )


def packed_stride_bytes(shape: tuple[int, ...], dtype: str) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * ELEMENT_BYTES[dtype] for axis in range(len(shape)))


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
