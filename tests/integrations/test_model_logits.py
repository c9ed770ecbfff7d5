"""Patched models against stock eager attention, through prefill and cached decode."""

import pytest
import torch
import transformers
from model_support import (
    FAMILIES,
    FLOAT32_BOUND,
    RELATIVES,
    cache_argument,
    left_padded,
    relative_error,
    small_config,
    small_model,
    stepped_logits,
)
from torch.nn.functional import kl_div
from transformers.masking_utils import create_causal_mask

import hrx_runtime as hrx
from hrx_runtime.cli import DEFAULT_MODELS
from hrx_runtime.integrations.transformers import latent

STEPS = (1, 3, 1)
DELTA_NET_BOUND = 2e-3  # the delta rule's promise for float32, whose prefill is on the matrix units


def assert_matches_eager(model, lengths, make_cache=lambda: None, switch=hrx.patch):
    inputs = (*left_padded(lengths, model.device), STEPS)
    expected = stepped_logits(model, *inputs, make_cache())
    switch(model)
    error = relative_error(stepped_logits(model, *inputs, make_cache()), expected)
    has_delta_net = "linear_attention" in (getattr(model.config, "layer_types", None) or ())
    assert 0 < error < (DELTA_NET_BOUND if has_delta_net else FLOAT32_BOUND)


@pytest.mark.parametrize("family", FAMILIES | RELATIVES)
def test_left_padded_batch(device, family):
    assert_matches_eager(small_model(family, device), [23, 9])


@pytest.mark.parametrize("family", FAMILIES)
def test_unpadded_through_attn_implementation(device, family):
    model = small_model(family, device)
    assert_matches_eager(model, [23], switch=lambda model: model.set_attn_implementation("hrx"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("lengths", [[23, 9], [9]], ids=["padded", "shorter than the window"])
def test_static_cache(device, family, lengths):
    model = small_model(family, device)
    assert_matches_eager(model, lengths, lambda: transformers.StaticCache(model.config, max_cache_len=40))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_models_are_as_near_to_float32_as_stock(device, family, dtype):
    # With every key selected, rounding cannot change a sparse model's choice.
    model = small_model(family, device, dtype, index_topk=24)
    inputs = (*left_padded([23, 9], device), (1,))
    stock = stepped_logits(model, *inputs)
    patched = hrx.patch(model)
    ours = stepped_logits(model, *inputs)
    patched.undo()
    exact = stepped_logits(model.float(), *inputs)
    assert relative_error(ours, exact) < 1.5 * relative_error(stock, exact)


def test_latents_of_the_real_size_reach_the_mla_kernel(device, attention_plans):
    sizes = {
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "head_dim": 64,
        "index_head_dim": 128,
        "index_topk": 16,
    }
    model = small_model("deepseek_v32", device, torch.float16, num_hidden_layers=1, **sizes)
    inputs = (*left_padded([5], device), (1,))
    expected = stepped_logits(model, *inputs)
    hrx.patch(model)
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *_: pytest.fail("expanded"))
    assert relative_error(stepped_logits(model, *inputs), expected) < 0.02
    assert [plan.kernels[0].endswith("_mla_float16") for plan in attention_plans] == [True, True]


def test_a_long_dense_prefill_expands_its_latents_and_decode_does_not(device, monkeypatch):
    monkeypatch.setattr(latent, "EXPAND_FROM_QUERIES", 10)
    model, expansions = small_model("deepseek_v3", device), []

    def patch_and_count(model):
        hrx.patch(model)
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *_: expansions.append(1))

    assert_matches_eager(model, [23, 9], switch=patch_and_count)
    assert len(expansions) == 1


@pytest.mark.parametrize("family", ["cohere2", "llama4_text", "opt"])
def test_other_decoders_get_the_whole_mask(device, family):
    changes = {"sliding_window": 6, "attention_chunk_size": 5, "intermediate_size_mlp": 32, "ffn_dim": 32}
    assert_matches_eager(small_model(family, device, **changes), [23, 9])


@pytest.mark.parametrize("family", ["bert", "t5"])
@pytest.mark.parametrize("lengths", [[12, 5], [12]])
def test_encoders_and_cross_attention(device, family, lengths):
    sizes = {
        "vocab_size": 64,
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "d_kv": 16,
        "d_ff": 32,
    }
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").to(device).eval()
    tokens, mask = left_padded(lengths, device)
    decoder = {"decoder_input_ids": tokens[:, -4:]} if family == "t5" else {}
    expected = model(tokens, mask, **decoder)[0]
    hrx.patch(model)
    assert 0 < relative_error(model(tokens, mask, **decoder)[0], expected) < FLOAT32_BOUND


def test_a_mask_of_the_callers_own_is_all_that_applies(device):
    model = small_model("llama", device)
    tokens, _ = left_padded([9], device)
    mask = torch.randn(1, 1, 9, 9, device=device)
    expected = model(tokens, attention_mask=mask).logits
    hrx.patch(model)
    assert relative_error(model(tokens, attention_mask=mask).logits, expected) < FLOAT32_BOUND


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "granite"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64], ids=str)
def test_a_whole_mask_of_integers_is_refused_before_the_cache_is_written(device, family, dtype):
    model = small_model(family, device, attention="sdpa")
    tokens, _ = left_padded([9], device)
    mask = torch.ones(1, 1, 9, 9, device=device).tril().bool()
    mask[..., 5:, 2] = False
    expected = model(tokens, attention_mask=mask).logits
    hrx.patch(model)
    cache = transformers.DynamicCache(config=model.config)
    with pytest.raises(hrx.UnsupportedError, match=rf"{dtype}.*mask\.bool\(\)"):
        model(tokens, attention_mask=mask.to(dtype), **cache_argument(model, cache))
    ours = model(tokens, attention_mask=mask, **cache_argument(model, cache)).logits
    assert relative_error(ours, expected) < FLOAT32_BOUND


def test_a_whole_mask_of_integers_is_refused_by_name_too():
    model = small_model("llama", attention="hrx")
    with pytest.raises(hrx.UnsupportedError, match="uint8"):
        model(left_padded([9], "cpu")[0], attention_mask=torch.ones(1, 1, 9, 9, dtype=torch.uint8))


def test_each_mask_of_a_dict_brings_its_own_window(device):
    """The sliding layer is given the full layer's mask."""
    model = small_model("gemma2", device)
    tokens, padding = left_padded([14, 9], device)

    def logits():
        full = create_causal_mask(model.config, torch.empty(2, 14, 0, device=device), padding, None)
        both = {"full_attention": full, "sliding_attention": full}
        return model(tokens, attention_mask=both, use_cache=False).logits[padding.bool()]

    expected = logits()
    hrx.patch(model)
    assert relative_error(logits(), expected) < FLOAT32_BOUND


def test_a_dict_without_masks_is_refused_over_a_static_cache():
    model = small_model("gemma2", sliding_window=20)
    tokens, no_masks = left_padded([9], "cpu")[0], {"full_attention": None, "sliding_attention": None}
    expected = model(tokens).logits
    hrx.patch(model)
    assert relative_error(model(tokens, attention_mask=no_masks).logits, expected) < FLOAT32_BOUND
    cache = transformers.StaticCache(model.config, max_cache_len=12)
    with pytest.raises(hrx.UnsupportedError, match="how much of the static cache"):
        model(tokens, attention_mask=no_masks, **cache_argument(model, cache))


def test_a_full_static_cache_is_refused():
    model = hrx.patch(small_model("llama")).model
    cache = cache_argument(model, transformers.StaticCache(model.config, max_cache_len=9))
    model(left_padded([9], "cpu")[0], **cache)
    with pytest.raises(ValueError, match="room for 11 keys"):
        model(left_padded([2], "cpu")[0], **cache)


def step_after_dropping_keys(model, layer, mask=None):
    """Cache compression leaves the layers with different numbers of keys."""
    tokens, _ = left_padded([13], model.device)
    cache = transformers.DynamicCache(config=model.config)
    model(tokens[:, :12], **cache_argument(model, cache))
    cache.layers[layer].crop(-2)
    return model(tokens[:, 12:], attention_mask=mask, **cache_argument(model, cache)).logits


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "opt"])
@pytest.mark.parametrize("layer", [0, 1])
def test_each_layer_attends_to_the_keys_that_it_holds(device, family, layer):
    model = small_model(family, device, attention="sdpa")
    expected = step_after_dropping_keys(model, layer)
    hrx.patch(model)
    assert relative_error(step_after_dropping_keys(model, layer), expected) < FLOAT32_BOUND


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_padding_is_not_laid_over_a_layer_of_another_length(family):
    model = hrx.patch(small_model(family)).model
    with pytest.raises(ValueError, match="Attention 1 has 13 keys, and the mask is for 11"):
        step_after_dropping_keys(model, 0, mask=torch.tensor([[0] + [1] * 10]))


def test_pretrained_llama():
    """In float16, so on the matrix units. Downloads the model on first use."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODELS[0], padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        DEFAULT_MODELS[0], dtype=torch.float32, attn_implementation="eager"
    )
    texts = [
        "The sky is blue because the air scatters short wavelengths of sunlight more than it does long ones",
        "Paris is the capital of France, and",
    ]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    inputs = (batch.input_ids, batch.attention_mask, (1, 1))
    expected = stepped_logits(model, *inputs).log_softmax(-1)
    hrx.patch(model.half())
    ours = stepped_logits(model, *inputs).log_softmax(-1)
    divergence = kl_div(ours, expected, log_target=True, reduction="none").sum(-1)
    print(f"KL divergence: mean {divergence.mean():.1e}, max {divergence.max():.1e}")
    assert divergence.max() < 1e-3


def test_qwen3_5_with_its_vision_tower(device):
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(
        text_config=small_config("qwen3_5_text").to_dict(), vision_config=vision, image_token_id=1
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    tokens = torch.tensor([[5, 6, 1, 1, 1, 1, 7, 8]], device=device)
    image = {
        "pixel_values": torch.randn(16, 3 * 2 * 16 * 16, device=device),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=device),
        "mm_token_type_ids": (tokens == 1).int(),
    }
    expected = model.to(device).eval()(tokens, **image).logits
    report = hrx.patch(model)
    assert (len(report.moved), report.left) == (3, {})
    assert model.config.text_config is model.model.language_model.config
    assert relative_error(model(tokens, **image).logits, expected) < FLOAT32_BOUND
    offsets = torch.tensor([0, 3, 8], device=device)  # of the text, and not of the image's patches
    features = model.model.get_image_features
    assert torch.equal(
        features(image["pixel_values"], image["image_grid_thw"], cu_seq_lens_q=offsets).last_hidden_state,
        features(image["pixel_values"], image["image_grid_thw"]).last_hidden_state,
    )
    report.undo()
    assert torch.equal(model(tokens, **image).logits, expected)
