import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, FLOAT16, FLOAT32, normal

import hrx_runtime as hrx
from hrx_runtime.dispatch.plan import Plan
from hrx_runtime.sparse.api import select_keys
from hrx_runtime.sparse.reference import select_keys_reference

SCORE_KINDS = {
    "normal": lambda rng, shape: normal(rng, shape, FLOAT32),
    "equal": lambda _, shape: np.ones(shape, FLOAT32),
    "rising": lambda _, shape: np.arange(np.prod(shape), dtype=FLOAT32).reshape(shape) / 8,
    "last bits": lambda rng, shape: (rng.integers(0, 5, shape, np.uint32) + 0xBF800000).view(FLOAT32),
    "special": lambda rng, shape: rng.choice(
        np.float32([0, -0.0, 1e-45, -1, np.inf, -np.inf, np.nan]), shape
    ),
}


def assert_selected(backend, scores, top_k, **options):
    indices = backend.run(select_keys, scores, top_k, **options)
    np.testing.assert_array_equal(indices, select_keys_reference(scores, top_k, **options), strict=True)


@pytest.mark.parametrize(
    ("scores", "top_k", "options", "expected"),
    [
        ([1, 5, 3, 5], 3, {}, [1, 3, 2]),
        ([-0.0, 0, -0.0], 2, {}, [0, 1]),
        ([np.nan, -3e38, -np.inf, np.inf], 5, {}, [3, 1, 4, 4, 4]),
        ([1, 5, 3], 2, {"pool_size": 2}, [2, 3, 4, 5]),
        ([1, 5], 1, {"pool_size": 4, "kv_len": 10, "include_tail": True}, [4, 5, 6, 7, 8, 9, 10]),
        ([1, 5], 2, {"pool_size": 3, "kv_lens": [4], "include_tail": True}, [0, 1, 2, 6, 6, 6, 3, 6]),
        ([], 1, {"pool_size": 3, "kv_len": 2, "include_tail": True}, [2, 2, 2, 0, 1]),
        ([1], 0, {"pool_size": 2, "kv_len": 3, "include_tail": True}, [2]),
    ],
)
def test_known_selections(backend, scores, top_k, options, expected):
    assert backend.run(select_keys, np.float32([[scores]]), top_k, **options).ravel().tolist() == expected


@pytest.mark.parametrize("pool_size", [1, 4])
def test_room_for_every_pool_selects_the_causal_triangle(backend, rng, pool_size):
    scores = normal(rng, (1, 12, 10 // pool_size))
    options = {"pool_size": pool_size, "kv_len": 10, "causal": True, "include_tail": True}
    for token, cells in enumerate(backend.run(select_keys, scores, 10, **options)[0]):
        assert sorted(cells[cells != 10]) == list(range(token - 1))


@pytest.mark.parametrize("kind", SCORE_KINDS)
@pytest.mark.parametrize("top_k", [1, 2048, 4096])
def test_a_long_cache(backend, rng, kind, top_k):
    assert_selected(backend, SCORE_KINDS[kind](rng, (1, 1, 131_073)), top_k)


@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_any_combination_matches_the_reference(backend, seed):
    rng = np.random.default_rng(seed)
    batch, pools, pool_size = (
        rng.integers(1, 3),
        rng.choice([1, 2, 33, 257, 1024, 5000]),
        rng.choice([1, 3, 16]),
    )
    scores = SCORE_KINDS[rng.choice(list(SCORE_KINDS))](rng, (batch, rng.integers(1, 4), 2 * pools))
    view = [np.s_[..., :pools], np.s_[..., pools:], np.s_[..., ::-2]][rng.integers(3)]
    options = {"pool_size": pool_size, "causal": rng.random() < 0.5, "include_tail": rng.random() < 0.5}
    if rng.random() < 0.6:
        options["kv_len"] = pools * pool_size + rng.integers(-1, pool_size)
        options["kv_lens"] = rng.integers(0, options["kv_len"] + 1, batch, rng.choice(["i4", "i8"]))
    dtype = rng.choice([FLOAT16, BFLOAT16, FLOAT32])
    assert_selected(backend, scores.astype(dtype)[view], rng.choice([1, 7, 128, 300, 1500]), **options)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_out_may_be_a_view(backend, rng, dtype):
    scores, buffer = normal(rng, (2, 2, 50)), np.full((2, 2, 10), -7, dtype)
    backend.run(select_keys, scores, 5, out=buffer[..., ::-2])
    np.testing.assert_array_equal(buffer[..., ::-2], select_keys_reference(scores, 5))
    assert (buffer[..., ::2] == -7).all()


def test_wild_lengths_are_clamped(backend, rng, monkeypatch):
    monkeypatch.setattr(Plan, "check_contents", lambda *_: None)
    scores, options = normal(rng, (4, 2, 37)), {"pool_size": 3, "causal": True, "include_tail": True}
    indices = backend.run(select_keys, scores, 6, kv_lens=np.array([112, 2**63 - 1, -1, -(2**63)]), **options)
    np.testing.assert_array_equal(
        indices, select_keys_reference(scores, 6, kv_lens=[111, 111, 0, 0], **options)
    )


@pytest.mark.parametrize(("shape", "top_k"), [((0, 2, 5), 3), ((2, 0, 5), 3), ((2, 2, 5), 0)])
def test_empty(backend, shape, top_k):
    assert backend.run(select_keys, np.zeros(shape, FLOAT32), top_k).shape == (*shape[:2], top_k)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scores": np.ones((2, 6), FLOAT32)}, ValueError, "scores has shape"),
        ({"scores": np.ones((1, 2, 6))}, TypeError, "scores has dtype float64"),
        ({"top_k": -1}, ValueError, "top_k is -1"),
        ({"top_k": 2.0}, TypeError, "top_k is 2.0"),
        ({"top_k": 4097, "out": None}, hrx.UnsupportedError, "at most 4096"),
        ({"top_k": 4096, "pool_size": 2**20}, hrx.UnsupportedError, r"top_k \* pool_size is"),
        ({"pool_size": 0}, ValueError, "pool_size is 0"),
        ({"kv_len": 14}, ValueError, "kv_len is 14; at most 13"),
        ({"kv_lens": [13]}, ValueError, r"kv_lens\[0\] is 13; 0 to kv_len=12"),
        ({"kv_lens": [-1]}, ValueError, r"kv_lens\[0\] is -1"),
        ({"include_tail": True}, ValueError, "out has shape .*n_sel=5"),
    ],
)
def test_refusals_write_nothing(changes, error, message):
    out = np.zeros((1, 2, 4), np.int32)
    with pytest.raises(error, match=message):
        select_keys(
            **{"scores": np.ones((1, 2, 6), FLOAT32), "top_k": 2, "pool_size": 2, "out": out} | changes
        )
    assert not out.any()
