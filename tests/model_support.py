"""Small transformers models with random weights, and a padded run through prefill and cached decode."""

import importlib
import inspect
import sys

import pytest
import torch
import transformers

# The comparison is with transformers' own torch code, which it gives up at import if it finds these packages.
with pytest.MonkeyPatch.context() as hidden:
    for package in ("fla", "causal_conv1d"):
        hidden.setitem(sys.modules, package, None)
    for name in ("qwen3_next", "qwen3_5", "qwen3_5_moe"):
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")

FLOAT32_BOUND = 1e-4

SHARED = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.15,  # large enough for attention to be sharp
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
WINDOW = {"sliding_window": 6}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "first_k_dense_replace": 2,
}
SPARSE = LATENT | {"index_topk": 8, "index_n_heads": 16, "index_head_dim": 16}
FAMILIES = {
    "llama": {},
    "gemma2": ALTERNATING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": ALTERNATING | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_5_text": DELTA,
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE | {"indexer_types": ["full", "shared"]},
}
RELATIVES = {
    "deepseek_v3": LATENT,
    "gemma3_text": ALTERNATING,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": WINDOW,
    "mixtral": WINDOW | {"num_local_experts": 2},
    "phi3": WINDOW,
    "qwen2": ALTERNATING | {"use_sliding_window": True},
    "qwen3": ALTERNATING | {"use_sliding_window": True},
    "qwen3_5_moe_text": DELTA | EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": WINDOW | EXPERTS | {"use_sliding_window": True},
}
STOCK_MIXERS = {
    "granitemoehybrid": {
        "layer_types": ["linear_attention", "full_attention"],
        "num_local_experts": 2,
        "shared_intermediate_size": 32,
        "mamba_n_heads": 8,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "minimax": {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 64},
}
"""The first layer of each mixes tokens in a way that has no kernel here."""


def small_config(family, **changes):
    return transformers.AutoConfig.for_model(
        family, **SHARED | (FAMILIES | RELATIVES | STOCK_MIXERS).get(family, {}) | changes
    )


def small_model(family, device="cpu", dtype=torch.float32, attention="eager", **changes):
    torch.manual_seed(0)
    config = small_config(family, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "linear_attn.norm.weight")):
            parameter.data.normal_(1, 0.5)
        elif name.endswith("A_log"):  # a state that lasts
            parameter.data.uniform_(-4, -1)
    return model.to(device, dtype).eval()


def left_padded(lengths, device, vocabulary=64):
    """Random tokens and their attention mask."""
    longest = max(lengths)
    mask = torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]
    tokens = torch.randint(2, vocabulary, mask.shape, generator=torch.Generator().manual_seed(0))
    return (tokens * mask).to(device), mask.long().to(device)


def cache_argument(model, cache):
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: cache}


def stepped_logits(model, tokens, mask, steps, cache=None):
    """The logits of the real tokens. The last ones go through the cache in pieces of `steps` tokens."""
    cache = cache_argument(model, transformers.DynamicCache(config=model.config) if cache is None else cache)
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    logits, start = [], 0
    for count in (tokens.shape[1] - sum(steps), *steps):
        now = slice(start, start := start + count)
        output = model(
            tokens[:, now], attention_mask=mask[:, :start], position_ids=positions[:, now], **cache
        )
        logits.append(output.logits)
    return torch.cat(logits, 1)[mask.bool()].float()


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def logits_alone(model, tokens, lengths):
    """Of each text of a packed row, from a call of its own."""
    return torch.cat([model(text, use_cache=False).logits for text in tokens.split(lengths, 1)], 1)
