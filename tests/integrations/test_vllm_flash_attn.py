"""vLLM's variant of `flash_attn_varlen_func` against the float64 reference, one sequence at a time."""

import pytest
import torch

import hrx_runtime as hrx
from hrx_runtime.attn.reference import attention_reference
from hrx_runtime.integrations.flash_attn import vllm

FP8 = torch.float8_e4m3fn
QUERIES, KEYS = [slice(0, 17), slice(17, 17), slice(17, 19)], [slice(0, 21), slice(24, 26), slice(32, 37)]
"""Each sequence's rows of q, and of the pages laid end to end."""


def paged(device):
    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    k, v = torch.randn(2, 5, 8, 2, 16, device=device).half()
    return {
        "q": torch.randn(19, 4, 16, device=device).half(),
        "k": k,
        "v": v,
        "max_seqlen_q": 17,
        "cu_seqlens_q": integers([0, 17, 17, 19]),
        "max_seqlen_k": 21,
        "seqused_k": integers([21, 2, 5]),
        "block_table": integers([[0, 1, 2], [3, -1, -1], [4, -1, -1]]),
        "causal": True,
    }


def assert_attends(results, q, k, v, atol=4e-3, **options):
    out, lse = (x.double().cpu() for x in results)
    q, k, v = (x.double().cpu().flatten(0, -3)[None].numpy() for x in (q, k, v))
    for queries, keys in zip(QUERIES, KEYS, strict=True):
        expected = attention_reference(q[:, queries], k[:, keys], v[:, keys], causal=True, **options)
        ours = [out[queries], lse[:, queries].T]
        torch.testing.assert_close(ours, [torch.tensor(x[0]) for x in expected], rtol=0, atol=atol)


@pytest.mark.parametrize("function", [vllm.flash_attn_varlen_func, hrx.flash_attn_varlen_func])
@pytest.mark.parametrize("layout", ["paged", "packed"])
def test_seqused_k_out_and_sinks(device, function, layout):
    x, sinks, ignored = paged(device), torch.randn(4, device=device), torch.full((3, 2), 9.0, device=device)
    if layout == "packed":
        x |= {name: x[name].flatten(0, 1) for name in "kv"}
        x |= {"block_table": None, "cu_seqlens_k": torch.tensor([0, 24, 32, 40], device=device)}
    out = torch.empty_like(x["q"])
    results = function(**x, out=out, s_aux=sinks, k_descale=ignored, fa_version=3, return_softmax_lse=True)
    assert results[0] is out
    assert_attends(results, x["q"], x["k"], x["v"], sinks=sinks.cpu().numpy())


@pytest.mark.parametrize(("q_dtype", "out_dtype"), [(FP8, torch.bfloat16), (torch.float16, torch.float16)])
def test_fp8_has_a_descale_for_each_sequence_and_head(device, q_dtype, out_dtype):
    x, descales = paged(device), 0.5 + torch.rand(3, 3, 2, device=device) / 2
    x |= {"q": x["q"].to(q_dtype), "k": x["k"].to(FP8), "v": x["v"].to(FP8)}
    meant = [x[name].float().flatten(0, -3) for name in "qkv"]
    for name, values, by_sequence in zip("qkv", meant, descales, strict=True):
        x[f"{name}_descale"] = by_sequence
        for rows, by_head in zip(QUERIES if name == "q" else KEYS, by_sequence, strict=True):
            if x[name].dtype == FP8:
                values[rows] *= by_head.repeat_interleave(values.shape[1] // 2)[:, None]
    out = torch.empty(19, 4, 16, dtype=out_dtype, device=device)
    results = vllm.flash_attn_varlen_func(**x, out=out, return_softmax_lse=True)
    assert results[0] is out
    assert_attends(results, *meant, atol=4 * torch.finfo(out_dtype).eps)
    assert torch.equal(vllm.flash_attn_varlen_func(**x), out)


@pytest.mark.parametrize("latent", [False, True])
def test_q_v_scores_the_values_and_a_latent_cache_is_not_copied(device, monkeypatch, latent):
    x, q_v = paged(device), torch.randn(19, 4, 16, device=device).half()
    rows, keys = torch.cat([x["v"], x["k"]], -1), []
    if latent:
        x["v"], x["k"] = rows.chunk(2, -1)

    def noting_the_keys(q, k, v, **options):
        keys.append(k.data_ptr())
        return hrx.attention(q, k, v, **options)

    monkeypatch.setattr(vllm, "attention", noting_the_keys)
    results = vllm.flash_attn_varlen_func(**x, q_v=q_v, return_softmax_lse=True)
    assert_attends(results, torch.cat([q_v, x["q"]], -1), rows, x["v"], scale=0.25)
    assert (keys == [rows.data_ptr()]) == latent


@pytest.mark.parametrize("variant", ["plain", "q_v", "fp8"])
def test_it_compiles_whole(device, variant):
    x = paged(device)
    if variant == "q_v":
        x["q_v"] = x["q"].flip(0)
    elif variant == "fp8":
        x |= {"k": x["k"].to(FP8), "v": x["v"].to(FP8), "k_descale": torch.rand(3, 2, device=device)}
    out = torch.zeros_like(x["q"])
    torch.compile(hrx.flash_attn_varlen_func, fullgraph=True, backend="aot_eager")(**x, out=out)
    assert torch.equal(out, hrx.flash_attn_varlen_func(**x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_p": 0.1}, hrx.UnsupportedError, "dropout_p"),
        ({"cp_world_size": 2}, hrx.UnsupportedError, "context parallelism"),
        ({"mask_mod": print}, hrx.UnsupportedError, "mask_mod is given"),
        ({"q_v": torch.ones(19, 4, 16), "fa_version": 4}, hrx.UnsupportedError, "q_v is given"),
        ({"q_v": torch.ones(19, 4, 8)}, ValueError, "q_v shaped like the result"),
        ({"q_v": torch.ones(19, 4, 16), "q": torch.ones(19, 4, 16).to(FP8)}, ValueError, "16-bit"),
        ({"seqused_k": None}, ValueError, "one of them is wanted"),
        ({"seqused_q": None}, TypeError, "seqused_q"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        hrx.flash_attn_varlen_func(**paged("cpu") | options)
