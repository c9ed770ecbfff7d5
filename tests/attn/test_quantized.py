"""Caches of ggml blocks and fp8, and the Q8 copy of the result."""

import re

import numpy as np
import pytest
from cache_layouts import QUANTIZED, paged, poison, random_cache
from support import (
    BFLOAT16,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    assert_same_bits,
    each_16_bit_type,
    each_type,
    normal,
    random_qkv,
)

import hrx_runtime as hrx
from hrx_runtime.attn.reference import NMSE_BOUNDS, attention_reference, nmse

each_format = pytest.mark.parametrize("storage", QUANTIZED)
each_kernel = pytest.mark.parametrize("q_len", [2, 40], ids=["decode", "prefill"])


@each_type
@each_format
@each_kernel
@pytest.mark.parametrize("d", [32, 64, 128, 256, 320, 512])
def test_accuracy(backend, rng, dtype, storage, q_len, d):
    q = normal(rng, (1, q_len, 4, d), dtype)
    (k, k_values), (v, v_values) = (random_cache(rng, (1, 200, 2, d), storage) for _ in "kv")
    options = {"causal": True, "sinks": normal(rng, 4), "k_scale": 0.7, "v_scale": -1.3}
    plan = backend.explain(hrx.attention, q, k, v, **options)
    assert re.search("quantized|q8", plan.kernels[0])
    assert not plan.densified
    out = backend.attention(q, k, v, **options)
    assert nmse(out, attention_reference(q, k_values, v_values, **options)[0]) < NMSE_BOUNDS[dtype.name]


@each_16_bit_type
@each_format
@pytest.mark.parametrize(("d", "q_len"), [(64, 3), (96, 9), (128, 5), (192, 3), (256, 4)])
def test_drafts(backend, rng, monkeypatch, dtype, storage, d, q_len):
    monkeypatch.setenv("HRX_DISABLE", "*hopper*")
    q = normal(rng, (1, q_len, 7, d), dtype)
    (k, k_values), (v, v_values) = (random_cache(rng, (1, 200, 1, d), storage) for _ in "kv")
    for more in ({"sinks": normal(rng, 7)}, {"mask": rng.random((7, q_len, 200)) < 0.3, "softcap": 2}):
        options = {"causal": True, **more}
        assert "drafts" in backend.explain(hrx.attention, q, k, v, **options).kernels[0]
        expected = attention_reference(q, k_values, v_values, **options)[0]
        assert nmse(backend.attention(q, k, v, **options), expected) < NMSE_BOUNDS[dtype.name]


@each_format
@pytest.mark.parametrize(("d", "q_len"), [(64, 1), (128, 1), (128, 5), (256, 1), (512, 1)])
@pytest.mark.parametrize("page_size", [5, 16, 48])
def test_pages_give_the_dense_bits(backend, rng, storage, d, q_len, page_size):
    """A wave's keys lie in one page only if pages, and the window, start at multiples of 16."""
    q = normal(rng, (1, q_len, 4, d), FLOAT32)
    k, v = (random_cache(rng, (1, 300, 1, d), storage)[0] for _ in "kv")
    *pools, table = paged(rng, (k, v), [300], page_size)
    for left in (-1, 300 - q_len - 32, 100):
        options = {"causal": True, "window_size": (left, -1)}
        expected = backend.attention(q, k, v, **options)
        assert_same_bits(backend.attention(q, *pools, **table, **options), expected)


@pytest.mark.parametrize("storage", ["q8_0", "q4_0"])
def test_blocks_become_bfloat16_without_bias(backend, rng, monkeypatch, storage):
    """RDNA's decode truncates them. With one key each, the result is that key's row."""
    monkeypatch.setenv("HRX_DISABLE", "*hopper*")
    v, values = random_cache(rng, (100, 1, 1, 128), storage)
    out = backend.attention(np.zeros(values.shape, BFLOAT16), v, v).astype(FLOAT32)
    exact = values.astype(BFLOAT16) == values
    np.testing.assert_array_equal(out[exact], values[exact])
    last_places = ((out - values) * np.sign(values) / 2.0 ** (np.frexp(values)[1] - 8))[~exact]
    assert np.abs(last_places).max() < 0.7
    assert abs(last_places.mean()) < 0.05


@each_kernel
@pytest.mark.parametrize(
    "storages", [("q8_0", "q4_0"), ("q8_0", FLOAT16), (FLOAT16, "fp8"), ("q4_0", FLOAT32)], ids=str
)
@pytest.mark.parametrize("sizes", [(64, 64), (128, 96), (160, 256)], ids=str)
def test_k_and_v_in_different_formats(backend, rng, q_len, storages, sizes):
    q = normal(rng, (1, q_len, 4, sizes[0]))
    (k, k_values), (v, v_values) = (
        random_cache(rng, (1, 150, 2, d), s) for d, s in zip(sizes, storages, strict=True)
    )
    assert (
        nmse(backend.attention(q, k, v), attention_reference(q, k_values, v_values)[0])
        < NMSE_BOUNDS["float16"]
    )


@pytest.mark.parametrize("storage", ["q8_0", "q4_0"])
@pytest.mark.parametrize("d", [64, 320], ids=["matrix units", "general"])
def test_blocks_are_read_as_gguf_reads_them(rng, storage, d):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[storage.upper()]
    v = gguf.quantize(normal(rng, (50, 1, 1, d), FLOAT32), kind)
    out = hrx.attention(np.zeros((50, 1, 1, d), FLOAT16), v, v)  # one key each, so the result is that row
    np.testing.assert_array_equal(out, gguf.dequantize(v, kind).astype(FLOAT16))


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("d", [32, 8, 4], ids=["whole blocks", "odd rows", "general"])
@pytest.mark.parametrize("nan_channels", [[], [0], [3]], ids=str)
def test_every_fp8_value(backend, dtype, d, nan_channels):
    v = np.arange(256, dtype=np.uint8).repeat(d).view(FLOAT8).reshape(256, 1, 1, d)
    v[..., nan_channels] = np.nan
    out = backend.attention(np.zeros(v.shape, dtype), np.zeros_like(v), v)
    np.testing.assert_allclose(out.astype(FLOAT32), v.astype(FLOAT32), rtol=1e-6)


def test_8_bit_scales(backend):
    q, k, v = np.zeros((1, 1, 1, 64), FLOAT16), *np.zeros((2, 1, 2, 1, 64), FLOAT8)
    q[..., 0], k[0, 1, 0, 0], v[0, 1] = 1, 4, 4
    out = backend.attention(q, k, v, scale=1, k_scale=0.25, v_scale=0.5)
    np.testing.assert_allclose(out, 1.4621, rtol=5e-4)


@each_format
@each_kernel
@pytest.mark.parametrize("d", [64, 512])
def test_hidden_rows_are_inert(backend, rng, storage, q_len, d):
    q = normal(rng, (1, q_len, 2, d), FLOAT32)
    k, v = (random_cache(rng, (1, 200, 1, d), storage)[0] for _ in "kv")
    options = {"mask": rng.random(200) < 0.7, "kv_lens": [171]}
    expected = backend.attention(q, k, v, **options)
    hidden = ~options["mask"] | (np.arange(200) >= 171)
    k[:, hidden] = v[:, hidden] = poison(k[:, hidden].shape, k.dtype)
    assert_same_bits(backend.attention(q, k, v, **options), expected)


@each_kernel
@pytest.mark.parametrize("scale", [516, -516])
def test_a_later_block_past_the_float16_limit_leaves_earlier_rows_alone(backend, rng, q_len, scale):
    q = normal(rng, (1, q_len, 2, 32), FLOAT32)
    k, v = (random_cache(rng, (1, 50, 1, 32), "q8_0")[0] for _ in "kv")
    expected = backend.attention(q, k, v, causal=True)
    v[0, -1, 0, :2], v[0, -1, 0, 2:] = np.float16([scale]).view(np.uint8), 127
    out = backend.attention(q, k, v, causal=True)
    assert_same_bits(out[:, :-1], expected[:, :-1])
    assert np.isfinite(out).all()


@each_format
@pytest.mark.parametrize(("padding", "densified"), [(2, False), (1, True)])
def test_views_of_a_quantized_cache(backend, rng, storage, padding, densified):
    q = normal(rng, (1, 2, 2, 64))
    k = random_cache(rng, (1, 90, 2, 64), storage)[0]
    view = poison((1, 90, 2, k.shape[-1] + padding), k.dtype)[..., padding:]
    view[...] = k
    assert bool(backend.explain(hrx.attention, q, view, k).densified) == densified
    assert_same_bits(backend.attention(q, view, view), backend.attention(q, k, k))


@each_format
@pytest.mark.parametrize(("d", "q_len"), [(32, 1), (128, 1), (128, 5), (160, 1), (480, 1)])
def test_an_array_may_end_at_any_even_address(backend, rng, monkeypatch, storage, d, q_len):
    """On NVIDIA, rows' last bytes come another way unless that address is a multiple of 16."""
    monkeypatch.setenv("HRX_DISABLE", "*hopper*")
    q, k = normal(rng, (1, q_len, 4, d)), random_cache(rng, (1, 144, 1, d), storage)[0]
    expected = backend.attention(q, k, k)
    for before in range(2, 16, 2):
        moved = poison((before + k.size,), k.dtype)[before:].reshape(k.shape)
        moved[...] = k
        assert_same_bits(backend.attention(q, moved, k), expected)
        assert_same_bits(backend.attention(q, k, moved), expected)


def q8_1_blocks(values):
    blocks = values.astype(FLOAT32).reshape(*values.shape[:-1], -1, 32)
    scale = np.abs(blocks).max(-1, keepdims=True) / np.float32(127)
    steps = (blocks * np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)).astype(np.float64)
    levels = np.trunc(steps + np.copysign(0.5, steps))
    header = np.concatenate([scale, levels.sum(-1, keepdims=True).astype(FLOAT32) * scale], -1).astype(
        FLOAT16
    )
    return np.concatenate([header.view(np.uint8), levels.astype(np.int8).view(np.uint8)], -1).reshape(
        *values.shape[:-1], -1
    )


@pytest.mark.parametrize(
    ("dtype", "d"), [(FLOAT16, 64), (BFLOAT16, 160), (FLOAT32, 96), (FLOAT16, 512)], ids=str
)
@pytest.mark.parametrize(
    ("q_len", "kv_len"), [(1, 50), (3, 600), (37, 50)], ids=["decode", "merge", "prefill"]
)
@pytest.mark.parametrize("step", [1, 3], ids=["packed", "strided"])
def test_gate_and_q8_copy_see_the_sink(backend, rng, dtype, d, q_len, kv_len, step):
    q, k, v = random_qkv(rng, q_len, kv_len, heads=(3, 1), d=d, batch=2, dtype=dtype)
    options = {"sinks": [6, 3, 5], "gate": normal(rng, q.shape, FLOAT32) * 3, "kv_lens": [kv_len, 0]}
    out_q8 = np.full((*q.shape[:3], d // 32 * 36 * step), 0xAA, np.uint8)[..., ::step]
    out = backend.attention(q, k, v, out_q8=out_q8, **options)
    assert nmse(out, attention_reference(q, k, v, **options)[0]) < NMSE_BOUNDS[dtype.name]
    np.testing.assert_array_equal(out_q8, q8_1_blocks(out))


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (
            {"k": np.ones((1, 3, 1, 64), np.uint8)},
            ValueError,
            r"k has uint8 rows of 64 bytes; 34 \(q8_0\) or 18",
        ),
        ({"k": np.ones((1, 3, 1, 34), np.uint8)}, ValueError, "k has uint8 rows of 34 bytes.* of d=64"),
        ({"v": np.ones((1, 3, 1, 35), np.uint8)}, ValueError, "v has uint8 rows of 35 bytes"),
        ({"v": np.ones((1, 3, 1, 40), FLOAT16), "gate": None}, ValueError, "dv is 40; q8_1 blocks need"),
        ({"out_q8": np.ones((1, 1, 1, 34), np.uint8)}, ValueError, "out_q8 has shape .*row_bytes=36"),
        ({"out_q8": np.broadcast_to(np.uint8(1), (1, 1, 1, 36))}, ValueError, "out_q8 is read-only"),
        ({"gate": np.ones((1, 1, 1, 1), FLOAT16)}, ValueError, "gate has shape .*dv=32"),
        ({"k_scale": np.inf}, ValueError, "k_scale is inf"),
        ({"v_scale": None}, TypeError, "v_scale is None"),
    ],
)
def test_refusals(bad, error, message):
    call = {
        "q": np.ones((1, 1, 1, 64), FLOAT16),
        "k": np.ones((1, 3, 1, 68), np.uint8),
        "v": np.ones((1, 3, 1, 18), np.uint8),
        "gate": np.ones((1, 1, 1, 32), FLOAT16),
        "out_q8": np.ones((1, 1, 1, 36), np.uint8),
    }
    assert hrx.attention(**call).shape == (1, 1, 1, 32)
    with pytest.raises(error, match=message):
        hrx.attention(**call | bad)


def test_the_q8_copy_may_not_overlap_the_result(rng):
    q, k, v = random_qkv(rng, 1, 5, heads=(1, 1))
    buffer = np.zeros((1, 1, 1, 200), np.uint8)
    hrx.attention(q, k, v, out=buffer[..., :128].view(FLOAT16), out_q8=buffer[..., 128:])
    with pytest.raises(hrx.AliasError, match="out_q8"):
        hrx.attention(q, k, v, out=buffer[..., :128].view(FLOAT16), out_q8=buffer[..., 127:-1])
