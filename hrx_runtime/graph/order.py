"""The nodes in the order in which they will run, and what byte ranges say of their dependences."""

import heapq
import itertools
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from ..dispatch.operand import Device
from .nodes import Node
from .regions import Region
from .storages import Storages

Extent = tuple[Device, range]
"""A region's device and span, which a fusion's reshaping keeps."""


class NotFusedError(Exception):
    """Carries the reason why a fusion leaves its nodes as they are."""


class Order:
    def __init__(self, nodes: Sequence[Node], storages: Storages) -> None:
        self.storages = storages
        self._places: dict[Node, int] = {}
        self._at: list[Node | None] = [None] * len(nodes)
        """A merge leaves holes, so that the other nodes keep their places."""
        self._users: dict[Extent, list[Node]] = defaultdict(list)
        self._writers: dict[Extent, list[Node]] = defaultdict(list)
        self._neighbours = _neighbours({region for node in nodes for region in node.arrays.values()})
        self._rearrange(0, len(nodes), nodes)

    @property
    def nodes(self) -> list[Node]:
        return list(filter(None, self._at))

    def before(self, node: Node, region: Region) -> Iterator[Node]:
        """The earlier nodes that may use a byte of `region`, the nearest first."""
        return self._walk(node, region, self._users, -1)

    def producers(self, node: Node, region: Region) -> Iterator[Node]:
        """The earlier nodes that write a byte of `region`, the nearest first."""
        return (
            earlier for earlier in self._walk(node, region, self._writers, -1) if earlier.writes_to(region)
        )

    def producer(self, node: Node, region: Region) -> Node | None:
        return next(self.producers(node, region), None)

    def readers(self, node: Node, region: Region, *, direct: bool = False) -> tuple[list[Node], bool]:
        """The later nodes that may read what `node` writes to `region`, and whether the caller can too.

        With `direct`, they end at the first that updates all of it.
        """
        readers = []
        for later in self._walk(node, region, self._users, 1):
            if later.reads_from(region):
                readers.append(later)
            if later.writes_to(region) and (
                later.overwrites(region) or (direct and any(w.contains(region) for w in later.writes))
            ):
                return readers, False
        return readers, not self.storages[region].temporary

    def consumers(self, node: Node) -> list[Node]:
        found = {reader for region in node.writes for reader in self.readers(node, region, direct=True)[0]}
        return sorted(found, key=lambda reader: reader.numbers)

    def move_to_front(self, moved: Collection[Node]) -> None:
        """`moved` must hold every earlier node that one of them conflicts with."""
        self._rearrange(0, len(self._at), sorted(self.nodes, key=lambda node: node not in moved))

    def merge(self, members: Sequence[Node], fused: Node) -> None:
        """Puts `fused` in place of `members`; the nodes between them go before it or after it."""
        places = sorted(self._places[member] for member in members)
        passed: list[Node] = []
        earlier: list[Node] = []
        later: list[Node] = []
        for node in filter(None, self._at[places[0] : places[-1] + 1]):
            if node not in members:
                (later if any(map(node.conflicts_with, (*passed, *later))) else earlier).append(node)
            elif between := next(filter(node.conflicts_with, later), None):
                raise NotFusedError(f"{between} must run between {passed[0]} and {node}")
            else:
                passed.append(node)
        self._rearrange(places[0], places[-1] + 1, [*earlier, fused, *later])

    def _rearrange(self, start: int, stop: int, nodes: Sequence[Node]) -> None:
        place_of = self._places.__getitem__
        for node in filter(None, reversed(self._at[start:stop])):
            for listed in self._lists_of(node):
                del listed[bisect_left(listed, place_of(node), key=place_of)]
        self._at[start:stop] = [*nodes, *[None] * (stop - start - len(nodes))]
        for place, node in enumerate(nodes, start):
            self._places[node] = place
            for listed in self._lists_of(node):
                insort(listed, node, key=place_of)

    def _lists_of(self, node: Node) -> Iterator[list[Node]]:
        for lists, regions in ((self._users, node.arrays.values()), (self._writers, node.writes)):
            yield from (lists[extent] for extent in {(region.device, region.span) for region in regions})

    def _walk(
        self, node: Node, region: Region, lists: Mapping[Extent, list[Node]], step: int
    ) -> Iterator[Node]:
        """Those of `lists` that lie near `region`, from `node` on, forwards or backwards."""
        place_of, walks = self._places.__getitem__, []
        for extent in self._neighbours[region.device, region.span]:
            listed = lists[extent]
            if step > 0:
                indices = range(bisect_right(listed, place_of(node), key=place_of), len(listed))
            else:
                indices = range(bisect_left(listed, place_of(node), key=place_of))[::-1]
            walks.append(map(listed.__getitem__, indices))
        return (found for found, _ in itertools.groupby(heapq.merge(*walks, key=place_of, reverse=step < 0)))


def _neighbours(regions: Iterable[Region]) -> dict[Extent, set[Extent]]:
    """For each extent, those with which it shares a byte."""
    found: dict[Extent, set[Extent]] = defaultdict(set)
    ranked = sorted(regions, key=lambda region: (region.device, region.span.start))
    starts = [(region.device, region.span.start) for region in ranked]
    for index, region in enumerate(ranked):
        own, overlaps = (region.device, region.span), region.native.overlaps
        for other in ranked[index : bisect_left(starts, (region.device, region.span.stop))]:
            if overlaps(other.native):
                found[own].add((other.device, other.span))
                found[other.device, other.span].add(own)
    return found
