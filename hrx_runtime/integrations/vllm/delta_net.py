"""The convolution and the delta rule of vLLM's Qwen delta-net layers, over its pools of states.

vLLM's public way to replace a layer would replace it in every engine, chosen or not. So a chosen engine's
layers get the core here in place of their own. One whose private parts have moved is left, with the reason.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from ...delta.api import causal_conv1d, gated_delta_rule
from ...dispatch.errors import UnsupportedError
from ...dispatch.frameworks import Array

_LOGGER = logging.getLogger("vllm.hrx")
_SEEN = "_hrx_seen"


def move(config: Any) -> None:
    """Each recurrent layer is moved or left, once, and the log says which."""
    outcomes = []
    for layer in config.compilation_config.static_forward_context.values():
        if not isinstance(layer, MambaBase) or hasattr(layer, _SEEN):
            continue
        setattr(layer, _SEEN, True)
        if reason := _reason_to_leave(layer):
            outcomes.append(f"{type(layer).__name__} layers are left to vLLM: {reason}")
            continue
        layer._forward_method = layer.forward_cuda  # the plain one, which any platform can run
        layer._forward_core = partial(_core, layer)
        layer.get_cache_checkpoint_alignment = _no_checkpoints
        outcomes.append(f"{type(layer).__name__} layers run on the kernels")
    for outcome in dict.fromkeys(outcomes):
        _LOGGER.info("hrx: %d %s", outcomes.count(outcome), outcome)


def _reason_to_leave(layer: Any) -> str | None:
    if not any(kind.__name__ == "QwenGatedDeltaNetAttention" for kind in type(layer).__mro__):
        return "this class has no replacement"
    if not all(hasattr(layer, name) for name in ("_forward_method", "_forward_core", "forward_cuda")):
        return "this version of vLLM has changed their insides"
    if layer.num_spec or len(layer.get_state_shape()) != 2:
        return "speculative decoding and ReplaySSM keep their states in forms of their own"
    if layer.activation not in ("silu", "swish"):
        return f"their activation is {layer.activation}"
    return None


def _no_checkpoints() -> None:
    """The scheduler then ends a prefill's piece wherever the prefix cache wants a state."""


def _core(layer: Any, mixed_qkv: Array, b: Array, a: Array, core_attn_out: Array) -> None:
    step = (get_forward_context().attn_metadata or {}).get(layer.prefix)
    if step is None:  # vLLM is measuring memory
        core_attn_out.zero_()
        return
    if getattr(step, "checkpoint", None) is not None:
        raise UnsupportedError("vLLM asks for a state inside a prefill, though these layers declared none")
    conv_pool, state_pool = layer.kv_cache
    conv_pool, state_pool = conv_pool.mT if is_conv_state_dim_first() else conv_pool, state_pool.mT
    slots = step.non_spec_state_indices_tensor
    if step.num_prefills:
        _forget(step.prefill_state_indices, step.prefill_has_initial_state, conv_pool, state_pool)
        rows, offsets = (1, step.num_decode_tokens + step.num_prefill_tokens), step.non_spec_query_start_loc
    else:
        slots = slots[: step.num_actual_tokens]
        rows, offsets = (len(slots), 1), None
    tokens = rows[0] * rows[1]
    if tokens < len(core_attn_out):
        core_attn_out[tokens:].zero_()
    x, b, a, out = (y[:tokens].unflatten(0, rows) for y in (mixed_qkv, b, a, core_attn_out))
    slots = slots.where(slots != NULL_BLOCK_ID, -1)

    convolve = partial(causal_conv1d, x, layer.conv1d.weight[:, 0], layer.conv1d.bias, cu_seqlens=offsets)
    mixed = _over_pool(convolve, conv_pool, slots, (x.dtype, torch.float32))
    key_channels = layer.key_dim // layer.tp_size
    q, k = mixed[..., : 2 * key_channels].unflatten(-1, (2, -1, layer.head_k_dim)).unbind(2)
    v = mixed[..., 2 * key_channels :].unflatten(-1, (-1, layer.head_v_dim))
    g = -layer.A_log.float().exp() * torch.nn.functional.softplus(a.float() + layer.dt_bias)
    beta = b.float().sigmoid() * getattr(layer, "beta_scale", 1.0)
    rule = partial(gated_delta_rule, q, k, v, g, beta, l2norm=True, cu_seqlens=offsets, out=out)
    _over_pool(rule, state_pool, slots, (torch.float32,))


def _forget(slots: Array, has_state: Array, *pools: Array) -> None:
    """A new request's slot holds what an earlier one left."""
    for pool in pools:
        pool[slots] = pool[slots].where(has_state.view(-1, *[1] * (pool.ndim - 1)), 0)


def _over_pool(function: Callable[..., Any], pool: Array, slots: Array, in_place: tuple[Any, ...]) -> Array:
    """The states of a pool of any other type go through a float32 copy."""
    if pool.dtype in in_place:
        return function(initial_state=pool, state_indices=slots)[0]
    used = slots.where(slots >= 0, NULL_BLOCK_ID)
    places = torch.arange(len(slots), device=slots.device).where(slots >= 0, -1)
    out, states = function(initial_state=pool[used].float(), state_indices=places)
    pool[used] = states.to(pool.dtype)
    return out
