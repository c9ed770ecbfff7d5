"""Turns dense test arrays into the caches that servers hold: quantised, paged and packed."""

import numpy as np
from support import FLOAT8, FLOAT32, normal

WILD = [-(2**63), -(2**31), -7, -1, 0, 1, 5, 17, 40, 300, 2**29, 2**31 - 1, 2**32 + 3, 2**63 - 1]
QUANTIZED = ["q8_0", "q4_0", "fp8"]


def random_cache(rng, shape, storage):
    """Returns what is stored and the float32 values that it stands for."""
    if storage not in QUANTIZED or storage == "fp8":
        stored = normal(rng, shape, FLOAT8 if storage == "fp8" else storage)
        return stored, stored.astype(FLOAT32)
    blocks = (*shape[:-1], shape[-1] // 32)
    top = 128 if storage == "q8_0" else 8
    levels = rng.integers(-top, top, (*blocks, 32))
    scales = (rng.uniform(1, 2, (*blocks, 1)) * rng.choice([-1, 1], (*blocks, 1)) / top).astype(np.float16)
    body = levels if storage == "q8_0" else (levels[..., :16] + 8) | (levels[..., 16:] + 8) << 4
    stored = np.concatenate([scales.view(np.uint8), body.astype(np.uint8)], axis=-1)
    return stored.reshape(*shape[:-1], blocks[-1] * stored.shape[-1]), (
        levels * scales.astype(FLOAT32)
    ).astype(FLOAT32).reshape(shape)


def poison(shape, dtype):
    """All bits set is NaN in every format, the scales of blocks included."""
    return np.full((*shape[:-1], shape[-1] * dtype.itemsize), 0xFF, np.uint8).view(dtype)


def fenced(array):
    buffer = poison((3, *array.shape), array.dtype)
    buffer[1] = array
    return buffer[1]


def paged(rng, caches, lengths, page_size):
    """Shuffled pools with NaN in unused pages and page tails, and a table with junk past each length."""
    used = -(-np.asarray(lengths) // page_size)
    pages = iter(rng.permutation(used.sum() + 3))
    table = rng.choice([-1, 2**31 - 1, 0], (len(used), used.max(initial=0) + 2)).astype(np.int32)
    pools = [poison((used.sum() + 3, page_size, *cache.shape[2:]), cache.dtype) for cache in caches]
    for sequence, length in enumerate(lengths):
        table[sequence, : used[sequence]] = [next(pages) for _ in range(used[sequence])]
        keys = np.arange(length)
        for pool, cache in zip(pools, caches, strict=True):
            pool[table[sequence, keys // page_size], keys % page_size] = cache[sequence, :length]
    return *pools, {"block_table": table, "kv_lens": np.asarray(lengths)}


def packed(array, lengths):
    return np.concatenate([rows[:length] for rows, length in zip(array, lengths, strict=True)])


def offsets(lengths):
    return np.cumsum([0, *lengths])
