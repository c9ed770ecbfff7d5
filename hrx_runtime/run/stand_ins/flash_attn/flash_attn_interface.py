"""The drop-in calls, counted. As under `hrx.enable`, dropout is left to torch."""

import functools
import inspect
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NoReturn

import torch

from hrx_runtime.dispatch.errors import UnsupportedError
from hrx_runtime.dispatch.frameworks import Array
from hrx_runtime.integrations import flash_attn as drop_ins
from hrx_runtime.integrations.flash_attn.conventions import score_options
from hrx_runtime.integrations.switch import count

__all__ = drop_ins.__all__

_BEYOND_SDPA = ("softcap", "return_attn_probs", "block_table", "k_cache", "out", "seqused_k", "vllm_options")


def _served(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)
    positions = [index for index, name in enumerate(signature.parameters) if name == "dropout_p"]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dropout_p") or any(args[index] for index in positions if index < len(args)):
            arguments = signature.bind(*args, **kwargs).arguments
            if not any(_is_given(arguments.get(name)) for name in _BEYOND_SDPA):
                return _by_torch(arguments)
        result = function(*args, **kwargs)
        if not torch.compiler.is_compiling():
            count(None)
        return result

    return call


def _is_given(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or bool(value)


def _by_torch(arguments: Mapping[str, Any]) -> Array:
    if "qkv" in arguments:
        q, k, v = arguments["qkv"].unbind(-3)
    else:
        q = arguments["q"]
        k, v = arguments["kv"].unbind(-3) if "kv" in arguments else (arguments["k"], arguments["v"])
    slopes = arguments.get("alibi_slopes")
    if q.ndim == 4:
        return _sdpa(q, k, v, slopes, arguments)
    q_spans, k_spans = (
        pairwise(arguments.get(name, arguments.get("cu_seqlens")).tolist())
        for name in ("cu_seqlens_q", "cu_seqlens_k")
    )
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    for sequence, (q_span, k_span) in enumerate(zip(q_spans, k_spans, strict=True)):
        queries, keys = slice(*q_span), slice(*k_span)
        own_slopes = slopes if slopes is None or slopes.ndim == 1 else slopes[sequence]
        out[queries] = _sdpa(q[None, queries], k[None, keys], v[None, keys], own_slopes, arguments)[0]
    return out


def _sdpa(q: Array, k: Array, v: Array, slopes: Array | None, arguments: Mapping[str, Any]) -> Array:
    causal, window = arguments.get("causal", False), arguments.get("window_size")
    options = score_options(arguments.get("softmax_scale"), causal, window, 0.0, slopes)
    left, right = options["window_size"]
    q_len, kv_len = q.shape[1], k.shape[1]
    mask = None
    if slopes is not None or max(left, right) >= 0 or (causal and q_len != kv_len):
        positions = torch.arange(kv_len - q_len, kv_len, device=q.device)
        behind = positions[:, None] - torch.arange(kv_len, device=q.device)
        right = 0 if causal else right
        mask = ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))
        if slopes is not None:
            mask = (-slopes[..., None, None] * behind.abs()).to(q.dtype).where(mask, -torch.inf)
    return torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)),
        mask,
        arguments.get("dropout_p", 0.0),
        bool(causal) and mask is None,
        scale=options["scale"],
        enable_gqa=q.shape[2] != k.shape[2],
    ).transpose(1, 2)


def _private_entry(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError("`hrx run` serves FlashAttention's public calls only; install flash-attn for this")


# diffusers gives up on the whole package unless it can import these, which serve its context parallelism.
_wrapped_flash_attn_forward = _wrapped_flash_attn_backward = _private_entry

globals().update({name: _served(getattr(drop_ins, name)) for name in __all__})
