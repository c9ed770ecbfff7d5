"""Runs the library on NumPy inputs on any target, and holds results to the contract's bounds."""

import importlib.util
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.lib.array_utils import byte_bounds

import hrx_runtime as hrx
from hrx_runtime.attn.reference import NMSE_BOUNDS, attention_reference, nmse

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT16, FLOAT32 = np.dtype(np.float16), np.dtype(np.float32)
HAS_GPU = torch.cuda.is_available() and importlib.util.find_spec("cupy") is not None

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU, with torch and CuPy built for it")
each_16_bit_type = pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
each_type = pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)


@dataclass(frozen=True)
class Backend:
    on_gpu: bool

    def run(self, function, *args, **kwargs):
        """Calls `function` as if it took NumPy arrays.

        On a GPU each buffer is mirrored whole, so views keep their strides, alignment and overlaps, and
        whatever was written is copied back.
        """
        if not self.on_gpu:
            return function(*args, **kwargs)
        mirror = _Mirror()
        results = function(
            *map(mirror.put, args), **{name: mirror.put(value) for name, value in kwargs.items()}
        )
        mirror.copy_back()
        return tuple(map(mirror.get, results)) if isinstance(results, tuple) else mirror.get(results)

    def attention(self, *args, **kwargs):
        return self.run(hrx.attention, *args, **kwargs)

    def explain(self, function, *args, **kwargs):
        return self.run(hrx.explain, function, *args, **kwargs)


class _Mirror:
    def __init__(self):
        self.cupy = importlib.import_module("cupy")
        self.buffers = {}
        self.views = []

    def put(self, value):
        if isinstance(value, list):
            return [self.put(item) for item in value]
        if not isinstance(value, np.ndarray):
            return value
        if value.dtype == FLOAT8:  # which CuPy lacks
            self.views.append(
                (torch.from_dlpack(self.put(value.view(np.uint8))).view(torch.float8_e4m3fn), value)
            )
            return self.views[-1][0]
        if value.size == 0:
            return self.cupy.empty(value.shape, value.dtype)
        root = owner = value
        while (owner := getattr(owner, "base", None)) is not None:
            root = owner if isinstance(owner, np.ndarray) else root
        if id(root) not in self.buffers:
            host_bytes = root.ravel(order="K").view(np.uint8)
            self.buffers[id(root)] = (host_bytes, self.cupy.asarray(host_bytes))
        start = self.buffers[id(root)][1].data + (value.ctypes.data - byte_bounds(root)[0])
        self.views.append((self.cupy.ndarray(value.shape, value.dtype, start, value.strides), value))
        return self.views[-1][0]

    def copy_back(self):
        for host_bytes, device_bytes in self.buffers.values():
            if host_bytes.flags.writeable:
                host_bytes[:] = device_bytes.get()

    def get(self, result):
        for device_view, host_view in self.views:
            if device_view is result:
                return host_view
        return result.get() if isinstance(result, self.cupy.ndarray) else result


def picker(rng):
    """Picks one of its arguments as it is, where `rng.choice` would make an array of them."""
    return lambda *choices: choices[rng.integers(len(choices))]


def normal(rng, shape, dtype=FLOAT16):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def random_qkv(rng, q_len, kv_len, heads=(8, 2), d=64, dv=None, batch=1, dtype=FLOAT16):
    return (
        normal(rng, (batch, q_len, heads[0], d), dtype),
        normal(rng, (batch, kv_len, heads[1], d), dtype),
        normal(rng, (batch, kv_len, heads[1], dv or d), dtype),
    )


def restrided(rng, array):
    """The same values under another order, padding or direction of the axes."""
    if not isinstance(array, np.ndarray) or rng.random() < 0.6:
        return array
    order = rng.permutation(array.ndim)
    padded = np.zeros([array.shape[axis] + rng.choice([0, 1, 8]) for axis in order], array.dtype)
    view = padded.transpose(np.argsort(order))[tuple(map(slice, array.shape))]
    if array.dtype != FLOAT8:  # which only torch holds on a GPU, and torch has no negative strides
        view = np.flip(view, rng.integers(array.ndim))
    view[...] = array
    return view


def bits(array):
    return np.ascontiguousarray(array).view(f"u{array.itemsize}")


def assert_same_bits(actual, expected):
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
    else:
        np.testing.assert_array_equal(bits(actual), bits(expected), strict=True)


def assert_accurate(backend, q, k, v, **options):
    """The accuracy promise: the NMSE bound, and for 16 bits at most twice plain attention's error."""
    out, lse = backend.attention(q, k, v, return_lse=True, **options)
    options.pop("max_visible", None)
    expected, expected_lse = attention_reference(q, k, v, **options)
    assert (out.dtype, out.shape, lse.dtype) == (q.dtype, expected.shape, FLOAT32)
    narrowest = max((q.dtype, k.dtype, v.dtype), key=lambda dtype: ml_dtypes.finfo(dtype).eps)
    assert nmse(out, expected) < NMSE_BOUNDS[narrowest.name]
    if narrowest != FLOAT32:
        plain, _ = attention_reference(q, k, v, precision=narrowest, **options)
        assert nmse(out, expected) <= 2**2 * nmse(plain, expected)
    # A float32 query is rounded to the cache's type before the product.
    rounded_query = q.dtype == FLOAT32 and k.dtype != FLOAT32
    lse_tolerance = 4 * float(ml_dtypes.finfo(k.dtype).eps) if rounded_query else 2e-5
    np.testing.assert_allclose(lse, expected_lse, rtol=lse_tolerance, atol=lse_tolerance)
    return out, lse
