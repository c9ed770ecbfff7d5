"""A server's kind of KV cache: allocated once, never cleared, its length kept on the device."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from ..attn.api import attention
from ..dispatch.frameworks import Array
from ..dispatch.registry import explain

SPARE_KEYS = 100


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Cache:
    """`stale` is what the unused part holds."""

    capacity: int
    dtype: Any
    stale: float
    kernel_calls: Counter[str] = field(default_factory=Counter)
    architecture: str = ""
    _layers: dict[int, tuple[Array, Array, int]] = field(default_factory=dict)

    def attend(self, layer: int, q: Array, k: Array, v: Array, **options: Any) -> Array:
        """Appends `k` and `v`, then attends to all that the layer holds. Arrays are [1, tokens, heads, d]."""
        if layer not in self._layers:
            keys, values = (
                x.new_full((1, self.capacity + SPARE_KEYS, *x.shape[2:]), self.stale, dtype=self.dtype)
                for x in (k, v)
            )
            self._layers[layer] = keys, values, 0
        keys, values, start = self._layers[layer]
        end = start + k.shape[1]
        keys[:, start:end], values[:, start:end] = k, v
        self._layers[layer] = keys, values, end

        options |= {"causal": True, "kv_lens": torch.full((1,), end, device=q.device)}
        plan = explain(attention, q, keys, values, **options)
        self.kernel_calls.update(plan.kernels)
        self.architecture = plan.target.architecture
        return attention(q, keys, values, **options)

    def summary(self) -> str:
        calls = ", ".join(f"{name} x {count}" for name, count in self.kernel_calls.items())
        return f"Ran on {self.architecture}: {calls}"


def same_bits(a: Array, b: Array) -> bool:
    return bool(torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8)))
