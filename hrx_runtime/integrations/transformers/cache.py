"""A paged, and optionally quantised, cache for `generate`."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from ...cache.api import append_kv
from ...dispatch.cache_formats import BLOCK_BYTES, BLOCK_CHANNELS, CacheFormat
from ...dispatch.errors import UnsupportedError
from ...dispatch.frameworks import Array
from ..sdpa import autocast
from .deferred import whole
from .pages import Pages

FORMATS = {
    None: CacheFormat.PLAIN,
    "q8_0": CacheFormat.Q8_0,
    "q4_0": CacheFormat.Q4_0,
    "fp8": CacheFormat.FP8,
}
PAGE_SIZE = 16
SPARE_SHARE = 32
"""A pool grows by one part in this many: little is spare, and a token is copied only so often."""


class Cache(transformers.DynamicCache):  # type: ignore[misc]
    """Holds keys and values in pages, which a patched model reads in place. docs/transformers.md has more.

    Args:
        config: The model's.
        kv: "q8_0", "q4_0" or "fp8", or None for the model's type.

    Raises:
        UnsupportedError: The model's keys and values cannot be held in this way.
    """

    def __init__(self, config: Any, kv: str | None = None) -> None:
        if not isinstance(config, transformers.PreTrainedConfig):
            raise TypeError(f"config is a {type(config).__name__}; model.config is wanted")
        if kv not in tuple(FORMATS):
            raise ValueError(f"kv is {kv!r}; one of {', '.join(map(repr, FORMATS))} is wanted")
        if config.is_encoder_decoder:
            raise UnsupportedError(f"{config.model_type} has an encoder, and Cache is for decoders alone")
        super().__init__(config=config)
        indices = _Indices()
        for number, layer in enumerate(self.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                self.layers[number] = PagedLayer(FORMATS[kv], getattr(layer, "sliding_window", None), indices)
            elif isinstance(layer, CacheLayerMixin):
                raise UnsupportedError(
                    f"layer {number} of {config.model_type} keeps a {type(layer).__name__}, which has no "
                    "paged form; leave the cache to transformers"
                )

    @property
    def nbytes(self) -> int:
        """The memory that the keys and values hold, spare pages included."""
        return sum(layer.nbytes for layer in self.layers if isinstance(layer, PagedLayer))


class _Indices:
    """The small tensors of a step, made once for all the layers that are alike."""

    def __init__(self) -> None:
        self.step = -1
        self.made: dict[tuple[Any, ...], Any] = {}

    def get(self, step: int, make: Callable[..., Any], *arguments: Any) -> Any:
        if step != self.step:
            self.step, self.made = step, {}
        if (key := (make, *arguments)) not in self.made:
            self.made[key] = make(*arguments)
        return self.made[key]


def _slots_and_lengths(batch: int, start: int, end: int, device: Any) -> tuple[Array, Array]:
    places, rows = torch.arange(start, end, device=device), torch.arange(batch, device=device)[:, None]
    slots = (places // PAGE_SIZE * batch + rows) * PAGE_SIZE + places % PAGE_SIZE
    return slots, torch.full((batch,), end, dtype=torch.int32, device=device)


def _own_pages(batch: int, columns: int, device: Any) -> Array:
    return torch.arange(columns * batch, dtype=torch.int32, device=device).view(columns, batch).T


class PagedLayer(CacheLayerMixin):  # type: ignore[misc]
    """The rows of a batch are equally long, so the pages stand in columns, with one page for each row.

    A row writes only its own pages, and may read a full one of any row. Beams therefore move by their
    table and their last page alone, and nothing needs counting or waits for the device.
    """

    is_croppable = True
    supports_early_init = False

    def __init__(self, format: CacheFormat, sliding_window: int | None, indices: _Indices) -> None:
        self.format, self.sliding_window, self.indices = format, sliding_window, indices
        self.is_sliding = sliding_window is not None
        self.record_past = False
        self.reset()

    def reset(self) -> None:
        self.is_initialized = False
        self.pools: tuple[Array, ...] = ()
        """Of keys and of values: `[columns * batch, PAGE_SIZE, heads, row]`."""
        self.likes: tuple[Array, ...] = ()
        """Keys and values as the model has them, with no tokens."""
        self.table: Array = None
        self.length = 0
        self.first = 0
        """The token that begins the first column. Those before it have left the window."""

    def lazy_initialization(self, key_states: Array, value_states: Array) -> None:
        self.pools = tuple(map(self._empty_pool, autocast(key_states, value_states)))
        self.likes = tuple(x.new_empty(*x.shape[:2], 0, x.shape[3]) for x in (key_states, value_states))
        self.table = _own_pages(len(key_states), 0, key_states.device)
        self.is_initialized = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(self, key_states: Array, value_states: Array, *args: Any, **kwargs: Any) -> tuple[Array, ...]:
        k, v = whole(key_states), whole(value_states)
        if not self.length:
            self.lazy_initialization(k, v)
        if len(k) != len(self.table):
            raise ValueError(f"the call has a batch of {len(k)}, and the cache holds {len(self.table)} rows")
        start, end = self._held, self._held + k.shape[2]
        if (columns := -(-end // PAGE_SIZE)) > self.table.shape[1]:
            self._resize(0, columns + columns // SPARE_SHARE)
        slots, lengths = self.indices.get(self.length, _slots_and_lengths, len(k), start, end, k.device)
        append_kv(k.transpose(1, 2), v.transpose(1, 2), self.pools[0], self.pools[1], slots)
        skipped = self._first_needed(self.length) - self.first
        self.length += k.shape[2]
        visible = Pages(self.pools, self.table, lengths, end - skipped, skipped).deferred(*self.likes)
        if not self.record_past:
            self._leave_the_past()
        return visible

    @property
    def keys(self) -> Array | None:
        return self._contents()[0]

    @property
    def values(self) -> Array | None:
        return self._contents()[1]

    @property
    def nbytes(self) -> int:
        return sum(pool.untyped_storage().nbytes() for pool in self.pools)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._first_needed(self.length)
        return self.length - first + query_length, first

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From now on a window keeps its past until `crop`, so that draft tokens can be taken back."""
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop was given {tokens_to_remove}; minus the tokens to remove is wanted")
        if not self.length:
            return
        length = max(self.length + int(tokens_to_remove), 0)
        if self._first_needed(length) < self.first:
            raise ValueError(
                f"the cache cannot go back to {length} tokens, since its window has dropped the first "
                f"{self.first}; call activate_past_recording() before those that may be taken back"
            )
        columns = -(-self._held // PAGE_SIZE)
        self.length = length
        self._take_rows(self.table, columns)
        self._leave_the_past()

    def reorder_cache(self, beam_idx: Array) -> None:
        if self.length and len(beam_idx) == len(self.table):
            self._take_rows(self.table[beam_idx.to(self.table.device)], -(-self._held // PAGE_SIZE))
        else:
            self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.length:
            self.batch_select_indices(torch.arange(len(self.table)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Array) -> None:
        if self.length:
            pages = self.table[torch.as_tensor(indices, device=self.table.device)]
            self.pools = tuple(x.view(torch.uint8)[pages.T.flatten()].view(x.dtype) for x in self.pools)
            self.likes = tuple(x.new_empty(len(pages), *x.shape[1:]) for x in self.likes)
            self.table = _own_pages(len(pages), pages.shape[1], pages.device)

    @property
    def _held(self) -> int:
        return self.length - self.first

    def _contents(self) -> tuple[Array | None, ...]:
        if not self.is_initialized:
            return None, None
        lengths = self.table.new_full((len(self.table),), self._held)
        skipped = self._first_needed(self.length) - self.first
        return Pages(self.pools, self.table, lengths, self._held - skipped, skipped).deferred(*self.likes)

    def _empty_pool(self, x: Array) -> Array:
        dtype, row = (torch.float8_e4m3fn if self.format == CacheFormat.FP8 else x.dtype), x.shape[3]
        if self.format in BLOCK_BYTES:
            if row % BLOCK_CHANNELS:
                raise UnsupportedError(
                    f"the model's heads have {row} channels, and {self.format.name.lower()} takes multiples "
                    f'of {BLOCK_CHANNELS}; kv="fp8" takes any number'
                )
            dtype, row = torch.uint8, row // BLOCK_CHANNELS * BLOCK_BYTES[self.format]
        return x.new_empty(0, PAGE_SIZE, x.shape[1], row, dtype=dtype)

    def _resize(self, dropped: int, columns: int) -> None:
        """Moves to new pools of `columns`, without the first `dropped` of the present ones."""
        batch, kept = len(self.table), min(columns, self.table.shape[1] - dropped)
        pools = tuple(x.new_empty(columns * batch, *x.shape[1:]) for x in self.pools)
        for new, old in zip(pools, self.pools, strict=True):
            new[: kept * batch] = old[dropped * batch : (dropped + kept) * batch]
        spare = _own_pages(batch, columns, self.table.device)[:, kept:]
        self.table = torch.cat([self.table[:, dropped : dropped + kept] - dropped * batch, spare], 1)
        self.pools, self.first = pools, self.first + dropped * PAGE_SIZE

    def _take_rows(self, table: Array, columns_in_use: int) -> None:
        """`table` becomes the layer's. Each row gets its own pages from the first that it has yet to fill."""
        batch, full = len(table), self._held // PAGE_SIZE
        if full < columns_in_use:
            for pool in self.pools:
                pages = pool.view(torch.uint8)
                pages[full * batch : (full + 1) * batch] = pages[table[:, full]]
        self.table = torch.cat(
            [table[:, :full], _own_pages(batch, table.shape[1], table.device)[:, full:]], 1
        )

    def _first_needed(self, length: int) -> int:
        return 0 if self.sliding_window is None else max(length - self.sliding_window + 1, 0)

    def _leave_the_past(self) -> None:
        dropped = (self._first_needed(self.length) - self.first) // PAGE_SIZE
        columns = self._held // PAGE_SIZE + 1 - dropped
        if dropped > columns // SPARE_SHARE:
            self._resize(dropped, columns + 1 + columns // SPARE_SHARE)
