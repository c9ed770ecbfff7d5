"""Checks of the values in lengths, offsets and page tables. Kernels clamp them; these say what was wrong."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dispatch.plan import Plan
from ..dispatch.validation import expect_within
from .request import AttentionRequest

Shapes = Mapping[str, tuple[int, ...]]
Integers = NDArray[Any]


def check_layout_contents(plan: Plan, request: AttentionRequest) -> None:
    if request.cu_seqlens_q:
        plan.check_contents(_check_query_offsets, request.cu_seqlens_q)
    if request.cu_seqlens_k:
        plan.check_contents(_check_packed_keys, *filter(None, (request.cu_seqlens_k, request.kv_lens)))
    elif request.kv_lens:
        plan.check_contents(_check_kv_lens, request.kv_lens)
        if request.block_table:
            plan.check_contents(_check_pages, request.block_table, request.kv_lens)


def _check_offsets(name: str, offsets: Integers, tokens: int) -> None:
    expect_within(name, offsets, offsets[:1] != 0, "0")
    expect_within(
        name, offsets, np.append(False, offsets[1:] < offsets[:-1]), "an offset no lower than the last"
    )
    expect_within(name, offsets, offsets > tokens, f"at most the {tokens} packed tokens")


def _check_mask_covers(shapes: Shapes, axis: int, lengths: Integers, what: str) -> None:
    extent = (1, 1, *shapes["mask"])[axis]
    if extent != 1 and lengths.max(initial=0) > extent:
        raise ValueError(
            f"mask has shape {shapes['mask']} and sequence {lengths.argmax()} has {lengths.max()} {what}; "
            "a mask that covers the longest sequence is wanted"
        )


def _check_query_offsets(shapes: Shapes, offsets: Integers) -> None:
    _check_offsets("cu_seqlens_q", offsets, shapes["q"][0])
    _check_mask_covers(shapes, -2, np.diff(offsets), "queries")


def _check_packed_keys(shapes: Shapes, offsets: Integers, kv_lens: Integers | None = None) -> None:
    _check_offsets("cu_seqlens_k", offsets, shapes["k"][0])
    lengths = np.diff(offsets)
    if kv_lens is not None:
        expect_within(
            "kv_lens", kv_lens, (kv_lens < 0) | (kv_lens > lengths), "0 to the length in cu_seqlens_k"
        )
    _check_mask_covers(shapes, -1, lengths if kv_lens is None else kv_lens, "keys")


def _check_kv_lens(shapes: Shapes, kv_lens: Integers) -> None:
    capacity = shapes["k"][1] * (shapes.get("block_table") or (1, 1))[1]
    expect_within("kv_lens", kv_lens, (kv_lens < 0) | (kv_lens > capacity), f"0 to {capacity} (the capacity)")
    _check_mask_covers(shapes, -1, kv_lens, "keys")


def _check_pages(shapes: Shapes, table: Integers, kv_lens: Integers) -> None:
    pages, page_size = shapes["k"][:2]
    in_use = np.arange(table.shape[1]) * page_size < kv_lens[:, None]
    expect_within(
        "block_table", table, in_use & ((table < 0) | (table >= pages)), f"one of the {pages} pages"
    )
