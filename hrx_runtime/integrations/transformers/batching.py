"""transformers' continuous batching, on a patched model.

Its cache writes each step's keys, and then gathers a copy of all that the step reads. Here a full layer
skips the copy, and attention reads the pages. A window is a ring that the step overwrites, so it is copied.
"""

import copy
import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import transformers

from ...dispatch.errors import UnsupportedError
from ...dispatch.frameworks import Array
from . import texts
from .name import NAME
from .pages import Pages

KEYWORD = "hrx_batching"
"""Carries the cache of a step from the model to its layers."""


def start(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands for `init_continuous_batching`, which knows attention that needs no mask only by its name."""
    from transformers.generation.continuous_batching import PagedAttentionCache

    if "kwargs" not in inspect.signature(PagedAttentionCache.update).parameters:
        raise UnsupportedError(
            f"a patched model cannot use the continuous batching of transformers {transformers.__version__}; "
            "update it (5.27 works)"
        )
    both = {id(config): config for config in (model.config, model.config.get_text_config())}
    configs = [config for config in both.values() if config._attn_implementation == NAME]
    for config in configs:
        config._attn_implementation_internal = f"{NAME}, as flash"
    try:
        return type(model).init_continuous_batching(model, *args, **kwargs)
    finally:
        for config in configs:
            config._attn_implementation_internal = NAME


@torch.compiler.disable  # type: ignore[untyped-decorator]
def changes(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """To the arguments of a step."""
    cache = arguments["cache"]
    in_place = copy.copy(cache)
    in_place.update = partial(_update, cache, {})
    return {"cache": in_place, KEYWORD: cache, texts.KEYWORD: None}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _update(
    cache: Any, tables: dict[int, Any], keys: Array, values: Array, layer_idx: int, kwargs: dict[str, Any]
) -> Any:
    allocator = cache.layer_to_allocator[layer_idx]
    reads = kwargs["read_index"]
    slots = reads[allocator.index]
    if not allocator.supports_block_table or not len(slots):
        return cache.update(keys, values, layer_idx, kwargs=kwargs)
    kwargs["read_index"] = [index[:0] for index in reads]
    cache.update(keys, values, layer_idx, kwargs=kwargs)
    kwargs["read_index"] = reads
    if allocator.index not in tables:
        offsets, size = kwargs["cu_seq_lens_k"], allocator.tokens_per_page
        firsts = offsets[:-1, None] + torch.arange(0, kwargs["max_length_k"], size, device=offsets.device)
        tables[allocator.index] = slots[firsts.clamp(max=len(slots) - 1)] // size, offsets.diff()
    table, lengths = tables[allocator.index]
    pools = allocator.get_cache_for_block_table(layer_idx)
    return Pages(pools, table, lengths, len(slots), read_index=slots).deferred(keys, values)


def layout(module: Any, arguments: Mapping[str, Any], pages: Pages | None) -> dict[str, Any]:
    """The options of `attention` that say where each request's keys are."""
    options = {"cu_seqlens_q": arguments["cu_seq_lens_q"]}
    if pages is not None:
        return options | {"block_table": pages.table, "kv_lens": pages.lengths, "window_size": (-1, -1)}
    allocator, offsets = arguments[KEYWORD].layer_to_allocator[module.layer_idx], arguments["cu_seq_lens_k"]
    if isinstance(offsets, Mapping):  # a layer that reads the keys of another
        offsets = offsets[allocator.layer_type]
    window = getattr(allocator, "sliding_window", 0)
    return options | {"cu_seqlens_k": offsets, "window_size": (window - 1, -1)}
