"""The indexers of sparse attention, and the attention that reads their choice.

A stock indexer makes its queries and keys, stores the keys, scores them all at once and selects. Its copy
gets a `Scores` back from the cache, which notes the arithmetic that is done with it. The selection is then
one `top_keys`.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from ...dispatch.errors import UnsupportedError
from ...dispatch.frameworks import Array
from ...dispatch.targets import instances
from ...sparse.api import top_keys
from ..sdpa import autocast
from . import cloning
from .name import NAME

LAYERS = frozenset(
    [
        *("DeepseekV32Indexer", "DeepseekV4Indexer", "GlmMoeDsaIndexer", "Glm5NextTextIndexer"),
        *("Qwen4TextQSAIndexer", "Qwen4MoeTextQSAIndexer", "Qwen4ExpTextQSAIndexer"),
    ]
)
SPARSE_ATTENTION = frozenset(
    [
        *("DeepseekV32Attention", "GlmMoeDsaAttention", "Glm5NextTextAttention"),
        *("Qwen4TextAttention", "Qwen4MoeTextAttention", "Qwen4ExpTextAttention"),
    ]
)
_SELECTIONS = ("select_indexer_tokens", "select_compression_indices")
_MASK_BUILDER = "build_attention_mask_from_topk"
_KEY_COMPACTOR = "prepare_indexer_keys"
POOL_STEP = 256
"""Keys are padded to a multiple of this, so that a growing cache is seldom planned anew."""

Horizon = dict[str, Array]
"""The argument of `top_keys` that says which keys a query sees."""


def reason_to_leave(indexer: Any) -> str | None:
    names = cloning.names_in_forward(indexer)
    if "update_compressed_states" not in names or names.isdisjoint(_SELECTIONS):
        return "this version of transformers defines it in another way"
    pools = getattr(indexer, "index_topk", None) or indexer.token_budget // indexer.compress_ratio
    most = instances("gfx11")["select_keys"].constants["max_top_k"]
    return f"it selects {pools} keys, and the most is {most}" if pools > most else None


def passes_indices(attention: Any) -> bool:
    kind = type(attention)
    return kind.__name__ in SPARSE_ATTENTION and _MASK_BUILDER in cloning.globals_of(kind.forward)


def most_visible(attention: Any) -> int | None:
    """DeepSeek-V4 hands over its choice as a mask. With a bound, the work still follows the chosen keys."""
    indexer: Any = getattr(getattr(attention, "compressor", None), "indexer", None)
    if type(indexer).__name__ != "DeepseekV4Indexer":
        return None
    return int(attention.sliding_window + indexer.index_topk)


@dataclass(frozen=True)
class Scores:
    """Stands for the keys, and then for each step on the way to `sum(weights * relu(q @ k))` over heads."""

    k: Array
    dtype: Any
    """Of the layer's input, in which it computed q and k before it widened them."""
    q: Array = None
    weights: Array = None
    rectified: bool = False
    summed: bool = False

    def _laid_out(self, *axes: int) -> Self:
        return self._given(self.q is None or self.summed)

    transpose = float = unsqueeze = squeeze = _laid_out

    def relu(self) -> Self:
        return replace(
            self._given(self.q is not None and self.weights is None and not self.summed), rectified=True
        )

    def sum(self, dim: int) -> Self:
        return replace(self._given(self.rectified and dim in (2, -2)), summed=True)

    def __mul__(self, factor: Any) -> Self:
        if not isinstance(factor, torch.Tensor):
            return self._given(factor > 0)  # it does not change the order
        return replace(self._given(self.rectified and self.weights is None), weights=factor.squeeze(-1))

    def __truediv__(self, divisor: Any) -> Self:
        return self.__mul__(1 / divisor)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.relu:
            return args[0].relu()
        if function.__name__ in ("mul", "__mul__"):  # as torch.compile hands it over
            return args[0].__mul__(args[1])
        if function is not torch.matmul:
            raise _unknown_scoring()
        left, scores = args
        return replace(scores, q=left) if scores.q is None else scores.__mul__(left.mT).sum(2)

    def _given(self, is_expected: bool) -> Self:
        if not is_expected:
            raise _unknown_scoring()
        return self

    def best(self, top_k: int, horizon: Horizon, pool_size: int, include_tail: bool) -> Array:
        """With -1 in the slots that hold no key."""
        self._given(self.summed)
        q, k = autocast(
            self.q.detach().to(self.dtype), self.k.detach().to(self.dtype)
        )  # a choice has no gradient
        k = torch.nn.functional.pad(k, (0, 0, 0, POOL_STEP - k.shape[1] % POOL_STEP))
        cells = k.shape[1] * pool_size
        weights = q.new_ones(()).expand(q.shape[:3]) if self.weights is None else self.weights.detach()
        options = {"pool_size": pool_size, "include_tail": include_tail, **horizon}
        indices = top_keys(q, k, weights, min(top_k, k.shape[1]), **options)
        return indices.masked_fill_(indices == cells, -1)


def _unknown_scoring() -> UnsupportedError:
    return UnsupportedError("this version of transformers scores an indexer's keys in an unknown way")


@dataclass(frozen=True)
class _ScoringCache:
    cache: Any
    dtype: Any

    def get_compression_tail(self, *args: Any, **kwargs: Any) -> Array | None:
        return None if self.cache is None else self.cache.get_compression_tail(*args, **kwargs)

    def update_compressed_states(self, k: Array, *args: Any, **kwargs: Any) -> Scores:
        held = k if self.cache is None else self.cache.update_compressed_states(k, *args, **kwargs)
        return Scores(held, self.dtype)


def _is_one_step(counts: Array, tokens: int) -> bool:
    """Decode waits for the host, and one token of an unpacked row needs none of the general arithmetic."""
    return tokens == 1 and counts.ndim == 2


def _horizon(counts: Array, tokens: int) -> Horizon:
    """`counts` has the keys up to each position. It stands still at padding and jumps at a new text."""
    if _is_one_step(counts, tokens):
        return {"kv_lens": counts[:, -1]}
    counts = torch.atleast_2d(counts)[:, -tokens - 1 :]
    steps, ends = counts.diff(), counts[:, 1:]
    firsts = ((ends - 1) * (steps > 1)).cummax(1).values
    return {"key_ranges": torch.stack([firsts, ends * (steps != 0)], -1)}


def _compact_keys(stock: Callable[..., Array], keys: Array, counts: Array, **arguments: Any) -> Array:
    """A padding token's key lands past its row's count, where the next real one overwrites it."""
    return keys if _is_one_step(counts, keys.shape[1]) else stock(keys, counts, **arguments)


def _select_tokens(
    scores: Scores, counts: Array, budget: int, group_size: int = 1, include_tail: bool = True, **_: Any
) -> Array:
    """The cache of keys has no padding, and attention's has."""
    cells = scores.best(budget // group_size, _horizon(counts, scores.q.shape[1]), group_size, include_tail)
    counts = torch.atleast_2d(counts)
    places = torch.searchsorted(counts, cells.flatten(1), right=True, out_int32=True).view(cells.shape)
    return places.add_(counts[0, 0] - 1)


def _select_groups(scores: Scores, counts: Array, budget: int, group_size: int, **_: Any) -> Array:
    horizon = {name: keys // group_size for name, keys in _horizon(counts, scores.q.shape[1]).items()}
    return scores.best(budget, horizon, 1, include_tail=False)


class IndexerForward(cloning.Forward):
    def __init__(self, layer: Any) -> None:
        super().__init__(layer, _selecting(type(layer).forward, type(layer).__name__))
        self.names = list(inspect.signature(type(layer).forward).parameters)[1:]

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        arguments = dict(zip(self.names[: len(args)], args, strict=False)) | kwargs
        arguments["cache"] = _ScoringCache(arguments.get("cache"), arguments["hidden_states"].dtype)
        return self.function(self.layer, **arguments)


class AttentionForward(cloning.Forward):
    def __init__(self, layer: Any) -> None:
        super().__init__(layer, _without_a_mask(type(layer).forward))


@functools.cache
def _selecting(stock_forward: Callable[..., Any], kind: str) -> Callable[..., Any]:
    select = _select_groups if kind == "DeepseekV4Indexer" else _select_tokens
    namespace = cloning.globals_of(stock_forward) | dict.fromkeys(_SELECTIONS, select)
    if compact := namespace.get(_KEY_COMPACTOR):
        namespace[_KEY_COMPACTOR] = functools.partial(_compact_keys, compact)
    return cloning.with_globals(stock_forward, namespace)


@functools.cache
def _without_a_mask(stock_forward: Callable[..., Any]) -> Callable[..., Any]:
    """It would turn the indices into a mask of queries by keys, for attention that takes none."""
    namespace = cloning.globals_of(stock_forward)
    build = namespace[_MASK_BUILDER]

    def build_for_others(config: Any, **arguments: Any) -> Array | None:
        return None if config._attn_implementation == NAME else build(config, **arguments)

    return cloning.with_globals(stock_forward, namespace | {_MASK_BUILDER: build_for_others})
