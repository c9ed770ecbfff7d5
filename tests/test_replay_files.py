"""`hrx demo --replay` on files that are not as `--save-qkv` writes them."""

import pytest
import safetensors.torch
import torch

from hrx_runtime.cli import main
from hrx_runtime.demo import cache
from hrx_runtime.demo.replay import FORMAT


@pytest.fixture
def replay(tmp_path, capsys):
    """Runs the command on two layers of 5 tokens, with changes. None removes a tensor."""

    def run(changes, metadata=FORMAT):
        torch.manual_seed(0)
        tensors = {f"{layer}.{name}": torch.randn(1, 5, 2, 8) for layer in range(2) for name in "qkv"}
        tensors |= {"scales": torch.tensor([0.5, 0.25]), "prompt_tokens": torch.tensor(3)} | changes
        path = tmp_path / "qkv.safetensors"
        safetensors.torch.save_file({name: x for name, x in tensors.items() if x is not None}, path, metadata)
        return main(["demo", "--replay", str(path)]), capsys.readouterr()

    return run


def with_one(value):
    tensor = torch.ones(1, 5, 2, 8)
    tensor[0, 4, 1, 2] = value
    return tensor


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"0.q": torch.ones(2, 5, 2, 8)}, "0.q is float32 [2, 5, 2, 8]; floats of [1, tokens, heads, d]"),
        ({"0.q": torch.ones(1, 0, 2, 8)}, "0.q is float32 [1, 0, 2, 8]"),
        ({"0.q": torch.ones(5)}, "0.q is float32 [5]"),
        ({"1.v": torch.ones(1, 5, 2, 8, dtype=torch.int32)}, "1.v is int32"),
        ({"1.k": torch.ones(1, 6, 2, 8)}, "1.k has 6 tokens and 0.q has 5"),
        ({"1.q": torch.ones(1, 5, 3, 8)}, "in layer 1, q has 3 heads and k has 2"),
        ({"1.v": with_one(torch.nan)}, "1.v[0, 4, 1, 2] is NaN"),
        ({"1.k": with_one(1e5)}, "1.k[0, 4, 1, 2] is 100000.0; a finite float16 number"),
        ({"1.k": None}, "does not contain tensor 1.k"),
        ({"scales": torch.ones(0)}, "scales is float32 [0]; a float for each of 1 or more layers"),
        ({"scales": torch.tensor(0.5)}, "scales is float32 []"),
        ({"scales": torch.ones(1)}, "it has 1.k, and scales for only 1 layers"),
        ({"scales": torch.tensor([1, torch.nan])}, "in layer 1, scale is nan"),
        *(({"prompt_tokens": torch.tensor(n)}, f"prompt_tokens is {n};") for n in (-1, 6, 2.5, [1, 2])),
    ],
)
def test_the_cause_is_named(replay, changes, cause):
    status, shown = replay(changes)
    assert (status, shown.out) == (2, "")
    assert cause in shown.err


@pytest.mark.parametrize("metadata", [None, FORMAT | {"version": "2"}])
def test_another_format_is_refused(replay, metadata):
    status, shown = replay({}, metadata)
    assert status == 2
    assert "it is labelled" in shown.err


@pytest.mark.parametrize("prompt_tokens", [0, 3, 5])
def test_a_file_that_another_program_saved_again_passes(replay, prompt_tokens):
    changes = {"1.v": torch.ones(1, 5, 2, 16).half(), "prompt_tokens": torch.tensor([prompt_tokens]).int()}
    status, shown = replay(changes, FORMAT | {"note": "converted"})
    assert status == 0
    assert "2 layers of 5 tokens" in shown.out


def test_nan_from_the_kernels_in_a_later_layer_is_the_worst_error(replay, monkeypatch):
    attend = cache.Cache.attend
    monkeypatch.setattr(
        cache.Cache,
        "attend",
        lambda self, layer, *x, **options: attend(self, layer, *x, **options) * (torch.nan if layer else 1),
    )
    status, shown = replay({})
    assert status == 1
    assert "in the worst layer: nan" in shown.out
