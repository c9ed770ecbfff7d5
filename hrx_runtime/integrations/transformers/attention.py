"""The attention function of `attn_implementation="hrx"`."""

from collections.abc import Mapping
from typing import Any

from ...attn.api import attention
from ...dispatch.errors import UnsupportedError
from ...dispatch.frameworks import Array
from ..sdpa import autocast, refuse_dropout
from . import latent, masks, texts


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
        absorbed = latent.pays_to_absorb(module, query, sparse=arguments.get("indices") is not None)
        query, key, value = (latent.absorb if absorbed else latent.expand)(module, query, key)
    q, k, v = (x.transpose(1, 2) for x in autocast(query, key, value))

    mask, causal = attention_mask, False
    if isinstance(mask, masks.CausalMask):
        keys = mask.keys_in_use(module, k.shape[1])
        k, v, causal = k[:, :keys], v[:, :keys], True
        arguments["sliding_window"] = mask.window
        mask = None if mask.padding is None else mask.padding[:, None, None].to(q.device)
    elif mask is not None:
        mask = masks.fit_whole(mask, module, q.shape[1], k.shape[1])
    else:
        asked = arguments.get("is_causal")
        causal = bool(getattr(module, "is_causal", False) if asked is None else asked)
    options, indices = layer_options(arguments, causal), arguments.get("indices")
    if (bias := arguments.get("position_bias")) is not None:
        mask = masks.both(mask, bias)

    if (packed := texts.of_layer(arguments, q)) is not None and not packed.in_mask:
        packed.taken = True
        if packed.counted and mask is None and indices is None and k.shape[:2] == q.shape[:2]:
            q, k, v = (x.flatten(0, 1) for x in (q, k, v))
            options["cu_seqlens_q"] = options["cu_seqlens_k"] = packed.offsets.to(q.device)
        else:
            mask = masks.both(mask, packed.same_text(k.shape[1]).to(q.device))
    elif q.shape[0] == 1:  # learned queries, which pool each sequence of a batch
        q = q.expand(k.shape[0], -1, -1, -1)

    out = attention(q, k, v, mask=mask, indices=indices, **options)
    if out.ndim == 3:
        out = out.unflatten(0, (query.shape[0], -1))
    return latent.project_values(module, out) if absorbed else out, None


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
