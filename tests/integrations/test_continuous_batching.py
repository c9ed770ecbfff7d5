"""transformers' `generate_batch` on a patched model."""

import pickle

import pytest
import torch
import transformers
from model_support import needs_recent_transformers, small_model

import hrx_runtime as hrx

NEW_TOKENS = 9


def prompts():
    """The last two begin as the first does, and the longest takes several steps."""
    first, short = torch.randint(2, 64, (37,)).tolist(), torch.randint(2, 64, (3,)).tolist()
    return [first, short, first[:20] + short, first[:33]]


def generate_batch(model, inputs, **options):
    settings = transformers.ContinuousBatchingConfig(
        page_size=8, num_blocks=24, max_batch_tokens=24, **options
    )
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(inputs, generation, settings, progress_bar=False)
    return [result.generated_tokens for result in results.values()]


def one_by_one(model, inputs):
    rows = (torch.tensor([prompt], device=model.device) for prompt in inputs)
    return [
        model.generate(row, max_new_tokens=NEW_TOKENS, do_sample=False)[0, -NEW_TOKENS:].tolist()
        for row in rows
    ]


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3"])
@needs_recent_transformers
def test_each_request_gets_the_tokens_that_stock_gives_it_alone(device, family):
    model, inputs = small_model(family, device), prompts()
    expected = one_by_one(model, inputs)
    patch = hrx.patch(model)
    assert generate_batch(model, inputs) == expected
    assert not patch.left


@needs_recent_transformers
def test_full_layers_read_the_pages_in_place(device, monkeypatch):
    paged = []

    def recorded(*args, **options):
        paged.append("block_table" in options)
        assert not hrx.explain(hrx.attention, *args, **options).densified
        return hrx.attention(*args, **options)

    monkeypatch.setattr("hrx_runtime.integrations.transformers.attention.attention", recorded)
    model = hrx.patch(small_model("llama", device, torch.float16)).model
    assert [len(tokens) for tokens in generate_batch(model, prompts())] == [NEW_TOKENS] * 4
    assert all(paged[-2 * NEW_TOKENS :])


@needs_recent_transformers
def test_padded_steps_as_graphs_need_them(device, monkeypatch):
    model, inputs = small_model("gemma2", device), prompts()
    expected = one_by_one(model, inputs)
    compiling = transformers.CompileConfig(backend="eager", mode=None, dynamic=True, fullgraph=False)
    torch.compiler.reset()
    options = {"q_padding_interval_size": 8, "kv_padding_interval_size": 64, "use_cuda_graph": False}
    assert (
        generate_batch(hrx.patch(model).model, inputs, varlen_compile_config=compiling, **options) == expected
    )


@needs_recent_transformers
def test_a_pickled_model_serves_and_an_undone_one_is_stocks():
    patch, inputs = hrx.patch(small_model("llama", attention="sdpa")), prompts()[1:2]
    tokens = generate_batch(pickle.loads(pickle.dumps(patch.model)), inputs)
    patch.undo()
    assert "init_continuous_batching" not in vars(patch.model)
    assert generate_batch(patch.model, inputs) == tokens
