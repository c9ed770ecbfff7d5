"""Importing this defines `torch.ops.hrx`: a custom op, with a fake implementation, for each public function.

Autograd knows the functions through these ops, in eager and compiled code alike.

An op has its function's arguments, with these differences, which torch's schemas ask for:

- Arrays are tensors, never lists.
- Only the overload named `writing` has the arguments that are written. A state pool is its `final_state`.
- It returns a fixed number of new tensors. One that went into an argument, or was not asked for, is empty.
"""

import inspect
import json
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch

from ..dispatch.frameworks import Array
from .compiling import FUNCTIONS
from .derivatives import Derivative, needing_gradients, refuse_underivable
from .op_results import DIFFERENTIABLE, EFFECTS, Result

_SCHEMA_TYPES = {
    Array: "Tensor",
    bool: "bool",
    int: "SymInt",
    float: "float",
    Sequence: "SymInt[]",
    Literal: "str",
}
_REAL_VECTORS = ("sinks", "alibi_slopes", "inv_freq")
_LIBRARY = torch.library.Library("hrx", "DEF")


def _schema_type(annotation: Any) -> str:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    choices = typing.get_args(annotation) if is_union else (annotation,)
    kind = Array if Array in choices else typing.get_origin(choices[0]) or choices[0]
    return _SCHEMA_TYPES[kind] + ("?" if types.NoneType in choices else "")


def _is_wanted(result: Result, arguments: Mapping[str, Any]) -> bool:
    value = arguments[result.only_with] if result.only_with else True
    return value is not None and value is not False


def _receiver(result: Result, arguments: Mapping[str, Any]) -> Array | None:
    return arguments[result.into] if result.into else None


class _Overload:
    def __init__(self, function: Callable[..., Any], writing: bool) -> None:
        parameters = inspect.signature(function).parameters
        self.function, self.effects = function, EFFECTS[function.__name__]
        self.written = tuple(self.effects.written)  # before torch 2.11, Dynamo cannot trace the property
        self.defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        self.types = {
            name: _schema_type(parameter.annotation)
            for name, parameter in parameters.items()
            if writing or name not in self.effects.written
        }
        name = function.__name__ + (".writing" if writing else "")
        _LIBRARY.define(name + self._schema())
        _LIBRARY.impl(name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"hrx::{name}", self._fake, lib=_LIBRARY)

    def bind(self, args: Sequence[Any]) -> dict[str, Any]:
        names = list(self.types)[: len(args)]  # torch 2.9's Dynamo takes `strict=False` for True
        return {**self.defaults, **dict(zip(names, args, strict=False))}

    def _schema(self) -> str:
        declarations = []
        for index, (name, kind) in enumerate(self.types.items()):
            annotated = kind.replace("Tensor", f"Tensor(a{index}!)") if name in self.effects.written else kind
            declaration = f"{annotated} {name}"
            if name in self.defaults:
                default = self.defaults[name]
                declaration += f"={json.dumps(default) if isinstance(default, str | tuple) else default}"
            declarations.append(declaration)
        returns = ["Tensor" for result in self.effects.results if result.empty]
        return f"({', '.join(declarations)}) -> ({', '.join(returns)})"

    def _run(self, *args: Any) -> Any:
        arguments = self.bind(args)
        if arguments.get("state_indices") is not None:
            if arguments["initial_state"] is not None:
                raise ValueError(
                    "with state_indices, the op takes the pool as final_state, and no initial_state"
                )
            arguments["initial_state"] = arguments["final_state"]
        results = self.function(**arguments)
        wanted = [index for index, result in enumerate(self.effects.results) if _is_wanted(result, arguments)]
        by_index = dict(zip(wanted, results if isinstance(results, tuple) else (results,), strict=True))
        return self._outputs(arguments, args[0], lambda index, _: by_index[index])

    def _fake(self, *args: Any) -> Any:
        arguments = self.bind(args)
        if torch.is_grad_enabled():
            refuse_underivable(self.function.__name__, arguments)
        return self._outputs(arguments, args[0], lambda _, empty: empty(types.SimpleNamespace(**arguments)))

    def _outputs(self, arguments: Mapping[str, Any], lead: Array, make: Callable[[int, Any], Array]) -> Any:
        outputs = tuple(
            make(index, result.empty)
            if _is_wanted(result, arguments) and _receiver(result, arguments) is None
            else lead.new_empty(0)
            for index, result in enumerate(self.effects.results)
            if result.empty
        )
        return outputs[0] if len(outputs) == 1 else outputs or None


def _always_writes(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters
    return any(parameters[name].default is not None for name in EFFECTS[function.__name__].written)


_PURE = {f.__name__: _Overload(f, writing=False) for f in FUNCTIONS if not _always_writes(f)}
_WRITING = {f.__name__: _Overload(f, writing=True) for f in FUNCTIONS if EFFECTS[f.__name__].written}


def call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The public function of that name, by way of its op. This is what `torch.compile` traces."""
    op = _WRITING[name] if name in _WRITING else _PURE[name]
    arguments = {**op.bind(args), **kwargs}
    unknown = {argument: value for argument, value in kwargs.items() if argument not in op.types}
    for argument, kind in op.types.items():
        if kind.startswith("Tensor") and arguments[argument] is not None:
            arguments[argument] = _as_tensor(argument, arguments[argument])
    if arguments.get("state_indices") is not None and (
        arguments["final_state"] is None or arguments["final_state"] is arguments["initial_state"]
    ):
        arguments["initial_state"], arguments["final_state"] = None, arguments["initial_state"]

    overloads = getattr(torch.ops.hrx, name)
    if any(arguments[argument] is not None for argument in op.written):
        overload = overloads.writing
    else:
        op, overload = _PURE[name], overloads.default
    asked = arguments
    if name == "attention" and torch.is_grad_enabled() and needing_gradients(arguments):
        asked = {**arguments, "return_lse": True}  # for the backward
    # By position, since Dynamo gives a keyword named `out` a meaning of its own. The op refuses the rest.
    outputs = overload(*[asked[argument] for argument in op.types], **unknown)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = []
    for index, result in enumerate(op.effects.results):
        if _is_wanted(result, arguments):
            receiver = _receiver(result, arguments)
            results.append(outputs[index] if receiver is None else receiver)
    return results[0] if len(results) == 1 else tuple(results)


def differentiate(name: str, arguments: Mapping[str, Any]) -> Any:
    """An eager call that needs a gradient."""
    refuse_underivable(name, arguments)
    return call(name, (), arguments)


def _as_tensor(name: str, value: Any) -> Array:
    if not isinstance(value, (list, tuple)):
        return value if isinstance(value, torch.Tensor) else torch.as_tensor(value)
    if value and isinstance(value[0], torch.Tensor):
        return torch.stack(value)
    is_real = name in _REAL_VECTORS
    return torch.tensor(
        value, dtype=torch.float64 if is_real else None if value else torch.int64, device="cpu"
    )


def _register_derivatives() -> None:
    for name in DIFFERENTIABLE:
        rule = Derivative(name, list(_PURE[name].types), list(_PURE[f"{name}_backward"].types), call)
        torch.library.register_autograd(f"hrx::{name}", rule.backward, setup_context=rule.keep, lib=_LIBRARY)


_register_derivatives()
