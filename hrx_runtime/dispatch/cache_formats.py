"""How a KV cache stores its rows, told from its dtype and the length of its last axis."""

from enum import IntEnum

from .operand import Operand
from .validation import ELEMENT_TYPES, expect_dtype

CACHE_TYPES = (*ELEMENT_TYPES, "float8_e4m3fn", "uint8")
BLOCK_CHANNELS = 32


class CacheFormat(IntEnum):
    """As in hip/common/tensor.h. A uint8 cache holds ggml blocks, byte for byte."""

    PLAIN = 0
    Q8_0 = 1
    Q4_0 = 2
    FP8 = 3


BLOCK_BYTES = {CacheFormat.Q8_0: 34, CacheFormat.Q4_0: 18}


def cache_format(
    cache: Operand, channels: int | None, preferred: CacheFormat = CacheFormat.Q8_0
) -> tuple[CacheFormat, int]:
    """The cache's format and head size, which must be `channels` if that is given.

    Without `channels`, a row of 306 bytes is 9 blocks of q8_0 or 17 of q4_0; `preferred` decides.
    """
    expect_dtype(cache, CACHE_TYPES)
    row = cache.shape[-1]
    if cache.dtype != "uint8":
        if channels not in (None, row):
            raise ValueError(f"{cache.name} has shape {cache.shape}; a last axis of d={channels} is wanted")
        return CacheFormat.FP8 if cache.dtype == "float8_e4m3fn" else CacheFormat.PLAIN, row
    for candidate in sorted(BLOCK_BYTES, key=lambda known: known != preferred):
        blocks, spare_bytes = divmod(row, BLOCK_BYTES[candidate])
        if not spare_bytes and channels in (None, blocks * BLOCK_CHANNELS):
            return candidate, blocks * BLOCK_CHANNELS
    of_channels = "" if channels is None else f" of d={channels}"
    raise ValueError(
        f"{cache.name} has uint8 rows of {row} bytes; 34 (q8_0) or 18 (q4_0) bytes for each "
        f"{BLOCK_CHANNELS} channels{of_channels} are wanted"
    )
