"""Users' own kernels in the registry, and the built-in ones as CuPy's."""

import importlib
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import switches
from .operand import HOST, Device, Operand, Platform
from .plan import Plan, Step
from .registry import OPERATIONS, USER_MATCHERS, Operands, expect_public
from .targets import Instance, instances, kernel_names, load_kernel, target_of

Kernel = Callable[..., object]
"""A `cupy.RawKernel`, or anything that is called as one is."""
UserMatcher = Callable[[SimpleNamespace, Callable[..., None]], str | None]


def register_kernel(
    function: Callable[..., Any], kernel: Kernel, matcher: UserMatcher, *, name: str | None = None
) -> Callable[[], None]:
    """Lets `kernel` compete for the calls of `function`, ahead of the built-in kernels.

    `matcher(call, launch)` runs once for each signature. `call` has the function's arguments and results by
    name, arrays as descriptions. The matcher returns why it declines, or else calls
    `launch(grid, block, args, shared_mem=0)`, where each description in `args` stands for a pointer.

    Returns:
        A function that removes the kernel again.
    """
    expect_public(function)
    if not (callable(kernel) and callable(matcher)):
        raise TypeError(f"kernel is {kernel!r} and matcher is {matcher!r}; two callables are wanted")
    operation, kernel_name = function.__name__, name or str(getattr(kernel, "__name__", "user_kernel"))
    matchers = USER_MATCHERS.setdefault(operation, {})
    built_in = {taken for known in OPERATIONS.values() for taken in known.matchers}
    if kernel_name in {*matchers, *built_in, *kernel_names()}:
        raise ValueError(f"name is {kernel_name!r}, which another kernel has; a new one is wanted")
    registered = matchers[kernel_name] = partial(_match, kernel_name, kernel, matcher)
    switches.KNOWN_NAMES.add(kernel_name)
    _forget_plans(operation)

    def remove() -> None:
        if matchers.get(kernel_name) is registered:
            del matchers[kernel_name]
            _forget_plans(operation)

    return remove


def raw_kernel(name: str) -> Any:
    """The built-in kernel of that name as a `cupy.RawKernel`, for CuPy's current device.

    It takes one struct by value; a compiled graph's `launches` hold its grid, block and arguments.
    """
    if name not in kernel_names():
        raise ValueError(f"name is {name!r}; a kernel's name, as in a plan's `kernels`, is wanted")
    cupy = importlib.import_module("cupy")
    runtime = cupy.cuda.runtime
    device = Device(Platform.ROCM if runtime.is_hip else Platform.CUDA, runtime.getDevice())
    target = target_of(device)
    if name not in instances(target.family):
        raise ValueError(f"name is {name!r}, which is not built for {target.architecture}")
    shared_bytes = load_kernel(device, name).dynamic_shared_bytes
    image = target.image_path(instances(target.family)[name])
    kernel = cupy.RawModule(path=str(image)).get_function(f"hrx_{name}")
    if shared_bytes:
        kernel.max_dynamic_shared_size_bytes = shared_bytes
    return kernel


def _forget_plans(operation: str) -> None:
    for known in list(OPERATIONS.values()):
        if known.name == operation:
            known.dispatcher.forget_plans()


def _match(
    name: str,
    kernel: Kernel,
    matcher: UserMatcher,
    operands: Operands,
    options: Mapping[str, Any],
    plan: Plan,
) -> str | None:
    of_cupy = "cupy" in sys.modules and isinstance(kernel, sys.modules["cupy"].RawKernel)
    if of_cupy and plan.device == HOST:
        return "takes arrays on a GPU"
    arrays = {
        key: plan.read(operand) if operand and operand.device != plan.device else operand
        for key, operand in operands.items()
    }
    arrays |= {result.name: result for result in plan.results}

    def launch(
        grid: Sequence[int], block: Sequence[int], args: Sequence[object], shared_mem: int = 0
    ) -> None:
        pointers = {index: value for index, value in enumerate(args) if isinstance(value, Operand)}

        def launcher(stream: int, addresses: Sequence[int]) -> None:
            given = dict(zip(pointers, map(np.uintp, addresses), strict=True))
            values = tuple(given.get(index, value) for index, value in enumerate(args))
            with ExitStack() if plan.device == HOST else _on_stream(plan.device, stream):
                kernel(tuple(grid), tuple(block), values, shared_mem=shared_mem)

        if groups := math.prod(grid):
            instance = Instance(name, name, None, {"threads": math.prod(block)})
            fields = {str(index): operand for index, operand in pointers.items()}
            plan.steps.append(Step(instance, groups, "", fields, launcher))

    reason = matcher(SimpleNamespace(**arrays, **options), launch)
    if not (reason is None or (isinstance(reason, str) and reason)):
        raise TypeError(
            f"the matcher of {name} returned {reason!r}; a reason, or None to take the call, is wanted"
        )
    launched = any(step.launcher for step in plan.steps)
    if reason is None and not launched and any(result.size for result in plan.results):
        raise TypeError(f"the matcher of {name} neither launched nor returned a reason")
    return reason


def _on_stream(device: Device, stream: int) -> AbstractContextManager[object]:
    """Makes the call's device and stream CuPy's current ones; the arrays may be another library's."""
    cuda = importlib.import_module("cupy").cuda
    scope = ExitStack()
    scope.enter_context(cuda.Device(device.ordinal))
    if cuda.get_current_stream().ptr != stream:
        scope.enter_context(cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream))))
    return scope
