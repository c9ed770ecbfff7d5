"""Saves a model's real q, k and v, and checks the kernels on them where the model cannot be had.

The file is safetensors: `<layer>.q`, `<layer>.k` and `<layer>.v` are float32 [1, tokens, heads, d],
`scales` is [layers], and `prompt_tokens` says how many tokens came before the first generated one.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from ..attn.reference import NMSE_BOUNDS, attention_reference, nmse
from ..dispatch.frameworks import Array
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


def load(path: Path) -> tuple[list[Activations], int]:
    try:
        with safetensors.safe_open(path, "pt", device=best_device()) as file:
            if file.metadata() != FORMAT:
                raise ValueError(
                    f"{path} is labelled {file.metadata()}; a file from --save-qkv, {FORMAT}, is wanted"
                )
            layers = [
                Activations._make([*(file.get_tensor(f"{layer}.{name}") for name in "qkv"), scale])
                for layer, scale in enumerate(file.get_tensor("scales").tolist())
            ]
            return layers, int(file.get_tensor("prompt_tokens"))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole file from --save-qkv: {error}") from error


def run(path: Path, cache_dtype: str) -> bool:
    """Plain causal attention on each layer: a prefill of the prompt, then a decode for each later token."""
    layers, prompt_tokens = load(path)
    dtype, tokens = getattr(torch, cache_dtype), layers[0].q.shape[1]
    steps = [slice(0, prompt_tokens), *(slice(token, token + 1) for token in range(prompt_tokens, tokens))]
    clean, poisoned = (Cache(tokens, dtype, stale) for stale in (0, torch.nan))
    our_errors, stock_errors, inert = [], [], True
    for layer, activations in enumerate(layers):
        q, k, v = (x.to(dtype) for x in (activations.q, activations.k, activations.v))
        ours, ours_poisoned = (
            torch.cat(
                [cache.attend(layer, q[:, s], k[:, s], v[:, s], scale=activations.scale) for s in steps],
                dim=1,
            )
            for cache in (clean, poisoned)
        )
        stock = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, scale=activations.scale, enable_gqa=True
        ).transpose(1, 2)
        exact, _ = attention_reference(
            *(x.double().cpu().numpy() for x in (q, k, v)), causal=True, scale=activations.scale
        )
        our_errors.append(nmse(ours.double().cpu(), exact))
        stock_errors.append(nmse(stock.double().cpu(), exact))
        inert &= same_bits(ours, ours_poisoned)

    close = all(error < NMSE_BOUNDS[cache_dtype] for error in our_errors)
    print(f"{len(layers)} layers of {tokens} tokens in {cache_dtype}\n{clean.summary()}")
    print(
        f"NMSE against float64 in the worst layer: {max(our_errors):.1e}, "
        f"stock attention {max(stock_errors):.1e} "
        f"({'within' if close else 'PAST'} the bound of {NMSE_BOUNDS[cache_dtype]:g})"
    )
    print(f"Results with the unused cache filled with NaN: {'bit-identical' if inert else 'DIFFERENT'}")
    return close and inert
