"""The backward of the delta rule, its convolution, the norms and `rope`, against float64 autograd."""

import gradient_support as plain
import numpy as np
import pytest
from cache_layouts import offsets
from gradient_support import assert_accurate_gradients
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    assert_same_bits,
    each_16_bit_type,
    each_type,
    normal,
    picker,
    restrided,
)

import hrx_runtime as hrx


def rule_inputs(rng, batch, tokens, heads=(1, 2), dk=16, dv=24, dtype=FLOAT32, by_channel=False, rate=0.05):
    each_head = (batch, tokens, heads[1])
    arguments = {
        "q": normal(rng, (batch, tokens, heads[0], dk), dtype),
        "k": (normal(rng, (batch, tokens, heads[0], dk), FLOAT32) / (1 + dk**0.5) / 1.5).astype(dtype),
        "v": normal(rng, (*each_head, dv), dtype),
        "g": -rate * rng.random((*each_head, dk) if by_channel else each_head, FLOAT32),
        "beta": rng.random(each_head, FLOAT32).astype(dtype),
    }
    return normal(rng, (*each_head, dv), dtype), arguments


def check(backend, name, arguments, grad_out, grad_final_state=None):
    backward = getattr(hrx, f"{name}_backward")
    stateful = {"grad_final_state": grad_final_state} if "norm" not in name else {}
    found = backend.run(backward, grad_out, **arguments, **stateful)
    assert_accurate_gradients(found, getattr(plain, name), arguments, (grad_out, *stateful.values()))
    rng = np.random.default_rng(0)
    views = {name: restrided(rng, x) for name, x in (arguments | stateful).items()}
    assert_same_bits(backend.run(backward, restrided(rng, grad_out), **views), found)
    return found


@settings(max_examples=50)
@given(seed=st.integers(0, 2**32 - 1))
def test_the_rule_in_any_combination(backend, seed):
    rng = np.random.default_rng(seed)
    pick = picker(rng)

    dk, dv = pick((16, 24), (64, 64), (128, 32), (70, 131), (5, 3), (136, 9))
    lengths = rng.permutation([pick(7, 16, 33, 128, 140) if dk * dv < 5000 and dk <= 128 else 19, 0, 1])
    is_packed, heads, dtype = rng.integers(2), pick((1, 1), (1, 2), (2, 4)), pick(FLOAT16, BFLOAT16, FLOAT32)
    shape, sequences = ((1, lengths.sum()), 3) if is_packed else ((2, lengths.max()), 2)
    grad_out, arguments = rule_inputs(rng, *shape, heads, dk, dv, dtype, rng.integers(2), pick(0.05, 3))
    state_shape = (sequences, heads[1], dk, dv)
    options = {
        "scale": 0.3,
        "initial_state": normal(rng, state_shape, FLOAT32),
        "l2norm": True,
        "head_map": "tiled",
        "norm_gate": normal(rng, grad_out.shape, dtype),
    }
    arguments |= {name: value for name, value in options.items() if rng.integers(2)}
    if "norm_gate" in arguments and rng.integers(2):
        arguments |= {"norm_weight": normal(rng, dv, FLOAT32), "norm_activation": pick("silu", "sigmoid")}
    if is_packed:
        arguments["cu_seqlens"] = offsets(lengths)
    grad_final_state = normal(rng, state_shape, FLOAT32) if rng.integers(2) else None
    check(backend, "gated_delta_rule", arguments, grad_out, grad_final_state)


@pytest.mark.parametrize("by_channel", [False, True])
def test_many_spans_and_a_decay_that_forgets_everything(backend, rng, by_channel):
    grad_out, arguments = rule_inputs(rng, 1, 600, (1, 1), by_channel=by_channel, rate=0.002)
    arguments["g"][:, [40, 512]] = -np.inf
    grad_g = check(backend, "gated_delta_rule", arguments | {"l2norm": True}, grad_out)[3]
    assert not grad_g[:, [40, 512]].any()


@each_16_bit_type
def test_a_sequence_of_the_rule_has_its_own_bits(backend, rng, dtype):
    lengths = [5, 0, 150, 130, 3]
    grad_out, arguments = rule_inputs(rng, 1, sum(lengths), dtype=dtype)
    arrays = {"grad_out": grad_out, **arguments, "norm_gate": normal(rng, grad_out.shape)}
    arrays["v"][:, :5] = np.nan
    together = backend.run(hrx.gated_delta_rule_backward, **arrays, l2norm=True, cu_seqlens=offsets(lengths))
    for own in (np.s_[:, 5:155], np.s_[:, 155:285], np.s_[:, 285:]):
        alone = backend.run(
            hrx.gated_delta_rule_backward, l2norm=True, **{n: x[own] for n, x in arrays.items()}
        )
        assert_same_bits(tuple(x[own] for x in together), alone)


def chunk_inputs(rng, batch, tokens, heads=(1, 2), dk=128, dv=72, rate=0.05):
    grad_out, arguments = rule_inputs(rng, batch, tokens, heads, dk, dv, BFLOAT16, rate=rate)
    return grad_out, arguments | {"l2norm": True}


def test_what_the_matrix_units_take(rng):
    def explain(**changes):
        return hrx.explain(hrx.gated_delta_rule_backward, grad_out, **arguments | changes)

    grad_out, arguments = chunk_inputs(rng, 1, 40, dv=128)
    assert all("chunk" in name for name in explain().kernels)
    wide = np.ones((1, 40, 1, 136), BFLOAT16)
    for reason, changes in (
        ("with l2norm", {"l2norm": False}),
        ("takes bfloat16", {"k": arguments["k"].astype(FLOAT16)}),
        ("one decay for each head", {"g": np.zeros((1, 40, 2, 128), FLOAT32)}),
        ("head sizes up to 128", {"q": wide, "k": wide}),
    ):
        plan = explain(**changes)
        assert "delta_backward_rows" in plan.kernels
        assert reason in repr(plan)


@settings(max_examples=25)
@given(seed=st.integers(0, 2**32 - 1))
@example(seed=33179)  # one token between two states
def test_the_matrix_units_in_any_combination(backend, seed):
    rng = np.random.default_rng(seed)
    pick = picker(rng)
    (dk, dv), heads = pick((128, 128), (16, 24), (96, 67), (5, 3)), pick((1, 1), (1, 3), (2, 4))
    lengths = rng.permutation([pick(7, 32, 33, 100), 0, 1])
    packing = pick({}, {"cu_seqlens": offsets(lengths)})
    shape, sequences = ((1, lengths.sum()), 3) if packing else ((2, lengths.max()), 2)
    grad_out, arguments = chunk_inputs(rng, *shape, heads, dk, dv, pick(0.002, 0.05, 3))
    state, grad_state = normal(rng, (2, sequences, heads[1], dk, dv), FLOAT32)
    options = {
        "scale": -0.3,
        "initial_state": state,
        "head_map": "tiled",
        "eps": 2.0,
        "norm_gate": normal(rng, grad_out.shape, BFLOAT16),
    }
    arguments |= {name: value for name, value in options.items() if rng.integers(2)}
    check(backend, "gated_delta_rule", arguments | packing, grad_out, pick(None, grad_state))


@pytest.mark.parametrize("tokens", [1, 5, 32])
def test_the_matrix_units_on_a_few_tokens_between_two_states(backend, rng, tokens):
    grad_out, arguments = chunk_inputs(rng, 4, tokens, (2, 4), dk=120, dv=67)
    state, grad_state = normal(rng, (2, 4, 4, 120, 67), FLOAT32)
    check(backend, "gated_delta_rule", arguments | {"initial_state": state}, grad_out, grad_state)


@pytest.mark.parametrize(("likeness", "betas"), [(3, (0, 2)), (10, (1.8, 2)), (1e4, (0.5, 1))])
def test_the_matrix_units_on_keys_that_are_much_alike(backend, rng, likeness, betas):
    grad_out, arguments = chunk_inputs(rng, 1, 200, (1, 1), dv=32, rate=0.01)
    for name in "qk":
        own, common = normal(rng, arguments[name].shape, FLOAT32), normal(rng, 128, FLOAT32)
        arguments[name] = (own + likeness * common).astype(BFLOAT16)
    arguments["beta"] = rng.uniform(*betas, (1, 200, 1)).astype(BFLOAT16)
    check(backend, "gated_delta_rule", arguments, grad_out)


@pytest.mark.parametrize(("of_values", "of_gradient"), [(2.0**50, 2.0**-80), (2.0**-60, 2.0**40)])
def test_the_matrix_units_follow_any_size_of_values(backend, rng, of_values, of_gradient):
    """A power of two moves no other bit, though float16 could hold none of these."""
    grad_out, arguments = chunk_inputs(rng, 1, 70)
    state = normal(rng, (1, 2, 128, 72), FLOAT32)
    plain_size = backend.run(hrx.gated_delta_rule_backward, grad_out, **arguments, initial_state=state)
    arguments["v"] = (arguments["v"].astype(FLOAT32) * of_values).astype(BFLOAT16)
    grad_out = (grad_out.astype(FLOAT32) * of_gradient).astype(BFLOAT16)
    found = backend.run(hrx.gated_delta_rule_backward, grad_out, **arguments, initial_state=state * of_values)
    both = of_values * of_gradient
    factors = both, both, of_gradient, both, both, of_gradient
    pairs = zip(plain_size, factors, strict=True)
    assert_same_bits(found, tuple((x.astype(FLOAT32) * factor).astype(x.dtype) for x, factor in pairs))


def test_the_matrix_units_forget_a_huge_state_and_pass_over_padding(backend, rng):
    grad_out, arguments = chunk_inputs(rng, 1, 100, rate=0.002)
    arguments["initial_state"] = 1e25 * normal(rng, (1, 2, 128, 72), FLOAT32)
    arguments["g"][:, [0, 40, 95]] = -np.inf
    padding = np.s_[:, 50:60]
    arguments["v"][padding], arguments["beta"][padding], arguments["q"][padding] = 1e15, 0, 0
    arguments["k"][:, 70] = 0
    grad_g = check(backend, "gated_delta_rule", arguments, grad_out)[3]
    assert not grad_g[:, [0, 40, 95]].any()


def test_the_widest_key(backend, rng):
    grad_out, arguments = rule_inputs(rng, 1, 6, dk=512, dv=10)
    check(backend, "gated_delta_rule", arguments, grad_out)
    grad_out, arguments = rule_inputs(rng, 1, 6, dk=513, dv=10)
    with pytest.raises(hrx.UnsupportedError, match="key widths up to 512"):
        hrx.gated_delta_rule_backward(grad_out, **arguments)


def test_without_tokens_the_states_gradient_passes_through(backend, rng):
    grad_out, arguments = rule_inputs(rng, 2, 0)
    state, grad_state = normal(rng, (2, 2, 2, 16, 24), FLOAT32)
    arguments |= {"initial_state": state, "norm_gate": grad_out, "norm_weight": np.ones(24)}
    found = backend.run(hrx.gated_delta_rule_backward, grad_out, **arguments, grad_final_state=grad_state)
    assert_same_bits(found[5], grad_state)
    assert found[7].tolist() == [0] * 24


@pytest.mark.parametrize(
    ("dtype", "of_value_head", "of_key_head"), [(BFLOAT16, 3244, 528), (FLOAT16, 3584, 1024)]
)
def test_the_rules_workspace_is_what_the_manual_says(rng, dtype, of_value_head, of_key_head):
    grad_out, arguments = rule_inputs(rng, 1, 1024, (2, 4), 128, 128, dtype)
    plan = hrx.explain(hrx.gated_delta_rule_backward, grad_out, **arguments, l2norm=True)
    assert plan.workspace_bytes == 1024 * (4 * of_value_head + 2 * of_key_head)


@settings(max_examples=60)
@given(seed=st.integers(0, 2**32 - 1))
def test_the_convolution_in_any_combination(backend, seed):
    rng = np.random.default_rng(seed)
    dtype, width = (FLOAT16, BFLOAT16, FLOAT32)[rng.integers(3)], rng.integers(1, 9)
    lengths, channels = rng.permutation([rng.choice([3, 64, 66, 200]), 0, 2]), rng.choice([21, 130])
    is_packed = rng.integers(2)
    shape, sequences = ((1, lengths.sum()), 3) if is_packed else ((2, lengths.max()), 2)
    grad_out, x = normal(rng, (2, *shape, channels), dtype)
    state, grad_state = normal(rng, (2, sequences, width - 1, channels), dtype)
    options = {"bias": normal(rng, channels, dtype), "activation": None, "initial_state": state}
    arguments = {"x": x, "weight": normal(rng, (channels, width), dtype)}
    arguments |= {name: value for name, value in options.items() if rng.integers(2)}
    if is_packed:
        arguments["cu_seqlens"] = offsets(lengths)
    check(backend, "causal_conv1d", arguments, grad_out, grad_state if rng.integers(2) else None)


def test_too_wide_a_convolution_is_refused():
    with pytest.raises(hrx.UnsupportedError, match="width of up to 8, not 9"):
        hrx.causal_conv1d_backward(*np.ones((2, 1, 4, 3), FLOAT32), np.ones((3, 9)))


@each_type
@pytest.mark.parametrize("shape", [(40,), (70, 128), (2, 3, 2, 3, 131)], ids=str)
def test_the_norms(backend, rng, dtype, shape):
    grad_out, x, gate = normal(rng, (3, *shape), dtype)
    check(backend, "l2_norm", {"x": x, "eps": 0.5}, grad_out)
    check(backend, "gated_rms_norm", {"x": x, "gate": gate, "activation": "sigmoid"}, grad_out)
    check(
        backend, "gated_rms_norm", {"x": x, "gate": gate, "weight": normal(rng, shape[-1], dtype)}, grad_out
    )


@pytest.mark.parametrize(("size", "eps"), [(0, 1e-6), (0, 100.0), (1e-30, 0.0), (1e30, 1e-6)])
def test_a_norm_of_a_row_whose_squares_leave_float32(backend, rng, size, eps):
    grad_out, x = normal(rng, (2, 3, 16), FLOAT32)
    arguments = {"x": x * np.float32(size), "eps": eps}
    expected = plain.autograd(plain.l2_norm, arguments, [grad_out], exact=True)["x"]
    found = backend.run(hrx.l2_norm_backward, grad_out, **arguments)
    assert np.linalg.norm(found - expected) < 1e-6 * np.linalg.norm(expected)


def test_a_norms_gradient_may_replace_the_incoming_one_but_not_the_input(backend, rng):
    grad_out, x = normal(rng, (2, 5, 200))
    expected = backend.run(hrx.l2_norm_backward, grad_out, x)
    assert_same_bits(backend.run(hrx.l2_norm_backward, grad_out, x, grad_x=grad_out), expected)
    with pytest.raises(hrx.AliasError):
        backend.run(hrx.l2_norm_backward, grad_out, x, grad_x=x)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rotary_dim": 8, "interleaved": True, "scale": 1.3},
        {"inv_freq": np.linspace(0, 1, 8), "sections": (2, 3, 3), "section_mode": "cyclic"},
    ],
    ids=lambda options: "+".join(options),
)
def test_ropes_backward_is_its_transpose(backend, rng, options):
    """Each head of the identity gives one row of the token's matrix."""
    positions = rng.integers(0, 10**6, (3, 5) if "sections" in options else 5)
    identity = np.broadcast_to(np.eye(16, dtype=FLOAT32), (5, 16, 16))
    matrices = backend.run(hrx.rope, identity, positions, **options)
    np.testing.assert_allclose(
        backend.run(hrx.rope_backward, identity, positions, **options), matrices.mT, atol=1e-6
    )
    assert not np.allclose(matrices, matrices.mT)
