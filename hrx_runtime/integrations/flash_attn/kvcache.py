"""The call that fills a cache and attends to it."""

from typing import Any

from ...attn.api import attention
from ...dispatch.frameworks import Array
from ..explaining import drop_in
from .appending import append_and_attend
from .conventions import Window, score_options, with_lse_by_head


@drop_in
def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: int | Array | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    block_table: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Array | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    out: Array | None = None,
    scheduler_metadata: Array | None = None,
    fa_version: int = 2,
) -> Any:
    """As FlashAttention's: writes `k` and `v` into the caches at `cache_seqlens`, then attends to them."""
    import torch

    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("k and v are wanted together, and so are rotary_cos and rotary_sin")
    if k is None and rotary_cos is not None:
        raise ValueError("rotary_cos and rotary_sin turn new keys, so they need k and v")
    if k is not None and cache_seqlens is None:
        raise ValueError("k and v are written at cache_seqlens, which is None")
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError("block_table and cache_batch_idx both place the sequences; one is wanted")

    _expect_shape("q", q, batch=None, q_len=None, q_heads=None, d=None)
    batch = q.shape[0]
    _expect_shape("k_cache", k_cache, rows=None, tokens=None, kv_heads=None, d=None)
    _expect_shape("k", k, batch=batch, tokens=None, kv_heads=None, d=None)
    _expect_shape("block_table", block_table, batch=batch, max_pages=None)
    _expect_shape("cache_batch_idx", cache_batch_idx, batch=batch)

    if cache_batch_idx is not None:
        block_table = cache_batch_idx[:, None]  # each row of the cache is one page
    elif block_table is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    lengths: Array = capacity if cache_seqlens is None else cache_seqlens
    if not isinstance(lengths, torch.Tensor):
        lengths = torch.full((batch,), lengths, device=q.device)
    _expect_shape("cache_seqlens", lengths, batch=batch)

    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"block_table": block_table, "out": out, "return_lse": return_softmax_lse}
    if cache_leftpad is not None:
        options["mask"] = torch.arange(capacity, device=q.device) >= cache_leftpad[:, None, None, None]
    if k is None:
        result = attention(q, k_cache, v_cache, kv_lens=lengths, **options)
        return with_lse_by_head(result, return_softmax_lse)

    positions = lengths[:, None] + torch.arange(k.shape[1], device=q.device)
    if rotary_cos is not None and rotary_sin is not None:
        _expect_shape("rotary_cos", rotary_cos, positions=None, pairs=None)
        _expect_shape("rotary_sin", rotary_sin, positions=rotary_cos.shape[0], pairs=rotary_cos.shape[1])
        ordered = options["causal"] or options["window_size"] != (-1, -1)
        q_positions = lengths[:, None] + torch.arange(q.shape[1] if ordered else 1, device=q.device)
        q = _rotate(q, q_positions, rotary_cos, rotary_sin, rotary_interleaved)
        k = _rotate(k, positions, rotary_cos, rotary_sin, rotary_interleaved)
    slots = _slots(positions, k_cache, block_table, capacity)
    result = append_and_attend(q, k_cache, v_cache, k, v, slots, kv_lens=lengths + k.shape[1], **options)
    return with_lse_by_head(result, return_softmax_lse)


def _expect_shape(name: str, x: Array | None, /, **axes: int | None) -> None:
    """For what torch indexes before any kernel's own checks. An extent of None is any."""
    if x is None:
        return
    if not hasattr(x, "shape"):
        raise TypeError(f"{name} is a {type(x).__name__}; a torch tensor is wanted")
    extents = zip(axes.values(), x.shape, strict=False)
    if x.ndim != len(axes) or any(wanted is not None and wanted != extent for wanted, extent in extents):
        shape = ", ".join(axis if extent is None else f"{axis}={extent}" for axis, extent in axes.items())
        raise ValueError(f"{name} has shape {tuple(x.shape)}; [{shape}] is wanted")


def _slots(positions: Array, cache: Array, block_table: Array | None, capacity: int) -> Array:
    """A position past its sequence's capacity gets a slot past the cache, and not a neighbour's."""
    import torch

    page_count, page_size = cache.shape[:2]
    inside = positions.clamp(0, capacity - 1)
    if block_table is None:
        pages = torch.arange(len(positions), device=positions.device)[:, None]
    else:
        pages = block_table.gather(1, inside // page_size).long()
    return torch.where(positions == inside, pages * page_size + inside % page_size, page_count * page_size)


def _rotate(x: Array, positions: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """`cos` and `sin` are `[positions, pairs]`. `rope` takes frequencies, and not such tables."""
    import torch

    pairs = cos.shape[-1]
    if 2 * pairs > x.shape[-1]:
        raise ValueError(f"rotary_cos has {pairs} pairs; at most half of d={x.shape[-1]} is wanted")
    cos, sin = cos[positions][:, :, None].float(), sin[positions][:, :, None].float()
    pair_axis = -1 if interleaved else -2
    a, b = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(pair_axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], pair_axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * pairs :]], -1)
