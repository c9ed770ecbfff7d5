"""What a benchmark row is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from ..dispatch.frameworks import Array


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Array:
    return torch.randn(shape, dtype=dtype, device="cuda")


@dataclass(frozen=True)
class Contender:
    call: Callable[[], Array]
    error: Callable[[Array], float]
    """How far what `call` returned lies from the float64 reference."""
    rival: bool = True
    """False for a peer that is shown for orientation only, because it does less or is given more."""


@dataclass(frozen=True)
class Contest:
    ours: Contender
    peers: Mapping[str, Contender]
    error_bound: float
    flops: int
    """Useful operations: hidden scores do not count."""
    least_bytes: int
    """Each input read once and each output written once."""


@dataclass(frozen=True)
class Case:
    id: str
    shape: str
    target: float | None
    """The wanted ratio of the best rival's time to ours."""
    prepare: Callable[[], Contest]
    """Allocates the inputs on the current GPU."""
    shared: bool = False
    """Whether the target is for the kernels that all cards share, which are then the ones timed."""
    rivals: tuple[str, ...] | None = None
    """The peers that the target was set against, where the card has them; None for all."""
