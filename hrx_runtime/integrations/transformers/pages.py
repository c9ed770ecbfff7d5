"""Cached keys and values in pages. A model gets deferred tensors, and attention reads the pages in place."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch

from ...dispatch.cache_formats import BLOCK_BYTES, BLOCK_CHANNELS, CacheFormat
from ...dispatch.frameworks import Array
from .deferred import brief_of, defer


@dataclass(frozen=True)
class Pages:
    """One layer's, as `attention` takes them."""

    pools: tuple[Array, ...]
    """Of the keys and of the values."""
    table: Array
    lengths: Array
    length: int
    """The tokens in a row of what the model sees."""
    skipped: int = 0
    """The tokens before those, which share the first page but have left a window."""
    read_index: Array | None = None
    """Their slots, if the model sees all the sequences end to end in one row."""

    def deferred(self, like_keys: Array, like_values: Array) -> tuple[Array, ...]:
        """As `[batch, heads, tokens, d]`, with the other sizes and the types of new keys and values."""
        return tuple(
            defer(_Side(self, pool, x.shape[3]), (*x.shape[:2], self.length, x.shape[3]), x.dtype, x.device)
            for pool, x in zip(self.pools, (like_keys, like_values), strict=True)
        )

    def over_all_held(self, mask: Array | None, tokens: int, reach: int) -> Array | None:
        """The model's mask, widened to hide the skipped keys. A window that sees `reach` back may do that."""
        if not self.skipped or (mask is None and 0 <= reach <= self.length - tokens):
            return mask
        if mask is None:
            mask = self.table.new_ones(1, dtype=torch.bool)
        hidden = -torch.inf if mask.is_floating_point() else False
        return torch.nn.functional.pad(
            mask.expand(*mask.shape[:-1], self.length), (self.skipped, 0), value=hidden
        )

    @staticmethod
    def behind(key: Array, value: Array) -> "Pages | None":
        """None unless the model has left both as they came."""
        of_key, of_value = brief_of(key, _Side), brief_of(value, _Side)
        if of_key is None or of_value is None:
            return None
        pages = of_key.pages
        as_they_came = of_key.pool is pages.pools[0] and of_value.pool is pages.pools[1]
        return pages if as_they_came and key.device == pages.table.device else None


@dataclass(frozen=True)
class _Side:
    pages: Pages
    pool: Array
    channels: int

    def build(self, dtype: Any) -> Array:
        pages, pool = self.pages, self.pool.view(torch.uint8)  # torch cannot index fp8 on every device
        if pages.read_index is None:
            warnings.warn(
                "this model computes with its cached keys or values, or has not been moved by hrx.patch, so "
                "each step copies them out of the Cache's pages",
                stacklevel=1,
            )
            rows = pool[pages.table].flatten(1, 2)[:, pages.skipped : pages.skipped + pages.length]
        else:
            rows = pool.flatten(0, 1)[pages.read_index][None]
        rows = (
            _decode_blocks(rows, self.channels)
            if self.pool.dtype == torch.uint8
            else rows.view(self.pool.dtype)
        )
        return rows.to(dtype).transpose(1, 2)


def _decode_blocks(rows: Array, channels: int) -> Array:
    """A ggml block is a float16 scale, then 32 signed bytes, or 32 nibbles that count from -8."""
    blocks = rows.unflatten(-1, (channels // BLOCK_CHANNELS, -1))
    scales, codes = blocks[..., :2].view(torch.float16).float(), blocks[..., 2:]
    if blocks.shape[-1] == BLOCK_BYTES[CacheFormat.Q8_0]:
        return (scales * codes.view(torch.int8)).flatten(-2)
    return (scales * (torch.cat([codes & 15, codes >> 4], -1).view(torch.int8) - 8)).flatten(-2)
