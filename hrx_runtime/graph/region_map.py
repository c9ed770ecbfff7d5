"""Finds the regions that overlap another, without looking at those that lie elsewhere."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from ..dispatch.operand import Device
from .regions import Region

Value = TypeVar("Value")


class _Stretch(NamedTuple, Generic[Value]):
    start: int
    stop: int
    values: dict[Region, Value]


class RegionMap(Generic[Value]):
    def __init__(self) -> None:
        self._stretches: dict[Device, list[_Stretch[Value]]] = defaultdict(list)
        """Disjoint, by address."""

    def add(self, regions: Iterable[Region], value: Value) -> None:
        for region in regions:
            if not region.span:
                continue
            stretches, near = self._near(region)
            joined = [*stretches[near], _Stretch(region.span.start, region.span.stop, {region: value})]
            *others, largest = sorted(joined, key=lambda stretch: len(stretch.values))
            for other in others:
                largest.values.update(other.values)
            start, stop = min(s.start for s in joined), max(s.stop for s in joined)
            stretches[near] = [_Stretch(start, stop, largest.values)]

    def find(self, regions: Iterable[Region]) -> Value | None:
        """The value of some region that shares a byte with one of these."""
        for region in regions:
            stretches, near = self._near(region)
            for stretch in stretches[near]:
                for known in reversed(stretch.values):
                    if known.overlaps(region):
                        return stretch.values[known]
        return None

    def _near(self, region: Region) -> tuple[list[_Stretch[Value]], slice]:
        stretches = self._stretches[region.device]
        first = bisect_right(stretches, region.span.start, key=lambda stretch: stretch.stop)
        return stretches, slice(first, bisect_left(stretches, region.span.stop, key=lambda s: s.start))
