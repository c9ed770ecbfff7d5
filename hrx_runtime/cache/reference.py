"""`rope` and `append_kv` in plain NumPy, for tests and for reading."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..dispatch.cache_formats import BLOCK_BYTES, BLOCK_CHANNELS, CacheFormat

FP8_MAX = 448


def rope_reference(
    x: NDArray[Any],
    positions: ArrayLike,
    *,
    theta: float = 10000.0,
    inv_freq: ArrayLike | None = None,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    sections: Sequence[int] | None = None,
    section_mode: str = "contiguous",
    scale: float = 1.0,
) -> NDArray[np.float64]:
    """In float64, and not rounded to the type of `x`."""
    pairs = (rotary_dim or x.shape[-1]) // 2
    by_axis = np.asarray(positions if sections else [positions], np.float64)
    counts = np.array(sections or [pairs])
    pair = np.arange(pairs)
    axis = np.repeat(np.arange(len(counts)), counts)
    exponents = pair / pairs
    if section_mode == "axial":
        exponents = np.concatenate([np.arange(count) / count for count in counts])
    elif section_mode == "cyclic":
        turn, axis = np.divmod(pair, len(counts))
        axis = np.where(turn < counts[axis], axis, 0)
    frequencies = theta**-exponents if inv_freq is None else np.asarray(inv_freq, np.float64)
    angles = np.moveaxis(by_axis[axis], 0, -1)[..., None, :] * frequencies

    first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + pairs)
    out = x.astype(np.float64)
    turned = (out[..., first] + 1j * out[..., second]) * np.exp(1j * angles) * scale
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def quantise_blocks(rows: NDArray[Any], stored_as: CacheFormat) -> NDArray[np.uint8]:
    """Finite rows as ggml q8_0 or q4_0 blocks. The arithmetic is float32, as ggml's is."""
    blocks = rows.astype(np.float32).reshape(-1, BLOCK_CHANNELS)
    extremes = blocks[np.arange(len(blocks)), np.abs(blocks).argmax(axis=1), None]
    scales = np.abs(extremes) / 127 if stored_as == CacheFormat.Q8_0 else extremes / -8
    steps = blocks * np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
    if stored_as == CacheFormat.Q8_0:
        codes = np.trunc(steps.astype(np.float64) + np.copysign(0.5, steps)).astype(np.int8).view(np.uint8)
    else:
        low, high = np.split(np.minimum(steps + 8.5, 15).astype(np.uint8), 2, axis=1)
        codes = low + 16 * high
    stored = np.hstack([scales.astype(np.float16).view(np.uint8), codes])
    return stored.reshape(*rows.shape[:-1], rows.shape[-1] // BLOCK_CHANNELS * BLOCK_BYTES[stored_as])


def append_reference(
    rows: NDArray[Any], cache: NDArray[Any], slots: ArrayLike, scale: float = 1.0
) -> NDArray[Any]:
    """A copy of one cache, K's or V's, with the rows appended."""
    slots = np.asarray(slots, np.int64)
    values = rows[slots >= 0].astype(np.float32) / np.float32(scale)
    stored: NDArray[Any]
    if cache.dtype == np.uint8:
        four_bits = cache.shape[-1] < rows.shape[-1]
        stored = quantise_blocks(values, CacheFormat.Q4_0 if four_bits else CacheFormat.Q8_0)
    elif cache.dtype.name == "float8_e4m3fn":
        stored = values.clip(-FP8_MAX, FP8_MAX).astype(cache.dtype)
    else:
        stored = values.astype(cache.dtype)
    filled = cache.copy()
    filled[np.divmod(slots[slots >= 0], cache.shape[1])] = stored
    return filled
