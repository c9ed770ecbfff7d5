"""The FlashAttention calls against the float64 reference, one sequence at a time."""

from itertools import pairwise

import numpy as np
import pytest
import torch

import hrx_runtime as hrx
from hrx_runtime.attn.reference import attention_reference


def half(device, *shape):
    return torch.randn(shape, device=device).half()


def assert_sequence(out, lse, q, k, v, **options):
    """`q`, `k` and `v` are `[tokens, heads, d]`, and `lse` is `[heads, tokens]`."""
    expected, expected_lse = attention_reference(
        *(x[None].double().cpu().numpy() for x in (q, k, v)), **options
    )
    torch.testing.assert_close(out.double().cpu(), torch.tensor(expected[0]), rtol=0, atol=4e-3)
    torch.testing.assert_close(lse.double().cpu(), torch.tensor(expected_lse[0].T), rtol=0, atol=2e-3)


def test_dense(device):
    q, k, v, slopes = half(device, 2, 18, 4, 16), *half(device, 2, 2, 25, 2, 16), torch.rand(4, device=device)
    options = {"causal": True, "window_size": (9, 0), "softcap": 1.5}
    out, lse, probabilities = hrx.flash_attn_func(
        q, k, v, 0.0, 0.4, alibi_slopes=slopes.expand(2, 4), return_attn_probs=True, **options
    )
    assert probabilities.numel() == 0
    for sequence in zip(out, lse, q, k, v, strict=True):
        assert_sequence(*sequence, scale=0.4, alibi_slopes=slopes.cpu().numpy(), **options)
    assert torch.equal(hrx.flash_attn_func(q, k, v), hrx.attention(q, k, v))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"window_size": torch.tensor([3, 1])}, {"window_size": (3, 1)}),
        ({"window_size": tuple(torch.tensor([3, 1]))}, {"window_size": (3, 1)}),
        ({"window_size": np.array([3, -7])}, {"window_size": (3, -1)}),
        ({"window_size": None, "softcap": -1.0}, {}),
        ({"softmax_scale": torch.tensor([0.5]), "softcap": torch.tensor(2)}, {"scale": 0.5, "softcap": 2}),
        ({"causal": torch.tensor(True), "dropout_p": torch.tensor(0.0)}, {"causal": True}),
    ],
    ids=str,
)
def test_numbers_in_every_form(device, given, meant):
    q, k, v = half(device, 3, 1, 9, 2, 16)
    offsets, expected = torch.tensor([0, 9], device=device), hrx.attention(q, k, v, **meant)
    assert torch.equal(hrx.flash_attn_func(q, k, v, **given), expected)
    assert torch.equal(hrx.flash_attn_varlen_func(*q, *k, *v, offsets, offsets, 9, 9, **given), expected[0])
    without_dropout = {name: value for name, value in given.items() if name != "dropout_p"}
    assert torch.equal(hrx.flash_attn_with_kvcache(q, k, v, **without_dropout), expected)


@pytest.mark.parametrize("layout", ["dense", "varlen", "kvcache"])
def test_each_sequence_has_its_own_slopes(device, layout):
    (q, k, v), slopes = half(device, 3, 2, 9, 2, 16), torch.rand(2, 2, device=device)
    if layout == "dense":
        out, lse, _ = hrx.flash_attn_func(q, k, v, alibi_slopes=slopes, return_attn_probs=True)
    elif layout == "varlen":
        packed, offsets = [x.flatten(0, 1) for x in (q, k, v)], torch.tensor([0, 9, 18], device=device)
        out, lse, _ = hrx.flash_attn_varlen_func(
            *packed, offsets, offsets, 9, 9, alibi_slopes=slopes, return_attn_probs=True
        )
        out, lse = out.chunk(2), lse.chunk(2, dim=1)
    else:
        caches = torch.zeros_like(k), torch.zeros_like(v)
        out, lse = hrx.flash_attn_with_kvcache(
            q, *caches, k, v, cache_seqlens=0, alibi_slopes=slopes, return_softmax_lse=True
        )
    for *sequence, row in zip(out, lse, q, k, v, slopes, strict=True):
        assert_sequence(*sequence, alibi_slopes=row.cpu().numpy())


def test_the_packed_functions_unpack(device):
    qkv, offsets = half(device, 2, 9, 3, 2, 16), torch.tensor([0, 5, 18], device=device)
    options = 0.0, 0.4, True, (4, 0), 1.5, torch.rand(2, device=device), False, True
    expected = hrx.flash_attn_func(*qkv.unbind(2), *options)
    for results in (
        hrx.flash_attn_qkvpacked_func(qkv, *options),
        hrx.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options),
    ):
        torch.testing.assert_close(results, expected, rtol=0, atol=0)

    qkv = qkv.flatten(0, 1)
    expected = hrx.flash_attn_varlen_func(*qkv.unbind(1), offsets, offsets, 13, 13, *options)
    for results in (
        hrx.flash_attn_varlen_qkvpacked_func(qkv, offsets, 13, *options),
        hrx.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], offsets, offsets, 13, 13, *options),
    ):
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("paged", [False, True])
def test_varlen(device, paged):
    q_offsets, k_offsets = [0, 17, 17, 19], [0, 24, 32, 37]
    q, k, v = half(device, 19, 4, 16), *half(device, 2, 40, 2, 16)
    table = torch.tensor([[0, 1, 2], [3, -1, -1], [4, -1, -1]], device=device) if paged else None
    out, lse, _ = hrx.flash_attn_varlen_func(
        q,
        *(x.unflatten(0, (5, 8)) if paged else x for x in (k, v)),
        *torch.tensor([q_offsets, k_offsets], dtype=torch.int32, device=device),
        17,
        24,
        causal=True,
        return_attn_probs=True,
        block_table=table,
    )
    for (q0, q1), (k0, k1) in zip(pairwise(q_offsets), pairwise(k_offsets), strict=True):
        assert_sequence(out[q0:q1], lse[:, q0:q1], q[q0:q1], k[k0:k1], v[k0:k1], causal=True)


@pytest.mark.parametrize("layout", ["dense", "cache_batch_idx", "cache_leftpad", "block_table"])
@pytest.mark.parametrize(("causal", "interleaved"), [(True, True), (True, False), (False, True)])
def test_kvcache_turns_appends_and_attends(device, layout, causal, interleaved):
    q, (k, v), caches = half(device, 2, 3, 4, 16), half(device, 2, 2, 3, 2, 16), half(device, 2, 3, 12, 2, 16)
    lengths, rows, starts, given, expected = [9, 2], [0, 1], [0, 0], caches, caches.clone()
    options = {}
    if layout == "cache_batch_idx":
        rows = options[layout] = [2, 0]
    elif layout == "cache_leftpad":
        starts = options[layout] = [5, 1]
    elif layout == "block_table":
        rows, options[layout], given = [2, 0], [[6, 7, 8], [0, 1, 2]], caches.view(2, 9, 4, 2, 16)
    options = {name: torch.tensor(value, dtype=torch.int32, device=device) for name, value in options.items()}
    frequencies = torch.rand(4, device=device)
    angles = torch.arange(12, device=device)[:, None] * frequencies

    out, lse = hrx.flash_attn_with_kvcache(
        q,
        *given,
        k,
        v,
        angles.cos(),
        angles.sin(),
        torch.tensor(lengths, dtype=torch.int32, device=device),
        causal=causal,
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
        **options,
    )

    rotation = {"inv_freq": frequencies, "rotary_dim": 8, "interleaved": interleaved}
    for index, (length, row, start) in enumerate(zip(lengths, rows, starts, strict=True)):
        positions = [length, length + 1, length + 2]
        expected[:, row, positions] = torch.stack([hrx.rope(k[index], positions, **rotation), v[index]])
        turned = hrx.rope(q[index], positions if causal else [length] * 3, **rotation)
        assert_sequence(out[index], lse[index], turned, *expected[:, row, start : length + 3], causal=causal)
    torch.testing.assert_close(caches, expected)


def test_kvcache_lengths_may_be_one_number_or_absent(device):
    q, k, v = half(device, 2, 1, 2, 16), *half(device, 2, 2, 12, 2, 16)
    assert torch.equal(hrx.flash_attn_with_kvcache(q, k, v), hrx.attention(q, k, v))
    assert torch.equal(
        hrx.flash_attn_with_kvcache(q, k, v, cache_seqlens=7), hrx.attention(q, k[:, :7], v[:, :7])
    )


def test_a_full_sequence_never_spills_into_its_neighbour(device):
    q, k, v = half(device, 3, 2, 1, 2, 16)
    caches = torch.zeros(2, 2, 4, 2, 16, dtype=torch.float16, device=device)
    lengths = torch.tensor([4, 2], device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match="slots"):
            hrx.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths)
        assert not caches.any()
    else:
        hrx.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths)
        assert caches.any(dim=(0, 3, 4)).nonzero().tolist() == [[1, 2]]


def test_two_sequences_may_write_one_row(device):
    q, k, v = half(device, 3, 2, 1, 2, 16)
    caches, rows = half(device, 2, 1, 4, 2, 16), torch.zeros(2, dtype=torch.int32, device=device)
    hrx.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=2, cache_batch_idx=rows)
    assert (caches[0, 0, 2] == k[:, 0]).any(dim=0).all()


@pytest.mark.parametrize("appends", [False, True])
def test_out_receives_the_result(device, appends):
    q, k, v = half(device, 3, 2, 3, 2, 16)
    outs, expected = half(device, 2, *q.shape).unbind(), hrx.attention(q, k, v)
    cached = (torch.zeros_like(k), torch.zeros_like(v), k, v) if appends else (k, v)
    assert hrx.flash_attn_func(q, k, v, out=outs[0]) is outs[0]
    assert hrx.flash_attn_with_kvcache(q, *cached, cache_seqlens=0 if appends else 3, out=outs[1]) is outs[1]
    assert all(torch.equal(out, expected) for out in outs)


def test_a_users_attention_kernel_follows_the_append():
    (q, k, v), caches, seen = half("cpu", 3, 1, 1, 2, 16), torch.zeros(2, 1, 4, 2, 16).half(), []
    remove = hrx.register_kernel(
        hrx.attention,
        lambda *_, **__: seen.append(caches[0, :, :1].clone()),
        lambda call, launch: launch((1,), (1,), [call.out]),
        name="looks_at_the_cache",
    )
    try:
        hrx.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0)
    finally:
        remove()
    torch.testing.assert_close(seen, [k], rtol=0, atol=0)


def test_kvcache_compiles_whole(device):
    inputs = [half(device, 2, 1, 4, 16), *half(device, 2, 2, 12, 2, 16), *half(device, 2, 2, 1, 2, 16)]
    inputs, twins = ([x.clone() for x in inputs] for _ in range(2))
    compiled = torch.compile(hrx.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    ours, eager = compiled(*inputs, cache_seqlens=5), hrx.flash_attn_with_kvcache(*twins, cache_seqlens=5)
    torch.testing.assert_close((ours, inputs), (eager, twins), rtol=0, atol=0)


def test_one_compiled_step_serves_every_length(device):
    torch.compiler.reset()
    compiled = torch.compile(hrx.flash_attn_with_kvcache, fullgraph=True, dynamic=True, backend="aot_eager")
    for turn, (batch, capacity) in enumerate([(5, 12), (6, 15)]):
        q, k, v = half(device, 3, batch, 1, 2, 16)
        caches, twins = ([x.clone() for x in pair] for pair in [half(device, 2, batch, capacity, 2, 16)] * 2)
        options = {"cache_seqlens": capacity - 5, "window_size": (capacity - 8, -1), "softcap": 1.5}
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            ours = compiled(q, *caches, k, v, **options)
        eager = hrx.flash_attn_with_kvcache(q, *twins, k, v, **options)
        torch.testing.assert_close((ours, caches), (eager, twins), rtol=0, atol=0)


def test_a_recorded_step_follows_its_lengths(device):
    (q, k, v), caches = half(device, 3, 2, 1, 2, 16), half(device, 2, 2, 12, 2, 16)
    twins, lengths = caches.clone(), torch.tensor([3, 7], device=device)
    with hrx.Graph() as graph:
        out = hrx.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths)
    plan = graph.compile(outputs=[out])
    for _ in range(2):
        plan.run()
        assert torch.equal(out, hrx.flash_attn_with_kvcache(q, *twins, k, v, cache_seqlens=lengths))
        assert torch.equal(caches, twins)
        lengths += 1


def test_refusals():
    x, lengths, angles = half("cpu", 2, 3, 2, 16), torch.tensor([0, 0]), torch.ones(3, 4)
    offsets, appending = torch.tensor([0, 3]), {"k": x, "v": x, "cache_seqlens": 0}
    with pytest.raises(hrx.UnsupportedError, match="dropout_p"):
        hrx.flash_attn_func(x, x, x, 0.1)
    with pytest.raises(hrx.UnsupportedError, match="dropout_p"):
        hrx.flash_attn_varlen_func(x[0], x[0], x[0], offsets, offsets, 3, 3, 0.1)
    with pytest.raises(TypeError, match="window_size"):
        hrx.flash_attn_func(x, x, x, window_size=torch.ones(3))
    with pytest.raises(ValueError, match=r"kv has shape \(2, 3, 2, 16\); \[..., 2, heads"):
        hrx.flash_attn_kvpacked_func(x, x)
    for options, message in [
        ({"k": x, "cache_seqlens": 0}, "wanted together"),
        ({"k": x, "v": x, "cache_seqlens": 0, "rotary_cos": angles}, "wanted together"),
        ({"rotary_cos": angles, "rotary_sin": angles}, "need k and v"),
        ({"k": x, "v": x}, "cache_seqlens, which is None"),
        ({"cache_batch_idx": lengths, "block_table": lengths[:, None]}, "one is wanted"),
        ({"cache_batch_idx": lengths[:1]}, r"cache_batch_idx has shape \(1,\)"),
        ({"k": x[:1], "v": x[:1], "cache_seqlens": 0}, r"k has shape \(1, 3, 2, 16\)"),
        ({**appending, "rotary_cos": angles, "rotary_sin": angles[:2]}, "rotary_sin has shape"),
        ({**appending, "rotary_cos": torch.ones(3, 9), "rotary_sin": torch.ones(3, 9)}, "9 pairs"),
        ({"cache_seqlens": lengths[:1]}, r"cache_seqlens has shape \(1,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            hrx.flash_attn_with_kvcache(x, x.clone(), x.clone(), **options)
