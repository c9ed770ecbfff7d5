"""The masks of `attn_implementation="hrx"`.

To a model, each is eager attention's. It is deferred, so attention can read its brief form instead.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from ...dispatch.errors import UnsupportedError
from ...dispatch.frameworks import Array
from . import texts
from .deferred import brief_of, defer, whole
from .texts import Texts


@dataclass(frozen=True)
class Flags:
    """Any mask, as Booleans that broadcast to it. Unlike eager's lowest number, False hides a key."""

    shape: tuple[int, int, int, int]
    visible: Array

    def build(self, dtype: Any) -> Array:
        return _additive(self.visible.expand(self.shape), dtype)


@dataclass(frozen=True)
class CausalMask:
    """A causal mask in brief. `generate` may make it, and give it to the model."""

    shape: tuple[int, int, int, int]
    """Of the whole mask. transformers takes the number of keys from one layer of the cache."""
    spare_keys: int
    """The end of a static cache, which no token has reached."""
    window: int | None
    padding: Array | None
    """Boolean `[batch, keys in use]`, false for padding."""
    packed: Texts | None
    device: Any

    def keys_in_use(self, layer: Any, keys: int) -> int:
        """Of a layer that holds `keys`. Layers may differ, unless the mask speaks of particular keys."""
        if keys != self.shape[3] and (self.spare_keys or self.padding is not None):
            raise _other_length(layer, keys, self.shape[3])
        return keys - self.spare_keys

    def build(self, dtype: Any) -> Array:
        tokens, keys = self.shape[2:]
        cached = keys - self.spare_keys - tokens
        visible = torch.ones(tokens, keys, dtype=torch.bool, device=self.device).tril(cached)
        if self.window is not None:
            visible = visible.triu(cached - self.window + 1)
        if self.padding is not None:
            visible = visible & torch.nn.functional.pad(self.padding, (0, self.spare_keys))[:, None, None]
        return _additive(_within_texts(visible, self.packed, keys).expand(self.shape), dtype)


def make_mask(*, config: Any = None, dtype: Any = torch.float32, **request: Any) -> Array | None:
    shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
    brief: CausalMask | Flags
    if _is_only_causal(request, config):
        brief = _causal_mask(shape, request)
    elif request.get("allow_is_bidirectional_skip") and request.get("local_size") is None:
        if (padding := _padding(request, shape[3])) is None:
            return None
        brief = Flags(shape, padding[:, None, None])
    elif (visible := masking_utils.sdpa_mask(**request | {"allow_is_causal_skip": False})) is None:
        return None
    else:
        brief = Flags(shape, _within_texts(visible, _carried_texts(request), shape[3]))
    return defer(brief, shape, dtype, request.get("device", "cpu"))


def _is_only_causal(request: dict[str, Any], config: Any) -> bool:
    """transformers allows the skip only if nothing is laid over the causal, sliding or chunked pattern."""
    q_offset, size = request.get("q_offset", 0), request.get("local_size")
    if not request.get("allow_is_causal_skip") or (
        isinstance(q_offset, torch.Tensor) and is_tracing(q_offset)
    ):
        return False
    chunked = size is not None and size == getattr(config, "attention_chunk_size", None)
    return not chunked or bool(q_offset + request["q_length"] <= size)


def _causal_mask(shape: tuple[int, int, int, int], request: dict[str, Any]) -> CausalMask:
    q_offset, (tokens, keys) = request.get("q_offset", 0), shape[2:]
    cached = int(q_offset) if isinstance(q_offset, torch.Tensor) else q_offset
    in_use = cached - request.get("kv_offset", 0) + tokens
    if in_use > keys:
        raise ValueError(f"the call needs room for {in_use} keys, and its cache or attention_mask has {keys}")
    window, device = request.get("local_size"), request.get("device", "cpu")
    return CausalMask(
        shape, keys - in_use, window, _padding(request, in_use), _carried_texts(request), device
    )


def _padding(request: dict[str, Any], keys: int) -> Array | None:
    """Of the first `keys` that the layer holds, if any of them may be padding."""
    padding, first_key = request.get("attention_mask"), request.get("kv_offset", 0)
    if padding is None:
        return None
    padding = masking_utils.prepare_padding_mask(padding, keys, first_key)[:, first_key : first_key + keys]
    return padding if is_tracing(padding) or not padding.all() else None


def _within_texts(visible: Array, packed: Texts | None, keys: int) -> Array:
    if packed is None:
        return visible
    packed.taken = True
    return visible & packed.same_text(keys)


def _additive(visible: Array, dtype: Any) -> Array:
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def carrying(packed: Texts, padding: Array) -> Array:
    """A mask of two axes that brings the texts along, for layers that keep their keywords from attention."""
    setattr(padding, texts.KEYWORD, packed)
    return padding


def _carried_texts(request: dict[str, Any]) -> Texts | None:
    given = request.get("attention_mask")
    return None if given is None or is_tracing(given) else getattr(given, texts.KEYWORD, None)


def read(mask: Any) -> Any:
    """A `CausalMask`, or else None or a tensor that is all that applies."""
    if (flags := brief_of(mask, Flags)) is not None:
        return flags.visible
    causal = brief_of(mask, CausalMask)
    return whole(mask) if causal is None else causal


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
