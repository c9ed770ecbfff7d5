"""The public functions of the indexer. docs/indexer.md has the full reference.

A cell is one key of the attention cache. Pool `p` is the `pool_size` cells from `p * pool_size` on, and a
query sees it once it sees all of them.
"""

from ..dispatch.frameworks import Array
from ..dispatch.registry import explainable
from .mask import INDICES_TO_MASK
from .scores import INDEXER_SCORES
from .selection import SELECT_KEYS
from .top import TOP_KEYS


@explainable
def indexer_scores(
    q: Array,
    k: Array,
    weights: Array,
    *,
    scale: float = 1.0,
    pool_size: int = 1,
    causal: bool = False,
    kv_len: int | None = None,
    kv_lens: Array | None = None,
    block_table: Array | None = None,
    out: Array | None = None,
    cu_seqlens_q: Array | None = None,
    key_ranges: Array | None = None,
    k_scales: Array | None = None,
) -> Array:
    """`scale * sum(weights[h] * relu(q[h] @ k[p]) for h in heads)`, for each query and pool `p`.

    Args:
        q: `[batch, q_len, heads, d]`, float16, bfloat16 or float32.
        k: `[batch, pools, d]` or `[batch, pools, 1, d]`: one key for each pool, shared by the heads.
            It may also be fp8.
        weights: `[batch, q_len, heads]`, of any float type and either sign.
        scale: Multiplies the sum.
        pool_size: The cells in a pool.
        causal: Query `i` of a sequence of `n` cells sees the cells up to `i + n - q_len`.
        kv_len: The length of the attention cache, in cells; `pools * pool_size` by default.
        kv_lens: `[batch]`, each sequence's length in cells, read on the device.
        block_table: `[batch, max_pages]`, with `kv_lens`; `k` is then `[pages, page_size, d]`, in pools.
        out: Receives the result.
        cu_seqlens_q: `[batch + 1]` boundaries of packed queries, whose arrays then lose their batch axis.
        key_ranges: `[batch, q_len, 2]`: each query sees only the cells from the first up to the second.
        k_scales: Shaped like the first two axes of `k`: each key's positive scale.

    Returns:
        float32 `[batch, q_len, pools]`, with -inf for the pools that a query does not see.
    """
    return INDEXER_SCORES.call(
        (q, k, weights, k_scales, block_table, kv_lens, cu_seqlens_q, key_ranges, out),
        (scale, pool_size, causal, kv_len),
    )


@explainable
def select_keys(
    scores: Array,
    top_k: int,
    *,
    pool_size: int = 1,
    include_tail: bool = False,
    causal: bool = False,
    kv_len: int | None = None,
    kv_lens: Array | None = None,
    out: Array | None = None,
    cu_seqlens_q: Array | None = None,
    key_ranges: Array | None = None,
) -> Array:
    """The cells of each query's best pools, in descending score, with ties going to the lower pool.

    Args:
        scores: `[batch, q_len, pools]`, float16, bfloat16 or float32. -inf and NaN are never chosen.
        top_k: How many pools to take.
        pool_size: The cells in a pool.
        include_tail: Add `pool_size - 1` slots for the visible cells after the last whole pool.
        causal: Query `i` of a sequence of `n` cells sees the cells up to `i + n - q_len`.
        kv_len: The length of the attention cache, in cells; `pools * pool_size` by default.
        kv_lens: `[batch]`, each sequence's length in cells, read on the device.
        out: Receives the result; int32 or int64.
        cu_seqlens_q: As for `indexer_scores`.
        key_ranges: As for `indexer_scores`.

    Returns:
        int32 `[batch, q_len, n_sel]`, attention's `indices`: `top_k * pool_size` slots, then the tail's.
        A slot with no cell holds `kv_len`.
    """
    return SELECT_KEYS.call(
        (scores, kv_lens, cu_seqlens_q, key_ranges, out), (top_k, include_tail, pool_size, causal, kv_len)
    )


@explainable
def top_keys(
    q: Array,
    k: Array,
    weights: Array,
    top_k: int,
    *,
    pool_size: int = 1,
    include_tail: bool = False,
    causal: bool = False,
    kv_len: int | None = None,
    kv_lens: Array | None = None,
    block_table: Array | None = None,
    out: Array | None = None,
    cu_seqlens_q: Array | None = None,
    key_ranges: Array | None = None,
    k_scales: Array | None = None,
) -> Array:
    """`select_keys` of `indexer_scores`, with their arguments, on at most 256 MiB of scores at a time."""
    return TOP_KEYS.call(
        (q, k, weights, k_scales, block_table, kv_lens, cu_seqlens_q, key_ranges, out),
        (top_k, include_tail, pool_size, causal, kv_len),
    )


@explainable
def indices_to_mask(indices: Array, kv_len: int, *, out: Array | None = None) -> Array:
    """The boolean mask, `[batch, 1, q_len, kv_len]`, that is True at `indices`, `[batch, q_len, n_sel]`.

    A slot outside `0 .. kv_len - 1` is dead and unmasks nothing.
    """
    return INDICES_TO_MASK.call((indices, out), (kv_len,))
