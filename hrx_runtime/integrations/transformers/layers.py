"""Moves a model's layers onto the kernels, and back.

What a module had before is kept on that module, so a copy of a patched model can be restored too. All that
is put on a module can be pickled, and loading it imports this package, which registers the attention.
"""

import copy
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import torch
import transformers

from ...dispatch.errors import UnsupportedError
from . import batching, delta_net, indexer, latent, reader, survey
from .name import NAME

STOCK = "_hrx_stock"
KERNELIZING = ("set_use_kernels", "reset_kernels")
"""A model's methods that set its layers' `forward` anew. A loaded one calls them in `train` and `eval`."""


@dataclass
class Stock:
    """What undoes the patch of one module."""

    methods: dict[str, Callable[..., Any] | None] = field(default_factory=dict)
    hooks: list[Any] = field(default_factory=list)
    config: dict[str, str | None] = field(default_factory=dict)


def move(model: Any) -> tuple[dict[str, str], dict[str, str]]:
    """Returns `Patch.moved` and `Patch.left`."""
    if not isinstance(model, torch.nn.Module) or not any(
        isinstance(module, transformers.PreTrainedModel) for module in model.modules()
    ):
        raise TypeError(f"model is a {type(model).__name__}; a transformers model is wanted")
    layers = survey.find_layers(model)
    moved, left = (
        {layer.name: f"{layer.kind}: {layer.detail}" for layer in layers if layer.moves == moves}
        for moves in (True, False)
    )
    if not moved:
        reasons = "; ".join(dict.fromkeys(left.values())) or "it has no attention or delta net"
        raise UnsupportedError(f"no layer of this {type(model).__name__} can be moved ({reasons})")

    restore(model)
    _unshare_configs(model)
    for module in dict.fromkeys(layer.module for layer in layers if layer.moves):
        _move_layer(module)
    for norm in latent.norms_of(model):
        _replace_method(norm, "forward", partial(latent.norm_forward, norm))
    _read_calls(model, layers)
    for owner, method in product(model.modules(), KERNELIZING):
        if isinstance(owner, transformers.PreTrainedModel) and hasattr(owner, method):
            _replace_method(owner, method, partial(_kernelize_beneath, owner, method))
    owners = list(filter(survey.takes_backends, model.modules()))
    for owner in owners:
        _stock(owner).config["_attn_implementation_internal"] = owner.config._attn_implementation
        if hasattr(owner, "init_continuous_batching"):
            _replace_method(owner, "init_continuous_batching", partial(batching.start, owner))
    for owner in owners:
        owner.config._attn_implementation_internal = NAME  # the public setter also reaches every sub-config
    return moved, left


def restore(model: Any) -> None:
    for module in model.modules():
        stock = vars(module).pop(STOCK, Stock())
        for method, function in stock.methods.items():
            _restore_method(module, method, function)
        for hook in stock.hooks:
            hook.remove()
        for name, value in stock.config.items():
            setattr(module.config, name, value)


def departed(model: Any) -> dict[str, str]:
    """The patched layers that have since been taken off the kernels, and how."""
    reasons = {}
    for name, module in model.named_modules():
        if STOCK not in vars(module):
            continue
        kind = type(module).__name__
        if survey.calls_the_interface(module) and module.config._attn_implementation != NAME:
            reasons[name] = f"{kind}: its attention was set to {module.config._attn_implementation!r}"
        elif kind in (*delta_net.LAYERS, *indexer.LAYERS) and _lost_its_forward(module):
            reasons[name] = f"{kind}: its forward has since been replaced"
    return reasons


def _lost_its_forward(module: Any) -> bool:
    """Ours is no method, and neither is a wrapper that calls it."""
    return isinstance(getattr(module, _slot(module, "forward")), types.MethodType)


def _kernelize_beneath(owner: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """Calls one of `KERNELIZING` on the stock layers, so that it changes only what undoing returns to."""
    ours = {}
    for module in owner.modules():
        if STOCK in vars(module) and "forward" in _stock(module).methods:
            ours[module] = getattr(module, _slot(module, "forward"))
            _restore_method(module, "forward", _stock(module).methods.pop("forward"))
    try:
        return getattr(type(owner), method)(owner, *args, **kwargs)
    finally:
        for module, forward in ours.items():
            _replace_method(module, "forward", forward)


def _stock(module: Any) -> Stock:
    stock: Stock = vars(module).setdefault(STOCK, Stock())
    return stock


def _move_layer(module: Any) -> None:
    stock = _stock(module)
    if type(module).__name__ in delta_net.LAYERS:
        _replace_method(module, "forward", delta_net.Forward(module))
        norm = delta_net.norm_of(module)
        _replace_method(norm, "forward", partial(delta_net.norm_forward, norm))
        if gate := delta_net.forget_gate_of(module):
            _replace_method(gate, "forward", partial(delta_net.forget_gate_forward, gate))
    if type(module).__name__ in indexer.LAYERS:
        _replace_method(module, "forward", indexer.IndexerForward(module))
    if indexer.passes_indices(module):
        _replace_method(module, "forward", indexer.AttentionForward(module))
    if survey.absorbs(module):
        _replace_method(module, "expand_kv", partial(latent.keep_latent, module))
    if any(map(survey.is_indexer, module.children())):
        stock.hooks.append(
            module.register_forward_pre_hook(reader.before_indexed_attention, with_kwargs=True)
        )


def _read_calls(model: Any, layers: Sequence[survey.Layer]) -> None:
    owners = dict.fromkeys(layer.owner for layer in layers if layer.moves and layer.owner is not None)
    for owner in filter(survey.takes_backends, owners):
        is_wrapper = sum(module in owners for module in owner.modules()) > 1
        hooks = reader.Reader(owner, [layer for layer in layers if layer.owner is owner], is_wrapper)
        _stock(owner).hooks += [
            owner.register_forward_pre_hook(hooks.before, with_kwargs=True),
            owner.register_forward_hook(hooks.after, with_kwargs=True),
        ]
    for head in filter(survey.takes_backends, model.modules()):
        if head not in owners:
            _stock(head).hooks.append(head.register_forward_pre_hook(reader.before_head, with_kwargs=True))


def _unshare_configs(model: Any) -> None:
    """The config names the attention function, and models that were built from one config share it."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, transformers.PreTrainedConfig):
                setattr(module, name, copy.deepcopy(value, copies))


def _slot(module: Any, method: str) -> str:
    """accelerate's device hook takes the place of `forward`, before or after patching, and calls this."""
    return "_old_forward" if method == "forward" and "_old_forward" in vars(module) else method


def _replace_method(module: Any, method: str, replacement: Callable[..., Any]) -> None:
    slot = _slot(module, method)
    _stock(module).methods[method] = vars(module).get(slot)
    setattr(module, slot, replacement)


def _restore_method(module: Any, method: str, stock: Callable[..., Any] | None) -> None:
    slot = _slot(module, method)
    if stock is None and slot == method:
        vars(module).pop(method, None)  # the `kernels` package may have removed it
    else:
        setattr(module, slot, stock or types.MethodType(getattr(type(module), method), module))
