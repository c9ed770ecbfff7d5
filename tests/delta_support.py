"""Inputs and checks that the delta-net tests share."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import FLOAT16, FLOAT32, normal

import hrx_runtime as hrx
from hrx_runtime.delta.reference import RMS_ERROR_BOUNDS, gated_delta_rule_reference, relative_rms_error

each_path = pytest.mark.parametrize("tokens", [5, 70], ids=["decode", "prefill"])


def random_inputs(rng, tokens, heads=(1, 2), dk=64, dv=None, batch=1, dtype=FLOAT16):
    """q, k, v, g and beta. The decay is slow, so that an error in the state reaches later tokens."""
    each_head = (batch, tokens, heads[1])
    return (
        normal(rng, (batch, tokens, heads[0], dk), dtype),
        normal(rng, (batch, tokens, heads[0], dk), dtype),
        normal(rng, (*each_head, dv or dk), dtype),
        -0.05 * rng.random(each_head, np.float32),
        rng.random(each_head, np.float32),
    )


def random_state(rng, inputs, sequences=None):
    _, k, v, *_ = inputs
    return normal(rng, (sequences or len(v), v.shape[2], k.shape[3], v.shape[3]), FLOAT32)


def between(inputs, start, stop):
    return tuple(x[:, start:stop] for x in inputs)


def delta_rule(backend, inputs, **options):
    return backend.run(hrx.gated_delta_rule, *inputs, **{"l2norm": True, **options})


def assert_close(actual, expected, dtype):
    assert actual.shape == expected.shape
    error = relative_rms_error(actual, expected.astype(np.float64))
    assert error < RMS_ERROR_BOUNDS[dtype.name], f"the relative RMS error is {error:.2e}"


def assert_accurate(backend, inputs, **options):
    """The accuracy promise, for the output and the final state."""
    expected = gated_delta_rule_reference(*inputs, **{"l2norm": True, **options})
    out, state = delta_rule(backend, inputs, **options)
    assert (out.dtype, state.dtype) == (inputs[0].dtype, FLOAT32)
    for actual, exact in zip((out, state), expected, strict=True):
        assert_close(actual, exact, out.dtype)
    return out, state


def restrided(array, stride_bytes, offset_bytes=0):
    """A view with these strides of the array's values, in a buffer that is otherwise NaN."""
    span_bytes = sum((extent - 1) * step for extent, step in zip(array.shape, stride_bytes, strict=True))
    buffer = np.full(offset_bytes + span_bytes + array.itemsize, 0xFF, np.uint8)
    view = np.ndarray(array.shape, array.dtype, buffer, offset_bytes, stride_bytes)
    view[...] = array
    return view


def overlapping_rows(rng, shape, token_stride_bytes):
    """Float32 `[1, T, heads, d]` whose tokens are nearer together than a row is long."""
    return as_strided(normal(rng, np.prod(shape), FLOAT32), shape, (0, token_stride_bytes, shape[3] * 4, 4))


def unwritten(shape, dtype=FLOAT32):
    return np.full(shape, np.nan, dtype)
