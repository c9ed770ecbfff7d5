"""`hrx.Graph`: records calls instead of running them."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .. import _native
from ..dispatch.frameworks import Array, as_kind_of_lead
from ..dispatch.registry import OPERATIONS
from .anchors import held_arrays
from .arrays import poisoned, uploaded
from .following import followed_steps
from .nodes import Call, Foreign, Node, call_site
from .order import Order
from .plan import GraphPlan
from .regions import Region, region_of
from .storages import Storages

if TYPE_CHECKING:
    from .torch_modes import Switch
    from .torch_watch import TorchWatch


class Graph(_native.Interception):
    """Inside `with Graph() as graph:`, this thread's hrx calls are recorded and not run.

    They return real arrays without contents, to slice, reshape and pass to other recorded calls.
    docs/graphs.md has the full reference.
    """

    def __init__(self) -> None:
        super().__init__()
        self._nodes: list[Node] = []
        self._temporaries: list[Region] = []
        self._watch: TorchWatch | None = None

    def _switches(self) -> Sequence[Switch]:
        if not self._watch and "torch" in sys.modules:
            from .torch_watch import TorchWatch

            self._watch = TorchWatch(self._nodes)
        return self._watch.switches() if self._watch else ()

    def temporary(self, array: Array) -> Array:
        """Returns `array`, noting that only the graph needs its contents, as with the calls' results."""
        self._temporaries.append(region_of("array", array))
        return array

    def foreign(
        self,
        function: Callable[..., object],
        *,
        reads: Sequence[Array] = (),
        writes: Sequence[Array] = (),
        name: str | None = None,
    ) -> None:
        """Records `function(*reads, *writes)`, to be called in each run.

        It must use the arrays that it is given, and fill those of `writes`. One that it updates goes in both.
        """
        if not self._active:
            raise RuntimeError("the graph is not being recorded; call foreign inside its `with` block")
        if not callable(function):
            raise TypeError(f"function is {function!r}; a callable is wanted")
        read, written = _regions("reads", reads), _regions("writes", writes)
        for label, region in written.items():
            if not region.writable:
                raise ValueError(f"{label} is read-only; a writable array is wanted")
        title = name or str(getattr(function, "__name__", type(function).__name__))
        self._nodes.append(
            Foreign(
                title,
                (len(self._nodes),),
                call_site(),
                read | written,
                frozenset(written),
                frozenset(),
                function,
            )
        )

    def compile(
        self, *, outputs: Sequence[Array] = (), inputs: Mapping[str, Array] | None = None
    ) -> GraphPlan:
        """Fuses, orders and plans what was recorded.

        Args:
            outputs: The results and temporaries that are to hold their contents after a run.
            inputs: By name, the arrays that a run may replace. Their recorded views follow them.
        """
        if self._active:
            raise RuntimeError("the graph is still being recorded; compile it after its `with` block")
        if not (inputs is None or (isinstance(inputs, Mapping) and all(isinstance(n, str) for n in inputs))):
            raise TypeError(f"inputs is a {type(inputs).__name__}; a dict from names to arrays is wanted")
        named = {name: region_of(name, array) for name, array in (inputs or {}).items()}
        # A call remembers its plan, which HRX_DISABLE or a new kernel may since have outdated.
        nodes = [
            Call(n.operation, n.arrays, n.options, n.numbers, n.site) if isinstance(n, Call) else n
            for n in self._nodes
        ]
        kept = _regions("outputs", outputs)
        if self._watch:
            nodes[:0] = followed_steps(self._watch.steps, nodes, list(kept.values()), named)
        held = held_arrays(nodes, kept, named, self._watch)
        storages = Storages(nodes, self._temporaries, list(kept.values()), named)
        return GraphPlan(Order(nodes, storages), named, held)

    def _intercept(
        self, dispatcher: _native.Dispatcher, arguments: tuple[Array, ...], options: tuple[Any, ...]
    ) -> Any:
        if not self._watch:
            return self._record(dispatcher, arguments, options)
        self._watch.note_as_numbers([array for array in arguments if isinstance(array, list | tuple)])
        with self._watch.pause():
            return self._record(dispatcher, arguments, options)

    def _record(
        self, dispatcher: _native.Dispatcher, arguments: tuple[Array, ...], options: tuple[Any, ...]
    ) -> Any:
        operation, described = OPERATIONS[dispatcher], dispatcher.describe_all(arguments)
        start, _ = operation.validated(operation.operands(described), options)
        arrays = {}
        for index, (name, array) in enumerate(zip(operation.names, arguments, strict=True)):
            if isinstance(array, list | tuple):
                values = uploaded(described[0].framework, start.device, operation.adapt(index, arguments))
                arrays[name] = replace(region_of(name, values), constant=True)
            elif array is not None:
                arrays[name] = Region.of(array, described[index])

        results = []
        for result in start.results:
            if result.name in arrays:
                results.append(arrays[result.name].array)
                continue
            array = poisoned(described[0].framework, start.device, result.shape, result.dtype)
            arrays[result.name] = region_of(result.name, array)
            self._temporaries.append(arrays[result.name])
            results.append(as_kind_of_lead(array, arguments) if described[0].framework == "dlpack" else array)
        named_options = dict(zip(operation.option_names, copy.deepcopy(options), strict=True))
        self._nodes.append(Call(operation, arrays, named_options, (len(self._nodes),), call_site()))
        return results[0] if len(results) == 1 else tuple(results)


def _regions(name: str, arrays: Sequence[Array]) -> dict[str, Region]:
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"{name} is a {type(arrays).__name__}; a list of arrays is wanted")
    return {f"{name}[{index}]": region_of(f"{name}[{index}]", array) for index, array in enumerate(arrays)}
