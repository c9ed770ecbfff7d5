"""Every float option, at the ends of its range, against the float64 references."""

import numpy as np
import pytest
from delta_support import assert_accurate, each_path, random_inputs
from support import BFLOAT16, FLOAT16, FLOAT32, each_type, normal, random_qkv

import hrx_runtime as hrx
from hrx_runtime.attn.reference import NMSE_BOUNDS, attention_reference, nmse
from hrx_runtime.cache.reference import rope_reference

LARGEST = float(np.finfo(np.float32).max)
each_attention_kernel = pytest.mark.parametrize("q_len", [1, 17], ids=["decode", "prefill"])


def assert_as_reference(backend, q, k, v, **options):
    out, lse = backend.attention(q, k, v, return_lse=True, **options)
    expected, expected_lse = attention_reference(q, k, v, **options)
    assert nmse(out, expected) < NMSE_BOUNDS[q.dtype.name]
    np.testing.assert_allclose(lse, expected_lse, rtol=2e-5, atol=2e-5)


@each_type
@each_attention_kernel
@pytest.mark.parametrize("softcap", [5e-324, 1e-46, 1e-39, 1.2e-38, 8e37, 9e37, LARGEST])
def test_softcap(backend, rng, dtype, q_len, softcap):
    q, k, v = random_qkv(rng, q_len, 40, heads=(2, 1), dtype=dtype)
    q[:, :, 0] = 0
    with np.errstate(over="ignore"):
        assert_as_reference(backend, q, k, v, softcap=softcap)


@each_type
@each_attention_kernel
@pytest.mark.parametrize(
    "options",
    [
        *({"scale": scale} for scale in (0, 1e-50, 1e-39, 1e-19, 1e19, 1e36, -1e36)),
        *({"scale": scale, "softcap": 30} for scale in (LARGEST, -LARGEST)),
        *({"k_scale": scale} for scale in (0, 1e-45, 1e36)),
        {"scale": 1e-38, "k_scale": 1e37},
        *({"v_scale": scale} for scale in (0, -1)),
        *({"sinks": [sink]} for sink in (-LARGEST, -1e300)),
        *({"alibi_slopes": [slope]} for slope in (1e-45, 1e30, -1e30)),
    ],
    ids=str,
)
def test_attentions_scales(backend, rng, dtype, q_len, options):
    assert_as_reference(backend, *random_qkv(rng, q_len, 40, heads=(1, 1), dtype=dtype), **options)


@each_attention_kernel
@pytest.mark.parametrize(("v_scale", "size"), [(LARGEST, 1e-3), (LARGEST, 1e-25), (1e-39, 1e30)])
def test_v_scale_on_values_that_offset_it(backend, rng, q_len, v_scale, size):
    q, k, v = random_qkv(rng, q_len, 40, heads=(1, 1), dtype=BFLOAT16)
    assert_as_reference(backend, q, k, (v * size).astype(BFLOAT16), v_scale=v_scale)


@each_path
@pytest.mark.parametrize(
    "options",
    [{"scale": 0}, {"scale": 1e-36}, {"scale": -1e37}, {"eps": 5e-324}, {"eps": 1e-45}, {"eps": 1e30}],
    ids=str,
)
def test_the_delta_rule(backend, rng, tokens, options):
    assert_accurate(backend, random_inputs(rng, tokens, (1, 1), dtype=BFLOAT16), **options)


@pytest.mark.parametrize(
    ("eps", "size"),
    [(0, 1e-37), (5e-324, 1e-37), (1e-76, 1e-37), (1e-45, 1e-22), (LARGEST, 1), (LARGEST, 1e30)],
)
def test_the_norms(backend, rng, eps, size):
    x = normal(rng, (3, 64), FLOAT32) * np.float32(size)
    squares = np.square(x.astype(np.float64)).sum(-1, keepdims=True)
    assert nmse(backend.run(hrx.l2_norm, x, eps=eps), x / np.sqrt(squares + eps)) < 1e-12
    gated = backend.run(hrx.gated_rms_norm, x, 0 * x, eps=eps, activation="sigmoid")
    assert nmse(gated, x / np.sqrt(squares / 64 + eps) / 2) < 1e-12


@pytest.mark.parametrize(
    "options", [{"theta": 1}, {"theta": LARGEST}, {"scale": LARGEST}, {"scale": 1e-35}, {"scale": 0}], ids=str
)
def test_rope(backend, rng, options):
    x, positions = normal(rng, (3, 1, 64), FLOAT32) / 10, np.array([0, 5, 10**6])
    assert (
        nmse(backend.run(hrx.rope, x, positions, **options), rope_reference(x, positions, **options)) < 1e-12
    )


@pytest.mark.parametrize(("scale", "size"), [(LARGEST, 1e37), (1.2e-38, 1e-36)])
def test_appending(backend, rng, scale, size):
    k, cache = normal(rng, (1, 1, 32), FLOAT32) * np.float32(size), np.zeros((1, 1, 1, 32), FLOAT32)
    backend.run(hrx.append_kv, k, None, cache, None, [0], k_scale=scale)
    assert nmse(cache[0], k.astype(np.float64) / scale) < 1e-12


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("scale", [0, 1e-37, -1e36])
def test_the_indexer(backend, rng, dtype, scale):
    q, k, weights = normal(rng, (1, 2, 2, 16), dtype), normal(rng, (1, 9, 16), dtype), normal(rng, (1, 2, 2))
    plain = backend.run(hrx.indexer_scores, q, k, weights).astype(np.float64)
    assert nmse(backend.run(hrx.indexer_scores, q, k, weights, scale=scale), plain * scale) < 1e-12


@pytest.mark.parametrize("value", [1e39, -1e39, np.inf, np.nan])
@pytest.mark.parametrize("name", ["scale", "softcap", "k_scale", "v_scale"])
def test_past_the_range_is_refused(rng, name, value):
    with pytest.raises(ValueError, match=f"{name} is .*a finite float32 number"):
        hrx.attention(*random_qkv(rng, 1, 2), **{name: value})
