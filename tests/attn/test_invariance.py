"""A sequence's bits depend on that sequence alone, and not on how its arrays are laid out."""

import numpy as np
import pytest
from support import BFLOAT16, FLOAT16, FLOAT32, assert_same_bits, normal, random_qkv

import hrx_runtime as hrx

each_kernel = pytest.mark.parametrize(
    ("q_len", "dtype"), [(2, FLOAT16), (37, BFLOAT16), (2, FLOAT32)], ids=["decode", "prefill", "general"]
)


@each_kernel
@pytest.mark.parametrize("window_size", [(-1, -1), (200, 0)])
def test_alone_and_in_a_batch(backend, rng, q_len, dtype, window_size):
    lengths = [1500, 90, 0, 129, 700]
    q, k, v = random_qkv(rng, q_len, 2100, heads=(4, 2), batch=5, dtype=dtype)
    q = q.astype(FLOAT32)
    options = {"causal": True, "window_size": window_size, "sinks": [0.5, 1, 2, 3], "return_lse": True}
    out, lse = backend.attention(q, k, v, kv_lens=lengths, **options)
    for index, length in enumerate(lengths):
        one = slice(index, index + 1)
        alone = backend.attention(q[one], k[one, :length].copy(), v[one, :length].copy(), **options)
        assert_same_bits(alone, (out[one], lse[one]))


@each_kernel
def test_earlier_calls_leave_no_trace(backend, rng, q_len, dtype):
    q, k, v = random_qkv(rng, q_len, 700, dtype=dtype)
    first = backend.attention(q, k, v)
    backend.attention(q, np.full_like(k, np.nan), np.full_like(v, np.inf))
    assert_same_bits(backend.attention(q, k, v), first)


def embedded(x, before=(0, 0, 0, 0), after=(0, 0, 0, 0)):
    buffer = np.full(np.add(x.shape, before) + after, np.nan, x.dtype)
    view = buffer[tuple(slice(start, start + extent) for start, extent in zip(before, x.shape, strict=True))]
    view[...] = x
    return view


def at_byte_offset(x, offset):
    view = np.zeros(x.nbytes + offset, np.uint8)[offset:].view(x.dtype).reshape(x.shape)
    view[...] = x
    return view


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


ADDRESSABLE = {
    "packed buffer": lambda x: embedded(x, before=(0, 0, 3, 0), after=(0, 5, 2, 0)),
    "padded heads": lambda x: embedded(x, after=(0, 0, 0, 8)),
    "heads first": lambda x: x.transpose(0, 2, 1, 3).copy().transpose(0, 2, 1, 3),
    "reversed tokens": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
}
AWKWARD = {
    "odd padding": lambda x: embedded(x, after=(0, 0, 0, 3)),
    "odd offset": lambda x: at_byte_offset(x, x.itemsize),
    "unaligned": lambda x: at_byte_offset(x, 1),
    "channels first": np.asfortranarray,
    "reversed channels": lambda x: x[..., ::-1].copy()[..., ::-1],
    "alternate channels": lambda x: np.repeat(x, 2, axis=3)[..., ::2],
}
INPUT_ONLY = {
    "read-only": read_only,
    "stride 0": lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
}


@each_kernel
@pytest.mark.parametrize("layout", ADDRESSABLE | AWKWARD | INPUT_ONLY)
def test_any_input_view(backend, rng, q_len, dtype, layout):
    arrange = (ADDRESSABLE | AWKWARD | INPUT_ONLY)[layout]
    q, k, v = map(arrange, random_qkv(rng, q_len, 200, heads=(6, 2), batch=2, dtype=dtype))
    bias = np.where(rng.random((2, 6, q_len, 200)) < 0.3, -np.inf, 0).astype(np.float32)
    mask = arrange(bias)
    expected = backend.attention(q.copy(), k.copy(), v.copy(), mask=mask.copy(), causal=True)
    assert_same_bits(backend.attention(q, k, v, mask=mask, causal=True), expected)
    copied = layout == "unaligned" or (layout in AWKWARD and dtype != FLOAT32)
    assert set(backend.explain(hrx.attention, q, k, v).densified) == (set("qkv") if copied else set())


@each_kernel
@pytest.mark.parametrize("layout", ADDRESSABLE | AWKWARD)
def test_any_output_view(backend, rng, q_len, dtype, layout):
    q, k, v = random_qkv(rng, q_len, 200, heads=(6, 2), batch=2, dtype=dtype)
    out = (ADDRESSABLE | AWKWARD)[layout](np.zeros_like(q))
    assert backend.attention(q, k, v, out=out) is out
    assert_same_bits(out, backend.attention(q, k, v))


@each_kernel
def test_nothing_is_written_around_the_output(backend, rng, q_len, dtype):
    q, k, v = random_qkv(rng, q_len, 200, heads=(6, 2), d=72, dtype=dtype)
    out = embedded(np.zeros_like(q), before=(1, 1, 1, 8), after=(1, 1, 1, 8))
    backend.attention(q, k, v, out=out)
    assert np.isfinite(out.base.astype(np.float32)).sum() == out.size


@each_kernel
def test_v_as_a_view_of_k(backend, rng, q_len, dtype):
    q, k, _ = random_qkv(rng, q_len, 150, heads=(4, 1), d=128, dtype=dtype)
    assert_same_bits(backend.attention(q, k, k[..., :64]), backend.attention(q, k, k[..., :64].copy()))


@pytest.mark.parametrize("q_len", [5, 50])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 200), (1, 6, 1, 200), (1, 1, 0, 200)], ids=["keys", "heads", "queries"]
)
def test_broadcast_mask_and_its_copy(backend, rng, q_len, shape):
    q, k, v = random_qkv(rng, q_len, 200, heads=(6, 1))
    mask = rng.random([extent or q_len for extent in shape]) < 0.4
    options = {"causal": True, "window_size": (90, 0)}
    whole = np.broadcast_to(mask, (1, 6, q_len, 200)).copy()
    q = q.astype(FLOAT32)
    assert_same_bits(
        backend.attention(q, k, v, mask=mask, **options), backend.attention(q, k, v, mask=whole, **options)
    )


def test_small_arguments_in_every_form(backend, rng):
    q, k, v = random_qkv(rng, 2, 200, heads=(4, 2), batch=3)
    sinks, lengths = [1, -2, 0, 3], [200, 7, 131]
    expected = backend.attention(q, k, v, sinks=np.float32(sinks), kv_lens=np.int32(lengths))
    for sink_form, length_form in [
        (sinks, lengths),
        (tuple(map(float, sinks)), tuple(lengths)),
        (np.float16(sinks), np.int64(lengths)),
        (np.array(sinks, BFLOAT16), np.repeat(np.int32(lengths), 2)[::2]),
        (np.float64(sinks[::-1])[::-1], at_byte_offset(np.int64(lengths), 3)),
    ]:
        assert_same_bits(backend.attention(q, k, v, sinks=sink_form, kv_lens=length_form), expected)


def test_a_list_longer_than_one_launch_holds(backend, rng):
    q, k, v = random_qkv(rng, 1, 20, heads=(1, 1), d=8, batch=600)
    lengths = rng.integers(0, 21, 600)
    assert_same_bits(
        backend.attention(q, k, v, kv_lens=lengths.tolist()), backend.attention(q, k, v, kv_lens=lengths)
    )


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)], ids=["batch", "tokens", "heads"])
def test_empty_queries(backend, rng, shape):
    k = normal(rng, (shape[0], 9, shape[2] // 2, 64))
    out, lse = backend.attention(
        np.zeros((*shape, 64), FLOAT16), k, k, return_lse=True, kv_lens=[5] * shape[0]
    )
    assert (out.shape, lse.shape) == ((*shape, 64), shape)


@each_kernel
def test_no_keys(backend, rng, q_len, dtype):
    q, k, v = random_qkv(rng, q_len, 0, dtype=dtype)
    out, lse = backend.attention(q, k, v, mask=np.ones((q_len, 0), bool), return_lse=True)
    assert_same_bits((out, lse), (np.zeros_like(q), np.full(q.shape[:3], -np.inf, FLOAT32)))
