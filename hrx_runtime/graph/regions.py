"""The bytes that an array covers. A graph knows its arrays by these alone, never by object or parent."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from .. import _native
from ..dispatch.frameworks import Array, export_capsule, has_dlpack
from ..dispatch.operand import Device, Platform


@dataclass(frozen=True)
class Region:
    device: Device
    address: int
    dtype: str
    element_bytes: int
    shape: tuple[int, ...]
    stride_bytes: tuple[int, ...]
    writable: bool
    framework: str
    array: Array = field(default=None, compare=False, repr=False)
    owner: object = field(default=None, compare=False, repr=False)
    anchor: _native.Anchor | None = field(default=None, compare=False, repr=False)
    """With `owner`, it keeps the memory alive."""
    constant: bool = False
    """It was made from a list, so nothing can change it."""

    @classmethod
    def of(cls, array: Array, described: _native.Operand) -> Self:
        return cls(
            Device(Platform(described.device[0]), described.device[1]),
            described.address,
            described.dtype,
            described.element_bytes,
            described.shape,
            described.stride_bytes,
            described.writable,
            described.framework,
            array,
            described,
            _native.Anchor(array),
        )

    @cached_property
    def native(self) -> _native.Operand:
        return _native.Operand(
            self.address,
            self.device,
            self.dtype,
            self.element_bytes,
            self.shape,
            self.stride_bytes,
            self.writable,
        )

    @cached_property
    def span(self) -> range:
        """The addresses from its lowest byte to its highest."""
        if 0 in self.shape:
            return range(0)
        reaches = [
            (extent - 1) * stride for extent, stride in zip(self.shape, self.stride_bytes, strict=True)
        ]
        return range(
            self.address + sum(reach for reach in reaches if reach < 0),
            self.address + sum(reach for reach in reaches if reach > 0) + self.element_bytes,
        )

    def overlaps(self, other: Self) -> bool:
        near = self.span.start < other.span.stop and other.span.start < self.span.stop
        return near and self.native.overlaps(other.native)

    def same_as(self, other: Self) -> bool:
        return (self.device, self.dtype) == (other.device, other.dtype) and self.native.same_as(other.native)

    def contains(self, inner: Self) -> bool:
        """Whether `inner` can be shown to be a view of this. Slices, transposes and reshapes can."""
        if inner.device != self.device or inner.span.start not in self.span:
            return False
        # Bytes are counted in a mixed radix, with a digit for each axis that leaves a gap.
        levels = [[1, self.element_bytes]]
        for stride, extent in self._moving_axes():
            if stride == math.prod(levels[-1]):
                levels[-1][1] *= extent
            else:
                levels.append([stride, extent])
        moves = [(inner.span.start - self.span.start, 2), (1, inner.element_bytes), *inner._moving_axes()]
        for level_stride, level_extent in reversed(levels):
            if sum(stride // level_stride * (extent - 1) for stride, extent in moves) >= level_extent:
                return self.same_as(inner)
            moves = [(stride % level_stride, extent) for stride, extent in moves]
        return True

    def reshaped(self, shape: tuple[int, ...]) -> Self | None:
        """The same elements in the same order, if strides can say so."""
        layout = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), self.shape, self.stride_bytes)
        try:
            return replace(self, shape=shape, stride_bytes=layout.reshape(shape, copy=False).strides)
        except ValueError:
            return None

    def moved(self, offset_bytes: int) -> Self:
        return replace(self, address=self.address + offset_bytes, array=None, owner=None, anchor=None)

    def _moving_axes(self) -> list[tuple[int, int]]:
        """(stride in bytes, extent), smallest stride first, as seen from the lowest byte."""
        axes = zip(map(abs, self.stride_bytes), self.shape, strict=True)
        return sorted((stride, extent) for stride, extent in axes if stride and extent > 1)


def describe(name: str, array: Array) -> _native.Operand:
    described = _native.describe(array, name)
    if described.framework != "absent":
        return described
    if not has_dlpack(array):
        raise TypeError(f"{name} is a {type(array).__name__}; a NumPy, torch, CuPy or DLPack array is wanted")
    return _native.describe(export_capsule(array, array), name)


def region_of(name: str, array: Array) -> Region:
    return Region.of(array, describe(name, array))
