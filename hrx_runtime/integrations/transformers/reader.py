"""Reads a call of a patched model once, on its way in, and tells every layer the same.

A `Reader` sits on each innermost transformers model that has moved layers, such as `LlamaModel`.
"""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.utils.import_utils import is_tracing

from ...dispatch.errors import UnsupportedError
from . import batching, delta_net, masks, survey, texts
from .call import HOLDS_PACKED_TEXTS, TOKEN_AXES, Arguments, Call
from .name import NAME
from .texts import Texts

PARTING_INDEXERS = frozenset(["DeepseekV32Indexer", "GlmMoeDsaIndexer"])
"""Their stock code keeps packed texts apart. One that pools keys may do so across a boundary."""
CARRIED_MARKS = "_hrx_marks"
"""An attribute of a call's tokens."""


class Reader:
    """The two hooks of one model. `layers` are its own, and a wrapper has further models inside it."""

    def __init__(self, model: Any, layers: Sequence[survey.Layer], is_wrapper: bool) -> None:
        parameters = inspect.signature(type(model).forward).parameters.values()
        self.positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
        mixers = [layer for layer in layers if not survey.is_indexer(layer.module)]
        moved = [layer for layer in mixers if layer.moves]
        self.has_delta_net = any(layer.kind in delta_net.LAYERS for layer in moved)
        self.has_attention = any(layer.kind not in delta_net.LAYERS for layer in moved)
        self.causal = any(
            getattr(layer.module, "is_causal", survey.takes_a_cache(layer.module)) for layer in moved
        )
        self.first_position = max(map(_first_position, model.modules()))
        self.reads = any(p.kind is p.VAR_KEYWORD for p in parameters) and (self.causal or not is_wrapper)
        self.has_indexer = len(mixers) < len(layers)
        self.stock_kinds = sorted({layer.kind for layer in layers if not layer.moves} - PARTING_INDEXERS)

    def before(self, model: Any, args: tuple[Any, ...], kwargs: Arguments) -> tuple[Any, Arguments] | None:
        if model.config._attn_implementation != NAME:
            _warn_of_leaving(model)
            return None
        if not self.reads:
            return None
        arguments = dict(zip(self.positional[: len(args)], args, strict=False)) | kwargs
        arguments = _carried_marks(arguments) | arguments
        if "write_index" in arguments:
            changes = batching.changes(arguments)
        elif not any(name in self.positional for name in TOKEN_AXES):
            changes = _not_packed(arguments)  # a vision tower, which is handed the text's keywords too
        else:
            changes = self._changes(Call(model.config, arguments))
        return ((), arguments | changes) if changes else None

    def after(self, model: Any, args: tuple[Any, ...], kwargs: Arguments, output: Any) -> None:
        packed = kwargs.get(texts.KEYWORD)
        if packed is None or not packed.certain or packed.in_mask:
            return
        if self.has_attention and not (packed.taken or _parted_by_stock(Call(model.config, kwargs), packed)):
            raise _cannot_pack(
                model.config, "its attention learns of them only from position_ids, with no mask and no cache"
            )
        cache = texts.cache_among(output.values() if isinstance(output, Mapping) else output)
        if cache is not None:
            setattr(cache, HOLDS_PACKED_TEXTS, True)

    def _changes(self, call: Call) -> Arguments:
        call.refuse_unclear_masks(self.causal)
        call.refuse_to_follow_packed_texts()
        if call.tokens is None:
            return {}
        listed = texts.lists_several(call.arguments, len(call.tokens))
        packed = self._find_texts(call, listed) if listed or call.tokens.shape[1] > 1 else None
        if packed is None:
            return _not_packed(call.arguments)
        if obstacle := self._obstacle(call, packed):
            if packed.certain:
                raise _cannot_pack(call.config, obstacle)
            return _not_packed(call.arguments)

        changes: Arguments = {texts.KEYWORD: packed}
        if packed.in_mask:
            return changes
        if "position_ids" in self.positional and call.arguments.get("position_ids") is None:
            changes["position_ids"] = self.first_position + packed.positions(
                call.real_tokens(), call.cached()
            )
        if packed.counted and self.has_indexer:
            changes |= dict.fromkeys(texts.OFFSETS, packed.offsets)
        if packed.counted and self.causal and call.parts_at_jumps() and "attention_mask" in self.positional:
            # With none, transformers would build a square one.
            changes["attention_mask"] = masks.carrying(packed, call.real_tokens())
        return changes

    def _find_texts(self, call: Call, listed: bool) -> Texts | None:
        positions, mask = call.arguments.get("position_ids"), call.attention_mask()
        by_positions = self.causal and positions is not None and call.mask_is_padding() and not call.crosses()
        recurrent = self.has_delta_net or bool(self.stock_kinds)  # and must part where attention does
        by_mask = recurrent and masks.is_whole(mask)
        if not (listed or by_positions or by_mask or call.arguments.get("seq_idx") is not None):
            return None

        real = call.real_tokens()
        may_wait = not is_tracing(real) and (listed or not call.is_decode())
        marks = texts.from_keywords(call.arguments, real, may_wait)
        if by_positions:
            marks += texts.from_positions(positions, real, any_jump=recurrent and call.parts_at_jumps())
        in_mask = not marks
        if by_mask:
            marks += texts.from_mask(mask, real, after_padding=self.has_delta_net)
        packed = texts.join(marks, may_wait)
        if packed is not None:
            packed.static_length, packed.listed, packed.in_mask = call.static_length(), listed, in_mask
        return packed

    def _obstacle(self, call: Call, packed: Texts) -> str | None:
        """Why some part of the model would run the texts together."""
        if self.stock_kinds:
            return f"its {' and '.join(self.stock_kinds)} layers run stock code"
        if packed.in_mask:
            return None
        if call.crosses():
            return "nothing says which of the encoder's tokens belong to which text"
        if self.causal and "position_ids" not in self.positional:
            return "it takes no position_ids"
        if packed.listed and call.follows_tokens():
            return "cu_seq_lens_q lists several, and the cache already holds tokens"
        if self.has_indexer and (
            not packed.certain
            or len(packed.starts) > 1
            or packed.static_length is not None
            or call.follows_tokens()
            or (packed.counted and not call.real_tokens().all())
        ):
            return "its indexer wants a batch of 1 with no padding, and an empty dynamic cache or none"
        if "chunked_attention" in (getattr(call.config, "layer_types", None) or ()) and (
            not packed.certain
            or call.follows_tokens()
            or packed.starts.shape[1] > call.config.attention_chunk_size
        ):
            return "its chunks of attention are counted from the start of the row"
        return None


def before_head(model: Any, args: tuple[Any, ...], kwargs: Arguments) -> tuple[Any, Arguments] | None:
    """A head may keep its keywords from the model inside, as Falcon's does. The tokens bring the marks."""
    marks = {name: kwargs[name] for name in texts.MARKS if kwargs.get(name) is not None}
    if not marks or is_tracing():
        return None

    def carrying(tokens: Any) -> Any:
        if isinstance(tokens, torch.Tensor):
            tokens = tokens.view_as(tokens)  # the caller may use its own again, unmarked
            setattr(tokens, CARRIED_MARKS, marks)
        return tokens

    named = {name: carrying(kwargs[name]) for name in TOKEN_AXES if name in kwargs}
    return (*map(carrying, args[:1]), *args[1:]), kwargs | named


def _carried_marks(arguments: Arguments) -> Arguments:
    marks: Arguments = {}
    for name in () if is_tracing() else TOKEN_AXES:
        marks |= getattr(arguments.get(name), CARRIED_MARKS, {})
    return marks


def before_indexed_attention(layer: Any, args: Any, kwargs: Arguments) -> tuple[Any, Arguments] | None:
    """An indexer reads `cu_seq_lens_q` or, in older versions of transformers, its layer's whole mask."""
    packed = kwargs.get(texts.KEYWORD)
    if packed is None or not masks.is_whole(kwargs.get("attention_mask")):
        return None
    mask = kwargs["attention_mask"]
    same_text = packed.same_text(mask.shape[3]).to(mask.device)
    return args, kwargs | {"attention_mask": masks.both(mask, same_text)}


def _first_position(module: Any) -> int:
    """RoBERTa's embeddings, and their copies, count from past the padding token."""
    padding = getattr(module, "padding_idx", None)
    return padding + 1 if padding is not None and hasattr(module, "create_position_ids_from_input_ids") else 0


def _parted_by_stock(call: Call, packed: Texts) -> bool:
    positions = call.arguments.get("position_ids")
    if positions is None or not call.parts_at_jumps():
        return False
    jumps = texts.from_positions(positions, call.real_tokens(), any_jump=True)
    return any(torch.equal(starts, packed.starts) for starts in jumps)


def _not_packed(arguments: Arguments) -> Arguments:
    """Keeps the layers from reading the keywords for themselves."""
    marked = any(arguments.get(name) is not None for name in (*texts.MARKS, texts.KEYWORD))
    return {texts.KEYWORD: None} if marked else {}


def _cannot_pack(config: Any, obstacle: str) -> UnsupportedError:
    return UnsupportedError(
        f"the call packs several texts into a row, and {config.model_type} cannot keep them apart: "
        f"{obstacle}; give each text a row of the batch"
    )


def _warn_of_leaving(model: Any) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"this patched {type(model).__name__} has left the kernels: its attention was set to "
            f"{model.config._attn_implementation!r}. hrx.patch(model) moves it back",
            stacklevel=1,
        )
