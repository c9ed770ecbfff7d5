"""Forward and backward together. The first KV head's gradients are held to float64 autograd."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from ..attn.api import attention
from ..attn.reference import NMSE_BOUNDS
from ..delta.api import gated_delta_rule
from ..delta.reference import RMS_ERROR_BOUNDS
from ..dispatch.frameworks import Array
from ..gradients.api import attention_backward, gated_delta_rule_backward
from . import card, delta
from .attention import Shape, inputs, nmse, sdpa, useful_flops, visible_keys
from .case import Case, Contender, Contest, normal

PRODUCTS_OVER_FORWARDS = 3.5
"""The forward has two products, and the backward needs five."""


def _autograd(function: Callable[..., Array], grad_out: Array, *tensors: Array) -> Sequence[Array]:
    leaves = [x.detach().requires_grad_() for x in tensors]
    with torch.enable_grad():
        gradients: Sequence[Array] = torch.autograd.grad(function(*leaves), leaves, grad_out)
    return gradients


def _worst_nmse(expected: Sequence[Array], found: Sequence[Array]) -> float:
    """`expected` covers the first sequence's first heads."""
    pairs = zip(expected, found, strict=True)
    return float(torch.tensor([nmse(exact, x[:1, :, : exact.shape[2]]) for exact, x in pairs]).max())


def prepare_attention(shape: Shape) -> Contest:
    q, k, v = inputs(shape)
    grad_out, visible = torch.randn_like(q), visible_keys(shape)

    def exact(q: Array, k: Array, v: Array) -> Array:
        scores = torch.einsum("bihd,bjhd->bhij", q, k) * shape.d**-0.5
        return torch.einsum("bhij,bjhd->bihd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)

    def of_head(head: int) -> Sequence[Array]:
        own = grad_out[:1, :, head, None], q[:1, :, head, None], k[:1, :, :1], v[:1, :, :1]
        return _autograd(exact, *(x.double() for x in own))

    grad_q, grad_k, grad_v = zip(*map(of_head, range(shape.q_heads // shape.kv_heads)), strict=True)
    error = partial(_worst_nmse, (torch.cat(grad_q, 2), sum(grad_k), sum(grad_v)))

    def ours() -> Array:
        out, lse = attention(q, k, v, causal=True, return_lse=True)
        return attention_backward(grad_out, q, k, v, out, lse, causal=True)

    peers = {
        name: Contender(
            partial(_autograd, partial(sdpa, backend, mask=None, causal=True), grad_out, q, k, v), error
        )
        for name, backend in card.sdpa_backends(shape.dtype).items()
    }
    return Contest(
        ours=Contender(ours, error),
        peers=peers,
        error_bound=NMSE_BOUNDS[shape.dtype],
        flops=int(PRODUCTS_OVER_FORWARDS * useful_flops(shape, visible)),
        least_bytes=2 * sum(x.nbytes for x in (q, k, v, grad_out)),
    )


def prepare_delta(tokens: int, k_heads: int, v_heads: int) -> Contest:
    """The rival is our own forward."""
    q, k = normal(2, 1, tokens, k_heads, delta.WIDTH)
    v, grad_out = normal(2, 1, tokens, v_heads, delta.WIDTH)
    g = torch.nn.functional.logsigmoid(normal(1, tokens, v_heads, dtype=torch.float32)) / 16
    arrays = q, k, v, g, normal(1, tokens, v_heads).sigmoid()
    ratio = v_heads // k_heads
    first = [x[:, :, :heads].double() for x, heads in zip(arrays, (1, 1, ratio, ratio, ratio), strict=True)]

    def exact(q: Array, k: Array, v: Array, g: Array, beta: Array) -> Array:
        return delta.blocked_reference(q, k, v, g, beta, g.new_zeros(1, ratio, delta.WIDTH, delta.WIDTH))[0]

    def rms_error(expected: Sequence[Array], found: Sequence[Array]) -> float:
        return float(_worst_nmse(expected, found) ** 0.5)

    def ours() -> Array:
        gated_delta_rule(*arrays, l2norm=True)
        return gated_delta_rule_backward(grad_out, *arrays, l2norm=True)

    forward = Contender(
        lambda: gated_delta_rule(*arrays, l2norm=True)[:1], partial(rms_error, [exact(*first)])
    )
    return Contest(
        ours=Contender(ours, partial(rms_error, _autograd(exact, grad_out[:, :, :ratio].double(), *first))),
        peers={"our forward": forward},
        error_bound=RMS_ERROR_BOUNDS["bfloat16"],
        flops=18 * tokens * v_heads * delta.WIDTH**2,
        least_bytes=2 * sum(x.nbytes for x in (*arrays, grad_out)),
    )


CASES = [
    *(
        Case(name, f"{words}, with backward", target, partial(prepare_attention, shape), True, ("FA2",))
        for name, words, target, shape in (
            ("B1", "32:8, d128, 4096 causal", 0.9, Shape(32, 8, 128, 4096, 4096)),
            ("B2", "batch 4, 32:8, d64, 2048 causal", 0.9, Shape(32, 8, 64, 2048, 2048, batch=4)),
            ("B3", "16:2, d256, 4096 causal", 0.8, Shape(16, 2, 256, 4096, 4096)),
        )
    ),
    Case(
        "B4",
        "delta rule, 16:32, d128, 4096 tokens, with backward",
        0.2,
        partial(prepare_delta, 4096, 16, 32),
        True,
    ),
]
