"""Attention in plain NumPy, straight from its definition: the standard that the kernels are held to."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Floats = NDArray[np.float64]


def attention_reference(
    q: NDArray[Any],
    k: NDArray[Any],
    v: NDArray[Any],
    *,
    scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    mask: NDArray[Any] | None = None,
    sinks: ArrayLike | None = None,
    softcap: float = 0.0,
    alibi_slopes: ArrayLike | None = None,
    kv_lens: ArrayLike | None = None,
    gate: NDArray[Any] | None = None,
    indices: NDArray[Any] | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    precision: DTypeLike = np.float64,
) -> tuple[Floats, Floats]:
    """`(out, lse)` over a dense, unquantised cache. A lower `precision` rounds scores, weights and result."""

    def rounded(x: Floats) -> Floats:
        return x.astype(precision).astype(np.float64)

    batch, q_len, q_heads, d = q.shape
    kv_len, ratio = k.shape[1], q_heads // k.shape[2]
    lengths = np.full(batch, kv_len) if kv_lens is None else np.asarray(kv_lens)
    keys = np.arange(kv_len)
    offset = keys - (np.arange(q_len)[:, None] + lengths[:, None, None, None] - q_len)  # key - position

    visible = np.broadcast_to(keys < lengths[:, None, None, None], (batch, q_heads, q_len, kv_len))
    left, right = window_size[0], 0 if causal else window_size[1]
    if left >= 0:
        visible = visible & (offset >= -left)
    if right >= 0:
        visible = visible & (offset <= right)
    if mask is not None:
        visible = visible & (mask if mask.dtype == bool else mask.astype(np.float64) != -np.inf)
    if indices is not None:
        # Dead slots are counted in a spare last column of each query's row.
        slots = np.where((indices >= 0) & (indices < kv_len), indices, kv_len).astype(np.int64)
        cells = np.arange(batch * q_len).reshape(batch, q_len, 1) * (kv_len + 1) + slots
        counts = np.bincount(cells.ravel(), minlength=batch * q_len * (kv_len + 1))
        times_listed = counts.reshape(batch, 1, q_len, kv_len + 1)
        visible = visible & (times_listed[..., :-1] > 0)

    def by_query_head(cache: NDArray[Any]) -> Floats:
        heads_first = np.repeat(cache.astype(np.float64).transpose(0, 2, 1, 3), ratio, axis=1)
        return np.where(np.expand_dims(visible.any(axis=2), 3), heads_first, 0)

    scores = q.astype(np.float64).transpose(0, 2, 1, 3) @ by_query_head(k).swapaxes(2, 3)
    scores = rounded(scores * k_scale * (d**-0.5 if scale is None else scale))
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - np.asarray(alibi_slopes, np.float64)[..., None, None] * np.abs(offset)
    if mask is not None and mask.dtype != bool:
        scores = scores + mask.astype(np.float64)
    if indices is not None:
        scores = scores + np.log(np.maximum(times_listed[..., :-1], 1))

    sink = np.full(q_heads, -np.inf) if sinks is None else np.asarray(sinks, np.float64)
    sink_column = np.broadcast_to(sink[:, None, None], (batch, q_heads, q_len, 1))
    logits = np.concatenate([np.where(visible, scores, -np.inf), sink_column], axis=3)
    largest = np.maximum(logits.max(axis=3, keepdims=True), np.finfo(np.float64).min)
    weights = np.exp(logits - largest)
    total = weights.sum(axis=3, keepdims=True)
    out = rounded(weights[..., :-1] / np.where(total == 0, 1, total)) @ by_query_head(v) * v_scale
    if gate is not None:
        out = out / (1 + np.exp(-gate.astype(np.float64).transpose(0, 2, 1, 3)))
    with np.errstate(divide="ignore"):
        lse = (largest + np.log(total))[..., 0]
    return rounded(out).transpose(0, 2, 1, 3), lse.transpose(0, 2, 1)


def nmse(result: ArrayLike, expected: ArrayLike) -> float:
    """Mean squared error over the mean square of `expected`."""
    result, expected = np.asarray(result, np.float64), np.asarray(expected, np.float64)
    return float(
        np.square(result - expected).sum() / max(np.square(expected).sum(), np.finfo(np.float64).tiny)
    )


NMSE_BOUNDS = {"float16": 1e-5, "bfloat16": 1e-4, "float32": 1e-5}
"""What the library promises, by the narrowest type in the call."""
