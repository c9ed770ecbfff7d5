"""Notes what torch does during a recording, and keeps it from running out of turn."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from .. import _native
from ..dispatch.copying import copy
from .nodes import Node, TorchStep
from .region_map import RegionMap
from .torch_modes import Switch, switches
from .torch_steps import regions_in, step_of, tensors_in

_FILLS = frozenset({"zero_", "fill_", "copy_", "normal_", "uniform_", "random_"})
"""They do not read the tensor that they change."""
_TO_PYTHON = frozenset({"tolist", "item", "__index__", "__int__", "__float__"})
_FROM_LISTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_CUT_BY_TENSORS = frozenset({"narrow", "tensor_split"})


class TorchWatch:
    """Records assignments, lets views pass, refuses what depends on a node having run, and notes the rest."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.steps: list[TorchStep] = []
        self._paused = False
        self._nodes, self._known_nodes = nodes, 0
        self._used, self._written = RegionMap[tuple[Node, str]](), RegionMap[tuple[Node, str]]()
        self._sources: dict[object, dict[int, tuple[Any, _native.Anchor]]] = defaultdict(dict)

    def switches(self) -> list[Switch]:
        self._paused = False  # an interrupt may have ended the last block in a pause
        return switches(self._on_operation, self._on_function)

    def sources(self, storage: object) -> Iterable[tuple[Any, _native.Anchor]]:
        """The tensors on a storage that were given to an operation, each as it then lay."""
        return self._sources.get(storage, {}).values()

    def note_as_numbers(self, value: object, name: str = "tolist") -> None:
        """The contents of the tensors in `value` are about to become Python's."""
        with self.pause():
            for tensor in tensors_in(value):
                self._expect_written(name, tensor)
                self._note_sources([tensor])
                self.steps.append(
                    step_of(name, torch.Tensor.tolist, ([tensor], {}), tensor.tolist(), decides=True)
                )

    @contextmanager
    def pause(self) -> Iterator[None]:
        """For the recording's own use of torch."""
        was_paused = self._paused
        try:
            self._paused = True
            yield
        finally:
            self._paused = was_paused

    def _on_function(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """These few can read tensors without an operation."""
        name = "" if self._paused else getattr(func, "__name__", "")
        if name in _TO_PYTHON:
            self.note_as_numbers(args, name)
            with self.pause():
                return func(*args, **kwargs)
        if name in _FROM_LISTS:
            self.note_as_numbers([x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)], name)
        elif name in _CUT_BY_TENSORS:
            self.note_as_numbers(list(tensors_in((args, kwargs)))[1:], name)
        return func(*args, **kwargs)

    def _on_operation(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._paused or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        name, schema = func.overloadpacket.__name__, func._schema.arguments
        if name == "copy_" and _alike(*args[:2]):
            return copy(args[1], out=args[0])

        given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        targets = [argument for argument in schema if argument.alias_info and argument.alias_info.is_write]
        changed = list(tensors_in([given.get(argument.name) for argument in targets]))
        if changed:
            self._refuse(name, "changes an array that {} uses", self._used, changed)
            self._expect_written(name, given)
        node_count = len(self._nodes)
        result = func(*args, **kwargs)
        if len(self._nodes) > node_count:  # a custom operation, whose own calls were recorded
            return result

        tensors = list(tensors_in(given))
        is_literal = name == "lift_fresh" and result.untyped_storage().resizable()  # or else it is NumPy's
        if is_literal or name.endswith("_like") or name.startswith("new_"):
            self.steps.append(step_of(name, func, ((), {}), result))
            return result
        self._note_sources(tensors)
        if changed or not _is_view(result, tensors):
            self._expect_written(name, given)
            fills = name in _FILLS or all(argument.is_out for argument in targets)
            decides = _is_shaped_by_contents(func) or not (changed or [*tensors_in(result)])
            self.steps.append(
                step_of(name, func, (args, kwargs), result, changed=changed, fills=fills, decides=decides)
            )
        return result

    def _note_sources(self, tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            if (storage := _storage(tensor)) is not None and id(tensor) not in self._sources[storage]:
                with suppress(ValueError):  # of a kind that no node can have
                    self._sources[storage][id(tensor)] = tensor, _native.Anchor(tensor)

    def _expect_written(self, name: str, tensors: object) -> None:
        self._refuse(name, "reads what {} has yet to write", self._written, tensors)

    def _refuse(self, name: str, what: str, among: RegionMap[tuple[Node, str]], tensors: object) -> None:
        for node in self._nodes[self._known_nodes :]:
            for key, region in node.arrays.items():
                self._used.add([region], (node, key))
                if key in node.written:
                    self._written.add([region], (node, key))
        self._known_nodes = len(self._nodes)
        if found := among.find(regions_in(tensors)):
            node, key = found
            raise RuntimeError(
                f"torch's {name} would run now, while the graph is only being recorded, and it "
                f"{what.format(node)} (its {key}, recorded at {node.site}); record it with graph.foreign, or "
                "a copy with hrx.copy"
            )


def _is_shaped_by_contents(func: Any) -> bool:
    """Inference mode shows composite operations whole, and those lack the tag."""
    composite = (
        "repeat_interleave.self_Tensor",
        "where.default",
        "argwhere.default",
        "nonzero_numpy.default",
    )
    return torch.Tag.dynamic_output_shape in func.tags or func.__name__ in composite


def _alike(first: Any, second: Any) -> bool:
    return (first.dtype, first.shape, first.device) == (second.dtype, second.shape, second.device)


def _storage(tensor: Any) -> object:
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # it is sparse
        return None


def _is_view(result: object, arguments: Sequence[Any]) -> bool:
    storages = set(map(_storage, tensors_in(result)))
    return bool(storages) and storages <= set(map(_storage, arguments))
