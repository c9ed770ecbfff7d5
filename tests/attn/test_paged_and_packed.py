"""Paged caches and packed sequences give the bits of dense ones."""

import numpy as np
import pytest
from cache_layouts import WILD, fenced, offsets, packed, paged, random_cache
from support import BFLOAT16, FLOAT16, FLOAT32, assert_same_bits, bits, normal, random_qkv

import hrx_runtime as hrx
from hrx_runtime.attn.reference import NMSE_BOUNDS, nmse
from hrx_runtime.dispatch.plan import Plan


@pytest.mark.parametrize("pages", range(1, 41))
def test_a_sink_counts_once_over_pages(backend, rng, pages):
    keys = 128 * pages
    ones = np.ones((1, keys, 1, 64), FLOAT16)
    k, v, layout = paged(rng, (ones, ones), [keys], 128)
    for q_len in (1, 16):
        out = backend.attention(np.zeros((1, q_len, 1, 64), FLOAT16), k, v, sinks=[np.log(keys)], **layout)
        assert (out == 0.5).all()


@pytest.mark.parametrize("pages", [1, 2, 9, 40])
def test_paged_decode_with_sinks_equals_prefill_on_the_same_tokens(backend, rng, pages):
    q, k, v = random_qkv(rng, 16, 128 * pages, heads=(4, 2))
    options = {"causal": True, "sinks": np.log(128 * pages) + rng.standard_normal(4)}
    *pools, layout = paged(rng, (k, v), [128 * pages], 128)
    decode = backend.attention(q[:, -1:], *pools, **layout, **options)
    assert nmse(decode, backend.attention(q, k, v, **options)[:, -1:]) < NMSE_BOUNDS["float16"]


@pytest.mark.parametrize("page_size", [1, 7, 16, 128, 1568])
@pytest.mark.parametrize("q_len", [1, 4, 33])
@pytest.mark.parametrize(
    ("storage", "d"), [(FLOAT16, 64), (BFLOAT16, 128), (FLOAT32, 20), ("q8_0", 96), (FLOAT16, 320)], ids=str
)
def test_any_paging_gives_the_bits_of_the_dense_cache(backend, rng, page_size, q_len, storage, d):
    lengths = [1600 if d == 64 else 300, 0, 45]
    q = normal(rng, (3, q_len, 2, d), FLOAT32)
    k, v = (random_cache(rng, (3, lengths[0], 1, d), storage)[0] for _ in "kv")
    options = {"causal": True, "sinks": [1, 2], "return_lse": True}
    *pools, layout = paged(rng, (k, v), lengths, page_size)
    assert_same_bits(
        backend.attention(q, *pools, **layout, **options),
        backend.attention(q, k, v, kv_lens=lengths, **options),
    )


def test_pages_left_of_the_window_may_be_stale(backend, rng):
    q, k, v = random_qkv(rng, 1, 400)
    expected = backend.attention(q, k, v, window_size=(99, 0))
    k[:, :300] = v[:, :300] = np.nan
    *pools, layout = paged(rng, (k, v), [400], 16)
    assert_same_bits(backend.attention(q, *pools, window_size=(99, 0), **layout), expected)


@pytest.mark.parametrize("keys", ["packed", "paged", "dense"])
@pytest.mark.parametrize(("dtype", "d"), [(FLOAT16, 64), (FLOAT32, 24), (BFLOAT16, 288)], ids=str)
@pytest.mark.parametrize(
    "q_lens", [[1, 70, 0, 15, 16, 1, 3], [1, 1, 2, 0, 1, 1, 1]], ids=["mixed", "decodes"]
)
def test_a_mixed_batch_gives_each_sequence_its_own_bits(backend, rng, keys, dtype, d, q_lens):
    kv_lens = [700, 70, 9, 300, 130, 0, 2]
    q, k, v = random_qkv(rng, 70, 700, heads=(6, 2), d=d, batch=7, dtype=dtype)
    q = q.astype(FLOAT32)
    if keys == "paged":
        *caches, layout = paged(rng, (k, v), kv_lens, 16)
    elif keys == "packed":
        caches, layout = (packed(k, kv_lens), packed(v, kv_lens)), {"cu_seqlens_k": offsets(kv_lens)}
    else:
        caches, layout = (k, v), {"kv_lens": kv_lens}
    options = {"causal": True, "sinks": normal(rng, 6), "return_lse": True}
    together = backend.attention(
        packed(q, q_lens), *caches, cu_seqlens_q=offsets(q_lens), **layout, **options
    )
    alone = [
        backend.attention(q[i : i + 1, :q_len], k[i : i + 1, :kv_len], v[i : i + 1, :kv_len], **options)
        for i, (q_len, kv_len) in enumerate(zip(q_lens, kv_lens, strict=True))
    ]
    assert_same_bits(together, tuple(np.concatenate(parts, axis=1)[0] for parts in zip(*alone, strict=True)))


@pytest.mark.parametrize("q_len", [1, 3, 20])
@pytest.mark.parametrize(("storage", "d"), [(FLOAT16, 64), (FLOAT16, 128), ("q8_0", 128)], ids=str)
@pytest.mark.parametrize("batch", [3, 24])
def test_packed_keys_under_queries_that_are_not(backend, rng, q_len, storage, d, batch):
    kv_lens = rng.integers(0, 12, batch)
    q = normal(rng, (batch, q_len, 4, d))
    k, v = (random_cache(rng, (batch, 11, 2, d), storage)[0] for _ in range(2))
    assert_same_bits(
        backend.attention(q, packed(k, kv_lens), packed(v, kv_lens), cu_seqlens_k=offsets(kv_lens)),
        backend.attention(q, k, v, kv_lens=kv_lens),
    )


@pytest.mark.parametrize("padding", [3, 40])
def test_tokens_past_the_last_sequence_come_out_zero(backend, rng, padding):
    q, k, v = (x[0] for x in random_qkv(rng, 5 + padding, 30))
    q[5:] = np.nan
    out, lse = backend.attention(q, k, v, cu_seqlens_q=[0, 5], cu_seqlens_k=[0, 30], return_lse=True)
    assert_same_bits(out[:5], backend.attention(q[None, :5], k[None], v[None])[0])
    assert not bits(out[5:]).any()
    assert (lse[5:] == -np.inf).all()


def counting_values(keys, heads=1):
    return np.broadcast_to(np.arange(1, keys + 1)[:, None, None], (keys, heads, 64)).astype(
        FLOAT16, order="C"
    )


def test_stale_page_tail(backend, rng):
    values = counting_values(13)[None]
    k, v, layout = paged(rng, (values, values), [13], 4)
    assert (backend.attention(np.zeros((1, 1, 1, 64), FLOAT16), k, v, **layout) == 7).all()


def test_empty_sequences(backend):
    v = np.concatenate([counting_values(3, 3), counting_values(5, 3)])
    out = backend.attention(
        np.zeros((2, 9, 64), FLOAT16), v, v, cu_seqlens_q=[0, 1, 1, 2], cu_seqlens_k=[0, 0, 3, 8]
    )
    assert not bits(out[0]).any()
    assert (out[1] == 3).all()


def test_a_page_past_4_gib(backend, rng):
    q, k, _ = random_qkv(rng, 1, 16, heads=(2, 1))
    pool = np.zeros((2**21 + 2, 16, 1, 64), FLOAT16)  # untouched pages cost no memory
    pool[-1] = k[0]
    out = backend.attention(q, pool, pool, block_table=np.int32([[len(pool) - 1]]), kv_lens=[16])
    assert_same_bits(out, backend.attention(q, k, k))


@pytest.mark.parametrize("d", [256, 512])
def test_large_heads_in_pages(backend, rng, d):
    q, k, v = random_qkv(rng, 1, 8192, heads=(8, 1), d=d)
    *pools, layout = paged(rng, (k, v), [8192], 64)
    assert_same_bits(backend.attention(q, *pools, **layout), backend.attention(q, k, v))


@pytest.mark.parametrize(
    ("storage", "d"), [(FLOAT16, 64), (FLOAT32, 20), ("q4_0", 64), (FLOAT16, 320), ("q8_0", 320)], ids=str
)
@pytest.mark.parametrize("keys", ["paged", "packed", "dense"])
@pytest.mark.parametrize("sparsity", ["none", "indices", "max_visible"])
def test_wild_contents_stay_in_bounds(backend, rng, monkeypatch, storage, d, keys, sparsity):
    """Arrays lie between NaN fences: a stray read shows in the result, and a stray write in the fence.

    The sanitizers, which docs/development.md describes, see accesses that go further.
    """
    monkeypatch.setattr(Plan, "check_contents", lambda *_: None)  # as for device arrays

    shape = {"paged": (9, 16), "packed": (300,), "dense": (3, 300)}[keys]
    for _ in range(4):
        q = fenced(normal(rng, (37, 2, d)).astype(FLOAT32))
        k = fenced(random_cache(rng, (*shape, 1, d), storage)[0])
        options = {"cu_seqlens_q": rng.choice(WILD[2:10], 4), "kv_lens": rng.choice(WILD, 3), "scale": 0.0123}
        options["mask"] = rng.random((20, 300)) < 0.5
        options |= {
            "paged": {"block_table": rng.choice(WILD, (3, 20))},
            "packed": {"cu_seqlens_k": rng.choice(WILD, 4)},
            "dense": {"cu_seqlens_q": rng.choice(WILD, 4)},
        }[keys]
        options |= {
            "none": {},
            "indices": {"indices": rng.choice(WILD, (37, 150))},
            "max_visible": {"max_visible": 140},
        }[sparsity]
        out = fenced(np.zeros_like(q))
        backend.attention(q, k, k, out=out, **options)
        assert np.isfinite(out).all()
        assert np.isnan(out.base.view(FLOAT32)[::2]).all()


@pytest.mark.parametrize("is_paged", [False, True])
def test_wild_lists_of_latent_keys_stay_in_bounds(backend, rng, monkeypatch, is_paged):
    monkeypatch.setattr(Plan, "check_contents", lambda *_: None)
    q = fenced(normal(rng, (14, 1, 5, 320)))
    k = fenced(normal(rng, (9, 16, 1, 320) if is_paged else (14, 300, 1, 320)))
    out = fenced(np.zeros((14, 1, 5, 264), FLOAT16))
    table = rng.choice(WILD, (14, 20)) if is_paged else None
    indices = rng.choice(WILD, (14, 1, 300))
    backend.attention(q, k, k[..., :264], indices=indices, kv_lens=np.array(WILD), block_table=table, out=out)
    assert np.isfinite(out).all()
    assert out[-1].any()
    assert np.isnan(out.base.view(FLOAT16)[::2]).all()


def good_paged_call():
    pool = np.ones((4, 8, 1, 16), FLOAT16)
    layout = {"cu_seqlens_q": [0, 2, 5], "block_table": np.int32([[3, -1], [0, 1]]), "kv_lens": [8, 16]}
    return {"q": np.ones((5, 2, 16), FLOAT16), "k": pool, "v": pool, **layout}


PACKED_KEYS = {
    "block_table": None,
    "kv_lens": None,
    "k": np.ones((9, 1, 16), FLOAT16),
    "v": np.ones((9, 1, 16), FLOAT16),
}


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ({}, {"kv_lens": [9, 16]}, r"block_table\[0, 1\] is -1; one of the 4 pages"),
        ({}, {"block_table": np.int64([[4, 0], [0, 1]])}, r"block_table\[0, 0\] is 4"),
        ({}, {"kv_lens": [8, 17]}, r"kv_lens\[1\] is 17; 0 to 16"),
        ({}, {"kv_lens": None}, "a paged cache needs its lengths"),
        ({}, {"block_table": np.int32([[0, 1]])}, r"block_table has shape .*batch=2"),
        ({}, {"cu_seqlens_k": [0, 1, 2]}, "either paged or packed"),
        ({}, {"cu_seqlens_q": [1, 2, 5]}, r"cu_seqlens_q\[0\] is 1; 0"),
        (
            {"cu_seqlens_q": [0, 3, 3]},
            {"cu_seqlens_q": [0, 3, 2]},
            r"cu_seqlens_q\[2\] is 2; an offset no lower",
        ),
        ({}, {"cu_seqlens_q": [0, 2, 6]}, r"cu_seqlens_q\[2\] is 6; at most the 5"),
        ({}, {"cu_seqlens_q": []}, "cu_seqlens_q is empty"),
        ({}, {"q": np.ones((1, 5, 2, 16), FLOAT16)}, r"\[tokens, q_heads, d\]"),
        ({"mask": np.ones((3, 16), bool)}, {"mask": np.ones((2, 16), bool)}, "sequence 1 has 3 queries"),
        ({"mask": np.ones(20, bool)}, {"mask": np.ones(15, bool)}, "sequence 1 has 16 keys"),
        (PACKED_KEYS | {"cu_seqlens_k": [0, 4, 9]}, {"cu_seqlens_k": [0, 4, 10]}, r"cu_seqlens_k\[2\] is 10"),
        (
            PACKED_KEYS | {"cu_seqlens_k": [0, 4, 9], "kv_lens": [4, 1]},
            {"kv_lens": [5, 1]},
            r"kv_lens\[0\] is 5",
        ),
    ],
)
def test_refusals(good, bad, message):
    assert (hrx.attention(**good_paged_call() | good)[0] == 1).all()
    out = np.zeros((5, 2, 16), FLOAT16)
    with pytest.raises(ValueError, match=message):
        hrx.attention(**good_paged_call() | good | bad, out=out)
    assert not out.any()


def test_a_table_past_the_length_limit_is_refused():
    call = good_paged_call()
    hrx.explain(hrx.attention, **call | {"block_table": np.broadcast_to(np.int32(0), (2, 2**26))})
    with pytest.raises(hrx.UnsupportedError, match="a sequence is limited"):
        hrx.attention(**call | {"block_table": np.broadcast_to(np.int32(0), (2, 2**26 + 1))})
