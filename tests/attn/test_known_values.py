"""Small inputs that break kernels of this kind, with results worked out from the contract.

Unless stated: one head, d = 64, q = 0, and every element of V row j is j + 1.
"""

import numpy as np
import pytest
from support import FLOAT16, FLOAT32, assert_accurate, assert_same_bits, bits, random_qkv


@pytest.fixture(params=[(1, FLOAT16), (16, FLOAT16), (1, FLOAT32)], ids=["decode", "prefill", "general"])
def inputs(request):
    """Makes q, k and v for one kernel; the case's query is the last row."""
    rows, dtype = request.param

    def make(keys, d=64, q_len=1):
        v = np.broadcast_to(np.arange(1, keys + 1)[None, :, None, None], (1, keys, 1, d)).astype(
            dtype, order="C"
        )
        return np.zeros((1, max(rows, q_len), 1, d), dtype), np.ones_like(v), v

    return make


def assert_result(out, expected):
    np.testing.assert_allclose(out[0, -1, 0], np.broadcast_to(expected, out.shape[-1]), rtol=1e-5, atol=1e-30)


def test_no_visible_key(backend, inputs):
    out, lse = backend.attention(*inputs(8), mask=np.zeros(8, bool), return_lse=True)
    assert not bits(out).any()
    assert (lse == -np.inf).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("keys", [4, 300], ids=["one split", "uneven splits"])
def test_a_finite_mask_is_a_number(backend, inputs, dtype, keys):
    assert_result(backend.attention(*inputs(keys), mask=np.full(keys, np.finfo(dtype).min)), (keys + 1) / 2)


def test_stale_tail(backend, inputs):
    q, k, v = inputs(16)
    k[:, 13:] = v[:, 13:] = np.nan
    assert_result(backend.attention(q, k, v, kv_lens=[13]), 7)


def test_stale_keys_left_of_the_window(backend, inputs):
    q, k, v = inputs(40)
    first_seen = 37 - q.shape[1]
    k[:, :first_seen] = v[:, :first_seen] = np.nan
    assert_result(backend.attention(q, k, v, causal=True, window_size=(3, 0)), 38.5)


def test_window_edge(backend, inputs):
    assert_result(backend.attention(*inputs(10), causal=True, window_size=(3, 0)), 8.5)


def test_more_queries_than_keys(backend, inputs):
    out = backend.attention(*inputs(2, q_len=5), causal=True)
    np.testing.assert_array_equal(out[0, -5:, 0, 0], [0, 0, 0, 1, 1.5])


def test_empty_sequence_beside_others(backend, inputs):
    q, k, v = (np.tile(x, (2, 1, heads, 1)) for x, heads in zip(inputs(5), (9, 3, 3), strict=True))
    out = backend.attention(q, k, v, kv_lens=[0, 5])
    assert not bits(out[0]).any()
    np.testing.assert_allclose(out[1], 3, rtol=1e-5)


@pytest.mark.parametrize("d", [72, 80, 96])
def test_head_size_off_the_tile(backend, inputs, d):
    q, k, v = inputs(33, d)
    v[:] = np.arange(d)
    assert_result(backend.attention(q, k, v), np.arange(d))


def test_sums_are_not_16_bit(backend, inputs):
    q, k, v = inputs(4096)
    assert_result(backend.attention(q, k, np.full_like(v, 60000)), 60000)


def test_a_sink_that_dominates(backend, inputs):
    out, lse = backend.attention(*inputs(8), sinks=[100], return_lse=True)
    assert_result(out, 0)
    assert (lse == 100).all()


def test_a_sink_alone(backend, inputs):
    out, lse = backend.attention(*inputs(8), mask=np.zeros(8, bool), sinks=[0.5], return_lse=True)
    assert not bits(out).any()
    assert (lse == 0.5).all()


def test_wave_size(backend, inputs):
    q, k, _ = inputs(1000)
    out, lse = backend.attention(q, k, k, return_lse=True)
    assert_result(out, 1)
    np.testing.assert_allclose(lse, np.log(1000), rtol=1e-6)


@pytest.mark.parametrize("q_len", [1, 16])
def test_offsets_past_4_gib(backend, rng, q_len):
    q, k, v = random_qkv(rng, q_len, 65, heads=(2, 1), batch=2)
    pool = np.zeros(2**31 + 2**20, FLOAT16)  # untouched pages cost no memory
    far_k = np.lib.stride_tricks.as_strided(pool, k.shape, (2**32 + 256, 128, 128, 2))
    far_v = np.lib.stride_tricks.as_strided(pool[2**16 :], v.shape, (128, 2**26, 128, 2))
    far_k[...], far_v[...] = k, v
    assert_same_bits(backend.attention(q, far_k, far_v), backend.attention(q, k, v))


@pytest.mark.parametrize("d", [256, 512])
def test_large_heads_fit_lds(backend, rng, d):
    assert_accurate(backend, *random_qkv(rng, 1, 8192, heads=(8, 1), d=d))
