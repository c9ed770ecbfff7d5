"""Other work for the card. Waves that compete for memory and LDS drift apart, which is when a race shows."""

from functools import cache

from ..attn.api import attention
from .libraries import Library
from .problem import Source


class Load:
    def __init__(self, library: Library, quick: bool) -> None:
        source = Source(quick)
        self.repeats = source.size(2, 50)
        """How often a call is made beside it."""
        tokens, heads = source.size(16, 2048), source.size(1, 16)
        self._qkv = [library.put(x) for x in source.normal("float16", 3, 1, tokens, heads, 64)]
        self._out = library.put(source.normal("float16", 1, tokens, heads, 64))
        self._stream = library.new_stream()

    def add(self) -> None:
        """Queues a prefill on its own stream. It takes the card longer than the host, so work piles up."""
        with self._stream():
            attention(*self._qkv, causal=True, out=self._out)


load_on = cache(Load)
