"""The masks of `attn_implementation="hrx"`.

A layer gets a `CausalMask`, or else what stock attention gets: None, or a tensor that is all that applies.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from ...dispatch.errors import UnsupportedError
from ...dispatch.frameworks import Array

BRIEF_MASK_MODELS = frozenset(
    [
        "deepseek_v3",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_oss",
        "llama",
        "mistral",
        "mixtral",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_5_moe_text",
        "qwen3_5_text",
        "qwen3_moe",
        "qwen3_next",
    ]
)
"""These only pass their mask on, so it can be a `CausalMask`. Any other may compute with it."""


@dataclass(frozen=True)
class CausalMask:
    """A causal mask in brief. `generate` may make it, and give it to the model as if it had four axes."""

    shape: tuple[int, int, int, int]
    """Of the whole mask. transformers takes the number of keys from one layer of the cache."""
    spare_keys: int
    """The end of a static cache, which no token has reached."""
    window: int | None
    padding: Array | None
    """Boolean `[batch, keys in use]`, false for padding."""
    ndim = 4

    def keys_in_use(self, layer: Any, keys: int) -> int:
        """Of a layer that holds `keys`. Layers may differ, unless the mask speaks of particular keys."""
        if keys != self.shape[3] and (self.spare_keys or self.padding is not None):
            raise _other_length(layer, keys, self.shape[3])
        return keys - self.spare_keys


def make_mask(*, config: Any = None, **request: Any) -> CausalMask | Array | None:
    padding = request.get("attention_mask")
    if isinstance(padding, CausalMask):
        return padding
    if config is None or config.model_type not in BRIEF_MASK_MODELS:
        return masking_utils.eager_mask(config=config, **request)
    q_offset = request["q_offset"]
    # transformers allows the skip only if nothing is laid over the causal or sliding pattern.
    if not request["allow_is_causal_skip"] or (isinstance(q_offset, torch.Tensor) and is_tracing(q_offset)):
        return masking_utils.sdpa_mask(**request | {"allow_is_causal_skip": False})

    first_key, tokens, keys = request["kv_offset"], request["q_length"], request["kv_length"]
    in_use = tokens - first_key + (int(q_offset) if isinstance(q_offset, torch.Tensor) else q_offset)
    if in_use > keys:
        raise ValueError(f"the call needs room for {in_use} keys, and its cache or attention_mask has {keys}")
    if padding is not None:
        padding = masking_utils.prepare_padding_mask(padding, in_use, first_key)
        padding = padding[:, first_key : first_key + in_use]
        if not is_tracing(padding) and padding.all():
            padding = None
    shape = (request["batch_size"], 1, tokens, keys)
    return CausalMask(shape, keys - in_use, request.get("local_size"), padding)


def is_whole(mask: Any) -> bool:
    return isinstance(mask, torch.Tensor) and mask.ndim == 4


def refuse_integers(mask: Array) -> None:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise UnsupportedError(
            f"attention_mask is {mask.dtype} of shape {tuple(mask.shape)}, which may flag the visible keys "
            "or be added to the scores; pass mask.bool() or mask.float()"
        )


def fit_whole(mask: Array, layer: Any, tokens: int, keys: int) -> Array | None:
    """The mask for a layer that holds `keys`. One that hides nothing from one token fits any number."""
    refuse_integers(mask)
    if mask.shape[-1] in (1, keys):
        return mask
    if tokens > 1 or is_tracing(mask) or (mask.any() if mask.is_floating_point() else not mask.all()):
        raise _other_length(layer, keys, mask.shape[-1])
    return None


def both(mask: Array | None, other: Array) -> Array:
    """Either may be Boolean or additive."""
    if mask is None:
        return other
    if mask.is_floating_point():
        return mask + other if other.is_floating_point() else mask.where(other, -torch.inf)
    return other.where(mask, -torch.inf) if other.is_floating_point() else mask & other


def _other_length(layer: Any, keys: int, masked_keys: int) -> ValueError:
    return ValueError(
        f"{type(layer).__name__} {getattr(layer, 'layer_idx', '')} has {keys} keys, and the mask is for "
        f"{masked_keys}; the layers of a cache may differ in length only where the mask hides none of them"
    )
