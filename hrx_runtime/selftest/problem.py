"""One call of the library, with all that is needed to hold it to the promises."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dispatch.frameworks import numpy_dtype

Results = tuple[NDArray[Any], ...]


@dataclass(frozen=True)
class Measure:
    name: str
    error: Callable[[NDArray[Any], NDArray[Any]], float]
    bound: float


EXACT = Measure("wrong elements", lambda actual, expected: float(np.count_nonzero(actual != expected)), 0)


@dataclass(frozen=True)
class Problem:
    function: Callable[..., Any]
    arguments: Mapping[str, Any]
    """By name. NumPy arrays go to the device."""
    expected: Results
    measure: Measure
    batched: Sequence[str] = ()
    """The arguments whose first axis is the batch, as that of each result is."""
    hidden: Mapping[str, NDArray[np.bool_]] = field(default_factory=dict)
    """For an argument, the entries of its leading axes that no result may depend on."""
    last_query_only: Mapping[str, NDArray[np.bool_]] = field(default_factory=dict)
    """Likewise, those that only the last query of a sequence sees."""
    views: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """Further arguments, each the first so many channels of another."""
    also_written: Sequence[str] = ()
    """Arguments that count as further results."""
    recorded: bool = False
    """`function` makes several calls, which run as one graph."""


@dataclass(frozen=True)
class Source:
    """Seeded inputs, at one of the two sizes."""

    quick: bool
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def size(self, quick: int, full: int) -> int:
        return quick if self.quick else full

    def normal(self, dtype: str, *shape: int) -> NDArray[Any]:
        return self.rng.standard_normal(shape, np.float32).astype(numpy_dtype(dtype))


Case = Callable[[Source], Problem]
