"""Extreme values give finite, right results."""

import numpy as np
import pytest
from delta_support import assert_accurate, assert_close, delta_rule, each_path, random_inputs, random_state
from support import BFLOAT16, FLOAT16, FLOAT32, each_type, normal

from hrx_runtime.delta.reference import RMS_ERROR_BOUNDS, gated_delta_rule_reference

# On Hopper, 16-bit keys of 128 have a scan of their own.
each_scan = pytest.mark.parametrize("dk", [64, 128])


@each_path
def test_inputs_near_the_float16_limit(backend, rng, tokens):
    q, k, v, g, beta = random_inputs(rng, tokens, dk=128)
    assert_accurate(backend, (*(np.sign(x) * np.float16(65000) for x in (q, k, v)), g, beta))


@each_path
def test_large_keys_without_the_norm(backend, rng, tokens):
    q, k, v, g, beta = random_inputs(rng, tokens)
    q, k, v = (np.sign(x) * np.float16(60000) for x in (q, k, v))
    assert_accurate(backend, (q, k, v, g, beta / (64 * 60000.0**2)), l2norm=False)


@each_path
@pytest.mark.parametrize("size", [1e-30, 1e30])
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_inputs_whose_squares_leave_float32(backend, rng, tokens, size, dtype):
    q, k, v, g, beta = random_inputs(rng, tokens, dtype=FLOAT32)
    assert_accurate(backend, (*((x * size).astype(dtype) for x in (q, k, v)), g, beta), eps=0.0)


@each_path
def test_a_state_beyond_float16(backend, rng, tokens):
    inputs = random_inputs(rng, tokens)
    _, state = assert_accurate(backend, inputs, initial_state=1e9 * random_state(rng, inputs), scale=1e-6)
    assert np.abs(state).max() > 1e8


@each_scan
def test_a_small_column_beside_a_huge_one(backend, rng, dk):
    q, k, v, g, beta = random_inputs(rng, 70, dk=dk, dv=64)
    sizes = np.logspace(-20, 20, 64, dtype=np.float32)
    inputs = (q.astype(FLOAT32), k, v * sizes, g, beta)
    results = assert_accurate(backend, inputs)
    for actual, exact in zip(results, gated_delta_rule_reference(*inputs, l2norm=True), strict=True):
        assert_close(actual / sizes, exact / sizes, FLOAT32)


@each_scan
def test_small_values_after_a_huge_state_is_forgotten(backend, rng, dk):
    inputs = random_inputs(rng, 70, dk=dk)
    inputs[3][:, 0] = -200
    assert_accurate(backend, inputs, initial_state=1e30 * random_state(rng, inputs))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("size", [1e3, 1e4, 3e4, 1e5, 1e6, 1e9, 1e30])
@pytest.mark.parametrize("gates", [slice(5, 6), slice(0, 24)], ids=["at once", "gradually"])
def test_a_huge_state_that_is_forgotten_within_a_chunk(backend, rng, dtype, size, gates):
    inputs = random_inputs(rng, 40, dk=128 if dtype == BFLOAT16 else 64, dv=64, dtype=dtype)
    inputs[3][:, gates] = -np.log(10 * size) / (gates.stop - gates.start)
    state = size * random_state(rng, inputs)
    out, _ = assert_accurate(backend, inputs, initial_state=state)
    exact, _ = gated_delta_rule_reference(*inputs, initial_state=state, l2norm=True)
    assert_close(out[:, 28:], exact[:, 28:], dtype)


@pytest.mark.parametrize("alike", [False, True], ids=["unrelated keys", "keys alike"])
def test_a_steep_fall_in_some_columns_only(backend, rng, alike):
    q, k, v, g, beta = random_inputs(rng, 70, (1, 1), dk=128, dv=64, dtype=BFLOAT16)
    inputs = (q, k + 3 * alike * k[:, :1], v, g, beta)
    g[:, 37] = -25
    state = random_state(rng, inputs)
    state[..., 20] *= 1e9
    exact = gated_delta_rule_reference(*inputs, initial_state=state, l2norm=True)
    out, final = assert_accurate(backend, inputs, initial_state=state)
    for column in (3, 20, 21, 63):
        assert_close(out[:, 37:, :, column], exact[0][:, 37:, :, column], BFLOAT16)
        assert_close(final[..., column], exact[1][..., column], BFLOAT16)


@each_path
@each_scan
@pytest.mark.parametrize("eps", [0.0, 1e-6])
def test_zero_vectors(backend, rng, tokens, dk, eps):
    q, k, v, g, beta = random_inputs(rng, tokens, dk=dk, dv=64)
    q[:, ::3] = k[:, 1::2] = v[:, ::4] = 0
    out, _ = assert_accurate(backend, (q, k, v, g, beta), eps=eps)
    assert not out[:, ::3].any()
    out, state = assert_accurate(backend, (0 * q, 0 * k, 0 * v, g, beta), eps=eps)
    assert not out.any()
    assert not state.any()


@each_path
@pytest.mark.parametrize("gate", [-20, -1e5, -3e38, -np.inf])
@pytest.mark.parametrize("every", [1, 7])
def test_very_strong_decay(backend, rng, tokens, gate, every):
    inputs = random_inputs(rng, tokens)
    inputs[3][:, ::every] = gate
    assert_accurate(backend, inputs, initial_state=random_state(rng, inputs))


@each_type
@pytest.mark.parametrize("beta", [0.2, 1.0, 1.9, 2.0])
@pytest.mark.parametrize("spread", [0, 0.01, 0.1, 1])
def test_keys_that_are_alike(backend, rng, dtype, beta, spread):
    q, k, v, g, _ = random_inputs(rng, 256, heads=(1, 1), dk=128, dv=64, dtype=FLOAT32)
    k = normal(rng, 128, FLOAT32) + spread * k
    assert_accurate(backend, (*(x.astype(dtype) for x in (q, k, v)), 0 * g, np.full_like(g, beta)))


@each_path
def test_beta_up_to_two(backend, rng, tokens):
    *rest, beta = random_inputs(rng, tokens, dtype=FLOAT16)
    assert_accurate(backend, (*rest, 2 * beta))


def test_a_recurrence_that_grows_past_float16(backend, rng):
    _, state = assert_accurate(backend, random_inputs(rng, 24, dtype=FLOAT32), l2norm=False)
    assert np.abs(state).max() > 1e6


@each_scan
def test_a_later_value_of_two_to_the_22_leaves_earlier_outputs_accurate(backend, rng, dk):
    inputs = random_inputs(rng, 32, dk=dk, dv=64, dtype=BFLOAT16)
    inputs[2][:, 20] = 2.0**22
    out, _ = assert_accurate(backend, inputs)
    assert_close(out[:, :20], gated_delta_rule_reference(*inputs, l2norm=True)[0][:, :20], BFLOAT16)


@pytest.mark.parametrize("size", [1, 100, 1e4])
def test_an_output_that_cancels_is_as_accurate_as_the_state_that_it_reads(backend, rng, size):
    """With q = k and beta 1, each token erases what it then reads, so the output is v whatever the state."""
    _, k, v, g, _ = random_inputs(rng, 64, (1, 1), dk=128, dv=16)
    inputs = (k, k, v, 0 * g, 0 * g + 1)
    state = size * random_state(rng, inputs)
    out, final = delta_rule(backend, inputs, initial_state=state)
    exact, exact_final = gated_delta_rule_reference(*inputs, initial_state=state, l2norm=True)
    read_size = 128**-0.5 * np.sqrt(np.mean(state**2))
    assert np.sqrt(np.mean((out - exact) ** 2)) < RMS_ERROR_BOUNDS["float16"] * read_size
    assert_close(final, exact_final, FLOAT16)


def reflections(rng, tokens, beta, g):
    q, k, v, gates, _ = random_inputs(rng, tokens, (1, 1), dk=128, dv=16)
    return q, k, v, np.full_like(gates, g), np.full_like(gates, beta)


@pytest.mark.parametrize(("tokens", "beta", "g"), [(1000, 2, 0), (4096, 1.9, 0), (4096, 2, -0.001)])
def test_rounding_does_not_build_up_in_a_state_that_forgets_or_is_young(backend, rng, tokens, beta, g):
    assert_accurate(backend, reflections(rng, tokens, beta, g))


def test_token_by_token_the_bound_holds_without_those_conditions(backend, rng, monkeypatch):
    monkeypatch.setenv("HRX_DISABLE", "delta_prefill")
    assert_accurate(backend, reflections(rng, 4096, 2, 0))
    _, k, *rest = inputs = reflections(rng, 64, 1, 0)
    assert_accurate(backend, (k, k, *rest), initial_state=100 * random_state(rng, inputs))
