"""Patched models train as stock ones do."""

import runpy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from model_support import FAMILIES, NEWEST, cache_argument, left_padded, relative_error, small_model

import hrx_runtime as hrx
from hrx_runtime.bench import training

GRADIENT_BOUND = 2e-4


@pytest.fixture(autouse=True)
def _training(_seeded_inference, monkeypatch):
    monkeypatch.setenv("HRX_DISABLE", "delta_prefill")  # whose float16 products would hide a small fault
    with torch.enable_grad():
        yield


def weight_gradients(model, run):
    model.zero_grad()
    states = run(model).float()
    (
        states * torch.linspace(0, 99, states.numel(), device=states.device).sin().view_as(states)
    ).sum().backward()
    return {
        name: x.grad.clone() for name, x in model.named_parameters() if x.grad is not None and x.grad.any()
    }


def assert_same_gradients(found, expected, bound=GRADIENT_BOUND):
    assert found.keys() == expected.keys()
    errors = {name: relative_error(found[name], expected[name]) for name in expected}
    assert max(errors.values()) < bound, errors


def padded(device):
    tokens, mask = left_padded([21, 13], device)
    return lambda model: model(tokens, attention_mask=mask)[0][mask.bool()]


@pytest.mark.parametrize("family", [*FAMILIES, "deepseek_v3", *NEWEST])
def test_every_weight_gets_stocks_gradient(device, family):
    model, run = small_model(family, device).train(), padded(device)
    expected = weight_gradients(model, run)
    hrx.patch(model)
    assert_same_gradients(weight_gradients(model, run), expected)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_packed_texts_train_as_they_do_apart(device, family):
    model, lengths = small_model(family, device).train(), [9, 3, 14]
    tokens = torch.randint(2, 64, (1, sum(lengths)), device=device)
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
    expected = weight_gradients(
        model, lambda m: torch.cat([m(text)[0] for text in tokens.split(lengths, 1)], 1)
    )
    hrx.patch(model)
    found = weight_gradients(model, lambda m: m(tokens, position_ids=positions, use_cache=False)[0])
    assert_same_gradients(found, expected)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit_under_autocast(device, family, reentrant):
    model, run = small_model(family, device).train(), torch.autocast(device, torch.bfloat16)(padded(device))
    hrx.patch(model)
    model.config.use_cache = False
    expected = weight_gradients(model, run)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(weight_gradients(model, run), expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_compiled_model_trains(device, family):
    torch.compiler.reset()
    model, tokens = small_model(family, device).train(), torch.randint(2, 64, (2, 19), device=device)
    hrx.patch(model)
    expected = weight_gradients(model, lambda m: m(tokens, use_cache=False)[0])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same_gradients(weight_gradients(model, lambda _: compiled(tokens, use_cache=False)[0]), expected)


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])
def test_a_model_that_already_has_adapters(device, family):
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model, run = peft.get_peft_model(small_model(family, device), adapters), padded(device)
    expected = weight_gradients(model, run)
    assert not hrx.patch(model).left
    assert_same_gradients(weight_gradients(model, run), expected)


def test_a_cached_step_runs_outside_no_grad(device):
    model, tokens = small_model("qwen3_5_text", device), torch.randint(2, 64, (1, 9), device=device)
    expected = model(tokens)[0].detach()
    hrx.patch(model)
    cache = cache_argument(model, transformers.DynamicCache(config=model.config))
    logits = torch.cat([model(piece, **cache)[0] for piece in tokens.split([7, 1, 1], 1)], 1)
    assert relative_error(logits.detach(), expected) < GRADIENT_BOUND


def test_lora_on_the_pretrained_model_follows_stock_and_repeats(capsys):
    """Downloads the model on first use."""
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "lora.py"))
    assert example["main"](["--steps", "3"]) == 0
    losses = [float(line.split()[2]) for line in capsys.readouterr().out.splitlines()[1:4]]
    assert losses[0] > losses[1] > losses[2]


def test_the_benchmark_compares_gradients_on_the_same_experts():
    model, chosen, routed = small_model("gpt_oss"), [], {}
    model.base_model.layers[0].mlp.router.register_forward_hook(lambda _, __, out: chosen.append(out[-1]))
    weight = model.base_model.layers[0].self_attn.o_proj.weight

    def step(seed):
        tokens = torch.randint(64, (1, 20), generator=torch.Generator().manual_seed(seed))
        return torch.autograd.grad(model(tokens)[0].square().sum(), [weight])

    first = training._with_routing(model, routed, lambda: step(0))
    training._with_routing(model, routed, lambda: step(1))
    step(1)
    assert torch.equal(chosen[0], chosen[1])
    assert not torch.equal(chosen[0], chosen[2])
    torch.testing.assert_close(first, step(0)[0].flatten())
