"""`Cache`: pages that a patched model reads in place."""

import copy
import random
import warnings
from pydoc_data.topics import topics

import gguf
import pytest
import torch
import transformers
from model_support import (
    FLOAT32_BOUND,
    RECENT_TRANSFORMERS,
    left_padded,
    relative_error,
    small_config,
    small_model,
    stepped_logits,
)

import hrx_runtime as hrx
from hrx_runtime.cli import DEFAULT_MODELS
from hrx_runtime.integrations.transformers import Cache

pytestmark = pytest.mark.filterwarnings("error:.*copies them out")

KINDS = ["llama", "mistral", "gpt_oss", "qwen3_5_text"]
"""Dense, sliding, both with sinks, and hybrid."""
BLOCK_TYPES = {"q8_0": gguf.GGMLQuantizationType.Q8_0, "q4_0": gguf.GGMLQuantizationType.Q4_0}


def rounded(x, kv):
    if kv in BLOCK_TYPES:
        blocks = gguf.quantize(x.float().cpu().numpy(), BLOCK_TYPES[kv])
        return torch.from_numpy(gguf.dequantize(blocks, BLOCK_TYPES[kv])).to(x)
    return x.to(torch.float8_e4m3fn).to(x) if kv else x


class RoundingCache(transformers.DynamicCache):
    """Stock's cache, holding the values that the format would."""

    def __init__(self, config, kv):
        super().__init__(config=config)
        self.kv = kv

    def update(self, keys, values, *args, **kwargs):
        return super().update(rounded(keys, self.kv), rounded(values, self.kv), *args, **kwargs)


def patched(family, device, **changes):
    return hrx.patch(small_model(family, device, **changes)).model


@pytest.mark.parametrize("family", KINDS)
def test_padded_steps_match_stock_and_read_the_pages(device, family, attention_plans):
    model, (tokens, mask) = small_model(family, device), left_padded([55, 31], device)
    steps = (1, 1, 17, 1, 14, 1)
    expected = stepped_logits(model, tokens, mask, steps)
    hrx.patch(model)
    actual = stepped_logits(model, tokens, mask, steps, Cache(model.config))
    assert relative_error(actual, expected) < (2e-3 if family == "qwen3_5_text" else FLOAT32_BOUND)
    assert attention_plans
    assert not any({"k", "v"} & set(plan.densified) for plan in attention_plans)


@pytest.mark.parametrize("lengths", [[30], [30, 12]], ids=["unpadded", "padded"])
def test_a_model_whose_window_is_in_its_cache_alone_sees_no_more_than_stock(device, lengths):
    model, inputs = small_model("moshi", device, sliding_window=6, ffn_dim=32), left_padded(lengths, device)
    expected = stepped_logits(model, *inputs, (1, 3))
    actual = stepped_logits(hrx.patch(model).model, *inputs, (1, 3), Cache(model.config))
    assert relative_error(actual, expected) < FLOAT32_BOUND


@pytest.mark.parametrize("kv", ["q8_0", "q4_0", "fp8"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_format_does_no_more_than_round(device, family, kv):
    """One layer, so that both runs round the same numbers."""
    model = small_model(family, device, head_dim=32, num_hidden_layers=1)
    tokens, mask = left_padded([40, 21], device)
    exact = stepped_logits(model, tokens, mask, (1, 3))
    expected = stepped_logits(model, tokens, mask, (1, 3), RoundingCache(model.config, kv))
    actual = stepped_logits(hrx.patch(model).model, tokens, mask, (1, 3), Cache(model.config, kv))
    assert relative_error(actual, expected) < 2e-3 < relative_error(exact, expected)


WAYS = {
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "prompt lookup": {"prompt_lookup_num_tokens": 4},
    "an assistant": {},
    "a prefill in pieces": {"prefill_chunk_size": 5},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", KINDS)
def test_generate_gives_stocks_tokens(device, family, way):
    if not RECENT_TRANSFORMERS and family == "qwen3_5_text" and way in ("prompt lookup", "an assistant"):
        pytest.skip("this transformers takes no drafts back from a delta net")
    model, options = small_model(family, device), WAYS[way] | {"max_new_tokens": 22, "do_sample": False}
    tokens, mask = left_padded([13, 9] if way == "beams" else [13], device, vocabulary=6)
    if way == "an assistant":
        options["assistant_model"] = small_model("llama", device)
        options["assistant_model"].generation_config.assistant_confidence_threshold = 0
    expected = model.generate(tokens, attention_mask=mask, **options)
    cache = Cache(hrx.patch(model).model.config)
    assert torch.equal(
        model.generate(tokens, attention_mask=mask, past_key_values=cache, **options), expected
    )
    assert cache.get_seq_length() >= 13 + 21


@pytest.mark.parametrize("kv", [None, "q8_0", "q4_0", "fp8"])
@pytest.mark.parametrize("window", [None, 21])
def test_any_sequence_of_changes_keeps_what_a_plain_tensor_would(device, window, kv):
    warnings.filterwarnings("ignore", ".*copies them out")
    chance = random.Random(0)
    cache = Cache(small_config("mistral", num_hidden_layers=1, sliding_window=window), kv)
    cache.activate_past_recording()
    held, fresh = torch.zeros(3, 1, 0, 32, device=device), 0
    for _ in range(120):
        change = chance.choice(["append"] * 3 + ["reorder"] * 2 + ["crop", "select", "repeat"])
        if change == "append" or not held.shape[2]:
            new = torch.randn(len(held), 1, chance.choice([1, 1, 5, 16, 35]), 32, device=device)
            keys, first = cache.get_mask_sizes(new.shape[2], 0)
            assert first == (max(held.shape[2] - window + 1, 0) if window else 0)
            held, fresh = torch.cat([held, rounded(new, kv)], 2), fresh + new.shape[2]
            assert cache.update(new, new * 2, 0)[0].shape[2] == keys
        elif change == "crop":
            count, fresh = chance.randint(0, fresh), 0
            held = held[:, :, : held.shape[2] - count]
            cache.crop(-count)
        elif change == "repeat" and len(held) < 3:
            held = held.repeat_interleave(2, 0)
            cache.batch_repeat_interleave(2)
        else:
            rows = torch.tensor(chance.choices(range(len(held)), k=len(held) if change == "reorder" else 2))
            held = held[rows]
            (cache.reorder_cache if change == "reorder" else cache.batch_select_indices)(rows)
        first = cache.get_mask_sizes(0, 0)[1]
        assert cache.get_seq_length() == held.shape[2]
        assert torch.equal(cache.layers[0].keys, held[:, :, first:])
        torch.testing.assert_close(cache.layers[0].values + 0, 2 * held[:, :, first:], rtol=0, atol=4e-3)


@pytest.mark.parametrize(("kv", "share"), [(None, 1.04), ("q8_0", 0.55), ("fp8", 0.52), ("q4_0", 0.3)])
def test_the_memory_is_a_share_of_a_16_bit_caches(kv, share):
    cache = Cache(small_config("llama", num_hidden_layers=1), kv)
    for tokens in (8000, 1, 300, 1):
        cache.update(*torch.zeros(2, 1, 1, tokens, 32, dtype=torch.float16), 0)
        assert 0.9 * share < cache.nbytes / (cache.get_seq_length() * 2 * 32 * 2) <= share


def test_q8_0_moves_the_pretrained_models_predictions_little(device):
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODELS[0], dtype=torch.float32).to(
        device
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODELS[0])
    tokens = tokenizer(topics["objects"], return_tensors="pt").input_ids[:, :512].to(device)
    expected = model(tokens).logits[0].log_softmax(1)
    cache = Cache(hrx.patch(model).model.config, "q8_0")
    actual = model(tokens, past_key_values=cache).logits[0].log_softmax(1)
    assert 1e-5 < torch.nn.functional.kl_div(actual, expected, log_target=True, reduction="batchmean") < 1e-3


def test_a_window_frees_its_past_and_cannot_go_back_to_it():
    cache = Cache(small_config("mistral", num_hidden_layers=1))
    cache.update(*torch.zeros(2, 1, 1, 1000, 32), 0)
    assert cache.nbytes <= 48 * 2 * 32 * 4
    cache.crop(-1)
    with pytest.raises(ValueError, match="cannot go back to 899 tokens"):
        cache.crop(-100)
    with pytest.raises(ValueError, match="minus the tokens"):
        cache.crop(5)
    assert cache.get_seq_length() == 999


def test_a_copy_of_a_prompts_cache_goes_on_by_itself_and_a_reset_one_starts_anew(device):
    model, (tokens, _) = patched("mistral", device, head_dim=32), left_padded([24], device)
    cache = Cache(model.config, "q8_0")
    prompt = model(tokens[:, :20], past_key_values=cache).logits
    first = model(tokens[:, 20:], past_key_values=copy.deepcopy(cache)).logits
    assert torch.equal(model(tokens[:, 20:], past_key_values=cache).logits, first)
    cache.reset()
    assert torch.equal(model(tokens[:, :20], past_key_values=cache).logits, prompt)


def test_autocast_and_a_compiled_forward(device):
    model, (tokens, mask) = patched("llama", device), left_padded([20, 11], device)
    with torch.autocast(device, torch.bfloat16):
        expected = stepped_logits(model, tokens, mask, (1, 1))
        assert torch.equal(stepped_logits(model, tokens, mask, (1, 1), Cache(model.config)), expected)
        torch.compiler.reset()
        model.compile(backend="eager")
        assert torch.equal(stepped_logits(model, tokens, mask, (1, 1), Cache(model.config)), expected)


@pytest.mark.parametrize(("family", "moved"), [("llama", False), ("mistral", False), ("deepseek_v3", True)])
def test_code_that_computes_with_the_keys_gets_a_copy_and_a_warning(device, family, moved):
    model, (tokens, mask) = small_model(family, device), left_padded([40, 11], device)
    expected = stepped_logits(model, tokens, mask, (1, 1))
    if moved:
        hrx.patch(model)
    with pytest.warns(UserWarning, match="copies them out"):
        actual = stepped_logits(model, tokens, mask, (1, 1), Cache(model.config))
    assert relative_error(actual, expected) < FLOAT32_BOUND


def test_refusals():
    config = small_config("llama")
    with pytest.raises(ValueError, match="kv is 'int8'; one of None, 'q8_0'"):
        Cache(config, "int8")
    with pytest.raises(TypeError, match="config is a dict"):
        Cache(config.to_dict())
    with pytest.raises(hrx.UnsupportedError, match="t5 has an encoder"):
        Cache(transformers.T5Config())
    with pytest.raises(hrx.UnsupportedError, match="layer 0 of falcon_h1 keeps a"):
        Cache(transformers.FalconH1Config())
    cache = Cache(config, "q8_0")
    with pytest.raises(hrx.UnsupportedError, match="16 channels, and q8_0 takes multiples of 32"):
        cache.update(*torch.zeros(2, 1, 2, 3, 16), 0)
    cache.update(*torch.zeros(2, 1, 2, 3, 32), 0)
    with pytest.raises(ValueError, match="a batch of 2, and the cache holds 1 rows"):
        cache.update(*torch.zeros(2, 2, 2, 1, 32), 0)
    assert cache.get_seq_length() == 3
