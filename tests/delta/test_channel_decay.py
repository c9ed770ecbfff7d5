"""Prefill with a decay for each channel (KDA)."""

from functools import partial

import numpy as np
import pytest
from counters import count
from delta_support import assert_accurate, assert_close, between, delta_rule, random_inputs, random_state
from support import BFLOAT16, FLOAT16, FLOAT32, assert_same_bits, each_type, normal

import hrx_runtime as hrx
from hrx_runtime.delta.reference import gated_delta_rule_reference

KERNELS = ["delta_solve_kda_d128", "delta_scan_kda_d128"]


def kda_inputs(rng, tokens, heads=(1, 1), dk=128, dv=32, rates=(-3, 0), **options):
    """Each channel decays at a rate of its own, between these two powers of ten."""
    q, k, v, g, beta = random_inputs(rng, tokens, heads, dk, dv, **options)
    g = -rng.exponential(10 ** rng.uniform(*rates, dk), (*g.shape, dk)).astype(np.float32)
    return q, k, v, g, beta


@each_type
@pytest.mark.parametrize("tokens", [16, 31, 32, 33, 200])
def test_lengths(backend, rng, tokens, dtype):
    inputs = kda_inputs(rng, tokens, (1, 2), dv=128, dtype=dtype)
    assert backend.explain(hrx.gated_delta_rule, *inputs).kernels == KERNELS
    assert_accurate(backend, inputs, initial_state=random_state(rng, inputs))


@pytest.mark.parametrize(("dk", "dv"), [(1, 16), (20, 17), (64, 200), (100, 60)])
def test_widths(backend, rng, dk, dv):
    inputs = kda_inputs(rng, 70, dk=dk, dv=dv)
    assert backend.explain(hrx.gated_delta_rule, *inputs).kernels == KERNELS
    assert_accurate(backend, inputs, initial_state=random_state(rng, inputs))


@pytest.mark.parametrize(("dk", "dv", "reason"), [(129, 16, "dk=129"), (128, 15, "dv from 16")])
def test_other_widths_go_token_by_token_and_the_plan_says_why(rng, dk, dv, reason):
    plan = hrx.explain(hrx.gated_delta_rule, *kda_inputs(rng, 70, dk=dk, dv=dv))
    assert reason in plan.declined["delta_prefill"]


@each_type
@pytest.mark.parametrize("rates", [(-6, -4), (-4, 2), (0, 1), (1, 3), (30, 37)], ids=str)
def test_weak_and_strong_decays(backend, rng, rates, dtype):
    inputs = kda_inputs(rng, 70, rates=rates, dtype=dtype)
    assert_accurate(backend, inputs, initial_state=random_state(rng, inputs))


@pytest.mark.parametrize("gate", [-20, -1e5, -3e38, -np.inf])
@pytest.mark.parametrize("share", [0.02, 0.5])
def test_single_gates_that_close(backend, rng, gate, share):
    inputs = kda_inputs(rng, 70, rates=(-3, -2))
    inputs[3][rng.random(inputs[3].shape) < share] = gate
    assert_accurate(backend, inputs, initial_state=random_state(rng, inputs))


@pytest.mark.parametrize("size", [1e3, 1e4, 1e6, 1e30])
@pytest.mark.parametrize("gates", [slice(5, 6), slice(0, 24)], ids=["at once", "gradually"])
def test_a_huge_state_that_is_forgotten_within_a_chunk(backend, rng, size, gates):
    inputs = kda_inputs(rng, 40, rates=(-3, -2), dtype=BFLOAT16)
    inputs[3][:, gates] = -np.log(10 * size) / (gates.stop - gates.start)
    state = size * random_state(rng, inputs)
    out, _ = assert_accurate(backend, inputs, initial_state=state)
    exact, _ = gated_delta_rule_reference(*inputs, initial_state=state, l2norm=True)
    assert_close(out[:, 28:], exact[:, 28:], BFLOAT16)


@pytest.mark.parametrize("beta", [0.2, 1.0, 1.9, 2.0])
@pytest.mark.parametrize("spread", [0, 0.1, 1])
def test_keys_that_are_alike(backend, rng, beta, spread):
    q, k, v, g, betas = kda_inputs(rng, 256, rates=(-4, -2), dtype=FLOAT32)
    k = normal(rng, 128, FLOAT32) + spread * k
    assert_accurate(backend, (*(x.astype(FLOAT16) for x in (q, k, v)), g, np.full_like(betas, beta)))


@pytest.mark.parametrize(("period", "beta"), [(1, 0.25), (4, 0.5), (32, 1)])
@pytest.mark.parametrize("gate", [0, -0.002, -0.012])
def test_rounding_does_not_build_up_under_keys_that_repeat(backend, rng, period, beta, gate):
    q, k, v, g, betas = kda_inputs(rng, 2048, dv=16)
    assert_accurate(backend, (q, k[:, np.arange(2048) % period], v, 0 * g + gate, 0 * betas + beta))


def test_large_keys_without_the_norm(backend, rng):
    q, k, v, g, beta = kda_inputs(rng, 70, dk=64)
    q, k, v = (np.sign(x) * np.float16(60000) for x in (q, k, v))
    assert_accurate(backend, (q, k, v, g, beta / (64 * 60000.0**2)), l2norm=False)


def test_a_sequence_has_the_same_bits_in_any_batch_and_beside_nan(backend, rng):
    inputs, offsets = kda_inputs(rng, 90, (2, 4)), np.array([0, 20, 20, 23, 90])
    state = random_state(rng, inputs, 4)
    for x in inputs:
        x[:, :20] = np.nan
    out, final = delta_rule(backend, inputs, initial_state=state, cu_seqlens=offsets, head_map="tiled")
    for sequence in (2, 3):
        start, stop = offsets[sequence : sequence + 2]
        options = {"initial_state": state[sequence, None], "head_map": "tiled"}
        alone = assert_accurate(backend, between(inputs, start, stop), **options)
        assert_same_bits((out[:, start:stop], final[sequence, None]), alone)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32, np.dtype(float)], ids=str)
@pytest.mark.parametrize("view", [np.s_[..., 1:129], np.s_[:, ::-1, :, ::2]], ids=str)
def test_a_view_of_g_gives_the_bits_of_its_copy(backend, rng, dtype, view):
    q, k, v, _, beta = kda_inputs(rng, 40)
    g = -rng.random((1, 40, 1, 256)).astype(dtype)[view]
    assert_same_bits(
        assert_accurate(backend, (q, k, v, g, beta)), delta_rule(backend, (q, k, v, g.copy(), beta))
    )


def test_the_scan_adds_no_bank_conflicts(rng):
    """The counter misreads the solve's stores that only some lanes make, so this adds scans to one solve."""
    q, k, v, g, beta = kda_inputs(rng, 64, dv=128)
    one, two = (count(partial(hrx.gated_delta_rule, q, k, x, g, beta, l2norm=True)) for x in (v[..., :64], v))
    assert two.lds_accesses > one.lds_accesses
    assert two.bank_conflicts == one.bank_conflicts
