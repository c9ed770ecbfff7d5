"""The delta rule against a float64 recurrence."""

from functools import partial

import numpy as np
import pytest
import torch
from delta_support import (
    assert_accurate,
    assert_close,
    between,
    delta_rule,
    each_path,
    random_inputs,
    random_state,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, FLOAT16, FLOAT32, Backend, assert_same_bits, each_type, needs_gpu

import hrx_runtime as hrx
from hrx_runtime.bench.delta import flash_linear_attention
from hrx_runtime.delta.reference import RMS_ERROR_BOUNDS, l2_norm_reference


@each_type
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("tokens", [1, 2, 15, 16, 33, 63, 64, 65, 512])
def test_lengths(backend, rng, tokens, width, dtype):
    inputs = random_inputs(rng, tokens, dk=width, dtype=dtype)
    assert_accurate(backend, inputs, initial_state=random_state(rng, inputs))


@needs_gpu
@each_type
def test_8192_tokens(rng, dtype):
    inputs = random_inputs(rng, 8192, dk=128, dtype=dtype)
    assert_accurate(Backend(on_gpu=True), inputs, initial_state=random_state(rng, inputs))


@needs_gpu
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (9, 1), (3, 4), (1, 300)])
def test_repeats_give_the_same_bits(repeats, rng, batch, tokens):
    arrays = random_inputs(rng, tokens, (16, 48), dk=128, batch=batch)
    *inputs, state = (torch.from_numpy(x).cuda() for x in (*arrays, random_state(rng, arrays)))
    call = partial(hrx.gated_delta_rule, *inputs, initial_state=state, l2norm=True)
    first = call()
    assert all(all(map(torch.equal, call(), first)) for _ in repeats)


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 512])
def test_agrees_with_flash_linear_attention(tokens):
    pytest.importorskip("fla.ops.gated_delta_rule")
    torch.manual_seed(tokens)
    q, k, v = torch.randn(1, tokens, 80, 128, device="cuda").bfloat16().split([16, 16, 48], dim=2)
    g, beta = -0.05 * torch.rand(1, tokens, 48, device="cuda"), torch.rand(1, tokens, 48, device="cuda")
    inputs, state = (q, k, v, g, beta.bfloat16()), torch.randn(1, 48, 128, 128, device="cuda")
    ours = hrx.gated_delta_rule(*inputs, initial_state=state, l2norm=True)
    for mine, theirs in zip(ours, flash_linear_attention(*inputs, state), strict=True):
        # Each of the two may be one bound away from the truth.
        assert (mine.float() - theirs.float()).norm() / theirs.float().norm() < 2 * RMS_ERROR_BOUNDS[
            "bfloat16"
        ]


@each_path
@pytest.mark.parametrize(("dk", "dv"), [(1, 1), (7, 3), (32, 200), (96, 192), (100, 60), (256, 40), (512, 8)])
def test_other_widths(backend, rng, tokens, dk, dv):
    inputs = random_inputs(rng, tokens, heads=(1, 1), dk=dk, dv=dv)
    assert_accurate(backend, inputs, initial_state=random_state(rng, inputs))


@each_path
@pytest.mark.parametrize("head_map", ["grouped", "tiled"])
@pytest.mark.parametrize("heads", [(2, 2), (2, 6), (2, 10)], ids=str)
def test_head_maps(backend, rng, tokens, heads, head_map):
    inputs = random_inputs(rng, tokens, heads)
    results = assert_accurate(backend, inputs, head_map=head_map)
    spread = np.repeat if head_map == "grouped" else lambda x, times, axis: np.concatenate([x] * times, axis)
    q, k = (spread(x, heads[1] // heads[0], axis=2) for x in inputs[:2])
    assert_same_bits(results, delta_rule(backend, (q, k, *inputs[2:])))


@each_path
@pytest.mark.parametrize("width", [64, 128, 160])
def test_decay_for_each_channel(backend, rng, tokens, width):
    q, k, v, g, beta = random_inputs(rng, tokens, dk=width, dv=64)
    inputs = (q, k, v, -rng.exponential(0.3, (*g.shape, width)).astype(np.float32), beta)
    assert_accurate(backend, inputs, initial_state=random_state(rng, inputs))


@each_path
@each_type
def test_without_the_norm(backend, rng, tokens, dtype):
    q, k, *rest = random_inputs(rng, tokens, dtype=dtype)
    k = (l2_norm_reference(k) * rng.uniform(0.1, 1.3, (*k.shape[:3], 1))).astype(dtype)
    assert_accurate(backend, (q, k, *rest), l2norm=False, scale=0.7)


@each_path
def test_eps_weighs_against_short_rows(backend, rng, tokens):
    assert_accurate(backend, random_inputs(rng, tokens), eps=50.0)


@each_path
def test_each_input_has_its_own_type(backend, rng, tokens):
    dtypes = (FLOAT32, BFLOAT16, FLOAT16, np.float64, BFLOAT16)
    assert_accurate(backend, [x.astype(t) for x, t in zip(random_inputs(rng, tokens), dtypes, strict=True)])


@each_type
def test_prefill_then_decode_matches_one_prefill(backend, rng, dtype):
    inputs = random_inputs(rng, 110, dk=128, dtype=dtype)
    whole, whole_state = delta_rule(backend, inputs)
    head, state = delta_rule(backend, between(inputs, 0, 100))
    steps = [
        delta_rule(backend, between(inputs, t, t + 1), initial_state=state, final_state=state)[0]
        for t in range(100, 110)
    ]
    assert_close(head, whole[:, :100], dtype)
    assert_close(np.concatenate(steps, axis=1), whole[:, 100:], dtype)
    assert_close(state, whole_state, dtype)


@settings(max_examples=30)
@given(
    lengths=st.lists(st.integers(0, 80), min_size=1, max_size=4),
    k_heads=st.integers(1, 2),
    ratio=st.integers(1, 3),
    dk=st.integers(8, 140),
    dv=st.integers(8, 80),
    dtype=st.sampled_from([FLOAT16, BFLOAT16, FLOAT32]),
    head_map=st.sampled_from(["grouped", "tiled"]),
)
def test_any_packed_shape(backend, lengths, k_heads, ratio, dk, dv, dtype, head_map):
    rng = np.random.default_rng([*lengths, dk, dv])
    inputs = random_inputs(rng, sum(lengths), (k_heads, k_heads * ratio), dk, dv, dtype=dtype)
    state = random_state(rng, inputs, len(lengths))
    assert_accurate(
        backend, inputs, initial_state=state, cu_seqlens=np.cumsum([0, *lengths]), head_map=head_map
    )
