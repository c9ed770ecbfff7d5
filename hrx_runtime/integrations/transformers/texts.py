"""Where the texts that are packed into a row begin.

transformers marks that in four ways, and each of its layers reads only some. Here every mark becomes
`starts`: Boolean `[batch, tokens]`, true at the first token of each text but a row's first.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from ...dispatch.errors import UnsupportedError
from ...dispatch.frameworks import Array

KEYWORD = "hrx_texts"
"""Carries a call's `Texts`, or None if it is not packed, from the model to its layers."""
OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k")
MARKS = (*OFFSETS, "seq_idx")
HIDDEN_BELOW = -1000
"""Callers' additive masks hide a key with anything from -1e4 to -inf."""


@dataclass
class Texts:
    starts: Array
    offsets: Array
    """The kernels' `cu_seqlens`, with the rows end to end."""
    counted: bool
    """The host knows how many there are. If not, there may be one to a row, and empty ones fill `offsets`."""
    listed: bool = False
    """`cu_seq_lens_q` has more of them than there are rows."""
    static_length: Array | int | None = None
    """The tokens that a static cache held before the call."""
    in_mask: bool = False
    """They were read from the caller's mask, so attention has nothing to add."""
    taken: bool = False
    """They have reached an attention layer."""

    @property
    def certain(self) -> bool:
        """Some row is known to have several."""
        return self.counted or self.listed

    def same_text(self, keys: int) -> Array:
        """`[batch, 1, tokens, keys]`. Cached keys belong to a row's first text."""
        numbers = self.starts.cumsum(1)
        key_numbers = numbers[:, _columns(keys, numbers, self.static_length, inverse=True)]
        return numbers[:, None, :, None] == key_numbers[:, None, None, :]

    def in_last_text(self, count: int) -> Array:
        """`[batch, count]`, for the last tokens of each row, cached ones included."""
        numbers = self.starts.cumsum(1)
        return numbers[:, _columns(count, numbers, None, inverse=True)] == numbers[:, -1:]

    def positions(self, real: Array, cached: Array | int) -> Array:
        """Each token's place in its own text."""
        places = real.cumsum(1) - real.long()
        return places - torch.where(self.starts, places, -cached).cummax(1).values


def join(marks: Sequence[Array], may_wait: bool) -> Texts | None:
    """A text begins wherever one of the marks says so. Counting the texts waits for the device, once."""
    if not marks:
        return None
    starts = pad(torch.stack(list(marks)).any(0)[:, 1:], (1, 0))
    first_tokens, total = pad(starts[:, 1:], (1, 0), value=True).flatten(), starts.numel()
    if may_wait:
        offsets = first_tokens.nonzero()[:, 0]
        if len(offsets) == len(starts):
            return None
    else:
        offsets = torch.arange(total, device=starts.device).where(first_tokens, total).sort().values
    return Texts(starts, pad(offsets, (0, 1), value=total), counted=may_wait)


def of_layer(arguments: Mapping[str, Any], x: Array) -> Texts | None:
    """The texts of `x`, `[batch, tokens, ...]`. A layer reads the keywords if no patched model did."""
    if KEYWORD in arguments:
        texts: Texts | None = arguments[KEYWORD]
        return texts
    if x.shape[1] == 1 or all(arguments.get(name) is None for name in MARKS):
        return None
    may_wait = not is_tracing(x)
    return join(from_keywords(arguments, real_tokens(None, x), may_wait), may_wait)


def cache_among(values: Iterable[Any]) -> Any:
    """The argument's name differs between layers, and between versions of transformers."""
    for value in values:
        if isinstance(value, transformers.Cache):
            return value
    return None


def real_tokens(padding: Array | None, x: Array, static_length: Array | int | None = None) -> Array:
    """Which tokens of `x` are not padding. `padding` is `[batch, keys]`, and covers the cached ones too."""
    if padding is None:
        return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    padding = padding.to(x.device, torch.bool).expand(len(x), -1)
    return padding[:, _columns(padding.shape[1], x, static_length)]


def lists_several(arguments: Mapping[str, Any], batch: int) -> bool:
    """Whether `cu_seq_lens_*` has more texts than there are rows, which its length alone tells."""
    return any(arguments.get(name) is not None and len(arguments[name]) > batch + 1 for name in OFFSETS)


def from_keywords(arguments: Mapping[str, Any], real: Array, may_wait: bool) -> list[Array]:
    marks = []
    if lists_several(arguments, len(real)):
        given = [arguments[name] for name in OFFSETS if arguments.get(name) is not None]
        offsets = [torch.as_tensor(values, device=real.device).long() for values in given]
        if may_wait:
            _check_offsets(offsets[0].tolist(), offsets[-1].tolist(), *real.shape)
        flags = real.new_zeros(real.numel() + 1).index_fill(0, offsets[0].clamp(0, real.numel()), True)
        marks.append(flags[:-1].view(real.shape))
    if arguments.get("seq_idx") is not None:
        labels = torch.as_tensor(arguments["seq_idx"], device=real.device)
        if labels.shape not in (real.shape, (1, real.shape[1])):
            raise ValueError(f"seq_idx has shape {tuple(labels.shape)}; {tuple(real.shape)} is wanted")
        marks.append(_steps(labels, real, usual=0))
    return marks


def from_positions(positions: Array, real: Array, any_jump: bool) -> list[Array]:
    """Positions have other uses, so a row is packed only if all of its jumps go back to its lowest."""
    if positions.ndim == 3:  # three rotary axes, which Qwen's models may put behind the text's own
        any_jump &= len(positions) == 4
        positions = positions[0] if len(positions) == 4 else positions.amax(0)
    if positions.shape not in (real.shape, (1, real.shape[1])):
        return []
    positions = positions.to(real.device)
    jumps = _steps(positions, real, usual=1)
    if any_jump:
        return [jumps]
    lowest = positions.where(real, positions.max()).amin(1, keepdim=True)
    return [jumps & ~(jumps & (positions != lowest)).any(1, keepdim=True)]


def from_mask(mask: Array, real: Array, after_padding: bool) -> list[Array]:
    """Where a query sees one key, and none from there on shares a key with an earlier one.

    With `after_padding`, that includes a query before which none sees anything.
    """
    if mask.shape[2] != real.shape[1]:
        return []
    visible = (mask > HIDDEN_BELOW if mask.is_floating_point() else mask).any(1).to(real.device)
    keys = visible.shape[2]
    (sees, first), (_, from_end) = (x.byte().max(2) for x in (visible, visible.flip(2)))
    first, last = first.where(sees.bool(), keys), (keys - 1 - from_end).where(sees.bool(), -1)
    seen_before = pad(last.cummax(1).values[:, :-1], (1, 0), value=-1)
    starts = (first == last) & (first.flip(1).cummin(1).values.flip(1) > seen_before)
    return [(starts if after_padding else starts & (seen_before >= 0)).expand(real.shape)]


def _columns(keys: int, x: Array, static_length: Array | int | None, inverse: bool = False) -> Array:
    """The key of each token of `x` or, with `inverse`, the token nearest to each key.

    New tokens are the last keys, unless a static cache has room to spare.
    """
    tokens = x.shape[1]
    first: Array | int = keys - tokens
    if isinstance(static_length, torch.Tensor):
        first = static_length.to(x.device).clamp(max=first)
    elif static_length is not None:
        first = min(static_length, first)
    if inverse:
        return (torch.arange(keys, device=x.device) - first).clamp(0, tokens - 1)
    return (torch.arange(tokens, device=x.device) + first).clamp(0, keys - 1)


def _steps(values: Array, real: Array, usual: int) -> Array:
    """The real tokens whose value is not `usual` more than that of the real token before."""
    values = values.expand(real.shape)
    latest = torch.arange(real.shape[1], device=real.device).where(real, -1).cummax(1).values
    previous = pad(latest[:, :-1], (1, 0), value=-1)
    return real & (previous >= 0) & (values != values.gather(1, previous.clamp(min=0)) + usual)


def _check_offsets(of_queries: list[int], of_keys: list[int], batch: int, tokens: int) -> None:
    rows = range(0, batch * tokens + 1, tokens)
    if of_queries != sorted(of_queries) or not set(rows) <= set(of_queries) <= set(range(rows.stop)):
        raise ValueError(
            f"cu_seq_lens_q is {of_queries}; rising offsets from 0 to {batch * tokens}, with one at each "
            f"row of {tokens} tokens, are wanted"
        )
    if of_keys != of_queries:
        raise UnsupportedError(
            f"cu_seq_lens_k is {of_keys} and cu_seq_lens_q is {of_queries}; a packed text's keys are its own "
            "tokens, so the same offsets are wanted"
        )
