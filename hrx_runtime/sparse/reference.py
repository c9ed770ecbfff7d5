"""The indexer in plain NumPy, for tests and for reading."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def visible_cells(
    batch: int, q_len: int, lengths: ArrayLike, causal: bool, key_ranges: NDArray[Any] | None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each `[batch, q_len]`: the first cell that a query sees, and the one after its last."""
    later_queries = np.arange(q_len)[::-1] * causal
    ends = (np.broadcast_to(lengths, batch).astype(np.int64)[:, None] - later_queries).clip(min=0)
    if key_ranges is None:
        return np.zeros_like(ends), ends
    return key_ranges[..., 0].astype(np.int64), np.minimum(ends, key_ranges[..., 1])


def _visible_pools(
    pools: int, pool_size: int, firsts: NDArray[np.int64], ends: NDArray[np.int64]
) -> NDArray[np.bool_]:
    starts = np.arange(pools) * pool_size
    return (starts >= firsts[..., None]) & (starts + pool_size <= ends[..., None])


def indexer_scores_reference(
    q: NDArray[Any],
    k: NDArray[Any],
    weights: NDArray[Any],
    *,
    scale: float = 1.0,
    pool_size: int = 1,
    causal: bool = False,
    kv_len: int | None = None,
    kv_lens: ArrayLike | None = None,
    block_table: NDArray[Any] | None = None,
    key_ranges: NDArray[Any] | None = None,
    k_scales: NDArray[Any] | None = None,
) -> NDArray[np.float64]:
    batch, q_len, _, d = q.shape
    keys = k.reshape(*k.shape[:2], d).astype(np.float64)
    if k_scales is not None:
        keys = keys * k_scales[..., None].astype(np.float64)
    if block_table is not None:
        keys = keys[block_table.clip(0, len(k) - 1)].reshape(batch, -1, d)
    pools = keys.shape[1]
    kv_len = pools * pool_size if kv_len is None else kv_len
    cells = visible_cells(batch, q_len, kv_len if kv_lens is None else kv_lens, causal, key_ranges)
    dots = np.einsum("bthd,bpd->bthp", q.astype(np.float64), keys)
    scores = scale * np.einsum("bth,bthp->btp", weights.astype(np.float64), np.maximum(dots, 0))
    return np.where(_visible_pools(pools, pool_size, *cells), scores, -np.inf)


def select_keys_reference(
    scores: NDArray[Any],
    top_k: int,
    *,
    pool_size: int = 1,
    include_tail: bool = False,
    causal: bool = False,
    kv_len: int | None = None,
    kv_lens: ArrayLike | None = None,
    key_ranges: NDArray[Any] | None = None,
) -> NDArray[np.int32]:
    batch, q_len, pools = scores.shape
    kv_len = pools * pool_size if kv_len is None else kv_len
    firsts, ends = visible_cells(batch, q_len, kv_len if kv_lens is None else kv_lens, causal, key_ranges)
    visible = _visible_pools(pools, pool_size, firsts, ends)
    out = np.full((batch, q_len, top_k * pool_size + include_tail * (pool_size - 1)), kv_len, np.int32)
    for query in np.ndindex(batch, q_len):
        row = np.where(visible[query], scores[query].astype(np.float64), -np.inf)
        order = np.argsort(-row, kind="stable")
        best = order[row[order] > -np.inf][:top_k]
        out[query][: len(best) * pool_size] = (best[:, None] * pool_size + np.arange(pool_size)).ravel()
        if include_tail:
            end = int(ends[query])
            tail = np.arange(max(end - end % pool_size, int(firsts[query])), end)
            out[query][top_k * pool_size + tail % pool_size] = tail
    return out


def indices_to_mask_reference(indices: NDArray[Any], kv_len: int) -> NDArray[np.bool_]:
    mask = np.zeros((indices.shape[0], 1, indices.shape[1], kv_len), bool)
    live = (indices >= 0) & (indices < kv_len)
    batch, token, _ = np.nonzero(live)
    mask[batch, 0, token, indices[live]] = True
    return mask
