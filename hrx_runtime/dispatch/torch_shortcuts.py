"""torch's private functions that save time on every call. Each has a public equivalent to go on with."""

import importlib
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple


class Shortcuts(NamedTuple):
    empty_on_current_gpu: Callable[[tuple[int, ...], tuple[int, ...], Any], Any]
    """From a shape, strides in elements and a type."""
    current_gpu: Callable[[], int]
    current_stream: Callable[[int], int]


def private(path: str, otherwise: Any) -> Any:
    """`torch.<path>`, if this torch has it."""
    try:
        return attrgetter(path)(importlib.import_module("torch"))
    except AttributeError:
        return otherwise


@cache
def shortcuts() -> Shortcuts:
    """What Inductor and Triton call. The public ones parse keywords, or build an object each time."""
    torch = importlib.import_module("torch")
    return Shortcuts(
        private(
            "_C._dynamo.guards._empty_strided_cuda",
            lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
        ),
        private("_C._cuda_getDevice", torch.cuda.current_device),
        private("_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream),
    )
