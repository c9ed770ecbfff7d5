"""Turns torch's modes on and off with built-in calls, which no interrupt can cut in two."""

from collections.abc import Callable
from functools import partial

import torch
from torch.utils import _python_dispatch

Switch = tuple[Callable[[], object], Callable[[], object]]


def switches(dispatch_mode: object) -> list[Switch]:
    """What the mode's own `__enter__` and `__exit__` do in Python."""
    state = vars(_python_dispatch)
    # They make torch.compile run its functions eagerly, where the mode sees them.
    flags = {name: value for name, value in state.items() if name.startswith("_is_in_")}
    return [
        (partial(state.update, dict.fromkeys(flags, True)), partial(state.update, flags)),
        (
            partial(torch._C._push_on_torch_dispatch_stack, dispatch_mode),
            partial(torch._C._pop_torch_dispatch_stack, None),
        ),
    ]
