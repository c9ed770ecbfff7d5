"""Inputs at the edges of the flash kernel's own shortcuts."""

import numpy as np
import pytest
from cache_layouts import QUANTIZED, poison, random_cache
from support import FLOAT16, assert_accurate, assert_same_bits, each_16_bit_type, normal, random_qkv

from hrx_runtime.attn.reference import NMSE_BOUNDS, attention_reference, nmse

each_kernel = pytest.mark.parametrize("q_len", [1, 16], ids=["decode", "prefill"])


@each_16_bit_type
@each_kernel
@pytest.mark.parametrize("step_bits", [1, 3.99, 4.01, 5])
def test_scores_that_rise_by_about_the_slack(backend, rng, dtype, q_len, step_bits):
    """A row's maximum lags by up to 4 bits on gfx11, and the weights above it must still fit 16 bits."""
    q, k, v = random_qkv(rng, q_len, 128, heads=(1, 1), d=128, dtype=dtype)
    q[...], q[..., 0], k[0, :, 0, 0] = 0, 1, np.arange(128) // 32
    assert_accurate(backend, q, k, v, scale=step_bits * np.log(2))


@each_kernel
@pytest.mark.parametrize(
    ("storages", "d"),
    [
        *(((storage, storage), d) for storage in QUANTIZED for d in (32, 96, 128, 160, 288, 384)),
        *((("fp8", "fp8"), d) for d in (8, 72, 392)),
        *((("fp8", FLOAT16), d) for d in (24, 392)),
    ],
    ids=str,
)
def test_quantized_rows_at_any_even_address_between_nans(backend, rng, q_len, storages, d):
    """NVIDIA's loads are aligned, and follow from the rows' addresses and length."""
    q = normal(rng, (1, q_len, 2, d))
    (k, k_values), (v, v_values) = (random_cache(rng, (1, 70, 1, d), storage) for storage in storages)
    out = backend.attention(q, k, v)
    assert nmse(out, attention_reference(q, k_values, v_values)[0]) < NMSE_BOUNDS["float16"]
    for before, after in ((2, 4), (4, 4), (8, 8)):
        padded = poison((1, 70, 1, before + k.shape[-1] + after), k.dtype)
        padded[..., before:-after] = k
        view = padded[..., before:-after]
        assert_same_bits(backend.attention(q, view, v), out)
        assert_same_bits(backend.attention(q, k, view), backend.attention(q, k, k))
