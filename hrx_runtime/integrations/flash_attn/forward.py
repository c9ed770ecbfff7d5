"""The calls without a cache. Their signatures are FlashAttention's, so each is written out."""

from typing import Any

from ...attn.api import attention
from ...dispatch.frameworks import Array
from ..explaining import drop_in
from ..sdpa import refuse_dropout
from . import vllm
from .conventions import Window, score_options, with_lse_by_head


@drop_in
def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    out: Array | None = None,
) -> Any:
    """As FlashAttention's: tensors are `[batch, tokens, heads, d]`, and `causal` is aligned bottom-right.

    `return_attn_probs` gives `(out, lse, probabilities)`; as there without dropout, the last is empty.
    """
    refuse_dropout("dropout_p", dropout_p)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    result = attention(q, k, v, out=out, return_lse=return_attn_probs, **options)
    return (*with_lse_by_head(result, True), q.new_empty(0)) if return_attn_probs else result


@drop_in
def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Array | None = None,
    *,
    seqused_k: Array | None = None,
    return_softmax_lse: bool = False,
    out: Array | None = None,
    **vllm_options: Any,
) -> Any:
    """As FlashAttention's: tensors are `[tokens, heads, d]`, or `k` and `v` are pages, with `block_table`.

    It also takes, by keyword, all that vLLM's variant adds.
    """
    result = vllm.flash_attn_varlen_func(
        q,
        k,
        v,
        max_seqlen_q,
        cu_seqlens_q,
        max_seqlen_k,
        cu_seqlens_k,
        seqused_k,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        block_table=block_table,
        return_softmax_lse=return_softmax_lse or return_attn_probs,
        out=out,
        **vllm_options,
    )
    return (*result, q.new_empty(0)) if return_attn_probs else result


@drop_in
def flash_attn_qkvpacked_func(
    qkv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` of `[batch, tokens, 3, heads, d]`."""
    q, k, v = _unpacked("qkv", qkv, 3)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)


@drop_in
def flash_attn_kvpacked_func(
    q: Array,
    kv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` of `q` and `[batch, tokens, 2, kv_heads, d]`."""
    k, v = _unpacked("kv", kv, 2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)


@drop_in
def flash_attn_varlen_qkvpacked_func(
    qkv: Array,
    cu_seqlens: Array,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` of `[tokens, 3, heads, d]`."""
    q, k, v = _unpacked("qkv", qkv, 3)
    arguments = q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(*arguments + options, return_attn_probs)


@drop_in
def flash_attn_varlen_kvpacked_func(
    q: Array,
    kv: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` of `q` and `[tokens, 2, kv_heads, d]`."""
    k, v = _unpacked("kv", kv, 2)
    arguments = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(*arguments + options, return_attn_probs)


def _unpacked(name: str, packed: Array, parts: int) -> list[Array]:
    if packed.ndim < 4 or packed.shape[-3] != parts:
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; [..., {parts}, heads, d] is wanted")
    return [packed[..., part, :, :] for part in range(parts)]
