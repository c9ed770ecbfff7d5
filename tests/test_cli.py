"""`hrx demo`, `hrx bench` and `hrx isa`, as a user runs them."""

import importlib.metadata
import json
import re

import pytest
import tokenizers
import torch
import transformers
from rich.console import Console
from support import needs_gpu

from hrx_runtime import explain
from hrx_runtime.bench import card
from hrx_runtime.bench.report import LOSING_COLOUR, Row, Timing, draw_chart, table
from hrx_runtime.cli import main
from hrx_runtime.demo import cache

PROMPT = " ".join(f"w{index}" for index in range(20))


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=256,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
        initializer_range=0.1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{index}": index for index in range(50)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return ["demo", "--model", str(folder), "--prompt", PROMPT, "--tokens", "4"]


def test_demo_with_the_pretrained_model(capsys):
    """Downloads the model on first use."""
    assert main(["demo", "--tokens", "8"]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"attention_decode_d64_float16 x \d+", shown)
    assert float(re.search(r"mean (\S+),", shown)[1]) < 1e-4
    assert "NaN: bit-identical" in shown


def test_demo_saves_and_replays(backend, small_model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: backend.on_gpu)
    saved = tmp_path / "qkv.safetensors"
    assert main([*small_model, "--save-qkv", str(saved)]) == 0
    shown = capsys.readouterr().out
    assert "attention_prefill_d64_float16 x 2, attention_decode_d64_float16 x 6" in shown
    assert ("Ran on simulator" in shown) != backend.on_gpu
    assert main(["demo", "--replay", str(saved), "--cache-dtype", "bfloat16"]) == 0
    assert "2 layers of 23 tokens in bfloat16" in capsys.readouterr().out

    saved.write_bytes(saved.read_bytes()[:-9])
    assert main(["demo", "--replay", str(saved)]) == 2
    assert "not a whole file" in capsys.readouterr().err


def test_demo_fails_when_attention_reads_the_unused_cache(small_model, monkeypatch, capsys):
    attention = cache.attention
    monkeypatch.setattr(cache, "explain", lambda _, *args, **kwargs: explain(attention, *args, **kwargs))
    monkeypatch.setattr(
        cache, "attention", lambda *args, **kwargs: attention(*args, **kwargs | {"kv_lens": None})
    )
    assert main(small_model) == 1
    shown = capsys.readouterr().out
    assert "PAST the bound" in shown
    assert "DIFFERENT" in shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tokens", "45"], "at most 64"),
        (["--prompt", ""], "the prompt has 0 tokens"),
        (["--model", "/"], "could not load /"),
    ],
)
def test_demo_refusals(small_model, options, message, capsys):
    assert main(small_model + options) == 2
    assert message in capsys.readouterr().err


def test_bench_refusals(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "p1"]) == 2
    assert "needs a GPU" in capsys.readouterr().err
    assert main(["bench", "Z9"]) == 2
    assert "no benchmark Z9; choose from A1" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["bench", "--json", str(tmp_path / "missing" / "results.json")])
    assert "existing folder" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["bench", "--chart", str(tmp_path / "chart.txt")])
    assert "does not end in .svg" in capsys.readouterr().err
    assert main(["bench", "P1", "--suite", "host"]) == 2
    assert "takes no rows" in capsys.readouterr().err
    for accepted in (["sweep", "ds3", "--chart", str(tmp_path / "chart.svg")], ["--suite", "soak"]):
        assert main(["bench", *accepted]) == 2
        assert "needs a GPU" in capsys.readouterr().err


def bench_row(ratio, target):
    timings = {"ours": Timing(10, 0), "peers": {"peer": Timing(10 * ratio, 0)}, "ratios": {"peer": ratio}}
    rest = dict.fromkeys(
        ("tflops", "gigabytes_per_second", "share_of_limit", "host_microseconds", "scratch_bytes"), 1
    )
    return Row(
        "X1", "a shape", accurate=True, refusals={}, best_rival="peer", target=target, **timings, **rest
    )


def test_the_chart_shows_a_losing_row_as_losing(tmp_path):
    def chart(ratio):
        draw_chart([bench_row(ratio, 1.2)], "a card", tmp_path / "chart.svg")
        return (tmp_path / "chart.svg").read_text()

    assert "0.75 of peer" in chart(0.75)
    assert LOSING_COLOUR in chart(0.75)
    assert LOSING_COLOUR not in chart(1.1)


@pytest.mark.parametrize("target", [1.2, None])
def test_a_target_is_shown_only_where_there_is_one(tmp_path, capsys, target):
    Console(width=200).print(table([bench_row(0.75, target)], "a card"))
    draw_chart([bench_row(0.75, target)], "a card", tmp_path / "chart.svg")
    shown = capsys.readouterr().out
    assert "0.75" in shown
    assert ("missed" in shown) == (">target<" in (tmp_path / "chart.svg").read_text()) == bool(target)


def test_a_radeons_peers_have_their_own_names(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    assert list(card.sdpa_backends()) == ["cuDNN", "FA2"]
    monkeypatch.setattr(torch.version, "hip", "7.2")
    assert list(card.sdpa_backends()) == ["SDPA flash (AOTriton)", "SDPA efficient (AOTriton)", "SDPA math"]


def test_isa(capsys):
    assert main(["isa", "select_keys", "--arch", "gfx1100", "--json"]) == 0
    assert list(json.loads(capsys.readouterr().out)["gfx1100"]) == ["select_keys"]
    assert main(["isa", "--arch", "gfx803"]) == 2
    assert "--arch is 'gfx803'" in capsys.readouterr().err


@needs_gpu
def test_bench_reports_ratios_on_the_gpu(monkeypatch, tmp_path):
    # Less work, since racecheck slows every launch.
    monkeypatch.setattr("hrx_runtime.bench.timing.GEMM_SIZE", 256)
    monkeypatch.setattr("hrx_runtime.bench.timing.EAGER_CALLS", 3)
    assert main(["bench", "D4", "--replays", "3", "--json", str(tmp_path / "results.json")]) == 0
    (row,) = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert row["ratios"]["FA2"] == row["peers"]["FA2"]["microseconds"] / row["ours"]["microseconds"]
    assert 0 < row["ours"]["error"] < 1e-4


@needs_gpu
def test_bench_as_on_a_small_radeon(monkeypatch, tmp_path):
    monkeypatch.setattr("hrx_runtime.bench.timing.GEMM_SIZE", 256)
    monkeypatch.setattr("hrx_runtime.bench.timing.COPY_BYTES", 1 << 20)
    monkeypatch.setattr("hrx_runtime.bench.timing.EAGER_CALLS", 3)
    monkeypatch.setattr(card, "is_radeon", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Radeon RX 7600")
    torch.cuda.empty_cache()
    room_gib = 2 + torch.cuda.memory_reserved() // 2**30
    results = tmp_path / "results.json"
    assert (
        main(["bench", "D4", "GS2", "--replays", "1", "--memory", str(room_gib), "--json", str(results)]) == 0
    )
    report = json.loads(results.read_text())
    assert report["too_large"] == ["GS2"]
    assert (report["rows"][0]["target"], list(report["rows"][0]["peers"])) == (
        None,
        list(card.sdpa_backends()),
    )


def test_the_version_is_the_projects(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.split() == ["hrx_runtime", importlib.metadata.version("hrx_runtime")]
