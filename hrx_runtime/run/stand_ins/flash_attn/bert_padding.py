"""From a padded batch to packed tokens and back, which callers of the varlen functions import beside them."""

from typing import Any

import torch

from hrx_runtime.dispatch.frameworks import Array


def index_first_axis(input: Array, indices: Array) -> Array:
    return input[indices]


def index_put_first_axis(values: Array, indices: Array, first_axis_dim: int) -> Array:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy(0, indices, values)


def unpad_input(
    hidden_states: Array, attention_mask: Array, unused_mask: Array | None = None
) -> tuple[Any, ...]:
    """Returns the kept tokens, their flat places, their offsets, the most in a row, and each row's in use."""
    kept = (attention_mask if unused_mask is None else attention_mask + unused_mask).bool()
    places, lengths = kept.flatten().nonzero()[:, 0], kept.sum(1)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    in_use = attention_mask.sum(1, dtype=torch.int32)
    return hidden_states.flatten(0, 1)[places], places, offsets, int(lengths.max()), in_use


def pad_input(hidden_states: Array, indices: Array, batch: int, seqlen: int) -> Array:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
