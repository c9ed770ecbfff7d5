"""`vllm.vllm_flash_attn.flash_attn_varlen_func`, whose arguments have another order than FlashAttention's."""

from typing import Any

from ...attn.api import attention
from ...dispatch.copying import copy
from ...dispatch.errors import UnsupportedError
from ...dispatch.frameworks import Array
from ..explaining import drop_in
from ..sdpa import refuse_dropout
from .conventions import Window, score_options, with_lse_by_head


@drop_in
def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    max_seqlen_q: int,
    cu_seqlens_q: Array,
    max_seqlen_k: int,
    cu_seqlens_k: Array | None = None,
    seqused_k: Array | None = None,
    q_v: Array | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = None,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Array | None = None,
    return_softmax_lse: bool = False,
    out: Array | None = None,
    scheduler_metadata: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    num_splits: int = 0,
    output_scale: None = None,
    fa_version: int = 2,
    s_aux: Array | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Array | None = None,
    mask_mod: None = None,
    block_sparse_tensors: None = None,
    aux_tensors: None = None,
    aux_tensor_leading_dims: None = None,
    dynamic_causal: None = None,
    gather_kv_indices: None = None,
    gather_kv_valid_length: None = None,
) -> Any:
    """As vLLM's: `out`, or `(out, lse)` with `return_softmax_lse`. `seqused_k` gives the keys' lengths."""
    refuse_dropout("dropout_p", dropout_p)
    _refuse_flash_attention_4(
        output_scale=output_scale,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        aux_tensors=aux_tensors,
        dynamic_causal=dynamic_causal,
        gather_kv_indices=gather_kv_indices,
        gather_kv_valid_length=gather_kv_valid_length,
        q_v=q_v if fa_version == 4 else None,  # whose LSE has another layout there
    )
    if cp_world_size != 1:
        raise UnsupportedError(f"cp_world_size is {cp_world_size}; context parallelism is not supported")
    if seqused_k is None:
        if cu_seqlens_k is None:
            raise ValueError("cu_seqlens_k and seqused_k are None; one of them is wanted")
        if block_table is not None:
            seqused_k = cu_seqlens_k.diff()
    options: dict[str, Any] = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes) | {
        "sinks": s_aux,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k if block_table is None else None,
        "kv_lens": seqused_k,
        "block_table": block_table,
        "return_lse": return_softmax_lse,
    }
    if _is_fp8(q) or (k_descale is not None and _is_fp8(k)) or (v_descale is not None and _is_fp8(v)):
        if q_v is not None:
            raise ValueError("q_v is given with fp8 inputs; 16-bit q, k and v are wanted")
        result = _attend_in_fp8(q, k, v, q_descale, k_descale, v_descale, out, options)
    else:  # vLLM passes descales with 16-bit inputs too, and they mean nothing
        if q_v is not None:
            options["scale"] = q.shape[-1] ** -0.5 if softmax_scale is None else options["scale"]
            q, k = _with_value_scores(q, q_v, k, v)
        result = attention(q, k, v, out=out, **options)
    return with_lse_by_head(result, return_softmax_lse)


def _refuse_flash_attention_4(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise UnsupportedError(f"{name} is given; FlashAttention-4's own options are not supported")


def _is_fp8(x: Array) -> bool:
    return "float8" in str(getattr(x, "dtype", ""))


def _attend_in_fp8(
    q: Array,
    k: Array,
    v: Array,
    q_descale: Array | None,
    k_descale: Array | None,
    v_descale: Array | None,
    out: Array | None,
    options: dict[str, Any],
) -> Any:
    """A descale is `[sequences, kv_heads]` and lies on the device, so it goes into a query or a result."""
    import torch

    ends = options["cu_seqlens_q"][1:]
    sequences = torch.searchsorted(ends[:-1], torch.arange(len(q), device=q.device), right=True)

    def descaled(rows: Array, stored: Array, descale: Array | None) -> Array:
        if descale is None or not _is_fp8(stored):
            return rows
        by_token = descale.expand(len(ends), k.shape[-2])[sequences]
        return (rows.unflatten(1, (k.shape[-2], -1)) * by_token[..., None, None]).flatten(1, 2)

    result = attention(descaled(descaled(q.float(), q, q_descale), k, k_descale), k, v, **options)
    unscaled = result[0] if options["return_lse"] else result
    scaled = descaled(unscaled, v, v_descale).to(torch.bfloat16 if _is_fp8(q) else q.dtype)
    out = scaled if out is None else copy(scaled, out=out)
    return (out, result[1]) if options["return_lse"] else out


def _with_value_scores(q: Array, q_v: Array, k: Array, v: Array) -> tuple[Array, Array]:
    """The query and keys whose product is `q_v @ v + q @ k`. A latent cache holds such keys already."""
    import torch

    if q_v.shape != (*q.shape[:-1], v.shape[-1]) or k.shape[:-1] != v.shape[:-1]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, q_v, k, v))
        raise ValueError(f"q, q_v, k and v have shapes {shapes}; q_v shaped like the result is wanted")
    k_follows_v = (
        not torch.compiler.is_compiling()
        and k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
        and (k.dtype, k.stride()) == (v.dtype, v.stride())
        and k.storage_offset() == v.storage_offset() + v.shape[-1] * v.stride(-1)
    )
    shape = (*v.shape[:-1], v.shape[-1] + k.shape[-1])
    return torch.cat([q_v, q], -1), v.as_strided(shape, v.stride()) if k_follows_v else torch.cat([v, k], -1)
