"""The modes through which torch shows a recording what it does."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

Handler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]
Switch = tuple[Callable[[], object], Callable[[], object]]


class _Operations(_python_dispatch.TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch spends seconds importing its compiler, to shield this mode from it

    def __torch_dispatch__(self, func: Any, _: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


class _Functions(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def __torch_function__(self, func: Any, _: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


def switches(on_operation: Handler, on_function: Handler) -> list[Switch]:
    if "torch._dynamo" in sys.modules:
        on_operation = torch.compiler.disable(on_operation)
    modes = _Operations(on_operation), _Functions(on_function)
    try:
        return _built_in_switches(*modes)
    except AttributeError:  # torch has moved its private hooks
        return [(mode.__enter__, partial(mode.__exit__, None, None, None)) for mode in modes]


def _built_in_switches(operations: _Operations, functions: _Functions) -> list[Switch]:
    """What the modes' `__enter__` and `__exit__` do, as built-in calls that no interrupt can cut in two."""
    state, hooks = vars(_python_dispatch), torch._C
    # They make torch.compile run its functions eagerly, where the modes see them.
    flags = {name: value for name, value in state.items() if name.startswith("_is_in_")}
    pop_operations = partial(hooks._pop_torch_dispatch_stack, None)
    vars(pop_operations)["mode"] = operations  # torch 2.9 uses a mode after dropping its own reference
    return [
        (partial(state.update, dict.fromkeys(flags, True)), partial(state.update, flags)),
        (partial(hooks._push_on_torch_dispatch_stack, operations), pop_operations),
        (partial(hooks._push_on_torch_function_stack, functions), hooks._pop_torch_function_stack),
    ]
