"""Saves a model's real q, k and v, and checks the kernels on them where the model cannot be had.

The file is safetensors: `<layer>.q`, `<layer>.k` and `<layer>.v` are float32 [1, tokens, heads, d],
`scales` is [layers], and `prompt_tokens` says how many tokens came before the first generated one.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch

from ..attn.api import attention
from ..attn.reference import NMSE_BOUNDS, attention_reference, nmse
from ..dispatch.frameworks import Array
from ..dispatch.registry import explain
from .cache import Cache, best_device, same_bits

FORMAT = {"format": "hrx-qkv", "version": "1"}


class Activations(NamedTuple):
    q: Array
    k: Array
    v: Array
    scale: float


def save(path: Path, calls_by_layer: Sequence[Sequence[Activations]]) -> None:
    tensors = {
        f"{layer}.{name}": torch.cat([getattr(call, name) for call in calls], dim=1).contiguous().cpu()
        for layer, calls in enumerate(calls_by_layer)
        for name in "qkv"
    }
    tensors["scales"] = torch.tensor([calls[0].scale for calls in calls_by_layer])
    tensors["prompt_tokens"] = torch.tensor(calls_by_layer[0][0].q.shape[1])
    safetensors.torch.save_file(tensors, path, FORMAT)


def load(path: Path, cache_dtype: str) -> tuple[list[Activations], int]:
    """The layers in the cache's type, and the length of the prompt."""
    try:
        with safetensors.safe_open(path, "pt", device=best_device()) as file:
            if not FORMAT.items() <= (file.metadata() or {}).items():
                raise ValueError(f"it is labelled {file.metadata()}, and {FORMAT} is wanted")
            scales, prompt_tokens = file.get_tensor("scales"), file.get_tensor("prompt_tokens")
            if scales.ndim != 1 or not len(scales) or not scales.is_floating_point():
                raise ValueError(
                    f"scales is {_layout(scales)}; a float for each of 1 or more layers is wanted"
                )
            names = [f"{layer}.{name}" for layer in range(len(scales)) for name in "qkv"]
            if spare := sorted({name for name in set(file.keys()) if name[:1].isdigit()} - set(names)):
                raise ValueError(f"it has {spare[0]}, and scales for only {len(scales)} layers")
            tensors = {name: file.get_tensor(name) for name in names}
        tokens = _common_tokens(tensors)
        if prompt_tokens.numel() != 1 or prompt_tokens.item() not in range(tokens + 1):
            raise ValueError(f"prompt_tokens is {prompt_tokens.tolist()}; a count up to {tokens} is wanted")
        return [_layer(tensors, *pair, cache_dtype) for pair in enumerate(scales.tolist())], int(
            prompt_tokens
        )
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole file from --save-qkv: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path} cannot be replayed: {error}") from error


def _layout(tensor: Array) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _common_tokens(tensors: Mapping[str, Array]) -> int:
    first = tensors["0.q"]
    for name, x in tensors.items():
        if x.ndim != 4 or len(x) != 1 or not x.numel() or not x.is_floating_point():
            raise ValueError(f"{name} is {_layout(x)}; floats of [1, tokens, heads, d], none 0, are wanted")
        if x.shape[1] != first.shape[1]:
            raise ValueError(f"{name} has {x.shape[1]} tokens and 0.q has {first.shape[1]}")
    return int(first.shape[1])


def _layer(tensors: Mapping[str, Array], layer: int, scale: float, cache_dtype: str) -> Activations:
    narrowed = []
    for name in (f"{layer}.{letter}" for letter in "qkv"):
        narrowed.append(tensors[name].to(getattr(torch, cache_dtype)))
        if len(bad := (~narrowed[-1].isfinite()).nonzero()):
            value = str(tensors[name][tuple(bad[0])].item()).replace("nan", "NaN")
            raise ValueError(f"{name}{bad[0].tolist()} is {value}; a finite {cache_dtype} number is wanted")
    q, k, v = narrowed
    try:
        explain(attention, q, k, v, scale=scale)
    except ValueError as error:
        raise ValueError(f"in layer {layer}, {error}") from error
    return Activations(q, k, v, scale)


def run(path: Path, cache_dtype: str) -> bool:
    """Plain causal attention on each layer: a prefill of the prompt, then a decode for each later token."""
    layers, prompt_tokens = load(path, cache_dtype)
    dtype, tokens = getattr(torch, cache_dtype), layers[0].q.shape[1]
    steps = [slice(0, prompt_tokens), *(slice(token, token + 1) for token in range(prompt_tokens, tokens))]
    clean, poisoned = (Cache(tokens, dtype, stale) for stale in (0, torch.nan))
    our_errors, stock_errors, inert = [], [], True
    for layer, (q, k, v, scale) in enumerate(layers):
        ours, ours_poisoned = (
            torch.cat(
                [cache.attend(layer, q[:, s], k[:, s], v[:, s], scale=scale) for s in steps],
                dim=1,
            )
            for cache in (clean, poisoned)
        )
        stock = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, scale=scale, enable_gqa=True
        ).transpose(1, 2)
        exact, _ = attention_reference(
            *(x.double().cpu().numpy() for x in (q, k, v)), causal=True, scale=scale
        )
        our_errors.append(nmse(ours.double().cpu(), exact))
        stock_errors.append(nmse(stock.double().cpu(), exact))
        inert &= same_bits(ours, ours_poisoned)

    close = all(error < NMSE_BOUNDS[cache_dtype] for error in our_errors)
    print(f"{len(layers)} layers of {tokens} tokens in {cache_dtype}\n{clean.summary()}")
    print(
        f"NMSE against float64 in the worst layer: {np.max(our_errors):.1e}, "
        f"stock attention {np.max(stock_errors):.1e} "
        f"({'within' if close else 'PAST'} the bound of {NMSE_BOUNDS[cache_dtype]:g})"
    )
    print(f"Results with the unused cache filled with NaN: {'bit-identical' if inert else 'DIFFERENT'}")
    return close and inert
