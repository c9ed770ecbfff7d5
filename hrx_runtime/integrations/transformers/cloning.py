"""A stock layer reaches its token mixing through module-level names.

Assigning to those would change every model in the process, as would transformers' own hook for them, the
`kernels` package. So a patched layer runs a copy of its `forward` that has other globals.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any, Self


class Forward:
    """Takes the place of a layer's `forward`. It is pickled as the layer alone, and made anew from that."""

    def __init__(self, layer: Any, function: Callable[..., Any]) -> None:
        self.layer, self.function = layer, function

    def __reduce__(self) -> tuple[type[Self], tuple[Any]]:
        return type(self), (self.layer,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.layer, *args, **kwargs)


def names_in_forward(layer: Any) -> frozenset[str]:
    """The globals and attributes that its stock code mentions."""
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    return frozenset(() if code is None else code.co_names)


def globals_of(function: Callable[..., Any]) -> dict[str, Any]:
    """A copy."""
    namespace = dict(inspect.unwrap(function).__globals__)
    del namespace["__name__"]  # with it, torch.compile would look the names up in the stock module
    return namespace


def with_globals(function: Any, namespace: dict[str, Any]) -> Callable[..., Any]:
    """A copy of `function` and of its decorators, in which the innermost has `namespace` as its globals."""
    closure = function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        replaced = types.CellType(with_globals(inner, namespace))
        closure = tuple(replaced if cell.cell_contents is inner else cell for cell in closure)
        namespace = function.__globals__
    copy = types.FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
