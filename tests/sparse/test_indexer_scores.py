import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, assert_same_bits, each_type, normal

import hrx_runtime as hrx
from hrx_runtime.dispatch.plan import Plan
from hrx_runtime.sparse.api import indexer_scores
from hrx_runtime.sparse.reference import indexer_scores_reference

each_kernel = pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=["matrix", "general"])


def random_inputs(rng, batch, q_len, pools, heads=4, d=64, dtype=FLOAT16):
    return (
        normal(rng, (batch, q_len, heads, d), dtype),
        normal(rng, (batch, pools, d), dtype),
        normal(rng, (batch, q_len, heads), FLOAT32),
    )


def paged(rng, k, page_size):
    """The same keys in shuffled pages, with NaN in a spare page, and their table."""
    pages = k.reshape(-1, page_size, *k.shape[2:])
    table = rng.permutation(len(pages) + 1)[:-1]
    cache = np.full((len(pages) + 1, *pages.shape[1:]), np.nan, k.dtype)
    cache[table] = pages
    return cache, table.reshape(len(k), -1)


def assert_accurate(backend, q, k, weights, **options):
    """Products are exact and sums are float32, so the error is a few float32 steps of the terms' sizes."""
    scores = backend.run(indexer_scores, q, k, weights, **options)
    expected = indexer_scores_reference(q, k, weights, **options)
    sizes = indexer_scores_reference(abs(q), abs(k), abs(weights), **options)
    seen = expected > -np.inf
    assert scores.dtype == FLOAT32
    np.testing.assert_array_equal(scores == -np.inf, ~seen, strict=True)
    assert (abs(scores[seen] - expected[seen]) <= 8 * 2**-23 * sizes[seen]).all()


@each_type
def test_relu_comes_before_the_weights(backend, dtype):
    q, k = np.zeros((1, 1, 2, 64), dtype), np.zeros((1, 3, 64), dtype)
    q[0, 0, :, 0], k[0, :, 0] = [1, -2], [4, -4, 0]
    scores = backend.run(indexer_scores, q, k, np.float32([[[3, -5]]]), scale=0.5)
    np.testing.assert_allclose(scores.ravel(), [6, -20, 0], rtol=1e-6)


@each_kernel
def test_a_pool_is_seen_once_it_is_whole(backend, rng, dtype):
    scores = backend.run(
        indexer_scores, *random_inputs(rng, 1, 6, 2, dtype=dtype), pool_size=4, causal=True, kv_len=9
    )
    assert np.isfinite(scores[0]).sum(axis=1).tolist() == [1, 1, 1, 1, 2, 2]


@each_type
def test_deepseeks_shape(backend, rng, dtype):
    assert_accurate(backend, *random_inputs(rng, 1, 3, 300, heads=64, d=128, dtype=dtype), causal=True)


def test_sums_past_the_range_of_float16(backend):
    """Equal terms are the worst case: each of the 64 additions along d may truncate the same way."""
    q, k = np.full((1, 1, 16, 128), 6e4, FLOAT16), np.full((1, 2, 128), 6e4, FLOAT16)
    scores = backend.run(indexer_scores, q, k, np.ones((1, 1, 16), FLOAT16))
    np.testing.assert_allclose(scores, 16 * 128 * 6e4**2, rtol=64 * 2**-23)


@settings(max_examples=50)
@given(st.integers(0, 2**32))
def test_any_combination_matches_the_reference(backend, seed):
    rng = np.random.default_rng(seed)
    batch, pools, pool_size = rng.integers(1, 3), rng.choice([5, 30, 135, 260]), rng.choice([1, 4, 7])
    shape = {"heads": rng.choice([1, 4, 16, 17, 40, 70]), "d": rng.choice([8, 13, 64, 72, 128, 200, 256])}
    dtype = rng.choice([FLOAT16, BFLOAT16])
    q, k, weights = random_inputs(rng, batch, rng.choice([1, 3, 18]), pools, dtype=dtype, **shape)
    options = {"pool_size": pool_size, "causal": rng.random() < 0.5, "scale": rng.choice([1, 0.1])}
    if rng.random() < 0.2:
        q = q.astype(FLOAT32)
    if rng.random() < 0.5:
        k = k[:, :, None]
    if rng.random() < 0.3:
        k = k.astype(FLOAT8)
    if rng.random() < 0.3:
        options["key_ranges"] = rng.integers(0, pools * pool_size - 2, (*q.shape[:2], 2))
    if rng.random() < 0.7:
        options["kv_len"] = pools * pool_size + rng.integers(-3, pool_size)
        options["kv_lens"] = rng.integers(0, options["kv_len"] + 1, batch, rng.choice(["i4", "i8"]))
        if rng.random() < 0.5:
            k, options["block_table"] = paged(rng, k, rng.choice([1, 5]))
    if rng.random() < 0.3:
        options["k_scales"] = rng.uniform(0.1, 9, k.shape[:2]).astype(FLOAT32)
    assert_accurate(backend, q, k, weights.astype(rng.choice([dtype, FLOAT32, np.dtype(float)])), **options)


@each_kernel
def test_bits_depend_on_the_sequence_alone(backend, rng, dtype):
    q, k, weights = random_inputs(rng, 2, 18, 160, heads=20, dtype=dtype)
    options = {"pool_size": 2, "causal": True}
    alone = backend.run(indexer_scores, q[1:], k[1:, :135], weights[1:], **options)
    last_query = backend.run(indexer_scores, q[1:, -1:], k[1:, :135], weights[1:, -1:], **options)
    assert_same_bits(last_query, alone[:, -1:])

    k[1, 135:] = np.nan
    dense = backend.run(indexer_scores, q, k, weights, kv_lens=[40, 270], **options)
    assert_same_bits(dense[1:, :, :135], alone)
    for page_size in (1, 16):
        cache, table = paged(rng, k, page_size)
        table[0, -3:] = [-1, 2**40, len(cache)]
        scores = backend.run(
            indexer_scores, q, cache, weights, kv_lens=[40, 270], block_table=table, **options
        )
        assert_same_bits(scores, dense)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("d", [128, 256])
def test_fp8_keys_give_the_bits_of_their_values_on_the_matrix_units(backend, rng, d, dtype):
    q, _, weights = random_inputs(rng, 1, 3, 0, d=d, dtype=dtype)
    k = rng.choice(np.setdiff1d(np.arange(256), [0x7F, 0xFF]), (1, 150, d)).astype(np.uint8).view(FLOAT8)
    assert backend.explain(indexer_scores, q, k, weights).kernels == [f"indexer_scores_d{d}_{dtype}"]
    expected = backend.run(indexer_scores, q, k.astype(dtype), weights)
    assert_same_bits(backend.run(indexer_scores, q, k, weights), expected)


@each_kernel
def test_packed_queries_give_the_bits_of_each_sequence_alone(backend, rng, dtype):
    offsets, kv_lens = np.cumsum([0, 19, 0, 1, 35]), np.array([19, 7, 140, 100])
    q, _, weights = (x[0] for x in random_inputs(rng, 1, offsets[-1], 0, dtype=dtype))
    k = normal(rng, (4, 140, 64), dtype)
    cache, table = paged(rng, k, 5)
    scores = backend.run(
        indexer_scores,
        q,
        cache,
        weights,
        causal=True,
        kv_lens=kv_lens,
        block_table=table,
        cu_seqlens_q=offsets,
    )
    for sequence in range(4):
        own, one = slice(*offsets[sequence : sequence + 2]), slice(sequence, sequence + 1)
        alone = backend.run(
            indexer_scores, q[None, own], k[one], weights[None, own], causal=True, kv_lens=kv_lens[one]
        )
        assert_same_bits(scores[own], alone[0])


@each_kernel
def test_a_spoilt_key_shows_only_in_its_own_scores(backend, rng, dtype):
    q, k, weights = random_inputs(rng, 1, 5, 20, dtype=dtype)
    expected = backend.run(indexer_scores, q, k, weights, causal=True)
    k[0, 18] = np.nan
    scores = backend.run(indexer_scores, q, k, weights, causal=True)
    assert np.isnan(scores[0, 3:, 18]).all()
    scores[0, 3:, 18] = expected[0, 3:, 18]
    assert_same_bits(scores, expected)


@each_kernel
@pytest.mark.parametrize("view", [np.s_[..., 64:128], np.s_[:, ::-1, ..., 1:65], np.s_[..., ::-2]], ids=str)
def test_views_give_the_bits_of_their_copies(backend, rng, dtype, view):
    q, k, weights = random_inputs(rng, 2, 3, 40, d=128, dtype=dtype)
    views = q[view], np.broadcast_to(k[view][:1], (2, 40, 64)), weights[..., ::-1]
    out = np.zeros((40, 3, 2), FLOAT32).T
    assert backend.run(indexer_scores, *views, out=out) is out
    assert_same_bits(out, backend.run(indexer_scores, *(array.copy() for array in views)))


@each_kernel
def test_wild_lengths_and_pages_hide_their_keys(backend, rng, monkeypatch, dtype):
    monkeypatch.setattr(Plan, "check_contents", lambda *_: None)
    q, k, weights = random_inputs(rng, 3, 2, 21, heads=7, dtype=dtype)
    expected = backend.run(indexer_scores, q, k, weights, causal=True)
    cache, table = paged(rng, k, 3)
    table[0, :4] = [-1, len(cache), 2**32, -(2**63)]
    expected[0, :, :12] = expected[1] = -np.inf
    wild = {"kv_lens": np.array([2**63 - 1, -(2**32) + 5, 22]), "block_table": table}
    assert_same_bits(backend.run(indexer_scores, q, cache, weights, causal=True, **wild), expected)


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ({"d": 128}, "indexer_scores_d128_float16"),
        ({"d": 8, "dtype": BFLOAT16}, "indexer_scores_d128_bfloat16"),
        ({"d": 136}, "indexer_scores_d256_float16"),
        ({"d": 264}, "indexer_scores_general"),
        ({"d": 20}, "indexer_scores_general"),
        ({"d": 8, "heads": 2**16 + 1}, "indexer_scores_general"),
        ({"dtype": FLOAT32}, "indexer_scores_general"),
    ],
)
def test_one_launch_and_no_workspace(backend, rng, shape, kernel):
    plan = backend.explain(indexer_scores, *random_inputs(rng, 1, 2, 50, **shape))
    assert (plan.kernels, plan.workspace_bytes) == ([kernel], 0)


@pytest.mark.parametrize("shape", [(0, 2, 5), (2, 0, 5), (2, 2, 0)])
def test_empty(backend, rng, shape):
    assert backend.run(indexer_scores, *random_inputs(rng, *shape)).shape == shape


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": np.ones((1, 2, 0, 64), FLOAT16)}, ValueError, "q has shape"),
        ({"k": np.ones((1, 6, 2, 64), FLOAT16)}, ValueError, "k has shape .*kv_heads=1"),
        ({"k": np.ones((1, 6, 68), np.uint8)}, TypeError, "k has dtype uint8"),
        ({"weights": np.ones(4, FLOAT32)}, ValueError, "weights has shape"),
        ({"kv_lens": [7]}, ValueError, r"kv_lens\[0\] is 7"),
        ({"block_table": np.array([[0]])}, ValueError, "kv_lens is None"),
        ({"block_table": np.array([[1]]), "kv_lens": [1]}, ValueError, r"block_table\[0, 0\] is 1"),
        ({"key_ranges": np.array([[[0, 6], [0, 7]]])}, ValueError, r"key_ranges\[0, 1, 1\] is 7"),
        ({"k_scales": np.ones((1, 5), FLOAT32)}, ValueError, "k_scales has shape"),
        ({"cu_seqlens_q": [0, 2]}, ValueError, "q has shape"),
        ({"scale": np.nan}, ValueError, "scale is nan"),
        ({"out": np.zeros((1, 2, 6), FLOAT16)}, TypeError, "out has dtype"),
    ],
)
def test_refusals_write_nothing(rng, changes, error, message):
    q, k, weights = random_inputs(rng, 1, 2, 6)
    out = np.zeros((1, 2, 6), FLOAT32)
    with pytest.raises(error, match=message):
        indexer_scores(**{"q": q, "k": k, "weights": weights, "out": out} | changes)
    assert not out.any()


def test_out_over_the_weights_is_an_alias(rng):
    q, k, weights = random_inputs(rng, 1, 2, 4)
    with pytest.raises(hrx.AliasError, match="weights"):
        indexer_scores(q, k, weights, out=weights)
