"""Small transformers models with random weights, and a padded run through prefill and cached decode."""

import importlib
import inspect
import sys

import pytest
import torch
import transformers
from packaging.version import Version


def import_with_torch_code(*packages):
    """The comparison is with transformers' own torch code, which it gives up if it finds these at import."""
    with pytest.MonkeyPatch.context() as hidden:
        for package in ("fla", "causal_conv1d", "mamba_ssm"):
            hidden.setitem(sys.modules, package, None)
        for name in packages:
            importlib.import_module(f"transformers.models.{name}.modeling_{name}")


import_with_torch_code("qwen3_next", "qwen3_5", "qwen3_5_moe")

FLOAT32_BOUND = 1e-4
RECENT_TRANSFORMERS = Version(transformers.__version__) >= Version("5.27")
needs_recent_transformers = pytest.mark.skipif(not RECENT_TRANSFORMERS, reason="needs transformers 5.27")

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
KDA = {"linear_head_dim": 16, "linear_num_heads": 4, "mlp_layer_types": ["dense", "dense"]}
QWEN4 = DELTA | {
    "hc_lowrank": 8,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
QWEN4_EXPERTS = QWEN4 | EXPERTS | {"shared_expert_intermediate_size": 16}
NEWEST = {
    "kimi_linear": LATENT | KDA | {"layer_types": DELTA["layer_types"], "q_lora_rank": None},
    "olmo_hybrid": DELTA | {"head_dim": 16},
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4_EXPERTS,
    "qwen4_exp_text": QWEN4_EXPERTS,
    "glm5_next_text": SPARSE
    | KDA
    | {"layer_types": DELTA["layer_types"], "qk_rope_head_dim": 0, "head_dim": 0, "index_kpool": 2},
    "deepseek_v4": WINDOW
    | {
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8},
        "mlp_layer_types": ["moe", "moe"],
        "num_key_value_heads": 1,
        "head_dim": 32,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 16,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "index_topk": 4,
        "index_n_heads": 16,
        "index_head_dim": 16,
    },
}
"""The oldest transformers that we allow lacks some of these."""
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
    if family in NEWEST:
        if family not in transformers.CONFIG_MAPPING:
            pytest.skip(f"this transformers has no {family}")
        import_with_torch_code(family.removesuffix("_text"))
    return transformers.AutoConfig.for_model(
        family, **SHARED | (FAMILIES | RELATIVES | NEWEST | STOCK_MIXERS).get(family, {}) | changes
    )


def small_model(family, device="cpu", dtype=torch.float32, attention="eager", **changes):
    torch.manual_seed(0)
    config = small_config(family, **changes)
    has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    factory = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    model = factory.from_config(config, attn_implementation=attention)
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "linear_attn.norm.weight", "_a_layernorm.weight")):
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
        logits.append(output[0])
    return torch.cat(logits, 1)[mask.bool()].float()


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def logits_alone(model, tokens, lengths):
    """Of each text of a packed row, from a call of its own."""
    return torch.cat([model(text, use_cache=False)[0] for text in tokens.split(lengths, 1)], 1)
