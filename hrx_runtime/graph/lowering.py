"""Turns an ordered graph into the steps of one native call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from ..dispatch.frameworks import framework_for
from ..dispatch.lowering import native_launch
from ..dispatch.operand import HOST, Device
from ..dispatch.plan import ContentCheck, Plan, Step
from ..dispatch.targets import driver_of, load_kernel
from .anchors import Held
from .arrays import poisoned
from .checks_first import checked_regions, prepare_checks
from .memory import Memory, Replacements
from .nodes import Call, Foreign, Node, TorchStep
from .order import Order
from .regions import Region, describe

Work = Call | _native.Callback | _native.Inspection


class RawLaunch(NamedTuple):
    """One launch in CuPy's terms, on the arrays that were recorded."""

    kernel: str
    grid: tuple[int]
    block: tuple[int]
    args: tuple[Any, ...]
    shared_mem: int


def _raw_launch(plan: Plan, step: Step, slots: Sequence[_native.Operand]) -> RawLaunch:
    packed = native_launch(plan, step).arguments(slots)
    params = np.array(packed, f"V{len(packed)}")  # CuPy passes an array of one element by value
    shared_bytes = load_kernel(plan.device, step.kernel.name).dynamic_shared_bytes
    return RawLaunch(step.kernel.name, (step.groups,), (step.kernel.threads,), (params,), shared_bytes)


def device_and_libraries(nodes: Sequence[Node]) -> tuple[Device, list[str]]:
    """The graph's GPU, if it has one, and the libraries that have a current stream there, in order of use."""
    on_gpu = [region for node in nodes for region in node.arrays.values() if region.device != HOST]
    if len(devices := {region.device for region in on_gpu}) > 1:
        raise ValueError(
            f"the graph has arrays on {' and '.join(sorted(map(str, devices)))}; one GPU is wanted"
        )
    libraries = dict.fromkeys(region.framework for region in on_gpu if region.framework != "dlpack")
    return next(iter(devices), HOST), list(libraries) or ["dlpack"]


def _expect_one_stream(streams: Sequence[Callable[[], int]], _: Replacements) -> None:
    if len({current() for current in streams}) > 1:
        raise ValueError(
            "the graph has torch and CuPy arrays, and their current streams differ; one stream is wanted"
        )


def _stage_key(item: Work) -> object:
    """Users' kernels are kept apart, so that the driver can take the others as one batch."""
    return isinstance(item, Call) and (item.plan.device, any(step.launcher for step in item.plan.steps))


class Lowering:
    def __init__(self, order: Order, inputs: Mapping[str, Region], held: Sequence[Held]) -> None:
        early = prepare_checks(order)
        self.device, names = device_and_libraries(order.nodes)
        libraries = [framework_for(name, self.device) for name in names if self.device != HOST]
        self._streams = [library.stream_reader(self.device) for library in libraries]
        self._memory = Memory(order, inputs, self.device, names[0])
        self.workspace_bytes = self._memory.workspace_bytes
        self.launches: list[RawLaunch] = []

        work = self._work(order, early)
        steps: list[_native.Stage | _native.Callback | _native.Inspection] = [self._memory.inspection(held)]
        for _, items in itertools.groupby(work, _stage_key):
            stretch = list(items)
            calls = [item for item in stretch if isinstance(item, Call)]
            steps += [self._stage(calls)] if calls else [i for i in stretch if not isinstance(i, Call)]
        fixed = self._memory.fixed()
        outside = [_native.Outside(name, region.native, written) for (region, written), name in fixed.items()]
        self.replay = _native.Replay(steps, self._memory.inputs(), outside, describe)
        self.owners = [region.owner for region, _ in fixed]
        """Of the memory that the steps point into."""
        if libraries:  # reading back waits for the fills, which a run on another stream must not race
            libraries[0].to_numpy(poisoned(names[0], self.device, (1,), "uint8"))

    def _work(self, order: Order, early: Collection[Node]) -> list[Work]:
        """Each check comes as soon as what it looks at exists."""
        first: list[Work] = []
        if len(self._streams) > 1:
            first.append(_native.Callback(partial(_expect_one_stream, self._streams), False))
        preparing: list[Work] = []
        prepared: list[Work] = []
        rest: list[Work] = []
        nodes = order.nodes
        for index, node in enumerate(nodes):
            own = preparing if node in early else rest
            if isinstance(node, Foreign):
                own.append(self._foreign(node))
                if not isinstance(node, TorchStep):
                    own.append(self._inspection_after(nodes, index))
            elif isinstance(node, Call):
                for content in node.plan.content_checks:
                    regions = checked_regions(node, content)
                    if not any(order.producer(node, region) for region in regions):
                        first += self._check(node, content)
                    else:
                        in_time = own is rest and all(
                            p in early for r in regions for p in order.producers(node, r)
                        )
                        (prepared if in_time else own).extend(self._check(node, content))
                own.append(node)
        return first + preparing + prepared + rest

    def _inspection_after(self, nodes: Sequence[Node], index: int) -> _native.Inspection:
        """A callable may move any array: of its own, or of the nodes up to and including the next one."""
        last = next((i for i in range(index + 1, len(nodes)) if isinstance(nodes[i], Foreign)), len(nodes))
        return self._memory.inspection(
            Held(region.array, node.naming(name), region)
            for node in nodes[index : last + 1]
            for name, region in node.arrays.items()
        )

    def _stage(self, calls: Sequence[Call]) -> _native.Stage:
        launches: list[_native.Launch] = []
        slots: list[_native.Operand] = []
        moving: list[tuple[int, int]] = []
        for call in calls:
            plan, (own_slots, own_moving) = call.plan, self._memory.slots(call)
            launches += [native_launch(plan, step, len(slots)) for step in plan.steps]
            moving += [(len(slots) + slot, input_index) for slot, input_index in own_moving.items()]
            slots += own_slots
            self.launches += [_raw_launch(plan, step, own_slots) for step in plan.steps if not step.launcher]
        stream = None if plan.device == HOST else self._streams[0]
        return _native.Stage(driver_of(plan.device), stream, launches, slots, moving)

    def _foreign(self, node: Foreign) -> _native.Callback:
        function, arrays = node.function, self._memory.finder(list(node.arrays.values()))
        return _native.Callback(lambda replacements: function(*arrays(replacements)), False)

    def _check(self, call: Call, content: ContentCheck) -> list[_native.Callback]:
        regions = checked_regions(call, content)
        shapes = dict.fromkeys(call.operation.names, ()) | {n: r.shape for n, r in call.arrays.items()}
        readers = [framework_for(region.framework, region.device).to_numpy for region in regions]
        arrays, where = self._memory.finder(regions), f"in {call}, recorded at {call.site}"

        def check(replacements: Replacements) -> None:
            try:
                content.check(
                    shapes, *(read(x) for read, x in zip(readers, arrays(replacements), strict=True))
                )
            except ValueError as error:
                error.add_note(where)
                raise

        if all(region.constant for region in regions):
            check({})
            return []
        return [_native.Callback(check, any(region.device != HOST for region in regions))]
