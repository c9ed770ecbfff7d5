"""An SDPA call that needs a gradient, under `hrx.enable`. A second derivative is left to torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..attn.kernels import LARGEST_NARROW_HEAD
from ..dispatch.frameworks import Array
from ..dispatch.plan import RUN_ELEMENTS
from . import ops, sdpa

_TORCHS = torch.ops.aten.scaled_dot_product_attention.default


def reason_to_leave(query: Array, value: Array, mask: Array | None) -> str | None:
    if mask is not None and mask.requires_grad:
        return "the mask needs a gradient"
    if query.dtype == torch.float32:
        return "a gradient is needed in float32, which the matrix units do not take"
    for size in (query.shape[-1], value.shape[-1]):
        if size > LARGEST_NARROW_HEAD or size % RUN_ELEMENTS:
            return "a gradient is needed at a head size that the matrix units do not take"
    return None


def attend(
    empty_result: Callable[..., Array],
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Array:
    """The result is laid out like `empty_result(query, key, value)`."""
    out = sdpa.attend(query, key, value, mask, is_causal, False, scale, enable_gqa, attention=_through_op)
    laid_out = empty_result(query, key, value)
    if laid_out.stride() != out.stride():
        out = laid_out.copy_(out)
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    return _TwiceByTorch.apply(out, query, key, value, mask, options)


def _through_op(*args: Array, **kwargs: Any) -> Array:
    """The compiler's tensors have no memory, so only an op can take them."""
    return ops.call("attention", args, kwargs)


class _TwiceByTorch(torch.autograd.Function):  # type: ignore[misc]
    """Passes the gradient on to the kernels, or round them where its own graph is asked for."""

    @staticmethod
    def forward(
        ctx: Any, out: Array, query: Array, key: Array, value: Array, mask: Array, options: Any
    ) -> Array:
        ctx.save_for_backward(query, key, value, mask)
        ctx.options = options
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad_out: Array) -> tuple[Array | None, ...]:
        if not torch.is_grad_enabled():
            return grad_out, None, None, None, None, None
        *saved, mask = ctx.saved_tensors
        inputs = [x.view_as(x) for x in saved]  # apart, even where they are one tensor
        with sdpa_kernel(SDPBackend.MATH):
            out = _TORCHS.decompose(*inputs, mask, **ctx.options)
        needing = [x for x in inputs if x.requires_grad]
        found = iter(torch.autograd.grad(out, needing, grad_out, create_graph=True))
        return None, *(next(found) if x.requires_grad else None for x in inputs), None, None
