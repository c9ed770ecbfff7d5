"""A written array may share no byte with another argument."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from support import assert_same_bits, normal, random_qkv

import hrx_runtime as hrx
from hrx_runtime import _native

DESCRIBE = _native.Dispatcher(
    [_native.Parameter("a", 0, -1, None), _native.Parameter("b", 0, -1, None)], -1, None, None, None
).describe_all


def refusal(written, other):
    try:
        _native.AliasRule(["a", "b"], [0], []).check(DESCRIBE((written, other)))
    except hrx.AliasError as error:
        return str(error)
    return None


@pytest.mark.parametrize("argument", ["q", "k", "v", "mask", "sinks", "alibi_slopes", "kv_lens"])
def test_output_over_an_input_is_refused_with_nothing_written(backend, rng, argument):
    arrays = dict(zip("qkv", random_qkv(rng, 4, 4, heads=(2, 2)), strict=True))
    arrays |= {
        "mask": normal(rng, 4),
        "sinks": normal(rng, 2),
        "alibi_slopes": normal(rng, 2),
        "kv_lens": np.int32([4]),
    }
    backend.attention(**arrays, out=np.empty_like(arrays["q"]))  # the plan is cached; the check must not be

    out = normal(rng, arrays["q"].shape)
    shared = arrays[argument]
    arrays[argument] = out.reshape(-1).view(shared.dtype)[: shared.size].reshape(shared.shape)
    arrays[argument][...] = shared
    before = out.copy()
    with pytest.raises(hrx.AliasError, match=f"out is written and shares memory with {argument} "):
        backend.attention(**arrays, out=out)
    assert_same_bits(out, before)


def test_another_library_over_the_same_bytes_is_refused(rng):
    q, k, v = random_qkv(rng, 4, 9)
    with pytest.raises(hrx.AliasError, match="with q"):
        hrx.attention(q, k, v, out=torch.from_numpy(q))
    with pytest.raises(hrx.AliasError, match="with q"):
        hrx.explain(hrx.attention, q, k, v, out=q.view())


@pytest.mark.parametrize(
    "views",
    [
        lambda buffer: (buffer[:, :4, :2, :64], buffer[:, 4:, :2, :64]),
        lambda buffer: (buffer[:, :4, ::2, :64], buffer[:, :4, 1::2, :64]),
        lambda buffer: (buffer[:, :4, :2, ::2], buffer[:, :4, :2, 1::2]),
    ],
    ids=["apart", "interleaved heads", "interleaved elements"],
)
def test_disjoint_views_of_one_buffer_are_accepted(backend, rng, views):
    q, out = views(normal(rng, (1, 8, 4, 128)))
    _, k, v = random_qkv(rng, 4, 9)
    expected = backend.attention(q.copy(), k, v)
    assert_same_bits(backend.attention(q, k, v, out=out), expected)


def test_one_shared_element_is_enough(backend, rng):
    _, k, v = random_qkv(rng, 1, 9)
    buffer = normal(rng, 1024)
    q = buffer[:512].reshape(1, 1, 8, 64)
    backend.attention(q, k, v, out=buffer[512:].reshape(q.shape))
    with pytest.raises(hrx.AliasError):
        backend.attention(q, k, v, out=buffer[511:-1].reshape(q.shape))


def test_output_that_overlaps_itself_is_refused(rng):
    q, k, v = random_qkv(rng, 4, 9)
    with pytest.raises(hrx.AliasError, match="shares memory with itself"):
        hrx.attention(q, k, v, out=as_strided(np.empty_like(q), q.shape, (0, 0, 128, 2)))


ARENA = np.zeros(4096, np.uint8)


@st.composite
def strided_views(draw):
    dtype = np.dtype(draw(st.sampled_from(["u1", "f2", "f4", "f8"])))
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    unit = draw(st.sampled_from([1, dtype.itemsize, 16]))
    strides = [unit * draw(st.integers(-100 // unit, 100 // unit)) for _ in shape]
    return np.ndarray(shape, dtype, ARENA, 2048 + draw(st.integers(-40, 40)), strides)


@settings(max_examples=1500)
@given(written=strided_views(), other=strided_views())
def test_the_rule_is_exactly_numpy_shares_memory(written, other):
    offsets = np.indices(written.shape).reshape(written.ndim, written.size).T @ np.array(written.strides, int)
    overlaps_itself = bool((np.diff(np.sort(offsets)) < written.itemsize).any())
    message = refusal(written, other) or ""
    assert ("with itself" in message) == overlaps_itself
    if not overlaps_itself:
        assert bool(message) == np.shares_memory(written, other, max_work=-1)


def test_slices_of_a_large_buffer_are_decided_exactly(rng):
    buffer = np.empty((6, 3000, 24, 64), np.float16)

    def view():
        steps = rng.choice([1, 2, 3, 4, 6, -1, -2], 4)
        cuts = tuple(
            slice(rng.integers(extent), None, step) for extent, step in zip(buffer.shape, steps, strict=True)
        )
        return buffer[cuts].transpose(rng.permutation(4))

    outcomes = set()
    for _ in range(300):
        a, b = view(), view()
        outcomes.add(shares := np.shares_memory(a, b, max_work=-1))
        assert ("shares memory" in message) if (message := refusal(a, b)) else not shares
        assert bool(message) == shares
    assert outcomes == {True, False}
