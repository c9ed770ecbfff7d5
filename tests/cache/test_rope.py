import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, FLOAT16, FLOAT32, assert_same_bits, each_type, normal

import hrx_runtime as hrx
from hrx_runtime.cache.api import rope
from hrx_runtime.cache.reference import rope_reference

each_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["half-split", "interleaved"])


def assert_rotated(backend, x, positions, **options):
    """One rounding to the type of x, on top of a few float32 roundings of the largest input."""
    out = backend.run(rope, x, positions, **options)
    assert (out.dtype, out.shape) == (x.dtype, x.shape)
    float32_error = 4 * 2**-23 * float(np.abs(x).max()) * max(options.get("scale", 1), 1)
    np.testing.assert_allclose(
        out.astype(np.float64),
        rope_reference(x, positions, **options),
        rtol=float(ml_dtypes.finfo(x.dtype).eps) / 2,
        atol=float32_error + float(ml_dtypes.finfo(x.dtype).smallest_subnormal),
    )
    return out


def angles_of(backend, positions, pairs, **options):
    """Turns the vector (1, 0) in every pair of one token."""
    x = np.repeat(np.float32([1, 0]), pairs).reshape(1, 1, -1)
    cosines, sines = backend.run(rope, x, np.array(positions), **options).reshape(2, pairs)
    return np.arctan2(sines, cosines)


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-3, 2, 1, 4, 5]), (True, [-2, 1, 3, 4, 5])])
def test_a_quarter_turn_of_the_first_pair(backend, interleaved, expected):
    x = np.float16([[[1, 2, 3, 4, 5]]])
    out = backend.run(rope, x, [1], inv_freq=[np.pi / 2, 0], rotary_dim=4, interleaved=interleaved)
    np.testing.assert_array_equal(out.ravel(), expected)


@pytest.mark.parametrize(
    ("sections", "mode", "expected"),
    [
        ((2, 2), "contiguous", [1, 1 / 2, 3 / 4, 3 / 8]),
        ((2, 2), "cyclic", [1, 3 / 2, 1 / 4, 3 / 8]),
        ((3, 1), "cyclic", [1, 3 / 2, 1 / 4, 1 / 8]),
        ((2, 2), "axial", [1, 1 / 4, 3, 3 / 4]),
    ],
)
def test_each_pair_follows_its_axis(backend, sections, mode, expected):
    angles = angles_of(backend, [[1], [3]], 4, theta=16, sections=sections, section_mode=mode)
    np.testing.assert_allclose(angles, expected, rtol=1e-6)


@each_type
@each_pairing
def test_far_positions_are_as_accurate_as_near_ones(backend, rng, dtype, interleaved):
    positions = np.array([0, 1, -7, 4095, 100_000, 131_071, 1_000_003, 2**24 + 1])
    assert_rotated(backend, normal(rng, (8, 3, 128), dtype), positions, theta=5e5, interleaved=interleaved)


def test_positions_past_32_bits_are_not_wrapped(backend):
    angles = angles_of(backend, [2**33 + 2**30], 1, inv_freq=[2.0**-33])
    np.testing.assert_allclose(angles, [1.125], rtol=1e-6)


def test_wild_positions_touch_only_their_own_tokens(backend, rng):
    x = normal(rng, (4, 2, 64))
    out = backend.run(rope, x, np.array([2**63 - 1, 5, -(2**63), 0]))
    assert_same_bits(out[1::2], backend.run(rope, x[1::2], [5, 0]))


@pytest.mark.parametrize("options", [{"sections": (16, 16)}, {"sections": (8, 8), "rotary_dim": 32}], ids=str)
def test_a_vision_rotation(backend, rng, options):
    rows_and_columns = np.indices((3, 5)).reshape(2, -1)
    assert_rotated(backend, normal(rng, (15, 4, 64)), rows_and_columns, section_mode="axial", **options)


@pytest.mark.parametrize("mode", ["contiguous", "cyclic"])
def test_equal_axes_are_a_text_rotation(backend, rng, mode):
    x, positions = normal(rng, (2, 5, 2, 256)), rng.integers(0, 10**5, (2, 5))
    multimodal = backend.run(
        rope, x, np.stack([positions] * 3), rotary_dim=64, sections=(11, 11, 10), section_mode=mode
    )
    assert_same_bits(multimodal, backend.run(rope, x, positions, rotary_dim=64))


@settings(max_examples=80)
@given(st.integers(0, 2**32))
def test_any_combination_matches_the_reference(backend, seed):
    rng = np.random.default_rng(seed)
    pairs, spare = int(rng.choice([1, 3, 4, 8, 13, 32, 64, 288, 512])), int(rng.choice([0, 0, 1, 8, 27]))
    tokens = tuple(rng.integers(1, 4, rng.integers(1, 3)))
    x = normal(
        rng, (*tokens, rng.integers(1, 10), 2 * pairs + spare), rng.choice([FLOAT16, BFLOAT16, FLOAT32])
    )
    options = {"rotary_dim": 2 * pairs, "interleaved": rng.random() < 0.5, "scale": rng.choice([1, 1.35])}
    if rng.random() < 0.5:
        options["theta"] = rng.choice([100, 1e4, 1e7])
    else:
        options["inv_freq"] = rng.random(pairs).astype(rng.choice(["float16", "float32", "float64"]))
    shape = tokens[rng.integers(len(tokens)) :]
    if pairs >= 4 and rng.random() < 0.6:
        axes = rng.integers(1, 5)
        options["sections"] = (1 + rng.multinomial(pairs - axes, [1 / axes] * axes)).tolist()
        options["section_mode"] = str(rng.choice(["contiguous", "cyclic", "axial"]))
        shape = (axes, *shape)
    assert_rotated(backend, x, rng.integers(0, 300_000, shape, rng.choice(["int32", "int64"])), **options)


@each_pairing
@pytest.mark.parametrize("rotary_dim", [64, 22])
def test_views_in_place_and_alone_give_the_same_bits(backend, rng, interleaved, rotary_dim):
    options = {"interleaved": interleaved, "rotary_dim": rotary_dim}
    packed, positions = normal(rng, (2, 5, 6, 131)), rng.integers(0, 10**6, (5, 2)).T
    for view in (np.s_[:, :, :4, :64], np.s_[::-1, :, 1::2, 3:67], np.s_[..., 127::-2]):
        x = packed[view]
        expected = backend.run(rope, x.copy(), positions.copy(), **options)
        assert_same_bits(backend.run(rope, x, positions, **options), expected)
        assert_same_bits(backend.run(rope, x[1, 2:3], [int(positions[1, 2])], **options), expected[1, 2:3])
        after = packed.copy()
        after[view] = expected
        assert backend.run(rope, x, positions, out=x, **options) is x
        assert_same_bits(packed, after)


def test_a_misaligned_view_is_densified(rng):
    x = np.zeros(3 * 64 * 2 + 1, np.uint8)[1:].view(FLOAT16).reshape(3, 1, 64)
    x[:] = normal(rng, x.shape)
    expected = rope(x.copy(), [1, 2, 3])
    assert set(hrx.explain(rope, x, [1, 2, 3], out=x).densified) == {"x", "out"}
    assert_same_bits(rope(x, [1, 2, 3], out=x), expected)


def test_torch_in_torch_out(rng):
    x = normal(rng, (2, 3, 2, 64))
    assert_same_bits(rope(torch.from_numpy(x), torch.arange(3)[None]).numpy(), rope(x, [0, 1, 2]))


@pytest.mark.parametrize("shape", [(0, 2, 64), (0, 3, 2, 64), (3, 0, 64)])
def test_empty(backend, shape):
    assert backend.run(rope, np.zeros(shape, FLOAT16), list(range(shape[-3]))).shape == shape


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.zeros((3, 64), FLOAT16)}, ValueError, "x has shape"),
        ({"x": np.zeros((3, 2, 64))}, TypeError, "x has dtype float64"),
        ({"x": np.zeros((3, 2, 63), FLOAT16)}, ValueError, "rotary_dim is None and x has d=63"),
        ({"positions": [0]}, ValueError, r"positions has shape \(1,\); \[tokens=3\]"),
        ({"positions": [0.0, 1.0, 2.0]}, TypeError, "positions is a list of float64"),
        ({"rotary_dim": 66}, ValueError, "rotary_dim is 66"),
        ({"rotary_dim": 0}, ValueError, "rotary_dim is 0"),
        ({"rotary_dim": 0.5}, TypeError, "rotary_dim is 0.5"),
        ({"theta": 0}, ValueError, "theta is 0"),
        ({"inv_freq": [1] * 31}, ValueError, "inv_freq has shape"),
        ({"inv_freq": [1] * 32, "theta": 10}, ValueError, "only one of them"),
        ({"sections": (16, 15)}, ValueError, "sections is"),
        ({"sections": (33, -1)}, ValueError, "sections is"),
        ({"sections": 32}, TypeError, "sections is 32"),
        ({"sections": (16, 16)}, ValueError, r"positions has shape \(3,\); \[axes=2"),
        ({"section_mode": "axial"}, ValueError, "sections is None"),
        ({"section_mode": "vision"}, ValueError, "section_mode is 'vision'"),
        ({"sections": (28, 1, 1, 1, 1), "positions": [[0] * 3] * 5}, hrx.UnsupportedError, "at most 4"),
        ({"x": np.zeros((3, 1, 1026), FLOAT16), "out": None}, hrx.UnsupportedError, "at most 1024"),
        ({"out": np.zeros((3, 2, 64), FLOAT32)}, TypeError, "out has dtype"),
    ],
)
def test_refusals_write_nothing(changes, error, message):
    out = np.zeros((3, 2, 64), FLOAT16)
    with pytest.raises(error, match=message):
        rope(**{"x": np.ones_like(out), "positions": [0, 1, 2], "out": out} | changes)
    assert not out.any()


def test_a_shifted_out_is_an_alias():
    x = np.ones((4, 2, 64), FLOAT16)
    with pytest.raises(hrx.AliasError, match="exactly the same view"):
        rope(x[:3], [0, 1, 2], out=x[1:])
