"""Real vLLM engines on the CPU, with and without `--attention-backend HRX`. scripts/test-vllm runs these."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from model_support import small_model

from hrx_runtime.cli import DEFAULT_MODELS

OURS = {"attention_backend": "HRX"}
SMALL_ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,  # so that prompts go in pieces, beside others' decode steps
    "block_size": 32,
    "enable_prefix_caching": True,
    "kv_cache_memory_bytes": 128 << 20,
    "gpu_memory_utilization": 0.1,
}
NEW_TOKENS = 8
STORY = (
    "The keeper climbed the stairs of the lighthouse every night, and lit the lamp for the ships at sea. " * 3
)
TEXTS = [[STORY + "One night", "The capital of France is"], [STORY + "In the morning", "1, 2, 3, 4,"]]
"""Two rounds. The second begins as the first did."""


def start(model, rounds, **options):
    request = json.dumps([SMALL_ENGINE | {"model": str(model)} | options, rounds, NEW_TOKENS])
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {
        "PYTHONPATH": path,
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_NO_USAGE_STATS": "1",
    }
    if options.get("skip_tokenizer_init"):  # in one process, which starts sooner
        environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return subprocess.run(
        [sys.executable, "-m", "engine", request],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    ).stdout


def run(model, rounds, **options):
    log = start(model, rounds, **options)
    assert "RESULT " in log, log
    return json.loads(log.partition("RESULT ")[2].splitlines()[0]) | {"log": log}


def assert_same(ours, stock, workers=1, kernels=("attention",)):
    assert ours["tokens"] == stock["tokens"]
    np.testing.assert_allclose(ours["logprobs"], stock["logprobs"], atol=0.02)
    assert [set(calls) for calls in ours["calls"]] == [set(kernels)] * workers


@pytest.fixture(scope="module")
def pretrained_stock():
    stock = run(DEFAULT_MODELS[0], TEXTS)
    assert stock["calls"] == [{}]
    return stock


def test_the_pretrained_model_with_chunked_prefill_and_prefix_caching(pretrained_stock):
    ours = run(DEFAULT_MODELS[0], TEXTS, **OURS)
    assert_same(ours, pretrained_stock)
    assert ours["cached"][2] >= 32


def test_an_fp8_cache(pretrained_stock):
    """vLLM's own takes AVX-512, so this is beside the unrounded cache."""
    ours = run(DEFAULT_MODELS[0], TEXTS, kv_cache_dtype="fp8", **OURS)
    assert [tokens[0] for tokens in ours["tokens"]] == [tokens[0] for tokens in pretrained_stock["tokens"]]
    assert ours["logprobs"] != pretrained_stock["logprobs"]


def test_tensor_parallelism():
    """With GPT-2, since SmolLM2's nine heads do not divide."""
    ours, stock = (run(DEFAULT_MODELS[1], TEXTS, tensor_parallel_size=2, **flag) for flag in (OURS, {}))
    assert_same(ours, stock, workers=2)
    assert ours["cached"][2] >= 32


def test_an_encoder():
    name, options = (
        "sentence-transformers/all-MiniLM-L6-v2",
        {"runner": "pooling", "max_num_batched_tokens": 256},
    )
    options["enable_prefix_caching"] = False
    ours, stock = (run(name, TEXTS, **options, **flag) for flag in (OURS, {}))
    np.testing.assert_allclose(ours["vectors"], stock["vectors"], atol=1e-4)
    assert list(ours["calls"][0]) == ["attention"]


def random_model(folder, family, **changes):
    """Saved, with two rounds of prompts and what transformers' eager attention makes of them."""
    model = small_model(family, **changes)
    model.save_pretrained(folder)
    long, short = (torch.randint(2, 64, (length,)).tolist() for length in (150, 5))
    rounds, expected = [[long, short, short[:1]], [long[:140] + short]], {"tokens": [], "logprobs": []}
    config = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    for prompt in rounds[0] + rounds[1]:
        output = model.generate(torch.tensor([prompt]), config)
        expected["tokens"].append(output.sequences[0, len(prompt) :].tolist())
        expected["logprobs"].append(float(torch.cat(output.logits).log_softmax(1).amax(1).sum()))
    return [[{"prompt_token_ids": x} for x in prompts] for prompts in rounds], expected


RANDOM = OURS | {"skip_tokenizer_init": True}
HYBRID = {"linear_value_head_dim": 32, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"], ids=["windows and softcap", "windows and sinks"])
def test_features(tmp_path, family):
    rounds, expected = random_model(tmp_path, family, head_dim=32)
    assert_same(run(tmp_path, rounds, **RANDOM), expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"tensor_parallel_size": 2}, {"mamba_ssm_cache_dtype": "float16"}, {"enforce_eager": False}],
    ids=lambda options: "".join(options),
)
def test_the_delta_net(tmp_path, options):
    rounds, expected = random_model(tmp_path, "qwen3_next", **HYBRID)
    ours = run(tmp_path, rounds, **RANDOM | options)
    assert_same(ours, expected, options.get("tensor_parallel_size", 1), ("attention", "gated_delta_rule"))
    assert "1 QwenGatedDeltaNetAttention layers run on the kernels" in ours["log"]
    assert ours["cached"][3] >= 32


def test_draft_tokens(tmp_path):
    rounds, expected = random_model(tmp_path, "llama", head_dim=32)
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    assert run(tmp_path, rounds, speculative_config=drafts, **RANDOM)["tokens"] == expected["tokens"]


def test_what_the_kernels_cannot_do_is_refused_at_the_start(tmp_path):
    log = start(tmp_path, random_model(tmp_path, "llama")[0], kv_cache_dtype="fp8_e5m2", **RANDOM)
    assert "cannot run this model: its cache is fp8_e5m2" in log
    assert "RESULT" not in log
