"""Sizes at which a GPU's kernels take other paths than the simulator can afford to: workgroups that stay for
many items, whole tiles through the copy engine, clusters and long splits."""

from functools import partial

import numpy as np
import pytest
import torch
from cache_layouts import offsets, packed, paged, poison, random_cache
from support import (
    BFLOAT16,
    FLOAT16,
    Backend,
    assert_accurate,
    assert_same_bits,
    each_16_bit_type,
    needs_gpu,
    normal,
    random_qkv,
)

import hrx_runtime as hrx
from hrx_runtime.attn.reference import NMSE_BOUNDS, attention_reference, nmse

pytestmark = needs_gpu
gpu = Backend(on_gpu=True)
each_head_size = pytest.mark.parametrize("d", [64, 128, 256])


@each_16_bit_type
@pytest.mark.parametrize("d", [40, 64, 128, 256])
@pytest.mark.parametrize("window_size", [(-1, -1), (127, 0)])
def test_prefill_in_any_layout(rng, dtype, d, window_size):
    lengths = [700, 0, 333]
    q, k, v = random_qkv(rng, 300, 800, heads=(6, 2), d=d, batch=3, dtype=dtype)
    options = {"causal": True, "window_size": window_size, "sinks": normal(rng, 6)}
    expected = assert_accurate(gpu, q, k, v, kv_lens=lengths, **options)
    for sequence, length in enumerate(lengths):
        k[sequence, length:] = v[sequence, length:] = np.nan
    options["return_lse"] = True
    assert_same_bits(gpu.attention(q, k, v, kv_lens=lengths, **options), expected)
    *pools, paging = paged(rng, (k, v), lengths, page_size=7)
    assert_same_bits(gpu.attention(q, *pools, **paging, **options), expected)
    backwards = (x[:, ::-1].copy()[:, ::-1] for x in (k, v))
    assert_same_bits(gpu.attention(q, *backwards, kv_lens=lengths, **options), expected)


@each_head_size
def test_many_items_for_each_workgroup_some_of_them_empty(rng, d):
    q_lens = rng.choice([0, 1, 3, 16, 40, 150], 400)
    kv_lens = rng.choice([0, 5, 128, 270], 400)
    q, k, v = random_qkv(rng, 150, 270, heads=(8, 8), d=d, dtype=BFLOAT16)
    arrays = (packed([x[0]] * 400, lens) for x, lens in ((q, q_lens), (k, kv_lens), (v, kv_lens)))
    out = gpu.attention(*arrays, cu_seqlens_q=offsets(q_lens), cu_seqlens_k=offsets(kv_lens), causal=True)
    alone = {
        (q_len, kv_len): gpu.attention(q[:, :q_len], k[:, :kv_len], v[:, :kv_len], causal=True)[0]
        for q_len, kv_len in set(zip(q_lens, kv_lens, strict=True))
    }
    assert_same_bits(out, np.concatenate([alone[lens] for lens in zip(q_lens, kv_lens, strict=True)]))


@each_head_size
@pytest.mark.parametrize("mask_dtype", [np.bool_, FLOAT16, BFLOAT16, np.float32], ids=str)
@pytest.mark.parametrize("mask_heads", [1, 4])
def test_masks_with_visible_hidden_and_mixed_blocks(rng, d, mask_dtype, mask_heads):
    q, k, v = random_qkv(rng, 200, 2048, heads=(4, 2), d=d)
    visible = np.ones((1, mask_heads, 200, 2048), bool)
    visible[..., 300:900] = False
    visible[..., 1700:] = rng.random(visible[..., 1700:].shape) < 0.5
    visible[0, -1, 199, 1000] = False  # alone in its block
    visible[0, -1, 130, 600] = True
    mask = visible if mask_dtype == np.bool_ else np.where(visible, 0, -np.inf).astype(mask_dtype)
    expected = assert_accurate(gpu, q, k, v, mask=mask)
    unseen = ~visible.any(axis=(0, 1, 2))
    k[:, unseen] = v[:, unseen] = np.nan
    for view in (mask, np.asfortranarray(mask)):
        assert_same_bits(gpu.attention(q, k, v, mask=view, return_lse=True), expected)


@each_head_size
@pytest.mark.parametrize(("q_len", "window"), [(1024, -1), (1001, 4500)])
def test_a_summary_of_many_tiles_gives_the_bits_of_a_mask_for_each_head(rng, d, q_len, window):
    q, k, v = random_qkv(rng, q_len, 5120, heads=(6, 2), d=d, batch=2)
    mask = (rng.random((8, 40)) < 0.2).repeat(128, 0).repeat(128, 1)[:q_len]
    mask[rng.integers(q_len, size=30), rng.integers(5120, size=30)] ^= True
    k[:, ~mask.any(0)] = v[:, ~mask.any(0)] = np.nan
    options = {"window_size": (window, -1), "kv_lens": [5120, 4777], "return_lse": True}
    results = []
    for view, summarised in ((mask, True), (np.tile(mask, (6, 1, 1)), False)):
        kernels = gpu.explain(hrx.attention, q, k, v, mask=view, **options).kernels
        assert ("attention_summarise_mask" in kernels) == summarised
        results.append(gpu.attention(q, k, v, mask=view, **options))
    assert np.isfinite(results[0][0]).all()
    assert_same_bits(*results)


@each_16_bit_type
@each_head_size
@pytest.mark.parametrize("q_len", [1, 200])
def test_scores_that_keep_growing(rng, dtype, d, q_len):
    q, k, v = random_qkv(rng, q_len, 3000, heads=(4, 1), d=d, dtype=dtype)
    q[..., 0], k[0, :, 0, 0] = 4, np.linspace(-2, 2, 3000) * d**0.5 * 2
    assert_accurate(gpu, q, k, v, causal=True)


@each_16_bit_type
@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("storage", ["16-bit", "q8_0"])
@pytest.mark.parametrize(("q_len", "longest"), [(1, 4000), (1, 8000), (5, 8000), (1, 9000), (5, 9000)])
def test_decode_gives_the_same_bits_in_small_and_large_batches(rng, dtype, d, storage, q_len, longest):
    """On Hopper: with and without clusters. With two KV heads, the longer caches are split."""
    lengths = [longest, 1, 0, 129, 1024, 2500]
    batch = [1, 2, 3] * 66 + list(range(6))  # short neighbours keep it quick under racecheck
    q = normal(rng, (6, q_len, 10, d), dtype)
    (k, k_values), (v, v_values) = (
        random_cache(rng, (6, longest, 2, d), dtype if storage == "16-bit" else storage) for _ in "kv"
    )
    options = {"causal": True, "sinks": normal(rng, 10)}
    exact, _ = attention_reference(q, k_values, v_values, kv_lens=lengths, **options)
    *pools, paging = paged(rng, (k, v), lengths, page_size=16)
    repeated = {name: array[batch] for name, array in paging.items()}
    out, lse = gpu.attention(q[batch], *pools, **repeated, return_lse=True, **options)
    for index, length in enumerate(lengths):
        one = slice(index, index + 1)
        for cache in (k, v):
            cache[index, length:] = poison(cache[index, length:].shape, cache.dtype)
        alone = gpu.attention(q[one], k[one], v[one], kv_lens=[length], return_lse=True, **options)
        assert_same_bits(alone, (out[-6:][one], lse[-6:][one]))
        assert length == 0 or nmse(alone[0], exact[one]) < NMSE_BOUNDS[dtype.name]


@pytest.mark.parametrize("d", [64, 128])
def test_long_and_short_q8_0_sequences_keep_their_bits_in_a_packed_batch(rng, d):
    """On Hopper, four kernels share it."""
    q_lens, lengths = [1, 1, 3, 3, 20, 1], [16385, 16384, 17000, 900, 17000, 0]
    q = normal(rng, (6, 20, 8, d))
    (k, k_values), (v, v_values) = (random_cache(rng, (1, 17000, 1, d), "q8_0") for _ in "kv")
    alone = []
    for index, (q_len, length) in enumerate(zip(q_lens, lengths, strict=True)):
        own = q[index : index + 1, :q_len]
        alone.append(gpu.attention(own, k[:, :length], v[:, :length], causal=True)[0])
        exact, _ = attention_reference(own, k_values[:, :length], v_values[:, :length], causal=True)
        assert length == 0 or nmse(alone[-1], exact[0]) < NMSE_BOUNDS["float16"]
    batch = {"cu_seqlens_q": offsets(q_lens), "kv_lens": lengths, "block_table": np.zeros((6, 1), np.int32)}
    assert_same_bits(gpu.attention(packed(q, q_lens), k, v, causal=True, **batch), np.concatenate(alone))


@each_16_bit_type
@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize(("batch", "kv_len"), [(1, 20001), (7, 300)])
def test_decode_gives_the_same_bits_to_any_out(rng, dtype, d, batch, kv_len):
    """On Hopper, a packed `out` takes a shorter way through the kernel."""
    q, k, v = random_qkv(rng, 2, kv_len, heads=(24, 8), d=d, batch=batch, dtype=dtype)
    options = {"causal": True, "sinks": normal(rng, 24), "v_scale": 0.3}
    expected = assert_accurate(gpu, q, k, v, **options)
    spaced = np.zeros((*q.shape[:-1], 2 * d), dtype)[..., ::2]
    assert_same_bits(gpu.attention(q, k, v, out=spaced, return_lse=True, **options), expected)


@pytest.mark.parametrize("v_is_a_view", [True, False])
def test_long_lists_of_wide_keys_in_pages(rng, v_is_a_view):
    q, k, _ = random_qkv(rng, 40, 3000, heads=(70, 1), d=576, batch=2, dtype=BFLOAT16)
    indices = rng.integers(-1, 3000, (2, 40, 1100))
    indices[:, :, 250:390] = -1  # whole tiles are skipped
    lengths = [3000, 1700]

    def with_values(keys):
        return keys, keys[..., :512] if v_is_a_view else keys[..., :512].copy()

    expected = assert_accurate(gpu, q, *with_values(k), indices=indices, kv_lens=lengths)
    pool, paging = paged(rng, (k,), lengths, page_size=64)
    assert_same_bits(
        gpu.attention(q, *with_values(pool), indices=indices, return_lse=True, **paging), expected
    )


@each_16_bit_type
@pytest.mark.parametrize(
    ("q_len", "heads", "d", "dv", "slots", "index_type"),
    [
        (1, (64, 1), 576, 512, 2048, np.int64),
        (1, (128, 1), 576, 512, 600, np.int32),
        (2, (20, 2), 320, 264, 257, np.int32),
        (2, (3, 1), 576, 512, 3072, np.int32),
    ],
)
def test_mla_over_lists_gives_the_same_bits_to_any_out_and_batch(
    rng, dtype, q_len, heads, d, dv, slots, index_type
):
    """On Hopper, a cluster joins the splits for a packed `out`, and the merge kernel for any other."""
    lengths, copies = [1200, 0, 40], 7
    q, k, _ = random_qkv(rng, q_len, 1200, heads=heads, d=d, batch=3, dtype=dtype)
    indices = rng.integers(-1, 1300, (3, q_len, slots)).astype(index_type)
    indices[0, :, slots // 8 : slots // 2] = -1  # in the longer lists, a whole split
    options = {"causal": True, "sinks": normal(rng, heads[0]), "v_scale": 0.3}
    dense = options | {"indices": indices, "kv_lens": lengths}
    expected = assert_accurate(gpu, q, k, k[..., :dv], **dense)
    for sequence, listed in enumerate(indices):
        k[sequence, np.setdiff1d(np.arange(1200), listed)] = np.nan
    spaced = np.zeros((*q.shape[:-1], 2 * dv), dtype)[..., ::2]
    assert_same_bits(gpu.attention(q, k, k[..., :dv], out=spaced, return_lse=True, **dense), expected)
    pool, paging = paged(rng, (k,), lengths, page_size=48)
    for count in (1, copies):
        arrays = {name: np.concatenate([x] * count) for name, x in (paging | {"indices": indices}).items()}
        out, lse = gpu.attention(
            np.concatenate([q] * count), pool, pool[..., :dv], return_lse=True, **arrays, **options
        )
        assert_same_bits((out[-3:], lse[-3:]), expected)


@pytest.mark.parametrize(
    ("q_len", "d", "listed"),
    [(1, 128, 0), (300, 64, 0), (300, 128, 0), (300, 256, 0), (1, 576, 0), (2, 576, 2048)],
)
def test_repeats_give_the_same_bits(repeats, q_len, d, listed):
    torch.manual_seed(0)
    q, k = (torch.randn(3, n, heads, d, device="cuda").bfloat16() for n, heads in ((q_len, 32), (9000, 4)))
    indices = torch.randint(9000, (3, q_len, listed), device="cuda") if listed else None
    attend = partial(hrx.attention, q, k, k[..., :512], causal=True, indices=indices)
    first = attend()
    assert all(torch.equal(attend(), first) for _ in repeats)
