"""What a call of a model says of its tokens: their padding, and how many came before them."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin
from transformers.utils.import_utils import is_tracing

from ...attn.division import PREFILL_ROWS
from ...dispatch.errors import UnsupportedError
from ...dispatch.frameworks import Array
from . import masks, texts

HOLDS_PACKED_TEXTS = "_hrx_holds_packed_texts"
"""An attribute of a cache."""
ATTENTION_TYPES = ("full_attention", "sliding_attention")
"""Keys of a dict of masks."""
TOKEN_AXES = {"input_ids": 2, "inputs_embeds": 3}
"""The arguments that may hold a call's tokens, and how many axes each has."""

Arguments = dict[str, Any]


class Call:
    """The arguments of a model's `forward`, by name."""

    def __init__(self, config: Any, arguments: Arguments) -> None:
        self.config, self.arguments = config, arguments
        self.mask, self.cache = arguments.get("attention_mask"), texts.cache_among(arguments.values())
        self.tokens: Array = None
        """`[batch, tokens, ...]`, if the model was given any."""
        for name, axes in TOKEN_AXES.items():
            if getattr(arguments.get(name), "ndim", None) == axes:
                self.tokens = arguments[name]

    def attention_mask(self) -> Any:
        """A dict has a mask for each type of layer."""
        if isinstance(self.mask, Mapping):
            for name in ATTENTION_TYPES:
                if name in self.mask:
                    return masks.read(self.mask[name])
        return masks.read(self.mask)

    def mask_is_padding(self) -> bool:
        """Any other mask is the caller's word on who sees whom, whatever the positions are."""
        mask = self.attention_mask()
        return mask is None or isinstance(mask, masks.CausalMask) or getattr(mask, "ndim", None) == 2

    def real_tokens(self) -> Array:
        padding = self.attention_mask() if self.mask_is_padding() else None
        if isinstance(padding, masks.CausalMask):
            return texts.real_tokens(padding.padding, self.tokens)
        return texts.real_tokens(padding, self.tokens, self.static_length())

    def crosses(self) -> bool:
        names = ("encoder_hidden_states", "cross_attention_states")
        return any(self.arguments.get(name) is not None for name in names)

    def parts_at_jumps(self) -> bool:
        """With no mask and no cache, transformers' own mask begins a text at any jump in the positions."""
        asked = self.arguments.get("use_cache")
        caches = getattr(self.config, "use_cache", False) if asked is None else asked
        return self.mask is None and self.cache is None and not caches

    def cached(self) -> Array | int:
        """How many tokens the cache holds. A static one keeps that on the device."""
        for layer in getattr(self.cache, "layers", ()):
            if isinstance(layer, CacheLayerMixin):
                return layer.get_seq_length()
        return 0 if self.cache is None else self.cache.get_seq_length()

    def static_length(self) -> Array | int | None:
        """A copy, since the cache counts in place."""
        return self.cached() + 0 if getattr(self.cache, "is_compileable", False) else None

    def follows_tokens(self) -> bool:
        cached = self.cached()
        return not (isinstance(cached, torch.Tensor) and is_tracing(cached)) and bool(cached > 0)

    def is_decode(self) -> bool:
        """A few tokens that may follow cached ones. Such a step never waits for the device."""
        cached = self.cached()
        return bool(self.tokens.shape[1] < PREFILL_ROWS and (isinstance(cached, torch.Tensor) or cached > 0))

    def refuse_unclear_masks(self, causal: bool) -> None:
        by_type = self.mask if isinstance(self.mask, Mapping) else {"": self.mask}
        for name, mask in by_type.items():
            if masks.is_whole(mask):
                masks.refuse_integers(mask)
            elif mask is None and causal and name in ATTENTION_TYPES and self.static_length() is not None:
                raise UnsupportedError(
                    f"attention_mask[{name!r}] is None, which does not say how much of the static cache is "
                    "in use; pass the mask of two axes, or none at all"
                )

    def refuse_to_follow_packed_texts(self) -> None:
        if not getattr(self.cache, HOLDS_PACKED_TEXTS, False):
            return
        if self.follows_tokens() or (self.static_length() is not None and is_tracing()):
            raise UnsupportedError(
                "the cache holds packed texts, and a later token would see them all; to go on with a text, "
                "give it a row of the batch"
            )
        setattr(self.cache, HOLDS_PACKED_TEXTS, False)
