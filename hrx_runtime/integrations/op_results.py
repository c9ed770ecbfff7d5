"""What each public function writes and returns, told from its arguments' shapes alone."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ..attn.validation import Q8_1_BLOCK_BYTES
from ..dispatch.cache_formats import BLOCK_CHANNELS, cache_format
from ..dispatch.frameworks import Array

Arguments = Any
"""A call's arguments as attributes, defaults included."""


class Result(NamedTuple):
    into: str | None
    """The argument that receives it, if that is given."""
    empty: Callable[[Arguments], Array] | None = None
    """Otherwise, a tensor of its shape and type."""
    only_with: str | None = None


class Effects(NamedTuple):
    results: tuple[Result, ...]
    also_written: tuple[str, ...] = ()

    @property
    def written(self) -> set[str]:
        return {result.into for result in self.results if result.into} | set(self.also_written)


def _attention_out(a: Arguments) -> Array:
    dv = a.v.shape[-1]
    if a.v.dtype == torch.uint8:
        k_format, _ = cache_format(_described("k", a.k), int(a.q.shape[-1]))
        _, dv = cache_format(_described("v", a.v), None, preferred=k_format)
    return a.q.new_empty((*a.q.shape[:-1], dv))


def _described(name: str, cache: Array) -> Any:
    dtype = str(cache.dtype).removeprefix("torch.")
    return SimpleNamespace(name=name, dtype=dtype, shape=(*cache.shape[:-1], int(cache.shape[-1])))


def _sequences(a: Arguments, lead: Array) -> Any:
    return lead.shape[0] if a.cu_seqlens is None else a.cu_seqlens.shape[0] - 1


def _delta_state(a: Arguments) -> Array:
    return _float32(a.q, _sequences(a, a.q), a.v.shape[2], a.k.shape[3], a.v.shape[3])


def _conv_state(a: Arguments) -> Array:
    like = a.x if a.initial_state is None else a.initial_state
    return like.new_empty((_sequences(a, a.x), a.weight.shape[1] - 1, a.x.shape[2]))


def _scores(a: Arguments) -> Array:
    pools = a.k.shape[1] * (1 if a.block_table is None else a.block_table.shape[1])
    return _float32(a.q, *a.q.shape[:-2], pools)


def _selection(a: Arguments, rows: Array) -> Array:
    slots = a.top_k * a.pool_size + (a.pool_size - 1 if a.include_tail else 0)
    return rows.new_empty((*rows.shape[:-1], slots), dtype=torch.int32)


def _mask(a: Arguments) -> Array:
    return a.indices.new_empty((a.indices.shape[0], 1, a.indices.shape[1], a.kv_len), dtype=torch.bool)


def _q8_blocks(a: Arguments) -> Array:
    row_bytes = a.x.shape[-1] // BLOCK_CHANNELS * Q8_1_BLOCK_BYTES
    return a.x.new_empty((*a.x.shape[:-1], row_bytes), dtype=torch.uint8)


def _float32(beside: Array, *shape: Any) -> Array:
    return beside.new_empty(shape, dtype=torch.float32)


def _gradient(function: str, name: str) -> Result:
    of = "grad_out" if function == "rope" else name

    def empty(a: Arguments) -> Array:
        like = getattr(a, of)
        return a.grad_out.new_empty(
            like.shape, dtype=torch.float32 if like.dtype == torch.float64 else like.dtype
        )

    return Result(f"grad_{name}" if name in ("q", "k", "v", "x") else None, empty, only_with=of)


DIFFERENTIABLE = {
    "attention": ("q", "k", "v", "sinks", "gate"),
    "causal_conv1d": ("x", "weight", "bias", "initial_state"),
    "gated_delta_rule": ("q", "k", "v", "g", "beta", "initial_state", "norm_gate", "norm_weight"),
    "gated_rms_norm": ("x", "gate", "weight"),
    "l2_norm": ("x",),
    "rope": ("x",),
}
"""The arguments whose gradients each function's backward returns, in order."""

_LIKE_X = Result("out", lambda a: a.x.new_empty(a.x.shape))
_ATTENTION = (
    Result("out", _attention_out),
    Result(None, lambda a: _float32(a.q, *a.q.shape[:-1]), "return_lse"),
)

EFFECTS = {
    "append_and_attend": Effects(_ATTENTION, also_written=("k", "v")),
    "append_kv": Effects((Result("k_cache"), Result("v_cache", only_with="v_cache"))),
    "attention": Effects(_ATTENTION, also_written=("out_q8",)),
    "causal_conv1d": Effects((_LIKE_X, Result("final_state", _conv_state)), also_written=("snapshots",)),
    "copy": Effects((_LIKE_X,)),
    "gated_delta_rule": Effects(
        (Result("out", lambda a: a.q.new_empty(a.v.shape)), Result("final_state", _delta_state)),
        also_written=("snapshots",),
    ),
    "gated_rms_norm": Effects((_LIKE_X,)),
    "indexer_scores": Effects((Result("out", _scores),)),
    "indices_to_mask": Effects((Result("out", _mask),)),
    "l2_norm": Effects((_LIKE_X,)),
    "merge_attention": Effects(
        (
            Result(None, lambda a: a.outs.new_empty(a.outs.shape[1:])),
            Result(None, lambda a: _float32(a.outs, *a.lses.shape[1:])),
        )
    ),
    "quantize_q8": Effects((Result("out", _q8_blocks),)),
    "rope": Effects((_LIKE_X,)),
    "select_keys": Effects((Result("out", lambda a: _selection(a, a.scores)),)),
    "sigmoid_gate": Effects((_LIKE_X,)),
    "sink_rescale": Effects((Result("out"),)),
    "top_keys": Effects((Result("out", lambda a: _selection(a, a.weights)),)),
} | {
    f"{function}_backward": Effects(tuple(_gradient(function, name) for name in names))
    for function, names in DIFFERENTIABLE.items()
}
