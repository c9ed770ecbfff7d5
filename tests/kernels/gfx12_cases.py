"""Real kernels on gfx12's layouts. test_gfx12.py runs these with the simulator that has them."""

import numpy as np
import pytest
from cache_layouts import random_cache
from counters import count_further_keys
from support import FLOAT32, Backend, assert_accurate, assert_same_bits, normal, random_qkv

import hrx_runtime as hrx
from hrx_runtime.selftest.cases import CASES
from hrx_runtime.selftest.libraries import NumPy
from hrx_runtime.selftest.problem import Source
from hrx_runtime.selftest.promises import Trial

SIMULATOR = Backend(on_gpu=False)


@pytest.mark.parametrize("name", CASES)
def test_the_selftest(name):
    assert not Trial(CASES[name](Source(quick=True)), NumPy()).verdict().broken


def test_a_boolean_mask(rng):
    options = {"causal": True, "sinks": normal(rng, 4), "mask": rng.random((40, 150)) < 0.9}
    assert_accurate(SIMULATOR, *random_qkv(rng, 40, 150, heads=(4, 2)), **options)


def test_later_and_hidden_keys_change_no_bit(rng):
    q, k, v = random_qkv(rng, 40, 70, heads=(2, 1))
    q, options = q.astype(FLOAT32), {"causal": True, "kv_lens": np.array([60])}
    before = hrx.attention(q, k, v, **options)
    v[:, 50:60] *= -3
    k[:, 60:] = v[:, 60:] = np.nan
    assert_same_bits(hrx.attention(q, k, v, **options)[:, :30], before[:, :30])


def test_an_operand_is_one_lds_read_without_conflicts(rng):
    counts = count_further_keys(normal(rng, (1, 16, 1, 64)), normal(rng, (1, 128, 1, 64)))
    # One tile: a wave reads 32 operands, and each of 8 waves stores 2 chunks of K and 8 words of V.
    assert (counts.lds_accesses, counts.bank_conflicts) == (32 + 8 * (2 + 8), 0)


def test_quantized_tiles_have_no_bank_conflicts(rng):
    counts = count_further_keys(normal(rng, (1, 1, 1, 64)), random_cache(rng, (1, 128, 1, 64), "q8_0")[0])
    assert counts.lds_accesses > 0
    assert counts.bank_conflicts == 0
