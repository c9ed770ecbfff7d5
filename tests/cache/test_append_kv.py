"""Only the tests with fp8 in their names pass float8 arrays."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, FLOAT16, FLOAT32, assert_same_bits, each_type, needs_gpu, normal

import hrx_runtime as hrx
from hrx_runtime.cache.api import append_kv
from hrx_runtime.cache.reference import append_reference, quantise_blocks
from hrx_runtime.dispatch.cache_formats import BLOCK_BYTES, CacheFormat
from hrx_runtime.dispatch.plan import Plan

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
each_block_format = pytest.mark.parametrize("blocks", BLOCK_BYTES, ids=lambda blocks: blocks.name)


def stale_cache(rng, places, d, stored_as):
    """Random bytes, so that any stray write shows. `stored_as` is a dtype or a block format."""
    if isinstance(stored_as, CacheFormat):
        return rng.integers(0, 256, (*places, d // 32 * BLOCK_BYTES[stored_as]), np.uint8)
    return rng.integers(0, 256, (*places, d * stored_as.itemsize), np.uint8).view(stored_as)


def stored(backend, rows, stored_as, **options):
    """The bytes that `[tokens, d]` rows become."""
    cache = stale_cache(np.random.default_rng(0), (1, len(rows), 1), rows.shape[1], stored_as)
    return backend.run(append_kv, rows[:, None], None, cache, None, np.arange(len(rows)), **options)[0, :, 0]


def awkward_blocks(rng, dtype):
    """Ties of rounding and of magnitude, zeros of either sign, and scales that underflow float16."""
    halves = rng.integers(-254, 255, (40, 32)) / 2
    halves[:, 7] = 127
    nibble_halves = rng.integers(-16, 17, (40, 32)) / 2
    under_a_half = np.r_[127, np.full(31, np.nextafter(np.float32(0.5), 0))]
    signs = rng.choice([-1, 1], (40, 32))
    sizes = rng.standard_normal((200, 32)) * np.logspace(-9, 4, 200)[:, None]
    blocks = [halves, nibble_halves, under_a_half, -under_a_half, 3 * signs, 0.0 * signs[:6], sizes]
    return np.vstack(blocks).astype(dtype).reshape(-1, 128)


@each_type
@each_block_format
def test_blocks_equal_ggufs_byte_for_byte(backend, rng, dtype, blocks):
    gguf = pytest.importorskip("gguf")
    rows = awkward_blocks(rng, dtype)
    expected = gguf.quantize(rows.astype(FLOAT32), gguf.GGMLQuantizationType[blocks.name])
    assert_same_bits(stored(backend, rows, blocks), expected)


@each_type
@each_block_format
def test_blocks_equal_the_references(backend, rng, dtype, blocks):
    rows = awkward_blocks(rng, dtype)
    assert_same_bits(stored(backend, rows, blocks), quantise_blocks(rows, blocks))


@each_block_format
@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
def test_a_value_that_is_not_finite_shows_in_its_own_blocks_scale(backend, rng, blocks, spoilt):
    rows = normal(rng, (1, 64))
    clean = quantise_blocks(rows, blocks).reshape(2, -1)
    rows[0, 21] = spoilt
    first, second = stored(backend, rows, blocks).reshape(2, -1)
    assert not np.isfinite(first[:2].view(FLOAT16))
    assert_same_bits(second, clean[1])


def test_fp8_rounds_every_float16_to_nearest_even_and_saturates(backend):
    rows = np.arange(2**16, dtype=np.uint16).view(FLOAT16).reshape(-1, 256)
    codes, numbers = stored(backend, rows, FP8), ~np.isnan(rows)
    assert_same_bits(codes[numbers], rows[numbers].clip(-448, 448).astype(FP8))
    assert np.isnan(codes[~numbers]).all()


def test_fp8_divides_by_the_scale(backend):
    codes = stored(backend, np.float32([[1, -3, 200, 4.25, 4.2501]]), FP8, k_scale=0.25)
    np.testing.assert_array_equal(codes.astype(FLOAT32), [[4, -12, 448, 16, 18]])


VIEWS = [np.s_[..., :], np.s_[..., 1:], np.s_[::-1, ..., ::-1], np.s_[:, ::-1, :, ::2]]


def as_random_view(rng, array):
    """The buffer, and a view of it that equals `array`."""
    # Only torch holds fp8 on a GPU, and it has no negative strides.
    view = VIEWS[rng.integers(2 if array.dtype == FP8 else len(VIEWS))]
    row = array.shape[-1] * abs(view[-1].step or 1) + (view[-1].start or 0)
    buffer = np.zeros((*array.shape[:-1], row), array.dtype)
    buffer[view] = array
    return buffer, view


def assert_random_append(backend, seed, formats):
    rng = np.random.default_rng(seed)
    pages, page_size, heads = rng.integers(12, 15), rng.choice([1, 5, 16]), rng.integers(1, 4)
    slots = rng.permutation(pages * page_size)[:12].reshape(rng.choice([1, 3]), -1)
    slots = np.where(rng.random(slots.shape) < 0.2, -rng.integers(1, 9), slots).astype(
        rng.choice(["i4", "i8"])
    )
    rows, caches, buffers, expected, scales = [], [], [], [], rng.choice([1, 0.3], 2)
    for scale in scales:
        stored_as = formats[rng.integers(len(formats))]
        d = rng.choice([32, 96, 576] if isinstance(stored_as, CacheFormat) else [1, 20, 64, 77])
        source, view = as_random_view(
            rng, normal(rng, (*slots.shape, heads, d), rng.choice([FLOAT16, BFLOAT16, FLOAT32]))
        )
        rows.append(source[view])
        buffer, view = as_random_view(rng, stale_cache(rng, (pages, page_size, heads), d, stored_as))
        buffers.append(buffer)
        caches.append(buffer[view])
        expected.append(buffer.copy())
        expected[-1][view] = append_reference(rows[-1], caches[-1], slots, scale)
    if len(slots) == 1:
        rows, slots = [batched[0] for batched in rows], slots[0].tolist()
    k_cache, v_cache = backend.run(append_kv, *rows, *caches, slots, k_scale=scales[0], v_scale=scales[1])
    assert k_cache is caches[0]
    assert v_cache is caches[1]
    assert_same_bits(tuple(buffers), tuple(expected))


@settings(max_examples=100)
@given(st.integers(0, 2**32))
def test_any_combination_writes_its_slots_and_nothing_else(backend, seed):
    assert_random_append(backend, seed, [FLOAT16, BFLOAT16, FLOAT32, *BLOCK_BYTES])


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_fp8_in_any_combination(backend, seed):
    assert_random_append(backend, seed, [FP8])


def test_attention_reads_what_was_appended_token_by_token(backend, rng):
    q, k, v = (normal(rng, (2, tokens, 2, 64)) for tokens in (1, 3, 3))
    both = np.full((2, 8, 2, 2, 64), np.nan, FLOAT16)
    k_cache, v_cache = both[:, :, :, 0], both[:, :, :, 1]
    for position in range(3):
        backend.run(append_kv, k[:, position], v[:, position], k_cache, v_cache, [position, 8 + position])
    assert_same_bits(backend.attention(q, k_cache, v_cache, kv_lens=[3, 3]), backend.attention(q, k, v))


@pytest.mark.parametrize("stored_as", [FLOAT16, *BLOCK_BYTES], ids=str)
def test_wild_slots_are_skipped(backend, rng, monkeypatch, stored_as):
    monkeypatch.setattr(Plan, "check_contents", lambda *_: None)
    slots = np.array([21, 22, 2**31, 2**32 + 1, 2**63 - 1, -(2**63), 20])
    rows, cache = normal(rng, (7, 5, 160)), stale_cache(rng, (3, 7, 5), 160, stored_as)
    expected = append_reference(rows[6:], cache, [20])
    assert_same_bits(backend.run(append_kv, rows, None, cache, None, slots), expected)


@needs_gpu
def test_wild_slots_on_a_device_raise_when_checked(monkeypatch):
    monkeypatch.setenv("HRX_CHECK", "1")
    rows, cache = torch.ones(1, 1, 8, device="cuda"), torch.zeros(1, 4, 1, 8, device="cuda")
    with pytest.raises(ValueError, match=r"slots\[0\] is 4"):
        append_kv(rows, None, cache, None, torch.tensor([4], device="cuda"))


def test_a_slot_past_4_gib():
    cache = np.zeros((3, 2**24, 1, 64), FLOAT16)  # untouched pages take no memory
    append_kv(np.ones((1, 1, 64), FLOAT16), None, cache, None, [2**25 + 1])
    assert cache[2, 1].all()
    assert not cache[0, 1].any()


def test_a_shorter_cache_that_shares_a_plan_keeps_its_own_bound():
    rows, cache = np.ones((1, 1, 8), FLOAT16), np.zeros((1, 16, 1, 8), FLOAT16)
    append_kv(rows, None, cache[:, :15], None, [14])
    with pytest.raises(ValueError, match=r"slots\[0\] is 14; less than 14"):
        append_kv(rows, None, cache[:, :14], None, [14])


def test_no_tokens_leave_the_cache_alone(backend):
    cache = np.ones((2, 4, 1, 8), FLOAT16)
    assert backend.run(append_kv, np.zeros((0, 1, 8), FLOAT16), None, cache, None, []).all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"slots": [0, 8, 1]}, ValueError, r"slots\[1\] is 8; less than 8"),
        ({"slots": [5, 0, 5]}, ValueError, r"slots\[2\] is 5; a slot that no earlier token has"),
        ({"slots": [0, 1]}, ValueError, "slots has shape"),
        ({"v": None}, TypeError, "v is None"),
        ({"v_cache": None}, TypeError, "v_cache is None"),
        ({"v": np.ones((3, 1, 64), FLOAT16)}, ValueError, "v has shape"),
        ({"k": np.ones((3, 2, 32), FLOAT16)}, ValueError, "k_cache has shape"),
        ({"k": np.ones((3, 2, 64), np.uint8)}, TypeError, "k has dtype uint8"),
        ({"v_cache": np.zeros((4, 2, 2, 64), FLOAT16)}, ValueError, "v_cache has shape"),
        ({"v_cache": np.zeros((2, 4, 2, 64), np.uint8)}, ValueError, "v_cache has uint8 rows of 64 bytes"),
        ({"v_cache": np.broadcast_to(np.float16(0), (2, 4, 2, 64))}, ValueError, "v_cache is read-only"),
        ({"k_scale": 0}, ValueError, "k_scale is 0"),
        ({"v_scale": np.inf}, ValueError, "v_scale is inf"),
    ],
)
def test_refusals_write_nothing(changes, error, message):
    rows, caches = np.ones((3, 2, 64), FLOAT16), np.zeros((2, 2, 4, 2, 64), FLOAT16)
    arguments = {"k": rows, "v": rows, "k_cache": caches[0], "v_cache": caches[1], "slots": [7, -1, -1]}
    with pytest.raises(error, match=message):
        append_kv(**arguments | changes)
    assert not caches.any()
    append_kv(**arguments)
    assert caches[:, 1, 3].all()


def test_one_array_as_both_caches_is_an_alias():
    rows, cache = np.ones((1, 1, 8), FLOAT16), np.zeros((1, 4, 1, 8), FLOAT16)
    with pytest.raises(hrx.AliasError, match="k_cache is written and shares memory with v_cache"):
        append_kv(rows, rows, cache, cache, [0])
