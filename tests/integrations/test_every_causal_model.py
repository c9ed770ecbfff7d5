"""Each causal language model of the installed transformers, at a tiny size: right, or clearly refused."""

import contextlib
import inspect
import warnings

import pytest
import torch
import transformers
from model_support import (
    FAMILIES,
    LATENT,
    NEWEST,
    RELATIVES,
    SHARED,
    STOCK_MIXERS,
    import_with_torch_code,
    left_padded,
    logits_alone,
    relative_error,
    small_model,
)
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hrx_runtime as hrx

BOUND = 2e-3
LISTED = FAMILIES | RELATIVES | NEWEST
PACKED_LENGTHS = [5, 7]
MOST_PARAMETERS = 20_000_000
SMALL = (
    LATENT
    | dict.fromkeys(["n_layer", "num_layers", "decoder_layers", "encoder_layers"], 2)
    | dict.fromkeys(["n_head", "decoder_attention_heads", "encoder_attention_heads"], 4)
    | dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 2)
    | dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts"], 2)
    | dict.fromkeys(["n_group", "topk_group", "n_groups", "mamba_n_groups"], 1)
    | dict.fromkeys(["ffn_dim", "decoder_ffn_dim", "encoder_ffn_dim", "ffn_hidden_size", "d_ff"], 32)
    | dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"], 32)
    | dict.fromkeys(["mamba_d_state", "state_size", "mamba_chunk_size", "chunk_size", "rotary_dim"], 8)
    | dict.fromkeys(["vocab_size_per_layer_input", "word_embed_proj_dim", "d_model"], 64)
    | {"mamba_n_heads": 8, "mamba_d_head": 16, "sliding_window": 6, "is_decoder": True}
)
"""Each is given only to a config that has it."""
HELD_MODELS = {"text_config", "vision_config", "audio_config"}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
PECULIAR = {
    "bailing_hybrid": HYBRID,
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": STOCK_MIXERS["lfm2"],
    "mamba2": {"num_heads": 8},
    "minimax": {"layer_types": HYBRID["layer_types"][::-1]},  # the other way, stock loses the padding
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA,
    "zamba2": ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_settings(config_class):
    """Also of the text, vision and audio models that it holds."""
    family = config_class.model_type
    if family in LISTED:
        return SHARED | LISTED[family]
    known = inspect.signature(config_class).parameters
    sizes = {name: value for name, value in SMALL.items() if name in known}
    sizes = SHARED | sizes if "kv_lora_rank" in known else sizes | SHARED
    if "kv_lora_rank" in known:
        sizes |= {"num_key_value_heads": 4, "head_dim": 8}
    if isinstance(getattr(config_class, "head_dim", None), property):
        del sizes["head_dim"]
    for name in HELD_MODELS & config_class.sub_configs.keys():
        if (held := getattr(config_class(), name)) is not None:
            sizes[name] = tiny_settings(type(held)) | {"model_type": held.model_type}
    return sizes | STOCK_MIXERS.get(family, {}) | PECULIAR.get(family, {})


def tiny_model(family):
    if family in LISTED:
        return small_model(family)
    with contextlib.suppress(ImportError):
        import_with_torch_code(model_type_to_module_name(family))
    config_class = transformers.CONFIG_MAPPING[family]
    config = config_class(**tiny_settings(config_class))
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if parameters > MOST_PARAMETERS:
        raise ValueError(f"it has {parameters} parameters")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def generated_logits(model):
    """Of a padded prefill and two cached steps, whose tokens are forced."""
    tokens, mask = left_padded([19, 11], "cpu")
    output = model.generate(
        input_ids=tokens,
        attention_mask=mask,
        max_new_tokens=3,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda *_: [7],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits)


def assert_parts_texts_or_refuses(model, tokens, alone):
    offsets = torch.tensor([0, *PACKED_LENGTHS]).cumsum(0)
    for use_cache in (False, True):
        try:
            logits = model(input_ids=tokens, use_cache=use_cache, cu_seq_lens_q=offsets).logits
        except hrx.UnsupportedError as refusal:
            assert "cannot keep them apart" in str(refusal)  # noqa: PT017
        else:
            assert relative_error(logits, alone) < BOUND


def innermost_mixers(model):
    """By what they do: the modules whose result for the last token follows the first token's input."""
    calls, mixers = {}, []

    def note(module, args, kwargs):
        x = args[0] if args else kwargs.get("hidden_states")
        if isinstance(x, torch.Tensor) and x.is_floating_point() and x.shape[:2] == (1, 5):
            calls[module] = x, args[1:], {name: y for name, y in kwargs.items() if y is not x}

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        model(input_ids=left_padded([5], "cpu")[0], use_cache=False)
    for name, module in model.named_modules():
        if module in calls:
            x, args, kwargs = calls[module]
            other = x.clone()
            other[:, 3] = torch.randn_like(x[:, 3])
            results = [module(y.clone(), *args, **kwargs) for y in (x, other)]
            first, second = (y[0] if isinstance(y, tuple) else y for y in results)
            if isinstance(first, torch.Tensor) and first.shape[:2] == (1, 5):
                mixers += [name] * (not torch.allclose(first[:, 4], second[:, 4], rtol=1e-4, atol=1e-6))
    return [name for name in mixers if not any(other.startswith(f"{name}.") for other in mixers)]


@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_right_or_refused(family):
    try:
        with warnings.catch_warnings(action="ignore"):
            model = tiny_model(family)
            expected, mixers = generated_logits(model), innermost_mixers(model)
            tokens, _ = left_padded([sum(PACKED_LENGTHS)], "cpu")
            alone = logits_alone(model, tokens, PACKED_LENGTHS)
    except Exception as error:
        assert family not in LISTED | STOCK_MIXERS | PECULIAR
        pytest.skip(f"stock does not run at these sizes: {error!r:.90}")
    try:
        patch = hrx.patch(model)
    except hrx.UnsupportedError as refusal:
        assert "can be moved (" in str(refusal)  # noqa: PT017
        assert torch.equal(generated_logits(model), expected)
        return
    assert relative_error(generated_logits(model), expected) < BOUND
    assert_parts_texts_or_refuses(model, tokens, alone)
    assert mixers or family not in LISTED
    reported = [f"{name}." for name in patch.moved | patch.left]
    for mixer in (f"{name}." for name in mixers):
        assert any(mixer.startswith(name) or name.startswith(mixer) for name in reported), mixer
