"""torch's `scaled_dot_product_attention`, on these kernels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ..attn.api import attention
from ..dispatch.errors import UnsupportedError
from ..dispatch.frameworks import Array
from . import nested
from .explaining import drop_in


def refuse_dropout(name: str, probability: float) -> None:
    if probability:
        raise UnsupportedError(f"{name} is {probability}; these kernels have no dropout, so 0 is wanted")


def plain(value: Any) -> Any:
    """The peers take a tensor where they want a number, or two of them, and read it on the host."""
    # Dynamo's symbols have no hasattr, and torch 2.9's cannot trace `int | float`.
    if isinstance(value, (int, float)) or not hasattr(value, "tolist"):
        return value
    return value.item() if math.prod(value.shape) == 1 else value.tolist()


def autocast(*tensors: Array) -> tuple[Array, ...]:
    """The tensors in the type that `torch.autocast` gives to attention, if it is on."""
    import torch

    device_type = tensors[0].device.type
    if not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return tuple(x if x.dtype == torch.float64 else x.to(dtype) for x in tensors)


@drop_in
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """As torch's: tensors are `[..., heads, tokens, d]`, and `is_causal` is aligned top-left."""
    import torch

    refuse_dropout("dropout_p", dropout_p)
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}; a torch tensor is wanted")
        if x.ndim < 2:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; [..., tokens, d] is wanted")
    scale = plain(scale)
    query, key, value = (query, key, value) if query.is_meta else autocast(query, key, value)
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None:
            raise ValueError("attn_mask is given with nested tensors, which take none, as in torch")
        if nested.is_packed(query, key, value, is_causal, enable_gqa):
            return nested.attend_packed(query, key, value, is_causal, scale)
        one = partial(scaled_dot_product_attention, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)
        return nested.attend_one_by_one(one, query, key, value)
    if not (query.shape[-1] and value.shape[-1]):  # the kernels want a channel, and zeros change nothing
        query, key, value = (torch.nn.functional.pad(x, (0, 1)) for x in (query, key, value))
        out = scaled_dot_product_attention(query, key, value, attn_mask, 0.0, is_causal, scale, enable_gqa)
        return out[..., :-1].contiguous()

    bottom_right = False
    if attn_mask is not None and hasattr(attn_mask, "variant"):  # a CausalBias, whose elements mean nothing
        bottom_right = attn_mask.variant.name == "LOWER_RIGHT"
        is_causal, attn_mask = is_causal or not bottom_right, None
    if query.dtype == torch.float64 or query.is_meta:  # which the kernels would round, or cannot read
        if bottom_right:
            q_len, kv_len = query.shape[-2], key.shape[-2]
            attn_mask = query.new_ones(q_len, kv_len, dtype=torch.bool).tril(kv_len - q_len)
        # By its op, since a program may have put this very function in the place of torch's.
        return torch.ops.aten.scaled_dot_product_attention(
            query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return attend(query, key, value, attn_mask, is_causal, bottom_right, scale, enable_gqa)


def attend(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None,
    top_left: bool,
    bottom_right: bool,
    scale: float | None,
    enable_gqa: bool,
    out: Array | None = None,
    attention: Callable[..., Array] = attention,
) -> Array:
    """Brings tensors of any rank, and either causal alignment, into `attention`'s terms."""
    import torch

    rank = max(query.ndim, key.ndim, value.ndim)
    query, key, value = (_with_rank(x, max(rank, 4)) for x in (query, key, value))
    batch_shape = query.shape[:-3]
    if rank != 4 or not query.shape[:2] == key.shape[:2] == value.shape[:2]:
        batch_shape = torch.broadcast_shapes(batch_shape, key.shape[:-3], value.shape[:-3])
        query, key, value = (_one_batch_axis(x, batch_shape) for x in (query, key, value))
        query, key, value = _broadcast_heads(query, key, value, enable_gqa)
    if attn_mask is not None and rank > 4:
        attn_mask = _one_batch_axis(_with_rank(attn_mask, rank), batch_shape)

    q_len, right = query.shape[2], -1
    if top_left:
        if attn_mask is not None:
            attn_mask = attn_mask.expand(*attn_mask.shape[:-1], key.shape[2])[..., :q_len]
        key, value = key[:, :, :q_len], value[:, :, :q_len]
        right = q_len - key.shape[2]
    if out is not None:
        out = (out if rank == 4 else out.view(-1, *query.shape[1:3], out.shape[-1])).transpose(1, 2)
    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        scale=scale,
        causal=bottom_right,
        window_size=(-1, right),
        mask=attn_mask,
        out=out,
    ).transpose(1, 2)
    return out if rank == 4 else out.reshape((*batch_shape, *out.shape[1:])[-rank:])


def _with_rank(x: Array, rank: int) -> Array:
    return x if x.ndim >= rank else x[(None,) * (rank - x.ndim)]


def _one_batch_axis(x: Array, batch_shape: tuple[int, ...]) -> Array:
    return x.expand(*batch_shape, -1, -1, -1).flatten(0, -4)


def _broadcast_heads(query: Array, key: Array, value: Array, enable_gqa: bool) -> tuple[Array, ...]:
    q_heads, kv_heads = query.shape[1], max(key.shape[1], value.shape[1])
    if not enable_gqa and q_heads != kv_heads and min(q_heads, kv_heads) != 1:
        raise ValueError(f"query has {q_heads} heads and key has {kv_heads}; that needs enable_gqa=True")
    if enable_gqa and min(key.shape[1], value.shape[1]) > 1 and key.shape[1] != value.shape[1]:
        kv_heads = math.lcm(key.shape[1], value.shape[1])
        key, value = (x.repeat_interleave(kv_heads // x.shape[1], 1) for x in (key, value))
    return tuple(x.expand(-1, kv_heads, -1, -1) if x.shape[1] == 1 else x for x in (query, key, value))
