"""A torch operation that ran during a recording, in a form that a plan can repeat."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..dispatch.torch_shortcuts import private
from .nodes import TorchStep, call_site
from .regions import Region, region_of

# The private one is built in, so an interrupt cannot leave it on.
_inference_mode = private("_C._InferenceMode", torch.inference_mode)


def tensors_in(value: object) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def _with_tensors(value: Any, tensors: Iterator[Any]) -> Any:
    """`value`, with these in place of `tensors_in(value)`."""
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if isinstance(value, dict):
        return {name: _with_tensors(item, tensors) for name, item in value.items()}
    return [_with_tensors(item, tensors) for item in value] if isinstance(value, list | tuple) else value


def _region(tensor: Any) -> Region | None:
    """None for a sparse, meta or other tensor that no node can have."""
    try:
        return None if tensor.is_conj() else region_of("a tensor", tensor.detach())
    except (ValueError, RuntimeError):
        return None


def regions_in(value: object) -> list[Region]:
    return [region for region in map(_region, tensors_in(value)) if region]


def _seen_by_python(result: object) -> str:
    """All of a result but its tensors' contents. As text, so that NaN equals NaN."""
    return repr(_with_tensors(result, (tuple(tensor.shape) for tensor in tensors_in(result))))


def step_of(
    name: str,
    function: Callable[..., Any],
    arguments: tuple[Sequence[Any], dict[str, Any]],
    result: object,
    *,
    changed: Sequence[Any] = (),
    fills: bool = False,
    decides: bool = False,
) -> TorchStep:
    """`changed` are the arguments that it wrote; with `fills`, without reading them."""
    given, site = list(tensors_in(arguments)), call_site()
    results = list(tensors_in(result))
    new = [index for index, tensor in enumerate(results) if not any(tensor is old for old in changed)]
    named = {f"args[{index}]": tensor for index, tensor in enumerate(given)}
    in_place = frozenset(key for key, tensor in named.items() if any(tensor is old for old in changed))
    named |= {f"results[{index}]": results[index] for index in new}
    arrays = {key: region for key, tensor in named.items() if (region := _region(tensor))}
    recorded, shapes, count = _seen_by_python(result), [tensor.shape for tensor in results], len(given)

    opaque, aliases = len(arrays) < len(named), [region.array for region in arrays.values()]
    usual = arguments if opaque else _with_tensors(arguments, iter(aliases))

    def repeat(*tensors: Any) -> None:
        replaced = any(map(operator.is_not, tensors, aliases))
        args, kwargs = _with_tensors(arguments, iter(tensors)) if replaced else usual
        with _inference_mode(True):
            now = function(*args, **kwargs)
            fresh = [now] if isinstance(now, torch.Tensor) else list(tensors_in(now))
            if [tensor.shape for tensor in fresh] != shapes or (decides and _seen_by_python(now) != recorded):
                raise ValueError(
                    f"{step}, recorded at {site}, gave {recorded:.80} and now gives "
                    f"{_seen_by_python(now):.80}, from {step.source}. Python's values and shapes are "
                    "constants of a plan: pass the tensor itself, or record the graph again"
                )
            for index, destination in zip(new, tensors[count:], strict=True):
                destination.copy_(fresh[index])

    written = frozenset(key for key in arrays if key in in_place or key.startswith("result"))
    step = TorchStep(name, (), site, arrays, written, written & in_place, repeat, fills, decides, opaque)
    return step
