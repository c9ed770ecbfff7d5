"""Checks of arguments. Each error names the argument, what it was and what is wanted."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .operand import Operand

ELEMENT_TYPES = ("float16", "bfloat16", "float32")
FLOAT_TYPES = (*ELEMENT_TYPES, "float64")
INTEGER_TYPES = ("int32", "int64")
FLOAT32_MAX = float(np.finfo(np.float32).max)
FLOAT32_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


def required(operand: Operand | None, name: str) -> Operand:
    if operand is None:
        raise TypeError(f"{name} is None; an array is wanted")
    return operand


def expect(operand: Operand | None, dtypes: Sequence[str], /, **axes: int | None) -> None:
    """Checks an operand, if given. Each keyword is an axis and its extent, None for any."""
    if operand is None:
        return
    expect_dtype(operand, dtypes)
    extents = list(axes.values())
    if operand.rank != len(extents) or any(
        wanted not in (None, extent) for wanted, extent in zip(extents, operand.shape, strict=True)
    ):
        wanted_shape = ", ".join(
            name if extent is None else f"{name}={extent}" for name, extent in axes.items()
        )
        raise ValueError(f"{operand.name} has shape {operand.shape}; [{wanted_shape}] is wanted")


def expect_dtype(operand: Operand, dtypes: Sequence[str]) -> None:
    if operand.dtype not in dtypes:
        raise TypeError(f"{operand.name} has dtype {operand.dtype}; {' or '.join(dtypes)} is wanted")


def expect_like(operand: Operand | None, dtypes: Sequence[str], shape: tuple[int, ...]) -> None:
    """Checks an operand, if given, whose axes have no names."""
    if operand is None:
        return
    expect_dtype(operand, dtypes)
    if operand.shape != shape:
        raise ValueError(f"{operand.name} has shape {operand.shape}; {shape} is wanted")


def expect_broadcast(operand: Operand, /, **axes: int) -> None:
    pairs = zip(reversed(operand.shape), reversed(axes.values()), strict=False)
    if operand.rank > len(axes) or any(extent not in (1, wanted) for extent, wanted in pairs):
        wanted_shape = ", ".join(f"{name}={extent}" for name, extent in axes.items())
        raise ValueError(
            f"{operand.name} has shape {operand.shape}; one that broadcasts to [{wanted_shape}] is wanted"
        )


def real(name: str, value: object, *, at_least: float = -math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; a number is wanted")
    number = value if isinstance(value, int) else float(value)  # a huge int would overflow float()
    if not abs(number) <= FLOAT32_MAX or number < at_least:
        bound = f" of at least {at_least:g}" if at_least > -math.inf else ""
        raise ValueError(f"{name} is {value!r}; a finite float32 number{bound} is wanted")
    return float(value)


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def integer(name: str, value: Any) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} is {value!r}; an integer is wanted")
    return int(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r}; True or False is wanted")
    return bool(value)


def expect_within(name: str, values: NDArray[Any], bad: NDArray[np.bool_], wanted: str) -> None:
    """Refuses the first of an array's values that `bad` marks."""
    if bad.any():
        index = np.argwhere(bad)[0]
        raise ValueError(
            f"{name}[{', '.join(map(str, index))}] is {values[tuple(index)]}; {wanted} is wanted"
        )


def expect_boundaries(name: str, values: NDArray[Any], tokens: int) -> None:
    """Of packed sequences that fill `tokens`."""
    position = np.arange(values.size)
    falling = np.append(False, values[1:] < values[:-1])
    for bad, wanted in (
        ((position == 0) & (values != 0), "0"),
        (falling, "at least the boundary before it"),
        ((position == position[-1]) & (values != tokens), f"{tokens} (the number of tokens)"),
    ):
        expect_within(name, values, bad, wanted)
