"""Packed sequences, pools, updates in place, snapshots and batch invariance."""

from itertools import pairwise

import numpy as np
import pytest
from delta_support import (
    assert_accurate,
    assert_close,
    between,
    delta_rule,
    each_path,
    random_inputs,
    random_state,
    restrided,
    unwritten,
)
from support import FLOAT16, assert_same_bits, each_16_bit_type, needs_gpu, normal

import hrx_runtime as hrx
from hrx_runtime.delta.reference import gated_delta_rule_reference

BOUNDARIES = np.cumsum([0, 1, 0, 70, 15, 16, 0, 32, 3, 33, 0])


@pytest.mark.parametrize("as_given", [list, np.int32, np.int64])
def test_a_packed_sequence_has_the_bits_that_it_has_alone(backend, rng, as_given):
    inputs = random_inputs(rng, BOUNDARIES[-1])
    initial = random_state(rng, inputs, len(BOUNDARIES) - 1)
    cu_seqlens = as_given(BOUNDARIES.tolist())
    out, final = assert_accurate(backend, inputs, initial_state=initial, cu_seqlens=cu_seqlens)
    for i, (start, stop) in enumerate(pairwise(BOUNDARIES)):
        alone = delta_rule(backend, between(inputs, start, stop), initial_state=initial[i : i + 1])
        assert_same_bits((out[:, start:stop], final[i : i + 1]), alone)
    assert_same_bits(final[1], initial[1])


@each_path
@pytest.mark.parametrize("width", [64, 128, 136])
def test_neighbours_in_the_batch_change_no_bit(backend, rng, tokens, width):
    inputs = random_inputs(rng, tokens, (1, 1), dk=width, dv=32, batch=3)
    alone = delta_rule(backend, [x[1:2] for x in inputs])
    for x in inputs:
        x[0], x[2] = np.nan, np.inf
    assert_same_bits(tuple(result[1:2] for result in delta_rule(backend, inputs)), alone)
    packed = [x.reshape(1, -1, *x.shape[2:]) for x in inputs]
    out, state = delta_rule(backend, packed, cu_seqlens=np.arange(4) * tokens)
    assert_same_bits((out[:, tokens : 2 * tokens], state[1:2]), alone)


@each_16_bit_type
@pytest.mark.parametrize("state_size", [0, 1, 1e-12, 1e12])
def test_every_scan_gives_the_same_bits(backend, rng, monkeypatch, dtype, state_size):
    """On sm_90, the second is Hopper's."""
    inputs = random_inputs(rng, 1100 if backend.on_gpu else 110, dk=128, dv=88, dtype=dtype)
    inputs[1][:, 32:64] += 3 * inputs[1][:, :1]  # a precise chunk
    inputs[2][:, 70] *= 1e4  # and a steep one
    inputs[3][:, [0, 71]] = -30
    inputs[2][:, 71:] /= 100
    options = {"initial_state": state_size * random_state(rng, inputs)}
    results, scans = [], []
    for disabled in ("", "*split*", "*hopper* *split*"):
        monkeypatch.setenv("HRX_DISABLE", disabled)
        scans.append(backend.explain(hrx.gated_delta_rule, *inputs, **options).kernels[-1])
        results.append(assert_accurate(backend, inputs, **options))
        assert_same_bits(results[-1], results[0])
    assert scans[::2] == ["delta_scan_split_d128", "delta_scan_d128"]


def test_split_and_whole_heads_give_the_same_bits(backend, rng):
    inputs = random_inputs(rng, 2, (1, 4), dk=128, batch=32)
    one = [x[:1] for x in inputs]
    assert backend.explain(hrx.gated_delta_rule, *inputs).kernels == ["delta_decode_d128"]
    assert backend.explain(hrx.gated_delta_rule, *one).kernels == ["delta_decode_split_d128"]
    assert_same_bits(tuple(x[:1] for x in assert_accurate(backend, inputs)), delta_rule(backend, one))


@each_16_bit_type
@pytest.mark.parametrize("gates", [np.float32, None], ids=["float32 gates", "16-bit gates"])
@pytest.mark.parametrize("options", [{}, {"l2norm": False, "head_map": "tiled"}], ids=["norm", "tiled"])
@pytest.mark.parametrize(("v_heads", "group"), [(4, "delta_step_d128_split"), (22, "delta_step_d128")])
def test_the_single_step_gives_the_bits_of_decode(backend, rng, dtype, gates, options, v_heads, group):
    q, k, v, g, beta = random_inputs(rng, 1, (2, v_heads), dk=128, batch=3, dtype=dtype)
    inputs = (q, k, v, g.astype(gates or dtype), beta.astype(gates or dtype))
    v[1] = np.nan
    pool = random_state(rng, inputs, 4)
    options = {**options, "state_indices": [3, -1, 0]}
    plan = backend.explain(hrx.gated_delta_rule, *inputs, initial_state=pool, **options)
    assert plan.kernels[-1] == f"{group}_{dtype.name}"
    packed = [x.swapaxes(0, 1) for x in inputs]
    out, state = delta_rule(backend, packed, initial_state=pool.copy(), cu_seqlens=[0, 1, 2, 3], **options)
    assert_same_bits(
        assert_accurate(backend, inputs, initial_state=pool, **options), (out.swapaxes(0, 1), state)
    )


@pytest.mark.parametrize("head_map", ["grouped", "tiled"])
def test_a_step_on_views_of_one_projection_and_in_place(backend, rng, head_map):
    q, k, v = np.split(normal(rng, (9, 1, 21, 128)), [3, 6], axis=2)
    inputs = (q, k, v, *random_inputs(rng, 1, (3, 15), dk=1, batch=9)[3:])
    state = random_state(rng, inputs)
    options = {"initial_state": state, "head_map": head_map}
    assert backend.explain(hrx.gated_delta_rule, *inputs, **options).kernels == ["delta_step_d128_float16"]
    whole = assert_accurate(backend, inputs, **options)
    last = state[8:].copy()
    alone = delta_rule(
        backend, [x[8:] for x in inputs], initial_state=last, final_state=last, head_map=head_map
    )
    assert_same_bits(alone, tuple(x[8:] for x in whole))


@each_path
def test_state_in_place(backend, rng, tokens):
    inputs = random_inputs(rng, tokens, dk=128)
    state = random_state(rng, inputs)
    before = state.copy()
    expected = delta_rule(backend, inputs, initial_state=state)
    assert_same_bits(state, before)
    out, final = delta_rule(backend, inputs, initial_state=state, final_state=state)
    assert final is state
    assert_same_bits((out, state), expected)


@pytest.mark.parametrize("offset_bytes", [0, 2], ids=["aligned", "densified"])
def test_packed_sequences_in_a_pool(backend, rng, offset_bytes):
    inputs = random_inputs(rng, BOUNDARIES[-1])
    before = random_state(rng, inputs, 12)
    pool = restrided(before, before.strides, offset_bytes)
    indices = [11, 3, 0, -1, 7, -5, -1, 2, 9, 5]
    out, _ = assert_accurate(
        backend, inputs, initial_state=pool, cu_seqlens=BOUNDARIES, state_indices=indices
    )
    untouched = [1, 3, 4, 5, 6, 8, 10]
    assert_same_bits(pool[untouched], before[untouched])
    assert not out[:, BOUNDARIES[3] : BOUNDARIES[4]].any()


@pytest.mark.parametrize(("tokens", "kept"), [(4, 4), (9, 8), (19, 4), (20, 4), (70, 3)])
def test_snapshots_hold_the_last_states(backend, rng, tokens, kept):
    inputs = random_inputs(rng, tokens, batch=2)
    initial, snapshots = random_state(rng, inputs), unwritten((2, kept, 2, 64, 64))
    out, final = delta_rule(backend, inputs, initial_state=initial, snapshots=snapshots)
    assert_same_bits(snapshots[:, -1], final)
    for i, stop in enumerate(range(tokens - kept + 1, tokens + 1)):
        exact = gated_delta_rule_reference(*between(inputs, 0, stop), initial_state=initial, l2norm=True)
        assert_close(out[:, :stop], exact[0], FLOAT16)
        assert_close(snapshots[:, i], exact[1], FLOAT16)


def test_rolling_back_a_draft_leaves_no_trace(backend, rng):
    draft = random_inputs(rng, 5, dk=128)
    initial, snapshots = random_state(rng, draft), unwritten((1, 5, 2, 128, 128))
    for x in draft:
        x[:, 2:] = np.nan
    out, _ = delta_rule(backend, draft, initial_state=initial, snapshots=snapshots)
    accepted = delta_rule(backend, between(draft, 0, 2), initial_state=initial)
    assert_same_bits((out[:, :2], snapshots[:, 1]), accepted)


def test_a_short_or_skipped_sequence_leaves_snapshots_alone(backend, rng):
    inputs = random_inputs(rng, 45)
    pool, snapshots = random_state(rng, inputs, 3), unwritten((3, 3, 2, 64, 64))
    options = {"cu_seqlens": [0, 2, 5, 45], "state_indices": [2, -1, 0], "snapshots": snapshots}
    delta_rule(backend, inputs, initial_state=pool, **options)
    written = np.isfinite(snapshots).any(axis=(2, 3, 4))
    assert written.tolist() == [[False, True, True], [False] * 3, [True] * 3]
    assert_same_bits(snapshots[::2, -1], pool[[2, 0]])


@pytest.mark.parametrize(("batch", "tokens", "heads"), [(0, 20, (1, 2)), (2, 0, (1, 2)), (2, 20, (0, 0))])
def test_empty_inputs(backend, rng, batch, tokens, heads):
    inputs = random_inputs(rng, tokens, heads, batch=batch)
    initial = random_state(rng, inputs)
    out, final = delta_rule(backend, inputs, initial_state=initial)
    assert out.shape == inputs[2].shape
    assert_same_bits(final, initial)
    assert not delta_rule(backend, inputs)[1].any()


@needs_gpu
def test_a_graph_replays_with_other_lengths_and_slots():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    inputs = random_inputs(rng, 80)
    initial = random_state(rng, inputs, 3)
    *on_gpu, pool = (torch.from_numpy(x).cuda() for x in (*inputs, initial))
    boundaries, slots = torch.tensor([0, 79, 80]).cuda(), torch.tensor([0, 1]).cuda()
    options = {"l2norm": True, "cu_seqlens": boundaries, "state_indices": slots}
    hrx.gated_delta_rule(*on_gpu, initial_state=pool.clone(), **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = hrx.gated_delta_rule(*on_gpu, initial_state=pool, **options)
    boundaries[1], slots[0] = 3, 2
    graph.replay()
    expected = gated_delta_rule_reference(
        *inputs, initial_state=initial, l2norm=True, cu_seqlens=[0, 3, 80], state_indices=[2, 1]
    )
    for actual, exact in zip((out, pool), expected, strict=True):
        assert_close(actual.cpu().numpy(), exact, FLOAT16)
