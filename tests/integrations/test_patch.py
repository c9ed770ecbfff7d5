"""`hrx.patch` as people use it: `generate`, undoing, several models, and what it refuses."""

import copy
import io
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from model_support import (
    FAMILIES,
    STOCK_MIXERS,
    cache_argument,
    left_padded,
    needs_recent_transformers,
    relative_error,
    small_config,
    small_model,
)
from support import needs_gpu
from transformers.masking_utils import create_masks_for_generate

import hrx_runtime as hrx

each_kind_of_layer = pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text", "deepseek_v32"])


def logits(model):
    tokens, mask = left_padded([8, 5], model.device)
    return model(tokens, attention_mask=mask).logits


def generate(model, lengths=(18, 7), **options):
    tokens, mask = left_padded(lengths, model.device)
    output = model.generate(
        tokens,
        attention_mask=mask,
        max_new_tokens=4,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return output.sequences, torch.stack(output.logits)


def assert_same_generation(ours, stock):
    assert torch.equal(ours[0], stock[0])
    assert 0 < relative_error(ours[1], stock[1]) < 2e-3


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["beams", "static cache"],
)
def test_generate(device, family, options):
    model = small_model(family, device)
    stock = generate(model, **options)
    hrx.patch(model)
    assert_same_generation(generate(model, **options), stock)


@pytest.mark.parametrize(
    "options", [{"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 16}, {"use_cache": False}], ids=str
)
@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_generate_with_several_tokens_a_step(device, family, options):
    model = small_model(family, device)
    try:
        stock = generate(model, [40], **options)
    except ValueError as refusal:
        pytest.skip(f"this version of transformers refuses it for the stock model too: {refusal}")
    hrx.patch(model)
    assert_same_generation(generate(model, [40], **options), stock)


@pytest.mark.parametrize(("family", "new_tokens"), [("gpt_oss", 3), ("qwen3_5_text", 1), ("deepseek_v32", 1)])
def test_a_step_of_a_patched_model_compiles_whole(device, family, new_tokens):
    torch.compiler.reset()
    model = small_model(family, device)
    model.set_experts_implementation("batched_mm")
    hrx.patch(model)
    tokens, mask = left_padded([18, 7], device)
    cache, ops = transformers.StaticCache(model.config, max_cache_len=20), set()
    model(tokens[:, :-new_tokens], attention_mask=mask[:, :-new_tokens], **cache_argument(model, cache))

    def note_ops(graph, _):
        ops.update(
            str(node.target).removesuffix(".default").removesuffix(".writing") for node in graph.graph.nodes
        )
        return graph

    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1)[:, -new_tokens:]}
    ours, eager = (
        step(tokens[:, -new_tokens:], **inputs, **cache_argument(model, copy.deepcopy(cache))).logits
        for step in (torch.compile(model, fullgraph=True, backend=note_ops), model)
    )
    assert torch.equal(ours, eager)
    assert "hrx.attention" in ops
    assert ({"hrx.gated_delta_rule", "hrx.causal_conv1d"} <= ops) == (family == "qwen3_5_text")


def test_a_mask_that_generate_made_can_enter_a_compiled_model(device):
    torch.compiler.reset()
    model = hrx.patch(small_model("gemma2", device)).model
    tokens, padding = left_padded([18, 7], device)

    def prefill(step):
        cache = transformers.StaticCache(model.config, max_cache_len=20)
        mask = create_masks_for_generate(model.config, torch.empty(2, 18, 0, device=device), padding, cache)
        positions = (padding.cumsum(1) - 1).clamp(min=0)
        return step(
            tokens, attention_mask=mask, position_ids=positions, **cache_argument(model, cache)
        ).logits

    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert relative_error(prefill(compiled), prefill(model)) < 1e-4


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_generate_compiles_and_captures_its_static_decode(family):
    model = small_model(family, "cuda")
    stock = generate(model)
    hrx.patch(model)
    compiled = transformers.CompileConfig(fullgraph=True)
    assert_same_generation(generate(model, cache_implementation="static", compile_config=compiled), stock)
    assert hasattr(model, "_compiled_call")


def test_the_report_names_each_layer():
    report = hrx.patch(small_model("qwen3_5_text"))
    assert list(report.moved) == ["model.layers.0.linear_attn", "model.layers.1.self_attn"]
    assert str(report) == (
        "hrx.patch of Qwen3_5ForCausalLM\n"
        "  moved 1 x Qwen3_5GatedDeltaNet: convolution, delta rule and gated norm\n"
        "  moved 1 x Qwen3_5Attention: attention"
    )


@pytest.mark.parametrize("family", STOCK_MIXERS)
def test_a_layer_that_mixes_tokens_in_stock_code_is_in_the_report(family):
    report = hrx.patch(small_model(family))
    (left,), (moved,) = report.left, report.moved
    assert left.startswith("model.layers.0.")
    assert moved.startswith("model.layers.1.")
    assert f"left 1 x {type(report.model.get_submodule(left)).__name__}" in str(report)


@needs_recent_transformers
def test_an_indexer_is_in_the_report():
    assert "model.layers.0.self_attn.indexer" in hrx.patch(small_model("glm_moe_dsa", index_topk=4096)).moved
    left = hrx.patch(small_model("glm_moe_dsa", index_topk=4097)).left
    assert "it selects 4097 keys" in left["model.layers.0.self_attn.indexer"]


def test_every_part_of_a_delta_net_layer_leaves_stock_code():
    model = small_model("qwen3_next", layer_types=["linear_attention"] * 2)
    layer = model.model.layers[0].linear_attn

    def torch_calls():
        with torch.profiler.profile() as profile:
            layer(torch.randn(1, 20, 64))
        return {event.name for event in profile.events()} & {"aten::conv1d", "aten::cumsum", "aten::rsqrt"}

    assert len(torch_calls()) == 3
    hrx.patch(model)
    assert not torch_calls()


@each_kind_of_layer
def test_patching_twice_and_undoing(family):
    model = small_model(family)
    stock, attributes = logits(model), [set(vars(module)) for module in model.modules()]
    first = hrx.patch(model)
    ours = logits(model)
    second = hrx.patch(model)
    assert first.moved == second.moved
    assert torch.equal(logits(model), ours)
    assert not torch.equal(ours, stock)

    for handle in (second, first):
        handle.undo()
        assert torch.equal(logits(model), stock)
        assert model.config._attn_implementation == "eager"
        assert [set(vars(module)) for module in model.modules()] == attributes


@each_kind_of_layer
def test_another_model_of_the_same_config_stays_stock(family):
    config = small_config(family, attn_implementation="eager")
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    patched, other = model_class(config).eval(), model_class(config).eval()
    patched.load_state_dict(other.state_dict())
    before = logits(other)
    hrx.patch(patched)
    assert torch.equal(logits(other), before)
    assert not torch.equal(logits(patched), before)


@each_kind_of_layer
def test_a_copy_is_patched_and_is_undone_alone(family):
    model = small_model(family)
    stock = logits(model)
    hrx.patch(model)
    ours, twin = logits(model), copy.deepcopy(model)
    assert torch.equal(logits(twin), ours)
    hrx.patch(twin).undo()
    assert torch.equal(logits(twin), stock)
    assert torch.equal(logits(model), ours)


@each_kind_of_layer
def test_a_pickled_model_is_patched_and_is_undone_alone(family):
    model = small_model(family)
    stock = logits(model)
    torch.save(hrx.patch(model), file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert torch.equal(logits(loaded.model), logits(model))
    loaded.undo()
    assert torch.equal(logits(loaded.model), stock)
    assert not torch.equal(logits(model), stock)
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in loaded.model.modules())


def test_a_pickled_model_loads_in_a_process_that_has_not_imported_the_library(tmp_path):
    models = [hrx.patch(small_model(family)).model for family in ("llama", "qwen3_5_text", "deepseek_v3")]
    call = {"input_ids": left_padded([5], "cpu")[0], "position_ids": torch.tensor([[0, 1, 2, 0, 1]])}
    for index, model in enumerate(models):
        torch.save((model, call, model(**call).logits), tmp_path / f"{index}.pt")
    script = """
import sys, torch
for path in sys.argv[1:]:
    model, call, expected = torch.load(path, weights_only=False)
    with torch.no_grad():
        torch.testing.assert_close(model(**call).logits, expected)
"""
    subprocess.run([sys.executable, "-c", script, *sorted(tmp_path.iterdir())], check=True)


@each_kind_of_layer
def test_save_pretrained_writes_a_stock_model(tmp_path, family):
    model = small_model(family)
    model.save_pretrained(tmp_path / "stock")
    hrx.patch(model).model.save_pretrained(tmp_path / "patched")
    stock, patched = (
        {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}
        for folder in ("stock", "patched")
    )
    assert "model.safetensors" in stock
    assert patched == stock


def test_a_saved_model_loads_onto_the_kernels_by_name(tmp_path):
    model = hrx.patch(small_model("gpt_oss")).model
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="hrx")
    assert torch.equal(logits(loaded), logits(model))


def loaded_with_hub_kernels(folder, family):
    """transformers then sets many layers' `forward` anew whenever the model's mode changes."""
    small_model(family).save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert model.use_kernels
    return model


@needs_recent_transformers
@pytest.mark.parametrize("family", ["qwen3_5_text", "kimi_linear", "deepseek_v32"])
@pytest.mark.parametrize(
    "change",
    [lambda model: model.train().eval(), lambda model: model.set_use_kernels(False)],
    ids=["training", "no hub kernels"],
)
def test_a_loaded_model_stays_patched(tmp_path, family, change):
    model = loaded_with_hub_kernels(tmp_path, family)
    stock = logits(model)
    report = hrx.patch(model)
    moved, ours = report.moved, logits(model)
    forwards = [vars(module).get("forward") for module in model.modules()]
    change(model)
    assert [vars(module).get("forward") for module in model.modules()] == forwards
    assert (report.moved, report.left) == (moved, {})
    change(twin := copy.deepcopy(model))
    assert torch.equal(logits(twin), ours)
    report.undo()
    assert torch.equal(logits(model), stock)


@needs_recent_transformers
def test_a_layer_whose_forward_was_set_anew_from_outside_counts_as_left(tmp_path):
    model = loaded_with_hub_kernels(tmp_path, "qwen3_5_text")
    stock = logits(model)
    report = hrx.patch(model.model)
    assert not report.left
    model.train().eval()
    assert report.left == {
        "layers.0.linear_attn": "Qwen3_5GatedDeltaNet: its forward has since been replaced"
    }
    assert list(report.moved) == ["layers.1.self_attn"]
    report.undo()
    assert torch.equal(logits(model), stock)


def test_another_backend_may_be_chosen_while_patched():
    model = small_model("deepseek_v3")
    stock = logits(model)
    report = hrx.patch(model)
    model.set_attn_implementation("eager")
    with pytest.warns(UserWarning, match="left the kernels"):
        assert torch.equal(logits(model), stock)
    assert not report.moved


def test_whisper_says_when_its_timestamps_take_it_off_the_kernels():
    sizes = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 8}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 32}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(vocab_size=64, begin_suppress_tokens=None, **sizes, **tokens)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config.alignment_heads = [[0, 0]]
    model.generation_config._from_model_config = False
    report, sound = hrx.patch(model), torch.randn(1, 8, 20)

    def assert_on_the_kernels():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*left the kernels")
            model.generate(sound, max_new_tokens=3)
        assert (len(report.moved), report.left) == (3, {})

    assert_on_the_kernels()
    with pytest.warns(UserWarning, match="left the kernels: its attention was set to 'eager'"):
        model.generate(sound, max_new_tokens=3, return_token_timestamps=True)
    assert "left 3 x WhisperAttention: its attention was set to 'eager'" in str(report)
    assert not report.moved
    hrx.patch(model)
    assert_on_the_kernels()


@pytest.mark.parametrize("hooked_first", [True, False])
def test_a_device_hook_stays_in_front_of_a_patched_layer(hooked_first):
    """accelerate replaces `forward`, and keeps the layer's own as `_old_forward`."""
    model = small_model("qwen3_5_text")
    stock = logits(model)
    hrx.patch(twin := copy.deepcopy(model))
    layer, calls = model.model.layers[0].linear_attn, []
    if not hooked_first:
        hrx.patch(model)
    layer._old_forward = layer.forward
    layer.forward = lambda *args, **kwargs: calls.append(1) or layer._old_forward(*args, **kwargs)
    report = hrx.patch(model)
    assert torch.equal(logits(model), logits(twin))
    report.undo()
    assert torch.equal(logits(model), stock)
    assert len(calls) == 2


def test_an_adapter_on_the_up_projection_is_not_skipped():
    model = small_model("deepseek_v3")
    layer = model.model.layers[0].self_attn
    hrx.patch(model)
    layer.kv_b_proj = torch.nn.Sequential(layer.kv_b_proj, torch.nn.Tanh())
    ours = logits(model)
    report = hrx.patch(model)
    assert [what.split(": ")[1] for what in report.moved.values()] == [
        "attention",
        "attention on the latents",
    ]
    report.undo()
    assert relative_error(ours[0], logits(model)[0]) < 1e-4


def test_autocast_reaches_the_matrix_units(device, attention_plans):
    model = small_model("llama", device)
    hrx.patch(model)
    with torch.autocast(device, torch.bfloat16):
        logits(model)
    assert attention_plans[0].kernels[0] == "attention_decode_d64_bfloat16"


def test_attention_weights_are_refused():
    model = small_model("llama", output_attentions=True)
    hrx.patch(model)
    tokens, _ = left_padded([4], "cpu")
    model(tokens, output_attentions=False)
    for options in ({}, {"output_attentions": True}):
        with pytest.raises(hrx.UnsupportedError, match="output_attentions"):
            model(tokens, **options)


def test_a_selection_of_blocks_is_refused():
    model = small_model("llama")
    hrx.patch(model)
    tokens, _ = left_padded([4], "cpu")
    model(tokens, block_indices=None)
    with pytest.raises(hrx.UnsupportedError, match="blocks of keys"):
        model(tokens, block_indices=torch.zeros_like(tokens))


def test_one_set_of_learned_queries_serves_a_whole_batch():
    hrx.patch(small_model("llama"))
    q, k = torch.randn(1, 2, 3, 8), torch.randn(4, 2, 5, 8)
    out, _ = transformers.AttentionInterface()["hrx"](torch.nn.Module(), q, k, k, None)
    torch.testing.assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, k))


def test_dropout_is_refused():
    model = small_model("llama", attention_dropout=0.1)
    hrx.patch(model)
    logits(model)
    with pytest.raises(hrx.UnsupportedError, match=r"model\.eval"):
        logits(model.train())


def test_a_model_with_attention_of_its_own_is_refused_and_unchanged():
    model = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=64, n_layer=1)).eval()
    config, stock = model.config, logits(model)
    with pytest.raises(hrx.UnsupportedError, match="BloomAttention: its attention cannot be exchanged"):
        hrx.patch(model)
    assert model.config is config
    assert torch.equal(logits(model), stock)

    both = torch.nn.ModuleDict({"bloom": model, "llama": small_model("llama")})
    report = hrx.patch(both)
    assert (len(report.moved), list(report.left)) == (2, ["bloom.transformer.h.0.self_attention"])
    assert torch.equal(logits(model), stock)


@pytest.mark.parametrize("model", ["a/name", torch.nn.Linear(1, 1)], ids=["name", "plain module"])
def test_only_a_transformers_model_is_taken(model):
    with pytest.raises(TypeError, match="a transformers model is wanted"):
        hrx.patch(model)
