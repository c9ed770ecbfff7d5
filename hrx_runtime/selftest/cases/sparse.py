"""The indexer."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...attn.kernels import MATRIX_TYPES
from ...attn.reference import nmse
from ...sparse import api, reference
from ..problem import EXACT, Case, Problem, Source
from .attention import measure


def _lengths(pools: int) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """Two sequences' lengths, and the pools past them."""
    lengths = np.array([pools - 5, pools // 3], np.int32)
    return lengths, np.arange(pools) >= lengths[:, None]


def _score_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    both_hidden = np.isneginf(actual) & np.isneginf(expected)
    return nmse(actual[~both_hidden], expected[~both_hidden])


def _scores(dtype: str, d: int, k_dtype: str, source: Source) -> Problem:
    q_len, heads, pools = source.size(3, 37), source.size(4, 16), source.size(150, 1100)
    lengths, past = _lengths(pools)
    arrays: dict[str, Any] = {
        "q": source.normal(dtype, 2, q_len, heads, d),
        "k": source.normal(k_dtype, 2, pools, d),
        "weights": source.normal("float32", 2, q_len, heads),
        "kv_lens": lengths,
    }
    return Problem(
        api.indexer_scores,
        arrays | {"causal": True},
        (reference.indexer_scores_reference(**arrays, causal=True),),
        replace(measure(dtype), error=_score_error),
        batched=tuple(arrays),
        hidden={"k": past},
    )


def _select(source: Source) -> Problem:
    scores = source.normal("float16", 2, source.size(1, 9), source.size(300, 9000))  # with ties
    lengths, past = _lengths(scores.shape[2])
    arguments: dict[str, Any] = {"scores": scores, "top_k": source.size(40, 2048), "kv_lens": lengths}
    return Problem(
        api.select_keys,
        arguments,
        (reference.select_keys_reference(**arguments),),
        EXACT,
        batched=("scores", "kv_lens"),
        hidden={"scores": np.broadcast_to(past[:, None], scores.shape)},
    )


def _mask(source: Source) -> Problem:
    kv_len = source.size(100, 9000)
    indices = source.rng.integers(-1, kv_len + 1, (2, 5, kv_len // 4))
    expected = reference.indices_to_mask_reference(indices, kv_len)
    return Problem(
        api.indices_to_mask, {"indices": indices, "kv_len": kv_len}, (expected,), EXACT, ["indices"]
    )


CASES: dict[str, Case] = {
    **{
        f"indexer_scores {dtype}": partial(_scores, dtype, 128, dtype) for dtype in (*MATRIX_TYPES, "float32")
    },
    **{f"indexer_scores d256 {dtype}": partial(_scores, dtype, 256, dtype) for dtype in MATRIX_TYPES},
    "indexer_scores fp8": partial(_scores, "bfloat16", 128, "float8_e4m3fn"),
    "select_keys": _select,
    "indices_to_mask": _mask,
}
