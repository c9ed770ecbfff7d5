"""Small inputs with results worked out by hand, each for a fault that kernels of this kind have had."""

import numpy as np
import pytest
from delta_support import assert_close, delta_rule, each_path, random_inputs, random_state
from support import FLOAT16, assert_same_bits, each_type

import hrx_runtime as hrx
from hrx_runtime.delta.reference import gated_delta_rule_reference


def along_first_axis(tokens, dtype):
    """q = k = e0, v = 0, g = 0 and beta = 1."""
    k = np.zeros((1, tokens, 1, 64), dtype)
    k[..., 0] = 1
    return k, k, np.zeros_like(k), np.zeros((1, tokens, 1), np.float32), np.ones((1, tokens, 1), np.float32)


@each_type
def test_repeated_keys(backend, dtype):
    inputs = along_first_axis(64, dtype)
    inputs[2][:] = np.arange(1, 65)[:, None, None]
    out, _ = delta_rule(backend, inputs, scale=1.0, l2norm=False)
    np.testing.assert_allclose(out.astype(np.float32), inputs[2].astype(np.float32), rtol=1e-6)


@each_type
def test_small_gates_after_a_huge_one(backend, dtype):
    _, _, v, g, beta = inputs = along_first_axis(64, dtype)
    v[:], g[:, 0], g[:, 1:], beta[:, 1:] = 1, -1e5, -0.01, 0
    out, _ = delta_rule(backend, inputs, scale=1.0, l2norm=False)
    assert_close(out[0, -1, 0], np.full(64, 0.5326), dtype)


@each_path
def test_padded_slots(backend, rng, tokens):
    inputs = random_inputs(rng, tokens, batch=4)
    pool = random_state(rng, inputs)
    before = pool.copy()
    for x in inputs:
        x[1::2] = np.nan
    out, returned = delta_rule(backend, inputs, initial_state=pool, state_indices=[0, -1, 2, -1])
    assert returned is pool
    assert_same_bits((pool[1::2], out[1::2]), (before[1::2], np.zeros_like(out[1::2])))
    alone = delta_rule(backend, [x[::2] for x in inputs], initial_state=before[::2])
    assert_same_bits((out[::2], pool[::2]), alone)


@each_path
def test_state_layout(backend, tokens):
    inputs = along_first_axis(tokens, FLOAT16)
    inputs[2][..., 1] = 1
    _, state = delta_rule(backend, inputs, scale=1.0, l2norm=False)
    expected = np.zeros((64, 64))
    expected[0, 1] = 1
    np.testing.assert_allclose(state[0, 0], expected, rtol=1e-6, atol=1e-9)


@each_path
def test_strided_gates(backend, rng, tokens):
    q, k, v, g, beta = inputs = random_inputs(rng, tokens)
    both = np.stack([g, beta], axis=-1)
    assert_same_bits(delta_rule(backend, (q, k, v, both[..., 0], both[..., 1])), delta_rule(backend, inputs))


def test_where_eps_goes(backend):
    x = np.zeros(64, np.float32)
    x[0] = 0.001
    assert backend.run(hrx.l2_norm, x, eps=1e-6)[0] == pytest.approx(0.7071, abs=1e-4)


def test_2048_sequences_of_32_heads(backend, rng):
    if not backend.on_gpu:
        pytest.skip("the simulator has no limit on a grid's axes, and would take minutes")
    inputs = random_inputs(rng, 1, heads=(32, 32), batch=2048)
    out, state = delta_rule(backend, inputs)
    q, k, v, _, beta = (x.astype(np.float32) for x in inputs)
    cosine = (q * k).sum(-1) / np.sqrt((q * q).sum(-1) * (k * k).sum(-1))
    assert_close(out, (cosine * beta)[..., None] * v / 8, FLOAT16)
    _, expected = gated_delta_rule_reference(*(x[::89] for x in inputs), l2norm=True)
    assert_close(state[::89], expected, FLOAT16)
