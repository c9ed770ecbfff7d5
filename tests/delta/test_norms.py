"""`l2_norm` and `gated_rms_norm`, alone and fused into the delta rule."""

import numpy as np
import pytest
from delta_support import assert_close, delta_rule, each_path, random_inputs, random_state
from support import FLOAT16, FLOAT32, assert_same_bits, each_type, normal

import hrx_runtime as hrx
from hrx_runtime.delta.reference import (
    gated_delta_rule_reference,
    gated_rms_norm_reference,
    l2_norm_reference,
)

each_shape = pytest.mark.parametrize(
    "shape",
    [(128,), (33, 1), (3, 5, 64), (2, 3, 4, 100), (2, 1, 2, 3, 129), (3, 2048), (0, 8), (8, 0)],
    ids=str,
)


@each_type
@each_shape
def test_l2_norm(backend, rng, shape, dtype):
    x = normal(rng, shape, dtype)
    out = backend.run(hrx.l2_norm, x, eps=0.5)
    assert out.dtype == dtype
    assert_close(out, l2_norm_reference(x, eps=0.5), dtype)
    assert backend.run(hrx.l2_norm, x, eps=0.5, out=x).shape == shape
    assert_same_bits(x, out)


@each_type
@each_shape
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gated_rms_norm(backend, rng, shape, dtype, activation):
    x, gate, weight = normal(rng, shape, dtype), normal(rng, shape), normal(rng, shape[-1], FLOAT32)
    for arguments in ((x, gate), (x, gate, weight)):
        out = backend.run(hrx.gated_rms_norm, *arguments, eps=0.1, activation=activation)
        assert_close(out, gated_rms_norm_reference(*arguments, eps=0.1, activation=activation), dtype)


@pytest.mark.parametrize("size", [0, 1e-30, 1e-3, 65000, 3e38])
@pytest.mark.parametrize("eps", [0.0, 1e-6])
def test_no_square_overflows(backend, rng, size, eps):
    x = (size * rng.uniform(-1, 1, (3, 200))).astype(np.float32)
    np.testing.assert_allclose(backend.run(hrx.l2_norm, x, eps=eps), l2_norm_reference(x, eps=eps), rtol=1e-5)


def test_extreme_gates(backend):
    x, gate = np.ones(4, np.float32), np.float32([-1e30, -200, 200, 1e30])
    np.testing.assert_allclose(backend.run(hrx.gated_rms_norm, x, gate), [0, 0, 200, 1e30], rtol=1e-5)


def test_nan_stays_in_its_row(backend):
    x = np.float32([[np.nan, 0], [3, 4]])
    np.testing.assert_allclose(backend.run(hrx.l2_norm, x), [[np.nan, np.nan], [0.6, 0.8]], rtol=1e-5)


@pytest.mark.parametrize("width", [64, 128, 200])
def test_the_fused_l2_norm_of_decode_is_l2_norm(backend, rng, width):
    q, k, *rest = inputs = random_inputs(rng, 3, dk=width, dv=32, dtype=FLOAT32)
    separate = (backend.run(hrx.l2_norm, q), backend.run(hrx.l2_norm, k), *rest)
    assert_same_bits(delta_rule(backend, inputs), delta_rule(backend, separate, l2norm=False))


@each_path
@each_type
@pytest.mark.parametrize(("dk", "dv"), [(64, 64), (128, 128), (128, 50), (64, 136)])
def test_the_output_norm(backend, rng, tokens, dtype, dk, dv):
    inputs = random_inputs(rng, tokens, dk=dk, dv=dv, dtype=dtype)
    gate, weight = normal(rng, inputs[2].shape, dtype), normal(rng, dv, dtype)
    options = {"norm_gate": gate, "norm_weight": weight, "norm_eps": 1e-4, "norm_activation": "sigmoid"}
    out, state = delta_rule(backend, inputs, **options)
    exact, _ = gated_delta_rule_reference(*inputs, l2norm=True)
    assert_close(out, gated_rms_norm_reference(exact, gate, weight, eps=1e-4, activation="sigmoid"), dtype)
    assert_same_bits(state, delta_rule(backend, inputs)[1])


@pytest.mark.parametrize("width", [64, 128])
def test_decode_fuses_the_output_norm_and_changes_no_bit(backend, rng, width):
    inputs = random_inputs(rng, 7, dk=width, dtype=FLOAT32)
    gate, weight = normal(rng, inputs[2].shape), normal(rng, width)
    plan = backend.explain(hrx.gated_delta_rule, *inputs, norm_gate=gate, norm_weight=weight)
    assert (plan.kernels, plan.workspace_bytes) == ([f"delta_decode_d{width}"], 0)
    separate = backend.run(hrx.gated_rms_norm, delta_rule(backend, inputs)[0], gate, weight)
    assert_same_bits(delta_rule(backend, inputs, norm_gate=gate, norm_weight=weight)[0], separate)


@each_path
def test_the_output_norm_of_a_state_beyond_float16(backend, rng, tokens):
    inputs = random_inputs(rng, tokens)
    gate, state = normal(rng, inputs[2].shape), 1e12 * random_state(rng, inputs)
    exact, _ = gated_delta_rule_reference(*inputs, initial_state=state, l2norm=True)
    out, _ = delta_rule(backend, inputs, initial_state=state, norm_gate=gate)
    assert_close(out, gated_rms_norm_reference(exact, gate), FLOAT16)


@each_path
def test_a_skipped_sequence_stays_zero_under_the_output_norm(backend, rng, tokens):
    inputs = random_inputs(rng, tokens)
    gate = np.full_like(inputs[2], np.nan)
    out, _ = delta_rule(
        backend, inputs, initial_state=random_state(rng, inputs), state_indices=[-1], norm_gate=gate
    )
    assert_same_bits(out, np.zeros_like(out))
