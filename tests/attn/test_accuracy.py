"""Results against the float64 reference."""

import ml_dtypes
import numpy as np
import pytest
from support import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    Backend,
    assert_accurate,
    assert_same_bits,
    bits,
    each_16_bit_type,
    each_type,
    needs_gpu,
    normal,
    random_qkv,
)

import hrx_runtime as hrx
from hrx_runtime.attn.reference import NMSE_BOUNDS, attention_reference, nmse

each_kernel = pytest.mark.parametrize("q_len", [3, 70], ids=["decode", "prefill"])


@each_type
@pytest.mark.parametrize(("q_len", "kv_len"), [(3, 300), (1, 1000), (15, 129), (16, 129), (150, 150)])
@pytest.mark.parametrize("causal", [False, True])
def test_grouped_heads(backend, rng, dtype, q_len, kv_len, causal):
    assert_accurate(backend, *random_qkv(rng, q_len, kv_len, dtype=dtype), scale=0.125, causal=causal)


@each_type
@each_kernel
def test_fully_masked_row_is_positive_zero(backend, rng, dtype, q_len):
    mask = rng.random((q_len, 300)) < 0.7
    mask[1] = False
    out, lse = assert_accurate(backend, *random_qkv(rng, q_len, 300, dtype=dtype), scale=0.125, mask=mask)
    assert not bits(out[:, 1]).any()
    assert (lse[:, 1] == -np.inf).all()


@each_16_bit_type
@each_kernel
@pytest.mark.parametrize(
    ("d", "dv", "kernel"),
    [
        (8, 8, "d32 d64"),
        (64, 64, "d64"),
        (72, 72, "d80 d128"),
        (96, 96, "d96 d128"),
        (128, 128, "d128"),
        (64, 128, "d128"),
        (192, 128, "d192 d256"),
        (256, 256, "d256"),
        (1, 1, "general"),
        (100, 37, "general"),
        (576, 512, "wide"),
        (640, 640, "wide_d1024"),
        (1024, 1024, "wide_d1024"),
        (5, 576, "general"),
        (1021, 1023, "general"),
    ],
)
def test_head_sizes(backend, rng, dtype, q_len, d, dv, kernel):
    q, k, v = random_qkv(rng, q_len, 200, heads=(4, 2), d=d, dv=dv, dtype=dtype)
    launched = backend.explain(hrx.attention, q, k, v).kernels[0]
    assert any(part in launched for part in kernel.split())  # only the shared prefill has the finer sizes
    assert_accurate(backend, q, k, v, causal=True)


@each_kernel
@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (9, 3), (7, 1), (12, 2), (40, 1)], ids=str)
def test_head_ratios(backend, rng, q_len, heads):
    q, k, v = random_qkv(rng, q_len, 170, heads=heads, batch=2)
    assert_accurate(backend, q, k, v, causal=True, sinks=rng.standard_normal(heads[0]))


FEATURES = {
    "window": lambda rng, shape: {"window_size": (37, 5)},
    "causal window": lambda rng, shape: {"window_size": (130, -1), "causal": True},
    "own key only": lambda rng, shape: {"window_size": (0, 0)},
    "huge window": lambda rng, shape: {"window_size": (2**40, 2**31)},
    "softcap": lambda rng, shape: {"softcap": 1.5},
    "huge softcap": lambda rng, shape: {"softcap": 1e6},
    "alibi": lambda rng, shape: {"alibi_slopes": 2.0 ** -np.arange(1, 5)},
    "alibi by sequence": lambda rng, shape: {"alibi_slopes": rng.random(shape[:2]) / 4},
    "alibi in one row": lambda rng, shape: {"alibi_slopes": rng.random((1, shape[1])) / 4},
    "negative scale": lambda rng, shape: {"scale": -0.2, "causal": True},
    "large and small scores": lambda rng, shape: {"scale": 1.0},
    "zero scale": lambda rng, shape: {"scale": 0.0, "causal": True},
    "kv_lens": lambda rng, shape: {"kv_lens": np.array([0, 211]), "causal": True},
    "sinks": lambda rng, shape: {"sinks": np.array([-np.inf, 0, 5, 9], np.float32)},
    "boolean mask": lambda rng, shape: {"mask": rng.random(shape) < 0.5},
    "sparse mask": lambda rng, shape: {"mask": rng.random(shape[-1]) < 0.02},
    "row mask": lambda rng, shape: {"mask": rng.random((shape[2], 1)) < 0.5},
    "scalar mask": lambda rng, shape: {"mask": np.array(-3.0)},
    **{
        f"{np.dtype(dtype)} mask": lambda rng, shape, dtype=dtype: {
            "mask": np.where(rng.random(shape[1:]) < 0.3, -np.inf, rng.standard_normal(shape[1:])).astype(
                dtype
            )
        }
        for dtype in (FLOAT16, BFLOAT16, FLOAT32, np.float64)
    },
}


@each_kernel
@pytest.mark.parametrize(
    ("dtype", "d"), [(FLOAT16, 64), (BFLOAT16, 128), (FLOAT16, 256), (FLOAT32, 64)], ids=str
)
@pytest.mark.parametrize("feature", FEATURES)
def test_features(backend, rng, q_len, dtype, d, feature):
    q, k, v = random_qkv(rng, q_len, 300, heads=(4, 2), d=d, batch=2, dtype=dtype)
    assert_accurate(backend, q, k, v, **FEATURES[feature](rng, (2, 4, q_len, 300)))


@pytest.mark.parametrize("q_len", [2, 20])
def test_mask_longer_than_one_scan(backend, rng, q_len):
    mask = rng.random((q_len, 70000 if q_len == 2 else 3000)) < 0.5
    mask[:, 900:2100] = False
    assert_accurate(backend, *random_qkv(rng, q_len, mask.shape[1], heads=(2, 1)), mask=mask, causal=True)


@each_16_bit_type
@each_kernel
@pytest.mark.parametrize("d", [64, 96, 256])
@pytest.mark.parametrize("size", [1.0, 1e12, 1e-12])
def test_float32_query_over_16_bit_cache(backend, rng, dtype, q_len, d, size):
    _, k, v = random_qkv(rng, q_len, 200, d=d, dtype=dtype)
    q = normal(rng, (1, q_len, 8, d), FLOAT32) * np.float32(size)
    assert "general" not in backend.explain(hrx.attention, q, k, v).kernels[0]
    assert_accurate(backend, q, k, v, scale=d**-0.5 / size, causal=True)


@pytest.mark.parametrize(
    "types", [(FLOAT16, FLOAT32, FLOAT32), (BFLOAT16, FLOAT16, FLOAT16), (FLOAT32, FLOAT16, BFLOAT16)]
)
def test_mixed_types(backend, rng, types):
    assert_accurate(
        backend, *(x.astype(dtype) for x, dtype in zip(random_qkv(rng, 5, 200), types, strict=True))
    )


@each_type
@each_kernel
def test_values_at_the_limit_of_the_type(backend, rng, dtype, q_len):
    q, k, v = random_qkv(rng, q_len, 600, heads=(2, 1), dtype=dtype)
    limit = float(ml_dtypes.finfo(dtype).max) / (2 if dtype == FLOAT32 else 1)
    v[:] = limit
    v[..., ::2] = -limit
    out = backend.attention(q * dtype.type(4), k, v).astype(np.float64)
    expected = np.broadcast_to(v[:, :1].astype(np.float64), out.shape)
    np.testing.assert_allclose(out, expected, rtol=max(float(ml_dtypes.finfo(dtype).eps), 1e-5))


@each_kernel
def test_huge_scores_select_one_key(backend, rng, q_len):
    q, k, v = random_qkv(rng, q_len, 300, heads=(2, 1))
    q, k = (np.clip(x, -3, 3) * np.float16(20000) for x in (q, k))
    assert_same_bits(backend.attention(q, k, v), attention_reference(q, k, v)[0].astype(FLOAT16))


@each_kernel
def test_many_faint_keys_beside_a_dominant_one(backend, q_len):
    """Each faint weight is 1e-8, under the smallest float16, and yet together they make the result."""
    q, k, v = np.zeros((1, q_len, 1, 64), FLOAT16), *np.zeros((2, 1, 2000, 1, 64), FLOAT16)
    q[..., 0], k[0, 0, 0, 0], v[0, 1:] = 1, 18.5, 60000
    out = backend.attention(q, k, v, scale=1.0)
    assert nmse(out, attention_reference(q, k, v, scale=1.0)[0]) < NMSE_BOUNDS["float16"]


@each_type
@each_kernel
def test_a_row_that_sees_nothing_beside_rows_that_see_nan(backend, rng, dtype, q_len):
    q, k, v = random_qkv(rng, q_len, 300, dtype=dtype)
    out = backend.attention(q, k, np.full_like(v, np.nan), mask=np.arange(q_len)[:, None] > 0)
    assert not bits(out[:, 0]).any()


@each_type
@each_kernel
def test_visible_nan_is_not_swallowed(backend, rng, dtype, q_len):
    q, k, v = random_qkv(rng, q_len, 300, heads=(2, 2), dtype=dtype)
    k[0, 200, 0, 3] = v[0, 100, 1, 5] = np.nan
    out = backend.attention(q, k, v).astype(np.float32)
    assert np.isnan(out[:, :, 0]).all()
    assert np.isnan(out[:, :, 1, 5]).all()
    assert np.isfinite(out[:, :, 1, 6:]).all()


@each_16_bit_type
@pytest.mark.parametrize("d", [64, 128, 256])
def test_prefill_agrees_with_decode(backend, rng, dtype, d):
    q, k, v = random_qkv(rng, 40, 400, d=d, dtype=dtype)
    options = {"causal": True, "sinks": rng.standard_normal(8), "window_size": (300, 0)}
    prefill = backend.attention(q, k, v, **options)
    steps = [backend.attention(q[:, i : i + 4], k, v, kv_lens=[364 + i], **options) for i in range(0, 40, 4)]
    assert nmse(np.concatenate(steps, axis=1), prefill) < NMSE_BOUNDS[dtype.name]


@needs_gpu
@each_16_bit_type
@pytest.mark.parametrize(
    ("q_len", "kv_len", "d"), [(1500, 1500, 64), (1100, 2100, 128), (700, 700, 256), (1, 33000, 128)]
)
def test_long_sequences(rng, dtype, q_len, kv_len, d):
    assert_accurate(
        Backend(on_gpu=True), *random_qkv(rng, q_len, kv_len, (4, 2), d, dtype=dtype), causal=True
    )
