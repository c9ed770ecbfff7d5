"""The layer in plain NumPy and float64, straight from its definition: the kernels' standard."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

RMS_ERROR_BOUNDS = {"float16": 0.002, "bfloat16": 0.005, "float32": 0.002}
"""The accuracy promise, by the inputs' type."""

ACTIVATIONS: dict[str | None, Callable[[Floats], Floats]] = {
    None: lambda x: x,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
}


def relative_rms_error(actual: NDArray[Any], expected: Floats) -> float:
    """NaN if `actual` holds one, so it passes no bound."""
    error = np.linalg.norm((actual.astype(np.float64) - expected).ravel())
    return float(error / max(np.linalg.norm(expected.ravel()), np.finfo(np.float64).tiny))


def l2_norm_reference(x: NDArray[Any], *, eps: float = 1e-6) -> Floats:
    x = x.astype(np.float64)
    length = np.sqrt(np.square(x).sum(-1, keepdims=True) + eps)
    return np.asarray(x / np.where(length == 0, 1, length))


def gated_rms_norm_reference(
    x: NDArray[Any],
    gate: NDArray[Any],
    weight: NDArray[Any] | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
) -> Floats:
    channels = x.shape[-1]
    normalised = l2_norm_reference(x, eps=eps * channels) * np.sqrt(channels)
    gated = normalised * ACTIVATIONS[activation](gate.astype(np.float64))
    return np.asarray(gated if weight is None else gated * weight.astype(np.float64))


def gated_delta_rule_reference(
    q: NDArray[Any],
    k: NDArray[Any],
    v: NDArray[Any],
    g: NDArray[Any],
    beta: NDArray[Any],
    *,
    scale: float | None = None,
    initial_state: NDArray[Any] | None = None,
    l2norm: bool = False,
    eps: float = 1e-6,
    cu_seqlens: ArrayLike | None = None,
    state_indices: ArrayLike | None = None,
    head_map: str = "grouped",
) -> tuple[Floats, Floats]:
    """Returns `(out, final_state)` and changes no argument."""
    q, k, v, g, beta = (x.astype(np.float64) for x in (q, k, v, g, beta))
    (k_heads, dk), (v_heads, dv) = k.shape[2:], v.shape[2:]
    if l2norm:
        q, k = l2_norm_reference(q, eps=eps), l2_norm_reference(k, eps=eps)
    heads = np.arange(v_heads)
    key_head = heads % k_heads if head_map == "tiled" else heads * k_heads // max(v_heads, 1)
    decay = np.exp(g if g.ndim == 4 else g[..., None])

    out = np.zeros(v.shape)
    states = _states(initial_state, v, cu_seqlens, (v_heads, dk, dv))
    for batch, tokens, slot in _sequences(v, cu_seqlens, state_indices):
        state = states[slot]
        for t in range(tokens.start, tokens.stop):
            query, key = q[batch, t, key_head, None], k[batch, t, key_head, None]
            state *= decay[batch, t, :, :, None]
            state += key.mT * (beta[batch, t, :, None, None] * (v[batch, t, :, None] - key @ state))
            out[batch, t] = (query @ state)[:, 0]
    return out * (dk**-0.5 if scale is None else scale), states


def causal_conv1d_reference(
    x: NDArray[Any],
    weight: NDArray[Any],
    bias: NDArray[Any] | None = None,
    *,
    activation: str | None = "silu",
    initial_state: NDArray[Any] | None = None,
    cu_seqlens: ArrayLike | None = None,
    state_indices: ArrayLike | None = None,
) -> tuple[Floats, Floats]:
    """Returns `(out, final_state)` and changes no argument."""
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    channels, width = weight.shape
    offset = np.zeros(channels) if bias is None else bias.astype(np.float64)
    out = np.zeros(x.shape)
    states = _states(initial_state, x, cu_seqlens, (width - 1, channels))
    for batch, tokens, slot in _sequences(x, cu_seqlens, state_indices):
        inputs, length = np.concatenate([states[slot], x[batch, tokens]]), tokens.stop - tokens.start
        taps = [weight[:, tap] * inputs[tap : tap + length] for tap in range(width)]
        out[batch, tokens] = ACTIVATIONS[activation](offset + np.sum(taps, axis=0))
        states[slot] = inputs[length:]
    return out, states


def _states(
    initial_state: NDArray[Any] | None, x: Floats, cu_seqlens: ArrayLike | None, shape: tuple[int, ...]
) -> Floats:
    if initial_state is not None:
        return initial_state.astype(np.float64)
    return np.zeros((len(x) if cu_seqlens is None else np.size(cu_seqlens) - 1, *shape))


def _sequences(
    x: Floats, cu_seqlens: ArrayLike | None, state_indices: ArrayLike | None
) -> Iterator[tuple[int, slice, int]]:
    """The batch entry, tokens and state slot of each sequence that is not skipped."""
    if cu_seqlens is None:
        places = [(batch, slice(0, x.shape[1])) for batch in range(len(x))]
    else:
        places = [(0, slice(*bounds)) for bounds in pairwise(np.asarray(cu_seqlens).tolist())]
    slots = range(len(places)) if state_indices is None else np.asarray(state_indices).tolist()
    return ((*place, slot) for place, slot in zip(places, slots, strict=True) if slot >= 0)
