"""A drop-in call of several steps writes nothing if any of them is refused."""

import pytest
import torch

import hrx_runtime as hrx


def step(device, d=16):
    q, k, v = torch.randn(3, 2, 1, 2, d, device=device).half()
    k_cache, v_cache = (torch.zeros(2, 4, 2, d, device=device).half() for _ in range(2))
    return {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "cache_seqlens": 2}


REFUSED = {
    "3 query heads and 2 KV heads": (lambda x: {"q": x["q"][:, :, [0, 1, 0]]}, "q has 3 heads"),
    "another head size": (lambda x: {"q": x["q"][..., :8]}, "d=8"),
    "a type": (lambda x: {"q": x["q"].double()}, "q has dtype"),
    "an option": (lambda x: {"softmax_scale": float("inf")}, "scale is inf"),
    "slopes": (lambda x: {"alibi_slopes": x["q"].new_ones(3)}, "alibi_slopes"),
    "an out that is q": (lambda x: {"out": x["q"]}, "shares memory"),
    "an out of another shape": (lambda x: {"out": x["q"].new_zeros(2, 1, 2, 8)}, "out has shape"),
    "new values": (lambda x: {"v": x["v"][:, :, :1]}, "v has shape"),
    "no kernel": (lambda x: step(x["q"].device, d=2048), "no kernel takes"),
}


def assert_refused(function, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(**arguments)
    assert not arguments["k_cache"].any()
    assert not arguments["v_cache"].any()


def test_the_step_itself_writes(device):
    x = step(device)
    hrx.flash_attn_with_kvcache(**x)
    assert torch.equal(x["k_cache"][:, 2:3], x["k"])


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_attention_leaves_the_cache(device, name):
    x, (change, message) = step(device), REFUSED[name]
    assert_refused(hrx.flash_attn_with_kvcache, x | change(x), message)


@pytest.mark.parametrize("backend_name", ["eager", "aot_eager"])
def test_and_so_when_compiled(device, backend_name):
    x, (change, message) = step(device), REFUSED["3 query heads and 2 KV heads"]
    torch.compiler.reset()
    compiled = torch.compile(hrx.flash_attn_with_kvcache, fullgraph=True, backend=backend_name)
    assert_refused(compiled, x | change(x), message)


@pytest.mark.parametrize(
    ("table", "message"), [([[0, 1], [9, 3]], r"block_table\[1, 0\] is 9"), ([[0, 1], [2, -1]], "sequence 1")]
)
def test_a_bad_page_is_found_before_the_append(device, monkeypatch, table, message):
    monkeypatch.setenv("HRX_CHECK", "1")
    x = step(device) | {"block_table": torch.tensor(table, device=device)}
    x |= {name: x[name].view(4, 2, 2, 16) for name in ("k_cache", "v_cache")}
    assert_refused(hrx.flash_attn_with_kvcache, x, message)


def test_an_append_that_is_turned_off_refuses_the_call(device, monkeypatch):
    monkeypatch.setenv("HRX_DISABLE", "append_kv")
    assert_refused(hrx.flash_attn_with_kvcache, step(device), "turns off append_kv")
