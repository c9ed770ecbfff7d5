"""Lets `torch.compile` trace the public functions, at no cost to eager calls and without importing torch."""

from collections.abc import Callable, Iterator
from typing import Any

from ..attn.api import attention, merge_attention, quantize_q8, sigmoid_gate, sink_rescale
from ..cache.api import append_kv, rope
from ..delta.api import causal_conv1d, gated_delta_rule, gated_rms_norm, l2_norm
from ..dispatch.copying import copy
from ..gradients.api import (
    attention_backward,
    causal_conv1d_backward,
    gated_delta_rule_backward,
    gated_rms_norm_backward,
    l2_norm_backward,
    rope_backward,
)
from ..sparse.api import indexer_scores, indices_to_mask, select_keys, top_keys
from .flash_attn.appending import append_and_attend

FUNCTIONS: tuple[Callable[..., Any], ...] = (
    append_and_attend,
    append_kv,
    attention,
    attention_backward,
    causal_conv1d,
    causal_conv1d_backward,
    copy,
    gated_delta_rule,
    gated_delta_rule_backward,
    gated_rms_norm,
    gated_rms_norm_backward,
    indexer_scores,
    indices_to_mask,
    l2_norm,
    l2_norm_backward,
    merge_attention,
    quantize_q8,
    rope,
    rope_backward,
    select_keys,
    sigmoid_gate,
    sink_rescale,
    top_keys,
)


class _NotCopied(dict[str, Any]):
    """Compiled code would skip a caller's wrapper if `functools.wraps` copied Dynamo's attributes to it."""

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if not name.startswith("_torchdynamo"))

    def keys(self) -> Any:
        return list(self)


def redirect_to_ops() -> None:
    """Dynamo traces what these attributes name, as for its own wrappers and for scripted functions."""
    for function in FUNCTIONS:
        stand_in = _through_op(function.__name__)
        function.__dict__ = _NotCopied(
            vars(function),
            _torchdynamo_inline=stand_in,  # where compiled code calls the function
            _torchdynamo_orig_callable=stand_in,  # where the function itself is compiled
            _torchdynamo_wrapper_id=id(function),
        )


def _through_op(name: str) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        from . import ops

        return ops.call(name, args, kwargs)

    return stand_in
