"""`causal_conv1d`, and the whole layer that it starts."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from delta_support import assert_close, random_inputs, restrided, unwritten
from support import FLOAT16, FLOAT32, assert_same_bits, each_type, normal

import hrx_runtime as hrx
from hrx_runtime.delta.reference import (
    causal_conv1d_reference,
    gated_delta_rule_reference,
    gated_rms_norm_reference,
)


def random_conv(rng, tokens, channels=24, width=4, batch=1, sequences=None, dtype=FLOAT16):
    """x, weight, bias and a state."""
    shapes = (
        (batch, tokens, channels),
        (channels, width),
        channels,
        (sequences or batch, width - 1, channels),
    )
    return [normal(rng, shape, dtype) for shape in shapes]


def assert_accurate(backend, x, *parameters, **options):
    expected, expected_state = causal_conv1d_reference(x, *parameters, **options)
    out, state = backend.run(hrx.causal_conv1d, x, *parameters, **options)
    assert out.dtype == x.dtype
    assert_close(out, expected, x.dtype)
    np.testing.assert_array_equal(state.astype(np.float64), expected_state, strict=True)
    return out, state


def test_the_reference_is_torch_conv1d(rng):
    x, weight, bias, _ = (array.astype(np.float64) for array in random_conv(rng, 9))
    tensors = map(torch.from_numpy, (x.mT, weight[:, None], bias))
    expected = torch.nn.functional.silu(torch.nn.functional.conv1d(*tensors, padding=3, groups=24))
    np.testing.assert_allclose(causal_conv1d_reference(x, weight, bias)[0], expected[..., :9].mT, rtol=1e-12)


@each_type
@pytest.mark.parametrize("tokens", [0, 1, 2, 32, 33, 70])
@pytest.mark.parametrize(("width", "channels"), [(1, 8), (2, 13), (4, 520), (5, 16), (8, 21)])
def test_shapes(backend, rng, dtype, tokens, width, channels):
    x, weight, bias, state = random_conv(rng, tokens, channels, width, batch=2, dtype=dtype)
    assert_accurate(backend, x, weight, bias, initial_state=state)
    assert_accurate(backend, x, weight, activation=None)


@pytest.mark.parametrize("state_dtype", [FLOAT16, FLOAT32], ids=str)
def test_cutting_a_sequence_changes_no_bit(backend, rng, state_dtype):
    x, weight, bias, state = random_conv(rng, 80)
    state = state.astype(state_dtype)
    expected = assert_accurate(backend, x, weight, bias, initial_state=state)
    pieces = [
        backend.run(
            hrx.causal_conv1d, x[:, start:stop], weight, bias, initial_state=state, final_state=state
        )[0]
        for start, stop in pairwise([0, 1, 3, 3, 70, 71, 80])
    ]
    assert_same_bits((np.concatenate(pieces, axis=1), state), expected)


def test_packed_sequences_in_a_pool(backend, rng):
    boundaries, indices = [0, 1, 1, 41, 43, 110, 115], [6, 0, -1, 2, 4, 5]
    x, weight, bias, pool = random_conv(rng, 115, sequences=7)
    x[:, 1:41] = np.nan
    before = pool.copy()
    out, returned = assert_accurate(
        backend, x, weight, bias, initial_state=pool, cu_seqlens=boundaries, state_indices=indices
    )
    assert returned is pool
    alone = backend.run(hrx.causal_conv1d, x[:, 43:110], weight, bias, initial_state=before[4:5])
    assert_same_bits((out[:, 43:110], pool[4:5]), alone)


@pytest.mark.parametrize("tokens", [2, 4, 40])
def test_snapshots_roll_back(backend, rng, tokens):
    x, weight, bias, initial = random_conv(rng, tokens, batch=2)
    state, snapshots = initial.copy(), unwritten((2, 4, 3, 24), FLOAT16)
    backend.run(
        hrx.causal_conv1d, x, weight, bias, initial_state=state, final_state=state, snapshots=snapshots
    )
    for i, stop in enumerate(range(tokens - 3, tokens + 1)):
        expected = (
            causal_conv1d_reference(x[:, :stop], weight, initial_state=initial)[1] if stop > 0 else np.nan
        )
        np.testing.assert_array_equal(snapshots[:, i], expected)


@pytest.mark.parametrize(
    "view",
    [np.asfortranarray, lambda x: restrided(x, x.strides, 2), lambda x: restrided(x, x.strides, 1)],
    ids=["channels first", "odd element offset", "odd byte offset"],
)
def test_views_change_no_bit(backend, rng, view):
    def conv(x, weight, bias, state):
        return backend.run(hrx.causal_conv1d, x, weight, bias, initial_state=state, final_state=state)

    arrays = random_conv(rng, 37, batch=2)
    assert_same_bits(conv(*(view(x.copy()) for x in arrays)), conv(*arrays))


def test_inf_reaches_only_the_tokens_in_its_window(backend, rng):
    x, weight, bias, _ = random_conv(rng, 12, width=3)
    x[:, 4] = np.inf
    out, _ = backend.run(hrx.causal_conv1d, x, weight, bias)
    assert np.flatnonzero(~np.isfinite(out).all(axis=(0, 2))).tolist() == [4, 5, 6]


def test_a_whole_layer_from_prefill_into_decode(backend, rng):
    def split_heads(mixed):
        return np.split(mixed.reshape(1, -1, 8, 64), [2, 4], axis=2)

    x, taps, _, _ = random_conv(rng, 44, channels=8 * 64)
    *_, gate, g, beta = random_inputs(rng, 44, heads=(2, 4))
    weight = normal(rng, 64)
    exact, _ = gated_delta_rule_reference(
        *split_heads(causal_conv1d_reference(x, taps)[0]), g, beta, l2norm=True
    )

    conv_state = state = None
    outs = []
    for now in (slice(*bounds) for bounds in pairwise([0, 40, 41, 44])):
        mixed, conv_state = backend.run(hrx.causal_conv1d, x[:, now], taps, initial_state=conv_state)
        options = {"initial_state": state, "l2norm": True, "norm_gate": gate[:, now], "norm_weight": weight}
        out, state = backend.run(
            hrx.gated_delta_rule, *split_heads(mixed), g[:, now], beta[:, now], **options
        )
        outs.append(out)
    assert_close(np.concatenate(outs, axis=1), gated_rms_norm_reference(exact, gate, weight), FLOAT16)
