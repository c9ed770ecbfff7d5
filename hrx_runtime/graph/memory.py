"""Where a graph's arrays lie when it runs: in the workspace, in an input, or where they were recorded."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from .. import _native
from ..dispatch.frameworks import Array
from ..dispatch.operand import HOST, VECTOR_BYTES, Device
from .anchors import Held
from .arrays import array_at, poisoned
from .nodes import Call
from .order import Order
from .regions import Region, describe, region_of
from .workspace import Lifetime, place

Replacements = Mapping[str, Array]


class Memory:
    def __init__(self, order: Order, inputs: Mapping[str, Region], device: Device, library: str) -> None:
        self._nodes, self._storages, self._inputs = order.nodes, order.storages, inputs
        self._input_indices: dict[str | None, int] = {name: index for index, name in enumerate(inputs)}
        self._views: dict[Region, Array] = {}
        """Of the workspace, for callbacks."""
        self._addresses: dict[Hashable, int] = {}
        """Of each temporary storage, and of each call's own scratch."""
        self._workspaces = {
            where: self._allocate(where, name) for where, name in {device: library, HOST: "numpy"}.items()
        }
        self.workspace_bytes = sum(len(workspace.span) for workspace in self._workspaces.values())

    def slots(self, call: Call) -> tuple[list[_native.Operand], dict[int, int]]:
        """The slots of the call's plan, and for those that are views of an input, the input's index."""
        slots = [_native.describe(None, "")] * (call.plan.argument_count + len(call.plan.buffers))
        names = dict(enumerate(call.operation.names))
        for buffer in call.plan.buffers:
            own, offset_bytes = buffer.operand, buffer.workspace_offset_bytes
            if offset_bytes is None:
                names[own.slot] = own.name
            else:
                layout = own.dtype, own.element_bytes, own.shape, own.stride_bytes
                slots[own.slot] = _native.Operand(
                    self._addresses[call] + offset_bytes, own.device, *layout, True
                )
        moving = {}
        for slot, name in names.items():
            if region := call.arrays.get(name):
                slots[slot] = self._placed(region).native
                if input_name := self._storages.input_of(region):
                    moving[slot] = self._input_indices[input_name]
        return slots, moving

    def array(self, region: Region) -> Array:
        """The array at a region, unless a run replaces it."""
        if not self._storages[region].temporary:
            return region.array
        if region not in self._views:
            self._views[region] = array_at(self._placed(region), self._workspaces[region.device].array)
        return self._views[region]

    def inspection(self, held: Iterable[Held]) -> _native.Inspection:
        """Checks that these still lie where they do now. Of temporaries, only a callback's views can move."""
        items: dict[tuple[int, int], _native.Inspected] = {}
        for array, name, region in held:
            if self._storages[region].temporary:
                array = self._views.get(region)
            key = id(array), self._input_indices.get(self._storages.input_of(region), -1)
            if array is not None and key not in items:
                items[key] = _native.Inspected(_native.Anchor(array), name, key[1])
        return _native.Inspection(list(items.values()))

    def finder(self, regions: Sequence[Region]) -> Callable[[Replacements], list[Array]]:
        """A function that gives the arrays at these regions in each run."""
        recorded = list(map(self.array, regions))
        views = [
            (index, name, region.moved(-self._inputs[name].address), region.same_as(self._inputs[name]))
            for index, region in enumerate(regions)
            if (name := self._storages.input_of(region))
        ]

        def find(replacements: Replacements) -> list[Array]:
            found = list(recorded)
            for index, name, relative, whole in views:
                if (new := replacements.get(name)) is not None:
                    found[index] = (
                        new if whole else array_at(relative.moved(describe(name, new).address), new)
                    )
            return found

        return find

    def inputs(self) -> list[_native.Outside]:
        written = {self._storages.input_of(region) for node in self._nodes for region in node.writes}
        return [
            _native.Outside(name, describe(name, region.array), name in written)
            for name, region in self._inputs.items()
        ]

    def fixed(self) -> dict[tuple[Region, bool], str]:
        """All else that a run touches, with whether it is written, and its name."""
        found = {(workspace, True): "the plan's workspace" for workspace in self._workspaces.values()}
        for node in self._nodes:
            for name, region in node.arrays.items():
                if not (self._storages[region].temporary or self._storages.input_of(region)):
                    found.setdefault((region, name in node.written), f"{name} of {node}")
        return found

    def _allocate(self, device: Device, library: str) -> Region:
        lifetimes: dict[Hashable, Lifetime] = {}
        skews: dict[Hashable, int] = {}  # the kernels were chosen for the recorded alignment
        for index, node in enumerate(self._nodes):
            for storage in map(self._storages.__getitem__, node.arrays.values()):
                if storage.temporary and storage.device == device:
                    skews[storage] = storage.span.start % VECTOR_BYTES
                    first = lifetimes[storage].first_node if storage in lifetimes else index
                    lifetimes[storage] = Lifetime(first, index, skews[storage] + len(storage.span))
            if isinstance(node, Call) and node.plan.device == device:
                lifetimes[node] = Lifetime(index, index, node.plan.workspace_bytes)
        offsets, size_bytes = place(lifetimes)
        workspace = region_of("the workspace", poisoned(library, device, (size_bytes,), "uint8"))
        self._addresses |= {key: workspace.address + at + skews.get(key, 0) for key, at in offsets.items()}
        return workspace

    def _placed(self, region: Region) -> Region:
        storage = self._storages[region]
        return region.moved(self._addresses[storage] - storage.span.start) if storage.temporary else region
