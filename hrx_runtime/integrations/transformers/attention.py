"""The attention function of `attn_implementation="hrx"`."""

from collections.abc import Mapping
from typing import Any

import torch

from ...attn.api import attention
from ...dispatch.errors import UnsupportedError
from ...dispatch.frameworks import Array
from ...sparse.api import indices_to_mask
from ..sdpa import autocast, refuse_dropout
from . import batching, indexer, latent, masks, texts
from .deferred import whole
from .pages import Pages


def layer_options(arguments: Mapping[str, Any], causal: bool = True) -> dict[str, Any]:
    """`attention`'s options, from the keyword arguments that a layer gives its attention function."""
    window = arguments.get("sliding_window") if causal else None  # counts the query's own position
    return {
        "scale": arguments.get("scaling"),
        "causal": causal,
        "window_size": (window - 1 if window else -1, -1),
        "softcap": arguments.get("softcap") or 0.0,
        "sinks": arguments.get("s_aux", arguments.get("sinks")),
    }


def attention_forward(
    module: Any, query: Array, key: Array, value: Array, attention_mask: Any, **arguments: Any
) -> tuple[Array, None]:
    """Takes `[batch, heads, tokens, d]` and returns `[batch, tokens, heads, d]`, with no weights."""
    _refuse_unsupported(module, arguments)
    absorbed = False
    if latent.is_latent(value):
        sparse = arguments.get("indices") is not None
        # The backward's matrix kernels do not take so wide a head.
        absorbed = not _needs_gradient(query, key) and latent.pays_to_absorb(module, query, sparse)
        query, key, value = (latent.absorb if absorbed else latent.expand)(module, query, key)
    pages = Pages.behind(key, value) if arguments.get("indices") is None else None
    if pages is None:
        q, k, v = (x.transpose(1, 2) for x in autocast(query, whole(key), whole(value)))
    else:
        q, (k, v) = autocast(query)[0].transpose(1, 2), pages.pools
    if arguments.get(batching.KEYWORD):
        options = layer_options(arguments) | batching.layout(module, arguments, pages)
        out = attention(q[0], *((k[0], v[0]) if pages is None else (k, v)), **options)[None]
    else:
        out = _attend_rows(module, q, k, v, pages, masks.read(attention_mask), arguments)
    return latent.project_values(module, out) if absorbed else out, None


def _attend_rows(
    module: Any, q: Array, k: Array, v: Array, pages: Pages | None, mask: Any, arguments: dict[str, Any]
) -> Array:
    batch, keys = k.shape[:2] if pages is None else (len(pages.table), pages.length)
    causal, packed = False, texts.of_layer(arguments, q)
    if isinstance(mask, masks.CausalMask):
        keys, causal = mask.keys_in_use(module, keys), True
        if mask.spare_keys:
            k, v = k[:, :keys], v[:, :keys]
        arguments["sliding_window"], packed = mask.window, packed if mask.packed is None else mask.packed
        mask = None if mask.padding is None else mask.padding[:, None, None].to(q.device)
    elif mask is not None:
        mask = masks.fit_whole(mask.to(q.device), module, q.shape[1], keys)
    else:
        asked = arguments.get("is_causal")
        causal = bool(getattr(module, "is_causal", False) if asked is None else asked)
    options, indices = layer_options(arguments, causal), arguments.get("indices")
    if (bias := arguments.get("position_bias")) is not None:
        mask = masks.both(mask, whole(bias))

    if packed is not None and not packed.in_mask:
        packed.taken = True
        if (
            packed.counted
            and mask is None
            and indices is None
            and pages is None
            and k.shape[:2] == q.shape[:2]
        ):
            offsets = packed.offsets.to(q.device)
            tokens = (x.flatten(0, 1) for x in (q, k, v))
            out = attention(*tokens, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **options)
            return out.unflatten(0, (batch, -1))
        if indices is None or mask is not None or not packed.counted:  # else the indexer kept to the text
            mask = masks.both(mask, packed.same_text(keys).to(q.device))
    elif q.shape[0] == 1:  # learned queries, which pool each sequence of a batch
        q = q.expand(batch, -1, -1, -1)
    if pages is not None:
        options |= {"block_table": pages.table, "kv_lens": pages.lengths}
        mask = pages.over_all_held(mask, q.shape[1], options["window_size"][0])
    if mask is not None:
        options["max_visible"] = indexer.most_visible(module)
    if indices is not None and _needs_gradient(q, k, v):
        mask, indices = masks.both(mask, indices_to_mask(indices, keys)), None
    return attention(q, k, v, mask=mask, indices=indices, **options)


def _needs_gradient(*tensors: Array) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _refuse_unsupported(module: Any, arguments: Mapping[str, Any]) -> None:
    refuse_dropout("attention's dropout, which model.eval() turns off,", arguments.get("dropout", 0.0))
    by_default = getattr(getattr(module, "config", None), "output_attentions", False)
    if arguments.get("output_attentions", by_default):
        raise UnsupportedError(
            "output_attentions is True, and these kernels never form the weights; "
            'attn_implementation="eager" gives them'
        )
    if arguments.get("block_indices") is not None:
        raise UnsupportedError(f"{type(module).__name__} selects blocks of keys, which is not supported")
