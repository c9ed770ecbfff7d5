"""The indexer in plain NumPy, for tests and for reading."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def visible_cells(batch: int, q_len: int, lengths: ArrayLike, causal: bool) -> NDArray[np.int64]:
    """`[batch, q_len]`: how many leading cells each query sees."""
    later_queries = np.arange(q_len)[::-1] * causal
    cells: NDArray[np.int64] = np.broadcast_to(lengths, batch).astype(np.int64)[:, None] - later_queries
    return cells.clip(min=0)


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
) -> NDArray[np.float64]:
    batch, q_len, _, d = q.shape
    keys = k.reshape(*k.shape[:2], d).astype(np.float64)
    if block_table is not None:
        keys = keys[block_table.clip(0, len(k) - 1)].reshape(batch, -1, d)
    pools = keys.shape[1]
    kv_len = pools * pool_size if kv_len is None else kv_len
    cells = visible_cells(batch, q_len, kv_len if kv_lens is None else kv_lens, causal)
    dots = np.einsum("bthd,bpd->bthp", q.astype(np.float64), keys)
    scores = scale * np.einsum("bth,bthp->btp", weights.astype(np.float64), np.maximum(dots, 0))
    return np.where(np.arange(pools) < cells[..., None] // pool_size, scores, -np.inf)


def select_keys_reference(
    scores: NDArray[Any],
    top_k: int,
    *,
    pool_size: int = 1,
    include_tail: bool = False,
    causal: bool = False,
    kv_len: int | None = None,
    kv_lens: ArrayLike | None = None,
) -> NDArray[np.int32]:
    batch, q_len, pools = scores.shape
    kv_len = pools * pool_size if kv_len is None else kv_len
    cells = visible_cells(batch, q_len, kv_len if kv_lens is None else kv_lens, causal)
    out = np.full((batch, q_len, top_k * pool_size + include_tail * (pool_size - 1)), kv_len, np.int32)
    for query in np.ndindex(batch, q_len):
        row = scores[query][: cells[query] // pool_size].astype(np.float64)
        order = np.argsort(-row, kind="stable")
        best = order[row[order] > -np.inf][:top_k]
        out[query][: len(best) * pool_size] = (best[:, None] * pool_size + np.arange(pool_size)).ravel()
        if include_tail:
            tail = np.arange(len(row) * pool_size, int(cells[query]))
            out[query][top_k * pool_size :][: len(tail)] = tail
    return out


def indices_to_mask_reference(indices: NDArray[Any], kv_len: int) -> NDArray[np.bool_]:
    mask = np.zeros((indices.shape[0], 1, indices.shape[1], kv_len), bool)
    live = (indices >= 0) & (indices < kv_len)
    batch, token, _ = np.nonzero(live)
    mask[batch, 0, token, indices[live]] = True
    return mask
