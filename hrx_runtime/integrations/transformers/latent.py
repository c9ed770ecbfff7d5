"""Multi-head latent attention without expanding K and V.

A stock layer calls its `expand_kv`, then the attention function. `keep_latent` takes the place of the first,
so that the second gets the latents, and can fold the up-projection into the queries and the result instead.
"""

from typing import Any

import torch

from ...dispatch.frameworks import Array
from .name import NAME

LAYERS = frozenset(
    [
        "DeepseekV3Attention",
        "DeepseekV32Attention",
        "GlmMoeDsaAttention",
        "Glm5NextTextAttention",
        "KimiLinearAttention",
    ]
)

EXPAND_FROM_QUERIES = 170
"""At DeepSeek's sizes, this many queries of dense attention take as many operations either way."""


def keep_latent(module: Any, latents: Array, rotary_keys: Array) -> tuple[Array, Array]:
    """One key head, whose first channels are also the values. The values' own tensor has no channels."""
    if module.config._attn_implementation != NAME:
        return type(module).expand_kv(module, latents, rotary_keys)  # type: ignore[no-any-return]
    return torch.cat([latents, rotary_keys], -1), latents[..., :0]


def norms_of(model: Any) -> list[Any]:
    """The RMS norms of the families in `LAYERS`, which all have the one formula of `norm_forward`."""
    kinds = {layer.removesuffix("Attention") + "RMSNorm" for layer in LAYERS}
    return [module for module in model.modules() if type(module).__name__ in kinds]


def norm_forward(norm: Any, hidden_states: Array) -> Array:
    """Two launches, where stock code has eight. A decode step waits for the host."""
    normed = torch.nn.functional.rms_norm(hidden_states, hidden_states.shape[-1:], eps=norm.variance_epsilon)
    return norm.weight * normed.to(hidden_states.dtype)  # autocast may have widened it


def is_latent(value: Array) -> bool:
    return bool(value.shape[-1] == 0)


def can_absorb(module: Any) -> bool:
    """A quantised, adapted or offloaded projection is more than its `weight`."""
    return type(module.kv_b_proj) is torch.nn.Linear and not module.kv_b_proj.weight.is_meta


def pays_to_absorb(module: Any, query: Array, sparse: bool) -> bool:
    return can_absorb(module) and (sparse or bool(query.shape[2] < EXPAND_FROM_QUERIES))


def absorb(module: Any, query: Array, key: Array) -> tuple[Array, Array, Array]:
    plain, rotary = query.split([module.qk_nope_head_dim, module.qk_rope_head_dim], -1)
    folded = torch.einsum("bhtd,hdr->bhtr", plain, _up_projections(module)[0])
    return torch.cat([folded, rotary], -1), key, key[..., : module.kv_lora_rank]


def expand(module: Any, query: Array, key: Array) -> tuple[Array, Array, Array]:
    key, value = type(module).expand_kv(
        module, *key.split([module.kv_lora_rank, module.qk_rope_head_dim], -1)
    )
    return query, key, value


def project_values(module: Any, out: Array) -> Array:
    return torch.einsum("bthr,hdr->bthd", out, _up_projections(module)[1])


def _up_projections(module: Any) -> tuple[Array, Array]:
    """Of the keys and of the values, each `[heads, d, rank]`."""
    by_head = module.kv_b_proj.weight.unflatten(0, (module.num_heads, -1))
    return by_head[:, : module.qk_nope_head_dim], by_head[:, module.qk_nope_head_dim :]
