"""The single step as a server calls it: packed, over a pool of states, with the fused norm."""

import numpy as np
import pytest
from delta_support import delta_rule, random_inputs, random_state
from support import FLOAT32, assert_same_bits, each_16_bit_type, normal

import hrx_runtime as hrx


def server_call(rng, lengths, dtype, normed):
    inputs = random_inputs(rng, sum(lengths), (2, 4), dk=128, dtype=dtype)
    slots = rng.permutation(len(lengths) + 2)[2:]
    slots[1] = -1
    options = {
        "cu_seqlens": np.cumsum([0, *lengths]),
        "state_indices": slots,
        "initial_state": random_state(rng, inputs, len(lengths) + 2),
    }
    norm = {"norm_gate": normal(rng, inputs[2].shape, dtype), "norm_weight": normal(rng, 128, FLOAT32)}
    return inputs, options | (norm if normed else {})


@each_16_bit_type
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("lengths", [[1, 1, 1], [1, 1, 0, 3], [1] * 17, [1] * 11 + [0] * 5 + [17]], ids=sum)
def test_it_has_the_bits_of_decode(backend, rng, monkeypatch, lengths, normed, dtype):
    inputs, options = server_call(rng, lengths, dtype, normed)
    step = f"delta_step_d128_server_{dtype}"
    kernels = backend.explain(hrx.gated_delta_rule, *inputs, **options).kernels
    assert kernels == [step] if sum(lengths) < 16 else step in kernels
    results = delta_rule(backend, inputs, **options | {"initial_state": options["initial_state"].copy()})
    monkeypatch.setenv("HRX_DISABLE", "delta_step")
    assert step not in backend.explain(hrx.gated_delta_rule, *inputs, **options).kernels
    assert_same_bits(results, delta_rule(backend, inputs, **options))


@each_16_bit_type
def test_an_unpacked_step_with_the_norm_is_one_launch(backend, rng, monkeypatch, dtype):
    inputs = random_inputs(rng, 1, (2, 4), dk=128, batch=3, dtype=dtype)
    options = {"initial_state": random_state(rng, inputs), "norm_gate": normal(rng, inputs[2].shape, dtype)}
    plan = backend.explain(hrx.gated_delta_rule, *inputs, **options)
    assert (plan.kernels, plan.workspace_bytes) == ([f"delta_step_d128_server_{dtype}"], 0)
    results = delta_rule(backend, inputs, **options)
    monkeypatch.setenv("HRX_DISABLE", "delta_step")
    assert_same_bits(results, delta_rule(backend, inputs, **options))
