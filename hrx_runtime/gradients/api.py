"""The public backward functions. docs/gradients.md has the full reference.

Each takes the gradient of its forward's result, and then the forward's own arguments. It returns a gradient
for each differentiable array that was given, in the order of the arguments.
"""

from collections.abc import Sequence
from typing import Literal

from ..dispatch.frameworks import Array
from ..dispatch.registry import explainable
from .attention import ATTENTION_BACKWARD
from .conv import CAUSAL_CONV1D_BACKWARD
from .delta import GATED_DELTA_RULE_BACKWARD
from .norm import GATED_RMS_NORM_BACKWARD, L2_NORM_BACKWARD
from .rope import ROPE_BACKWARD


@explainable
def attention_backward(
    grad_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    grad_lse: Array | None = None,
    scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    mask: Array | None = None,
    sinks: Array | None = None,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    gate: Array | None = None,
    kv_lens: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    grad_q: Array | None = None,
    grad_k: Array | None = None,
    grad_v: Array | None = None,
) -> tuple[Array, ...]:
    """`(grad_q, grad_k, grad_v[, grad_sinks][, grad_gate])` of `attention`.

    `out` and `lse` are what it returned with `return_lse`. `grad_q`, `grad_k` and `grad_v` receive results.
    """
    scores = mask, sinks, alibi_slopes, gate, kv_lens, cu_seqlens_q, cu_seqlens_k
    results: tuple[Array, ...] = ATTENTION_BACKWARD.call(
        (grad_out, q, k, v, out, lse, grad_lse, *scores, grad_q, grad_k, grad_v),
        (scale, causal, window_size, softcap, k_scale, v_scale),
    )
    return results


@explainable
def gated_delta_rule_backward(
    grad_out: Array,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    grad_final_state: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    l2norm: bool = False,
    eps: float = 1e-6,
    cu_seqlens: Array | None = None,
    head_map: Literal["grouped", "tiled"] = "grouped",
    norm_gate: Array | None = None,
    norm_weight: Array | None = None,
    norm_eps: float = 1e-6,
    norm_activation: Literal["silu", "sigmoid"] = "silu",
    grad_q: Array | None = None,
    grad_k: Array | None = None,
    grad_v: Array | None = None,
) -> tuple[Array, ...]:
    """The gradients of `gated_delta_rule`'s q, k, v, g, beta[, initial_state][, norm_gate][, norm_weight].

    `grad_q`, `grad_k` and `grad_v` receive those results.
    """
    states = grad_final_state, initial_state, cu_seqlens
    results: tuple[Array, ...] = GATED_DELTA_RULE_BACKWARD.call(
        (grad_out, q, k, v, g, beta, *states, norm_gate, norm_weight, grad_q, grad_k, grad_v),
        (scale, l2norm, eps, head_map, norm_eps, norm_activation),
    )
    return results


@explainable
def causal_conv1d_backward(
    grad_out: Array,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    grad_final_state: Array | None = None,
    activation: Literal["silu"] | None = "silu",
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    grad_x: Array | None = None,
) -> tuple[Array, ...]:
    """`(grad_x, grad_weight[, grad_bias][, grad_initial_state])` of `causal_conv1d`."""
    results: tuple[Array, ...] = CAUSAL_CONV1D_BACKWARD.call(
        (grad_out, x, weight, bias, grad_final_state, initial_state, cu_seqlens, grad_x), (activation,)
    )
    return results


@explainable
def l2_norm_backward(grad_out: Array, x: Array, *, eps: float = 1e-6, grad_x: Array | None = None) -> Array:
    """The gradient of `l2_norm`'s `x`. `grad_x` receives it, and may be `grad_out`."""
    return L2_NORM_BACKWARD.call((grad_out, x, grad_x), (eps,))


@explainable
def gated_rms_norm_backward(
    grad_out: Array,
    x: Array,
    gate: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    activation: Literal["silu", "sigmoid"] = "silu",
    grad_x: Array | None = None,
) -> tuple[Array, ...]:
    """`(grad_x, grad_gate[, grad_weight])` of `gated_rms_norm`. `grad_x` may be `grad_out`."""
    results: tuple[Array, ...] = GATED_RMS_NORM_BACKWARD.call(
        (grad_out, x, gate, weight, grad_x), (eps, activation)
    )
    return results


@explainable
def rope_backward(
    grad_out: Array,
    positions: Array,
    *,
    theta: float | None = None,
    inv_freq: Array | None = None,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    sections: Sequence[int] | None = None,
    section_mode: Literal["contiguous", "cyclic", "axial"] = "contiguous",
    scale: float = 1.0,
    grad_x: Array | None = None,
) -> Array:
    """The gradient of `rope`'s `x`, which it does not need. `grad_x` receives it, and may be `grad_out`."""
    return ROPE_BACKWARD.call(
        (grad_out, positions, inv_freq, grad_x),
        (theta, rotary_dim, interleaved, sections, section_mode, scale),
    )
