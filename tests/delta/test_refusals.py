"""Dispatch, and what is refused: bad arguments, aliases and bad contents."""

import numpy as np
import pytest
from delta_support import delta_rule, random_inputs, random_state, unwritten
from support import FLOAT16, FLOAT32, assert_same_bits, normal

import hrx_runtime as hrx
from hrx_runtime.delta import sequences
from hrx_runtime.delta.api import GATED_DELTA_RULE
from hrx_runtime.dispatch.operand import Operand, packed_stride_bytes
from hrx_runtime.dispatch.targets import target_for

PREFILL = ["delta_solve_d128", "delta_scan_split_d128"]


def zeros(*shape, dtype=FLOAT32):
    return np.zeros(shape, dtype)


def valid_call(rng):
    """Two sequences of 20 tokens, one key head, two value heads, width 64."""
    arguments = dict(zip(("q", "k", "v", "g", "beta"), random_inputs(rng, 20, batch=2), strict=True))
    return arguments | {"out": unwritten((2, 20, 2, 64), FLOAT16), "l2norm": True}


@pytest.mark.parametrize(
    ("tokens", "dk", "options", "kernels"),
    [
        (15, 128, {}, ["delta_decode_split_d128"]),
        (16, 128, {}, PREFILL),
        (16, 65, {}, PREFILL),
        (16, 64, {}, ["delta_solve_d64", "delta_scan_d64"]),
        (1, 64, {}, ["delta_decode_d64"]),
        (16, 129, {}, ["delta_general"]),
        (16, 128, {"cu_seqlens": [0, 16]}, [*PREFILL, "delta_decode_split_d128"]),
        (16, 128, {"snapshots": zeros(1, 1, 2, 128, 128)}, ["delta_decode_split_d128"]),
        (16, 128, {"norm_gate": zeros(1, 16, 2, 128)}, [*PREFILL, "row_norm"]),
    ],
)
def test_which_kernels_run(rng, tokens, dk, options, kernels):
    assert hrx.explain(hrx.gated_delta_rule, *random_inputs(rng, tokens, dk=dk), **options).kernels == kernels


def test_prefill_says_why_it_declines(rng):
    plan = hrx.explain(hrx.gated_delta_rule, *random_inputs(rng, 3))
    assert "16 or more tokens without a snapshot, not 3" in plan.declined["delta_prefill"]


@pytest.mark.parametrize(
    ("shape", "change", "reason"),
    [
        ({}, {}, None),
        ({"tokens": 2}, {}, "one token"),
        ({}, {"initial_state": None}, "from an initial state"),
        ({"tokens": 2}, {"cu_seqlens": [0, 2]}, "one token"),
        ({}, {"snapshots": zeros(1, 1, 2, 128, 128)}, "without snapshots"),
        ({}, {"q": zeros(1, 1, 1, 256, dtype=FLOAT16)[..., ::2]}, "q: axis 3 has a stride of 4 bytes, not 2"),
        (
            {},
            {"v": zeros(1, 1, 2, 136, dtype=FLOAT16)[..., :128]},
            "v: axis 2 has a stride of 272 bytes, not 256",
        ),
        ({}, {"g": zeros(1, 1, 4)[..., ::2]}, "g: axis 2 has a stride of 8 bytes, not 4"),
        ({"dv": 64}, {}, "not dk=128, dv=64"),
        ({"dtype": FLOAT32}, {}, "one 16-bit type"),
        ({}, {"v": zeros(1, 1, 2, 128)}, "one 16-bit type"),
        ({}, {"g": zeros(1, 1, 2, 128)}, "no decay for each channel"),
        ({}, {"beta": zeros(1, 1, 2, dtype=np.float64)}, "float64 gate"),
        ({}, {"final_state": zeros(1, 2, 128, 128).mT}, "final_state: axis 2 has a stride of 4 bytes"),
    ],
)
def test_what_the_single_step_takes(rng, shape, change, reason):
    inputs = random_inputs(rng, **{"tokens": 1, "dk": 128, **shape})
    call = dict(
        zip(("q", "k", "v", "g", "beta"), inputs, strict=True), initial_state=random_state(rng, inputs)
    )
    plan = hrx.explain(hrx.gated_delta_rule, **call | change)
    if reason:
        assert reason in plan.declined["delta_step"]
    else:
        assert plan.kernels == ["delta_step_d128_split_float16"]


def plan_for(architecture, batch=1, tokens=1, v_heads=1, dk=128, dtype="float16"):
    arrays = dict.fromkeys("qk", (dtype, (batch, tokens, 1, dk)))
    arrays["v"] = (dtype, (batch, tokens, v_heads, 128))
    arrays |= dict.fromkeys(("g", "beta"), ("float32", (batch, tokens, v_heads)))
    arrays["initial_state"] = ("float32", (batch, v_heads, dk, 128))
    operands = {
        name: Operand(name, slot, element, shape, packed_stride_bytes(shape, element))
        for slot, (name, (element, shape)) in enumerate(arrays.items())
    }
    return GATED_DELTA_RULE.plan(
        operands, (None, True, 1e-6, "grouped", 1e-6, "silu"), target_for(architecture)
    )


@pytest.mark.parametrize(
    ("architecture", "shape", "kernel"),
    [
        ("sm_90", {"tokens": 16, "v_heads": 33}, "delta_scan_split_d128"),
        ("sm_90", {"tokens": 16, "v_heads": 34}, "delta_scan_hopper_d128"),
        ("sm_90", {"tokens": 16, "dtype": "float32"}, "delta_scan_d128"),
        ("sm_90", {"tokens": 16, "dk": 64}, "delta_scan_d64"),
        ("sm_100", {"tokens": 16, "v_heads": 33}, "delta_scan_split_d128"),
        ("sm_100", {"tokens": 16, "v_heads": 34}, "delta_scan_d128"),
        ("sm_90", {"batch": 3, "v_heads": 21}, "delta_step_d128_split_float16"),
        ("sm_90", {"batch": 2, "v_heads": 32}, "delta_step_d128_float16"),
        ("sm_90", {"batch": 640, "v_heads": 48}, "delta_step_d128_float16"),
        ("gfx1100", {"v_heads": 2**15}, "delta_step_d128_float16"),
        ("gfx1100", {"v_heads": 2**15 + 1}, "delta_decode_d128"),
    ],
)
def test_the_choice_by_card_and_size(architecture, shape, kernel):
    assert plan_for(architecture, **shape).kernels[-1] == kernel


def test_the_workspace_grows_with_the_tokens_and_no_faster():
    for tokens in (8192, 81920):
        assert plan_for("gfx1100", tokens=tokens, v_heads=48).workspace_bytes == 224 * tokens * 48


def test_what_no_kernel_takes(rng):
    with pytest.raises(hrx.UnsupportedError, match="delta_general: takes key widths up to 512, not dk=513"):
        hrx.gated_delta_rule(*random_inputs(rng, 1, dk=513))
    with pytest.raises(hrx.UnsupportedError, match="takes a width of up to 8, not 9"):
        hrx.causal_conv1d(zeros(1, 2, 8), zeros(8, 9))
    with pytest.raises(hrx.UnsupportedError, match="takes up to 5 axes, not 6"):
        hrx.l2_norm(zeros(1, 1, 1, 1, 1, 8))


POOL = zeros(3, 2, 64, 64)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": None}, TypeError, "q is None"),
        ({"q": zeros(2, 20, 1, 64, dtype=np.float64)}, TypeError, "q has dtype float64"),
        ({"q": zeros(20, 1, 64)}, ValueError, "q has shape"),
        ({"k": zeros(2, 20, 1, 32)}, ValueError, "k has shape.*dk=64"),
        ({"v": zeros(2, 19, 2, 64)}, ValueError, "v has shape.*T=20"),
        ({"v": zeros(2, 20, 2, 0)}, ValueError, "v has shape.*at least 1"),
        ({"q": zeros(2, 20, 3, 64), "k": zeros(2, 20, 3, 64)}, ValueError, "v has 2 heads and k has 3"),
        ({"g": zeros(2, 20, 1)}, ValueError, "g has shape.*v_heads=2"),
        ({"g": zeros(2, 20, 2, 32)}, ValueError, "g has shape.*dk=64"),
        ({"beta": zeros(2, 20, 2, dtype=np.int32)}, TypeError, "beta has dtype int32"),
        ({"out": zeros(2, 20, 2, 64)}, TypeError, "out has dtype float32; float16"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"eps": -1.0}, ValueError, "eps is -1.0"),
        ({"l2norm": "yes"}, TypeError, "l2norm is 'yes'"),
        ({"head_map": "ggml"}, ValueError, "head_map is 'ggml'; 'grouped' or 'tiled'"),
        ({"initial_state": zeros(2, 2, 64, 64, dtype=FLOAT16)}, TypeError, "initial_state has dtype float16"),
        ({"initial_state": POOL}, ValueError, "initial_state has shape.*sequences=2"),
        ({"final_state": POOL}, ValueError, "final_state has shape.*sequences=2"),
        ({"final_state": np.broadcast_to(POOL[:2], (2, 2, 64, 64))}, ValueError, "final_state is read-only"),
        ({"snapshots": zeros(2, 2, 64, 64)}, ValueError, "snapshots has shape"),
        ({"cu_seqlens": [0, 20]}, ValueError, "with cu_seqlens, a batch of 1"),
        ({"state_indices": [0, 1]}, ValueError, "initial_state is None"),
        ({"state_indices": [0], "initial_state": POOL}, ValueError, "state_indices has shape"),
        ({"state_indices": [0.5, 1], "initial_state": POOL}, TypeError, "state_indices is a list of float"),
        (
            {"state_indices": [0, 1], "initial_state": POOL, "final_state": POOL.copy()},
            ValueError,
            "final_state is another array",
        ),
        ({"norm_weight": zeros(64)}, ValueError, "norm_gate is None"),
        ({"norm_gate": zeros(2, 20, 2, 32)}, ValueError, "norm_gate has shape"),
        ({"norm_gate": zeros(2, 20, 2, 64), "norm_eps": -1}, ValueError, "norm_eps is -1"),
        ({"norm_gate": zeros(2, 20, 2, 64), "norm_activation": None}, ValueError, "norm_activation is None"),
    ],
)
def test_bad_arguments_of_the_delta_rule(rng, change, error, message):
    call = valid_call(rng)
    with pytest.raises(error, match=message):
        hrx.gated_delta_rule(**call | change)
    assert np.isnan(call["out"]).all()
    assert np.isfinite(hrx.gated_delta_rule(**call)[0]).all()


X = zeros(1, 5, 8, dtype=FLOAT16)


@pytest.mark.parametrize(
    ("function", "arguments", "options", "message"),
    [
        (hrx.l2_norm, [zeros()], {}, r"x has shape \(\)"),
        (hrx.l2_norm, [zeros(8, dtype=np.int32)], {}, "x has dtype int32"),
        (hrx.l2_norm, [X], {"eps": -1}, "eps is -1"),
        (hrx.l2_norm, [X], {"out": X[0].copy()}, "out has shape"),
        (hrx.gated_rms_norm, [X, None], {}, "gate is None"),
        (hrx.gated_rms_norm, [X, X[0]], {}, "gate has shape"),
        (hrx.gated_rms_norm, [X, X, zeros(5)], {}, "weight has shape.*channels=8"),
        (hrx.gated_rms_norm, [X, X], {"activation": "gelu"}, "activation is 'gelu'"),
        (hrx.causal_conv1d, [X[0], zeros(8, 4)], {}, "x has shape"),
        (hrx.causal_conv1d, [X, zeros(4, 8)], {}, "weight has shape.*channels=8"),
        (hrx.causal_conv1d, [X, zeros(8, 0)], {}, "weight has shape.*at least 1"),
        (hrx.causal_conv1d, [X, zeros(8, 4), zeros(4)], {}, "bias has shape"),
        (hrx.causal_conv1d, [X, zeros(8, 4)], {"activation": "sigmoid"}, "activation is 'sigmoid'"),
        (hrx.causal_conv1d, [X, zeros(8, 4)], {"initial_state": zeros(1, 8, 3)}, "past_tokens=3"),
        (hrx.causal_conv1d, [X, zeros(8, 4)], {"cu_seqlens": []}, "cu_seqlens is empty"),
        (hrx.causal_conv1d, [X, zeros(8, 4)], {"out": X}, "out is written and shares memory with x"),
    ],
)
def test_bad_arguments_of_its_neighbours(function, arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(*arguments, **options)


def test_aliases_are_refused_with_nothing_written(backend, rng):
    inputs = random_inputs(rng, 4, dtype=FLOAT32)
    states = normal(rng, (1, 3, 2, 64, 64), FLOAT32)
    before = states.copy()
    shifted = states.reshape(-1)[1 : 1 + states[:, 0].size].reshape(1, 2, 64, 64)
    for options in (
        {"initial_state": states[:, 0], "final_state": shifted},
        {"initial_state": states[:, 0], "final_state": states[:, 0].mT},
        {"initial_state": states[:, 1], "snapshots": states},
        {"final_state": states[:, 2], "snapshots": states},
        {"initial_state": states[0], "state_indices": [0], "snapshots": states[:, 1:]},
        {"initial_state": states[:, 0], "out": states.reshape(1, -1, 2, 64)[:, :4]},
        {"out": inputs[2]},
    ):
        with pytest.raises(hrx.AliasError, match="is written and shares memory with"):
            delta_rule(backend, inputs, **options)
    assert_same_bits(states, before)


def test_disjoint_views_of_one_buffer_and_equal_views_pass(backend, rng):
    inputs = random_inputs(rng, 4, batch=2)
    states = normal(rng, (2, 3, 2, 64, 64), FLOAT32)
    _, expected = delta_rule(backend, inputs, initial_state=states[:, 0].copy())
    delta_rule(backend, inputs, initial_state=states[:, 0], final_state=states[:, 0], snapshots=states[:, 1:])
    assert_same_bits((states[:, 0], states[:, 2]), (expected, expected))


def test_a_pool_may_be_named_as_the_final_state(rng):
    inputs = random_inputs(rng, 1)
    pool = zeros(2, 2, 64, 64)
    assert hrx.gated_delta_rule(*inputs, initial_state=pool, final_state=pool, state_indices=[1])[1] is pool
    assert pool.any(axis=(1, 2, 3)).tolist() == [False, True]


each_bad_content = pytest.mark.parametrize(
    ("cu_seqlens", "state_indices", "message"),
    [
        ([-(2**40), 20, 40], [0, 1], r"cu_seqlens\[0\] is -1099511627776; 0 is"),
        ([0, 2**31 + 5, 40], [0, 1], r"cu_seqlens\[2\] is 40; at least the boundary before it"),
        ([0, 20, 4000], [0, 1], r"cu_seqlens\[2\] is 4000; 40 \(the number of tokens\)"),
        ([0, 20, 40], [0, 2], r"state_indices\[1\] is 2; less than 2"),
        ([0, 20, 40], [2**32 + 2, 0], r"state_indices\[0\] is 4294967298; less than 2"),
        ([0, 20, 40], [1, 1], r"state_indices\[1\] is 1; a slot that no other sequence has"),
    ],
)


@each_bad_content
def test_bad_contents_raise(backend, rng, monkeypatch, cu_seqlens, state_indices, message):
    if backend.on_gpu:
        monkeypatch.setenv("HRX_CHECK", "1")
    contents = {"cu_seqlens": np.array(cu_seqlens), "state_indices": np.array(state_indices)}
    pool = zeros(2, 2, 64, 64)
    with pytest.raises(ValueError, match=message):
        delta_rule(backend, random_inputs(rng, 40), initial_state=pool, **contents)
    assert not pool.any()
    with pytest.raises(ValueError, match=message):
        backend.run(hrx.causal_conv1d, zeros(1, 40, 8), zeros(8, 4), initial_state=zeros(2, 3, 8), **contents)


@each_bad_content
def test_unchecked_bad_contents_stay_in_bounds(backend, rng, monkeypatch, cu_seqlens, state_indices, message):
    """Arrays lie between margins of NaN, which a stray read would spread and a stray write would replace."""

    def within_margins(x, axis):
        widths = [(2, 2) if i == axis else (0, 0) for i in range(x.ndim)]
        padded = np.pad(x, widths, constant_values=np.nan)
        return padded, padded[(slice(None),) * axis + (slice(2, -2),)]

    monkeypatch.delenv("HRX_CHECK", raising=False)
    monkeypatch.setattr(sequences.check, "expect_within", lambda *_: None)
    contents = {"cu_seqlens": np.array(cu_seqlens), "state_indices": np.array(state_indices)}
    inputs = [within_margins(x, 1)[1] for x in random_inputs(rng, 40)]
    for function, arguments, result_like, state_shape, options in (
        (hrx.gated_delta_rule, inputs, inputs[2], (2, 64, 64), {"l2norm": True}),
        (hrx.causal_conv1d, (inputs[0][:, :, 0], zeros(64, 4)), inputs[0][:, :, 0], (3, 64), {}),
    ):
        outs, out = within_margins(np.zeros_like(result_like), 1)
        pools, pool = within_margins(zeros(2, *state_shape), 0)
        backend.run(function, *arguments, out=out, initial_state=pool, **contents, **options)
        for padded, inner in ((outs, out), (pools, pool)):
            assert np.isfinite(inner).all()
            assert np.isfinite(padded).sum() == inner.size
