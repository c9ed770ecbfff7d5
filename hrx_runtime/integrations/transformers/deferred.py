"""A tensor that is built only if something computes with it.

Most models hand their mask and their cached keys straight to attention, which can read a far smaller form
of them. Which models do is seen here, as they run.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch

from ...dispatch.frameworks import Array

_DESCRIPTIONS = (
    *("size", "dim", "numel", "stride", "storage_offset", "is_contiguous", "is_floating_point", "is_complex"),
    *("is_conj", "is_neg", "is_inference", "untyped_storage", "data_ptr", "_is_view", "__len__"),
)
"""Methods that read no element. The compiler calls them on its inputs."""
_VIEWS = tuple(getattr(torch.Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "data", "real"))
"""The only properties that do."""


class Brief(Protocol):
    def build(self, dtype: Any) -> Array: ...


Kind = TypeVar("Kind")


class Deferred(torch.Tensor):  # type: ignore[misc]
    """Its own elements are one NaN, so code that gets past torch's protocol cannot go wrong in silence."""

    brief: Brief
    built: Array | None

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name in _DESCRIPTIONS or (name == "__get__" and function not in _VIEWS):
            return super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.to and not any(isinstance(x, torch.Tensor) for x in args[1:]):
            x = args[0]
            moved = torch.empty(0, dtype=x.dtype, device=x.device).to(*args[1:], **kwargs)
            if x.built is None and moved.dtype == x.dtype:
                return x if moved.device == x.device else defer(x.brief, x.shape, x.dtype, moved.device)
        return function(*whole(args), **{key: whole(value) for key, value in kwargs.items()})


def defer(brief: Brief, shape: tuple[int, ...], dtype: Any, device: Any) -> Deferred:
    x: Deferred = (
        torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).detach().as_subclass(Deferred)
    )
    x.brief, x.built = brief, None
    return x


def brief_of(x: Any, kind: type[Kind]) -> Kind | None:
    """None once `x` is built, since it may have been written to."""
    return x.brief if isinstance(x, Deferred) and x.built is None and isinstance(x.brief, kind) else None


def whole(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(whole(item) for item in x)
    if not isinstance(x, Deferred):
        return x
    if x.built is None:
        x.built = x.brief.build(x.dtype).to(x.device)
    return x.built
