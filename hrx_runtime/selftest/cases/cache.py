"""The kernels that fill a cache."""

from functools import partial

import ml_dtypes
import numpy as np

from ...cache.api import append_kv, rope
from ...cache.reference import append_reference, rope_reference
from ...dispatch.cache_formats import BLOCK_BYTES, BLOCK_CHANNELS, CacheFormat
from ...dispatch.frameworks import Array
from ..problem import EXACT, Case, Problem, Source
from .attention import measure


def _rope(source: Source) -> Problem:
    x = source.normal("float16", 2, source.size(5, 333), 4, 128)
    positions = source.rng.integers(0, 1 << 20, x.shape[:2])
    arguments = {"x": x, "positions": positions}
    return Problem(rope, arguments, (rope_reference(x, positions),), measure("float16"), tuple(arguments))


def _append(source: Source, *, fp8: bool = False) -> Problem:
    tokens, heads, d = source.size(9, 333), 2, 128
    k, v = source.normal("float16", 2, tokens, heads, d)
    k_cache, v_cache = (
        np.zeros((tokens, 4, heads, d // BLOCK_CHANNELS * BLOCK_BYTES[stored_as]), np.uint8)
        for stored_as in (CacheFormat.Q8_0, CacheFormat.Q4_0)
    )
    if fp8:
        k_cache, v_cache = np.zeros((2, tokens, 4, heads, d), ml_dtypes.float8_e4m3fn)
    slots = source.rng.permutation(4 * tokens)[:tokens]
    slots[::4] = -1
    return Problem(
        append_kv,
        {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots},
        (append_reference(k, k_cache, slots), append_reference(v, v_cache, slots)),
        EXACT,
        hidden=dict.fromkeys("kv", slots < 0),
    )


def _rotate_and_append(k: Array, positions: Array, cache: Array, slots: Array) -> Array:
    return append_kv(rope(k, positions), None, cache, None, slots)


def _fused(source: Source) -> Problem:
    rotation = _rope(source)
    k, positions = rotation.arguments["x"], rotation.arguments["positions"]
    cache = np.zeros_like(k)
    slots = source.rng.permutation(positions.size).reshape(positions.shape)
    slots[:, ::4] = -1
    return Problem(
        _rotate_and_append,
        {"k": k, "positions": positions, "cache": cache, "slots": slots},
        (append_reference(rotation.expected[0], cache.astype(np.float64), slots),),
        rotation.measure,
        hidden={"k": slots < 0},
        recorded=True,
    )


CASES: dict[str, Case] = {
    "rope": _rope,
    "append_kv quantised": _append,
    "append_kv fp8": partial(_append, fp8=True),
    "graph of two fused calls": _fused,
}
