"""The public functions that fill a cache. docs/filling-the-cache.md has the full reference."""

from collections.abc import Sequence
from typing import Any, Literal

from ..dispatch.frameworks import Array
from ..dispatch.registry import explainable
from .append import APPEND_KV
from .rope import ROPE


@explainable
def rope(
    x: Array,
    positions: Array,
    *,
    theta: float | None = None,
    inv_freq: Array | None = None,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    sections: Sequence[int] | None = None,
    section_mode: Literal["contiguous", "cyclic", "axial"] = "contiguous",
    scale: float = 1.0,
    out: Array | None = None,
) -> Array:
    """Rotary position embedding: turns pair `i` of each head by `position * theta ** (-2i / rotary_dim)`.

    Args:
        x: `[batch, tokens, heads, d]` or `[tokens, heads, d]`, float16, bfloat16 or float32.
        positions: `[batch, tokens]` or `[tokens]`; with `sections`, one such array for each axis, stacked.
        theta: The base of the frequencies; 10000 by default.
        inv_freq: `[rotary_dim / 2]`, each pair's radians for one position, instead of `theta`.
        rotary_dim: The leading channels that turn; all by default. The others are copied.
        interleaved: Pair `i` is channels `2i` and `2i + 1`, instead of `i` and `i + rotary_dim / 2`.
        sections: How many pairs follow each position axis, for images and video.
        section_mode: The axes take their pairs in blocks (`"contiguous"`), in turn (`"cyclic"`), or in blocks
            that each have a whole range of frequencies (`"axial"`).
        scale: Multiplies the channels that turn, as YaRN does.
        out: Receives the result; may be `x` itself.

    Returns:
        An array of the kind, shape and type of `x`.
    """
    return ROPE.call(
        (x, positions, inv_freq, out), (theta, rotary_dim, interleaved, sections, section_mode, scale)
    )


@explainable
def append_kv(
    k: Array,
    v: Array | None,
    k_cache: Array,
    v_cache: Array | None,
    slots: Array,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> Any:
    """Writes new rows into a dense or paged cache, in place and in the cache's own format.

    Args:
        k: `[batch, tokens, kv_heads, d]` or `[tokens, kv_heads, d]`, float16, bfloat16 or float32.
        v: Likewise, with a head size of its own. None, like `v_cache`, where there is only one cache (MLA).
        k_cache: `[batch, kv_len, kv_heads, row]` or `[pages, page_size, kv_heads, row]`: a float type,
            float8_e4m3fn, or uint8 rows of ggml q8_0 or q4_0 blocks.
        v_cache: Likewise, in a format of its own.
        slots: `[batch, tokens]`, or flat. Slot `s` is `cache[s // cache.shape[1], s % cache.shape[1]]`;
            a token with a negative slot is skipped.
        k_scale: The cache receives `k / k_scale`; give attention the same number.
        v_scale: Likewise for `v`.

    Returns:
        `(k_cache, v_cache)`, or `k_cache` alone without `v`.
    """
    return APPEND_KV.call((k, v, k_cache, v_cache, slots), (k_scale, v_scale))
