"""The caller's arrays that a plan points into, named so that a refusal can say which one has moved."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .. import _native
from ..dispatch.frameworks import Array
from .nodes import Node
from .regions import Region

if TYPE_CHECKING:
    from .torch_watch import TorchWatch


class Held(NamedTuple):
    array: Array
    name: str
    region: Region
    """What the graph uses of it."""


def held_arrays(
    nodes: Sequence[Node],
    outputs: Mapping[str, Region],
    inputs: Mapping[str, Region],
    watch: TorchWatch | None,
) -> list[Held]:
    """Refuses one that has moved since it was recorded."""
    named = [(node.naming(name), region) for node in nodes for name, region in node.arrays.items()]
    named += [*outputs.items(), *((f"the input {name}", region) for name, region in inputs.items())]
    held = []
    for name, region, array, anchor in _with_sources(named, watch):
        if anchor and anchor.moved():
            raise ValueError(f"{name} has been moved or resized since; record the graph again")
        held.append(Held(array, name, region))
    return held


def _with_sources(
    named: Iterable[tuple[str, Region]], watch: TorchWatch | None
) -> Iterator[tuple[str, Region, Array, _native.Anchor | None]]:
    """A view that the block took keeps the old memory when its source gets other memory."""
    seen = set()
    for name, region in named:
        yield name, region, region.array, region.anchor
        if region.framework != "torch":
            continue
        storage = region.array.untyped_storage()
        if region.span.stop > storage.data_ptr() + storage.nbytes():
            raise ValueError(f"{name} reaches past its storage, which has {storage.nbytes()} bytes")
        if watch and storage not in seen:
            seen.add(storage)
            for source, anchor in watch.sources(storage):
                yield f"the tensor behind {name}", region, source, anchor
