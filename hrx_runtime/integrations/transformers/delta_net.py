"""The gated delta net, with a decay for each head or for each channel."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...delta.api import causal_conv1d, gated_delta_rule, gated_rms_norm
from ...dispatch.frameworks import Array
from ..kda import gate_to_log_decay
from . import cloning, texts
from .texts import Texts

LAYERS = frozenset(
    [
        *("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"),
        *("Qwen4TextGatedDeltaNet", "Qwen4MoeTextGatedDeltaNet", "Qwen4ExpTextGatedDeltaNet"),
        *("OlmoHybridGatedDeltaNet", "KimiLinearDeltaAttention", "Glm5NextTextLinearAttention"),
    ]
)


def reason_to_leave(layer: Any) -> str | None:
    names = cloning.names_in_forward(layer)
    if names.isdisjoint(_RULES) or names.isdisjoint(("causal_conv1d_forward", *_CONVOLUTIONS)):
        return "this version of transformers defines it in another way"
    if layer.activation != "silu" or norm_of(layer).activation not in ("silu", "sigmoid"):
        return f"its activations are {layer.activation} and {norm_of(layer).activation}"
    return None


def norm_of(layer: Any) -> Any:
    return layer.norm if hasattr(layer, "norm") else layer.o_norm


class Forward(cloning.Forward):
    def __init__(self, layer: Any) -> None:
        super().__init__(layer, _on_the_kernels(type(layer).forward))

    def __call__(self, hidden_states: Array, *args: Any, **kwargs: Any) -> Array:
        packed = texts.of_layer(kwargs, hidden_states)
        packing = None if packed is None else _Packing(packed)
        output = self.function(self.layer, hidden_states, *args, packing=packing, **kwargs)
        cache = texts.cache_among([*args, *kwargs.values()])
        if packed is not None and packed.in_mask and cache is not None:  # the last text may go on
            past = cache.layers[self.layer.layer_idx].conv_states[0]
            past.masked_fill_(~packed.in_last_text(past.shape[2])[:, None].to(past.device), 0)
        return output


@dataclass
class _Packing:
    """A layer that keeps the states of draft tokens gives the delta rule its tokens in pieces."""

    texts: Texts
    done: int = 0

    def next_starts(self, tokens: int) -> Array:
        self.done += tokens
        return self.texts.starts[:, self.done - tokens : self.done]


def _delta_rule(
    q: Array,
    k: Array,
    v: Array,
    *,
    g: Array,
    beta: Array,
    initial_state: Array | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
    packing: _Packing | None,
    **model_arguments: Any,
) -> tuple[Array, Array | None]:
    """A text begins by forgetting the state, so a row still has one state, as the cache wants."""
    if packing is not None:
        starts = packing.next_starts(g.shape[1]).to(g.device)
        g = g.masked_fill(starts.view(*starts.shape, *[1] * (g.ndim - 2)), -torch.inf)
    out, state = gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        initial_state=None if initial_state is None else initial_state.float(),
        l2norm=use_qk_l2norm_in_kernel,
    )
    return out, state if output_final_state else None


def _convolve(
    x: Array, weight: Array, bias: Array | None, activation: Any, packing: _Packing | None, **_: Any
) -> Array:
    """`x` is `[batch, channels, tokens]`. A cache puts earlier inputs in front of each row's new ones."""
    if packing is None:
        return causal_conv1d(x.mT, weight, bias, activation=activation)[0].mT
    tokens, offsets = packing.texts.starts.shape[1], packing.texts.offsets.to(x.device)
    offsets = offsets + (x.shape[2] - tokens) * ((offsets + tokens - 1) // tokens)
    out, _ = causal_conv1d(x.mT.flatten(0, 1)[None], weight, bias, activation=activation, cu_seqlens=offsets)
    return out[0].unflatten(0, (len(x), -1)).mT


def _convolve_step(x: Array, past: Array, weight: Array, bias: Array | None, activation: Any) -> Array:
    """`past` is `[batch, channels, width]`. Its oldest input reaches no output, and is left as it is."""
    state = past[..., 1 - weight.shape[1] :].mT
    if torch.is_grad_enabled():  # autograd keeps the old state, and follows a copy of the new one
        out, final = causal_conv1d(x.mT, weight, bias, activation=activation, initial_state=state.clone())
        state.copy_(final)
        return out.mT
    out, _ = causal_conv1d(x.mT, weight, bias, activation=activation, initial_state=state, final_state=state)
    return out.mT


def norm_forward(norm: Any, hidden_states: Array, gate: Array) -> Array:
    return gated_rms_norm(
        hidden_states, gate, norm.weight, eps=norm.variance_epsilon, activation=norm.activation
    )


def forget_gate_of(layer: Any) -> Any:
    """None unless it is one whose formula is known."""
    gate = getattr(layer, "forget_gate", None)
    return gate if type(gate).__name__ in ("KimiLinearForgetGate", "Glm5NextTextForgetGate") else None


def forget_gate_forward(gate: Any, hidden_states: Array) -> Array:
    """Stock code makes eight passes over the decays, the layer's largest array. This makes three."""
    raw = gate.f_b_proj(gate.f_a_proj(hidden_states)).unflatten(-1, (-1, gate.head_dim))
    return gate_to_log_decay(raw, gate.A_log, gate.dt_bias, getattr(gate, "safe_gate_lower_bound", None))


_RULES = (
    *("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    *("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
)
_CONVOLUTIONS = {"causal_conv1d_fn": _convolve, "causal_conv1d_update": _convolve_step}


@functools.cache
def _on_the_kernels(stock_forward: Callable[..., Any]) -> Callable[..., Any]:
    namespace = cloning.globals_of(stock_forward) | dict.fromkeys(_RULES, _delta_rule) | _CONVOLUTIONS
    if helper := namespace.get("causal_conv1d_forward"):
        if isinstance(helper, torch.nn.Module):  # as the `kernels` package, where installed, dresses it
            helper = inspect.getclosurevars(helper.forward).nonlocals["func"]
        namespace["causal_conv1d_forward"] = cloning.with_globals(helper, namespace)
    return cloning.with_globals(stock_forward, namespace)
