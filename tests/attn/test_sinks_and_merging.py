"""Fused sinks, sink_rescale and merge_attention."""

import tracemalloc

import numpy as np
import pytest
from support import FLOAT16, FLOAT32, assert_same_bits, bits, each_type, normal, random_qkv

import hrx_runtime as hrx
from hrx_runtime.attn.reference import NMSE_BOUNDS, attention_reference, nmse


@pytest.mark.parametrize("blocks", range(1, 41))
def test_a_sink_counts_once(backend, blocks):
    keys = 128 * blocks
    for q_len, dtype in [(1, FLOAT16), (16, FLOAT16), (1, FLOAT32)]:
        q, k = np.zeros((1, q_len, 1, 64), dtype), np.ones((1, keys, 1, 64), dtype)
        out, lse = backend.attention(q, k, k, sinks=[np.log(keys)], return_lse=True)
        np.testing.assert_allclose(out, 0.5, rtol=1e-5)
        np.testing.assert_allclose(lse, np.log(2 * keys), rtol=1e-6)


@each_type
@pytest.mark.parametrize(("q_len", "kv_len"), [(3, 300), (1, 1000), (40, 90)])
@pytest.mark.parametrize("form", ["lse", "recomputed"])
def test_fused_sinks_equal_a_rescale(backend, rng, dtype, q_len, kv_len, form):
    q, k, v = random_qkv(rng, q_len, kv_len, batch=2, dtype=dtype)
    mask = rng.random((2, 1, q_len, kv_len)) < 0.8
    mask[1, 0, 0] = False
    sinks = rng.standard_normal(8) * 2 + 5
    sinks[0] = -np.inf
    scores = {"mask": mask, "scale": 0.125}
    fused = backend.attention(q, k, v, sinks=sinks, **scores)
    out, lse = backend.attention(q, k, v, return_lse=True, **scores)
    sink_free = out.copy()

    source = {"lse": lse} if form == "lse" else {"q": q, "k": k, **scores}
    assert backend.run(hrx.sink_rescale, out, sinks, **source) is out
    assert nmse(out, fused) < NMSE_BOUNDS[dtype.name] < nmse(sink_free, fused)
    assert nmse(out, attention_reference(q, k, v, sinks=sinks, **scores)[0]) < NMSE_BOUNDS[dtype.name]
    assert_same_bits(out[:, :, 0], sink_free[:, :, 0])
    assert not bits(out[1, 0]).any()


@pytest.mark.parametrize("view", [np.s_[..., :37], np.s_[::-1, :, 1::2]], ids=["sliced", "strided"])
def test_rescale_of_a_packed_view(backend, rng, view):
    buffer = normal(rng, (11, 3, 50), FLOAT32)
    lse, sinks = normal(rng, (11, 3), FLOAT32), [0.0, 1.0, -2.0]
    expected = buffer.copy()
    expected[view] /= 1 + np.exp(sinks - lse)[..., None]
    backend.run(hrx.sink_rescale, buffer[view], sinks, lse=lse)
    np.testing.assert_allclose(buffer, expected, rtol=1e-5)


def test_rescale_clears_a_row_that_saw_nothing(backend):
    out = np.full((1, 1, 2, 8), np.nan, FLOAT16)
    backend.run(hrx.sink_rescale, out, [0.0, -np.inf], lse=np.full((1, 1, 2), -np.inf, FLOAT32))
    assert not bits(out).any()


@each_type
@pytest.mark.parametrize("parts", [1, 2, 8, 9, 23])
@pytest.mark.parametrize("stacked", [False, True], ids=["list", "stack"])
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_merge_equals_attention_over_all_keys(backend, rng, dtype, parts, stacked, packed):
    q, k, v = random_qkv(rng, 3, 120, heads=(4, 2), dv=20, dtype=dtype)
    sinks = rng.standard_normal(4) + 4
    splits = np.array_split(np.arange(120), parts)
    outs, lses = zip(
        *(backend.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in splits), strict=True
    )
    sequence = 0 if packed else slice(None)
    gather = np.stack if stacked else list
    out, lse = backend.run(
        hrx.merge_attention,
        gather([x[sequence] for x in outs]),
        gather([x[sequence] for x in lses]),
        sinks=sinks,
    )
    expected, expected_lse = attention_reference(q, k, v, sinks=sinks)
    assert (out.dtype, out.shape) == (dtype, expected[sequence].shape)
    assert nmse(out, expected[sequence]) < NMSE_BOUNDS[dtype.name]
    np.testing.assert_allclose(lse, expected_lse[sequence], rtol=1e-5)


@pytest.mark.parametrize("parts", [8, 9, 15, 16, 23, 60])
def test_many_parts_merge_as_their_stack_does_in_two_parts_of_workspace(backend, rng, parts):
    outs, lses = normal(rng, (parts, 2, 2, 16), FLOAT32), normal(rng, (parts, 2, 2), FLOAT32)
    merged = backend.run(hrx.merge_attention, list(outs), list(lses))
    for actual, stacked in zip(merged, backend.run(hrx.merge_attention, outs, lses), strict=True):
        np.testing.assert_allclose(actual, stacked, atol=2e-6)
    plan = backend.explain(hrx.merge_attention, list(outs), list(lses))
    assert plan.workspace_bytes <= 2 * (outs[0].nbytes + lses[0].nbytes)


def test_merging_ever_other_numbers_of_parts_keeps_memory_flat():
    out, lse = np.ones((1, 1, 8), FLOAT32), np.zeros((1, 1), FLOAT32)

    def held_after(counts):
        for count in counts:
            hrx.merge_attention([out] * count, [lse] * count)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        after_the_largest, after_all = held_after(range(80, 60, -1)), held_after(range(60, 20, -1))
    finally:
        tracemalloc.stop()
    assert after_all < after_the_largest


def test_merge_ignores_what_an_empty_part_holds(backend, rng):
    outs, lses = normal(rng, (2, 1, 2, 3, 16)), normal(rng, (2, 1, 2, 3), FLOAT32)
    outs[0], lses[0], lses[1, 0, 1] = np.nan, -np.inf, -np.inf
    out, lse = backend.run(hrx.merge_attention, outs, lses)
    outs[1, 0, 1] = 0
    assert_same_bits((out, lse), (outs[1], lses[1]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda out, lse: hrx.sink_rescale(out, [0, 0]), ValueError, "either lse, or q and k"),
        (
            lambda out, lse: hrx.sink_rescale(out, [0, 0], lse=lse, scale=1),
            ValueError,
            "one of the two forms",
        ),
        (lambda out, lse: hrx.sink_rescale(out, None, lse=lse), TypeError, "sinks is None"),
        (lambda out, lse: hrx.sink_rescale(out, [0], lse=lse), ValueError, r"sinks .*q_heads=2"),
        (lambda out, lse: hrx.sink_rescale(out, [0, 0], lse=lse[:, 1:]), ValueError, r"lse .*q_len=3"),
        (
            lambda out, lse: hrx.sink_rescale(out[0, 0], [0, 0], lse=lse),
            ValueError,
            r"out has shape \(2, 8\)",
        ),
        (lambda out, lse: hrx.sink_rescale(out, [0, 0], lse=out[..., 0]), hrx.AliasError, "with lse"),
        (lambda out, lse: hrx.sink_rescale(out, [0, 0], q=out, k=out.copy()), hrx.AliasError, "with q"),
        (lambda out, lse: hrx.merge_attention([], []), ValueError, "outs has 0 parts"),
        (lambda out, lse: hrx.merge_attention([out, out], [lse]), ValueError, "outs has 2 parts"),
        (lambda out, lse: hrx.merge_attention([out], 3), TypeError, "lses is a int"),
        (
            lambda out, lse: hrx.merge_attention([out, out[:, 1:]], [lse, lse]),
            ValueError,
            r"outs\[1\] has shape",
        ),
        (
            lambda out, lse: hrx.merge_attention([out, np.float16(out)], [lse, lse]),
            TypeError,
            r"outs\[1\] has dtype",
        ),
    ],
)
def test_refusals(call, error, message):
    out, lse = np.ones((1, 3, 2, 8), FLOAT32), np.zeros((1, 3, 2), FLOAT32)
    with pytest.raises(error, match=message):
        call(out, lse)
    assert (out == 1).all()
