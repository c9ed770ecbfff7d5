"""The public functions of a delta-net layer. docs/delta.md has the full reference."""

from typing import Literal

from ..dispatch.frameworks import Array
from ..dispatch.registry import Operation, explainable
from .conv import CAUSAL_CONV1D
from .matchers import MATCHERS
from .norm import GATED_RMS_NORM, L2_NORM
from .request import PARAMETERS, TOKEN_AXES, validate_delta

GATED_DELTA_RULE = Operation(
    "gated_delta_rule", PARAMETERS, validate_delta, MATCHERS, token_axes=TOKEN_AXES, packed_by="cu_seqlens"
)


@explainable
def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    initial_state: Array | None = None,
    l2norm: bool = False,
    eps: float = 1e-6,
    cu_seqlens: Array | None = None,
    state_indices: Array | None = None,
    head_map: Literal["grouped", "tiled"] = "grouped",
    final_state: Array | None = None,
    snapshots: Array | None = None,
    out: Array | None = None,
    norm_gate: Array | None = None,
    norm_weight: Array | None = None,
    norm_eps: float = 1e-6,
    norm_activation: Literal["silu", "sigmoid"] = "silu",
) -> tuple[Array, Array]:
    """For each token: `S = exp(g) * S;  S += outer(k, beta * (v - k @ S));  out = scale * (q @ S)`.

    Args:
        q: `[batch, T, k_heads, dk]`, float16, bfloat16 or float32.
        k: `[batch, T, k_heads, dk]`.
        v: `[batch, T, v_heads, dv]`; `v_heads` is a multiple of `k_heads`.
        g: The log decay, at most 0: `[batch, T, v_heads]`, or `[batch, T, v_heads, dk]` for each row of `S`.
        beta: `[batch, T, v_heads]`.
        scale: `dk ** -0.5` by default.
        initial_state: float32 `[sequences, v_heads, dk, dv]`; zero by default.
        l2norm: Apply `l2_norm` to `q` and `k` first, in float32.
        eps: That of `l2_norm`.
        cu_seqlens: `[sequences + 1]` boundaries, from 0 to `T`, of sequences that lie end to end in batch 1.
        state_indices: `[sequences]` slots of `initial_state`, which is then a pool that is updated in place.
            A negative index skips the sequence, whose output is zero.
        head_map: Value head `h` reads key head `h // (v_heads / k_heads)`, or `h % k_heads` if "tiled".
        final_state: Receives the last state; may be `initial_state`.
        snapshots: float32 `[sequences, n, v_heads, dk, dv]`; receives the state after each of the last `n`
            tokens, oldest first.
        out: Receives the result.
        norm_gate: Shaped like the result, which then is `gated_rms_norm` of the unrounded output.
        norm_weight: `[dv]`, the `weight` of that norm.
        norm_eps: Its `eps`.
        norm_activation: Its `activation`.

    Returns:
        `(out, final_state)`; `out` is `[batch, T, v_heads, dv]`, of the kind and type of `q`.
    """
    states = _state_arguments(initial_state, final_state, snapshots, cu_seqlens, state_indices)
    results: tuple[Array, Array] = GATED_DELTA_RULE.call(
        (q, k, v, g, beta, out, norm_gate, norm_weight, *states),
        (scale, l2norm, eps, head_map, norm_eps, norm_activation),
    )
    return results


@explainable
def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: Literal["silu"] | None = "silu",
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    state_indices: Array | None = None,
    final_state: Array | None = None,
    snapshots: Array | None = None,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """`out[t] = activation(bias + sum(weight[:, j] * x[t - (width - 1) + j] for j in range(width)))`.

    Args:
        x: `[batch, T, channels]`, float16, bfloat16 or float32.
        weight: `[channels, width]`.
        bias: `[channels]`.
        activation: "silu" or None.
        initial_state: `[sequences, width - 1, channels]`, the inputs before `x`, oldest first, or zeros.
        cu_seqlens: As in `gated_delta_rule`.
        state_indices: As in `gated_delta_rule`.
        final_state: Receives the last `width - 1` inputs; may be `initial_state`.
        snapshots: `[sequences, n, width - 1, channels]`, for the state after each of the last `n` tokens.
        out: Receives the result.

    Returns:
        `(out, final_state)`. States have the type of `x`, or float32 if `initial_state` has.
    """
    states = _state_arguments(initial_state, final_state, snapshots, cu_seqlens, state_indices)
    results: tuple[Array, Array] = CAUSAL_CONV1D.call((x, weight, bias, out, *states), (activation,))
    return results


@explainable
def l2_norm(x: Array, *, eps: float = 1e-6, out: Array | None = None) -> Array:
    """`x / sqrt(sum(x * x) + eps)` along the last axis. `out` may be `x`."""
    return L2_NORM.call((x, out), (eps,))


@explainable
def gated_rms_norm(
    x: Array,
    gate: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    activation: Literal["silu", "sigmoid"] = "silu",
    out: Array | None = None,
) -> Array:
    """`x / sqrt(mean(x * x) + eps) * weight * activation(gate)` along the last axis. `out` may be `x`."""
    return GATED_RMS_NORM.call((x, gate, weight, out), (eps, activation))


def _state_arguments(
    initial_state: Array, final_state: Array, snapshots: Array, cu_seqlens: Array, state_indices: Array
) -> tuple[Array, ...]:
    """In the order of `STATE_PARAMETERS`. A pool is its own final state, so naming it again adds nothing."""
    if state_indices is not None and final_state is initial_state:
        final_state = None
    return initial_state, final_state, snapshots, cu_seqlens, state_indices
