"""Places temporaries in one buffer, where those that are never alive together may share bytes."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

ALIGNMENT_BYTES = 256


class Lifetime(NamedTuple):
    first_node: int
    last_node: int
    size_bytes: int


def place(lifetimes: Mapping[Hashable, Lifetime]) -> tuple[dict[Hashable, int], int]:
    """Each one's offset, and the buffer's size, in bytes. The largest go first, each to the lowest gap."""
    ranked = sorted(lifetimes.items(), key=lambda item: -item[1].size_bytes)
    firsts, lasts, sizes = np.array([life for _, life in ranked], np.int64).reshape(-1, 3).T
    sizes += -sizes % ALIGNMENT_BYTES
    offsets = np.zeros_like(sizes)
    for index in range(np.count_nonzero(sizes)):
        alive = np.flatnonzero((firsts[:index] <= lasts[index]) & (firsts[index] <= lasts[:index]))
        alive = alive[np.argsort(offsets[alive])]
        gaps = np.maximum.accumulate(np.append(0, offsets[alive] + sizes[alive]))
        fits = np.append(gaps[:-1] + sizes[index] <= offsets[alive], True)
        offsets[index] = gaps[fits.argmax()]
    keys = [key for key, _ in ranked]
    return dict(zip(keys, offsets.tolist(), strict=True)), int((offsets + sizes).max(initial=0))
