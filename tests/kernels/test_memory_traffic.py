"""What the attention kernels ask of LDS and of global memory, as the simulator counts it."""

from itertools import product

import numpy as np
import pytest
from cache_layouts import QUANTIZED, paged, random_cache
from counters import count, count_further_keys
from support import FLOAT16, normal

import hrx_runtime as hrx

each_storage = pytest.mark.parametrize("storage", [FLOAT16, *QUANTIZED], ids=str)


@each_storage
@pytest.mark.parametrize("d", [64, 128, 256, 512])
@pytest.mark.parametrize("q_len", [1, 16], ids=["decode", "prefill"])
def test_the_loop_over_keys_has_no_bank_conflicts(rng, q_len, d, storage):
    counts = count_further_keys(normal(rng, (1, q_len, 1, d)), random_cache(rng, (1, 128, 1, d), storage)[0])
    assert counts.lds_accesses > 0
    assert counts.bank_conflicts == 0


@pytest.mark.parametrize("mla", [False, True], ids=["wide", "mla"])
def test_wide_heads_have_no_bank_conflicts(rng, mla):
    k = normal(rng, (1, 128, 1, 576))
    counts = count_further_keys(normal(rng, (1, 1, 4, 576)), k, k[..., :512] if mla else k[..., :512].copy())
    assert counts.lds_accesses > 0
    assert counts.bank_conflicts == 0


@pytest.mark.parametrize(
    ("d", "storage"), [*product([64, 128, 256], [FLOAT16, *QUANTIZED]), *product([512], QUANTIZED)], ids=str
)
@pytest.mark.parametrize("in_pages", [False, True], ids=["dense", "paged"])
def test_decode_reads_each_byte_once_for_all_heads_and_splits(rng, in_pages, d, storage):
    q, length = normal(rng, (1, 2, 16, d)), 150
    caches = [random_cache(rng, (1, 200, 2, d), storage)[0] for _ in "kv"]
    visible_bytes = 2 * caches[0][:, :length].nbytes
    if storage in ("q8_0", "q4_0"):  # a block's scale is loaded with the two bytes after it
        visible_bytes += 2 * (2 * length * 2 * d // 32)
    *caches, options = paged(rng, caches, [length], 16) if in_pages else (*caches, {"kv_lens": [length]})
    both = np.stack(caches)
    assert "attention_merge_splits" in hrx.explain(hrx.attention, q, *both, **options).kernels
    assert count(lambda: hrx.attention(q, *both, **options), both).global_bytes == visible_bytes


@pytest.mark.parametrize("d", [64, 128, 256])
def test_drafts_read_each_byte_once_for_two_tiles_of_rows(rng, d):
    q, k = normal(rng, (1, 4, 8, d)), random_cache(rng, (1, 100, 1, d), "fp8")[0]
    assert count(lambda: hrx.attention(q, k, k.copy()), k).global_bytes == k.nbytes


def test_mla_reads_its_values_with_its_keys(rng):
    q, k = normal(rng, (1, 1, 32, 576)), normal(rng, (1, 40, 1, 576))
    assert count(lambda: hrx.attention(q, k, k[..., :512]), k).global_bytes == k.nbytes


@pytest.mark.parametrize(("d", "dv", "tile_rows"), [(128, 128, 128), (256, 256, 64), (576, 512, 32)])
def test_waves_without_rows_read_no_operands(rng, d, dv, tile_rows):
    k = normal(rng, (1, 128, 1, d))
    half, whole = (
        count_further_keys(normal(rng, (1, rows, 1, d)), k, k[..., :dv]).lds_accesses
        for rows in (tile_rows // 2, tile_rows)
    )
    assert half < 0.7 * whole  # all waves still store the keys


def test_rows_past_one_tile_read_the_keys_again(rng):
    q, k = normal(rng, (1, 3, 8, 64)), normal(rng, (1, 64, 1, 64))
    assert count(lambda: hrx.attention(q, k, k.copy()), k).global_bytes == 2 * k.nbytes
