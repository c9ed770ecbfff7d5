"""Finds a model's token-mixing layers, and says which of them can move onto the kernels."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

from . import cloning, delta_net, indexer, latent

CACHE_PARAMETERS = frozenset(["cache", "cache_params", "past_key_values", "layer_past"])
EAGER_ONLY = frozenset(["deepseek_v4"])
"""These support no fused backend only because none takes their sinks together with a mask."""


@dataclass(frozen=True)
class Layer:
    name: str
    module: Any
    owner: Any
    """The innermost transformers model that holds it."""
    moves: bool
    detail: str
    """What moves, or why nothing does."""

    @property
    def kind(self) -> str:
        return type(self.module).__name__


def find_layers(model: Any) -> list[Layer]:
    configs = {id(module.config) for module in model.modules() if takes_backends(module)}

    def within(module: Any, name: str, owner: Any) -> Iterator[Layer]:
        if isinstance(module, transformers.PreTrainedModel):
            owner = module
        elif type(module).__name__ in delta_net.LAYERS:
            reason = delta_net.reason_to_leave(module)
            yield Layer(name, module, owner, not reason, reason or "convolution, delta rule and gated norm")
            return
        elif type(module).__name__ in indexer.LAYERS:
            reason = indexer.reason_to_leave(module)
            yield Layer(name, module, owner, not reason, reason or "scores and selection")
            return
        elif type(module).__name__.endswith("Compressor") and takes_a_cache(module):
            yield Layer(name, module, owner, False, "it pools its tokens in stock code")
        elif calls_the_interface(module) and id(getattr(module, "config", None)) in configs:
            yield Layer(name, module, owner, True, "attention" + " on the latents" * absorbs(module))
        elif calls_the_interface(module) or _is_innermost(module, _is_attention):
            yield Layer(name, module, owner, False, "its attention cannot be exchanged")
        elif _mixes_tokens(module):
            yield Layer(name, module, owner, False, "this class has no replacement")
            return
        for child_name, child in module.named_children():
            yield from within(child, f"{name}.{child_name}" if name else child_name, owner)

    return list(within(model, "", None))


def takes_backends(module: Any) -> bool:
    """A model that supports none of transformers' fused backends may add terms of its own to the scores."""
    return (
        isinstance(module, transformers.PreTrainedModel)
        and module._can_set_attn_implementation()
        and bool(
            module._supports_sdpa or module._supports_flash_attn or module.config.model_type in EAGER_ONLY
        )
    )


def absorbs(module: Any) -> bool:
    return type(module).__name__ in latent.LAYERS and latent.can_absorb(module)


def is_indexer(module: Any) -> bool:
    return type(module).__name__.endswith("Indexer")


def calls_the_interface(module: Any) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in cloning.names_in_forward(module)


def _mixes_tokens(module: Any) -> bool:
    """Not a block that only holds such a layer."""
    if isinstance(module, GradientCheckpointingLayer) or any(map(_is_attention, module.modules())):
        return False
    return (
        is_indexer(module)
        or _is_innermost(module, takes_a_cache)
        or any(map(_runs_along, (module, *module.children())))
    )


def _is_innermost(module: Any, test: Callable[[Any], bool]) -> bool:
    return test(module) and sum(map(test, module.modules())) == 1


def _is_attention(module: Any) -> bool:
    return type(module).__name__.endswith("Attention") or calls_the_interface(module)


def takes_a_cache(module: Any) -> bool:
    """What a layer keeps from call to call, it carries from token to token."""
    return not CACHE_PARAMETERS.isdisjoint(inspect.signature(type(module).forward).parameters)


def _runs_along(module: Any) -> bool:
    """A recurrence, or a convolution that mixes tokens and no channels."""
    if isinstance(module, torch.nn.Conv1d):
        return bool(module.groups == module.in_channels > 1 and module.kernel_size[0] > 1)
    return isinstance(module, torch.nn.RNNBase)
