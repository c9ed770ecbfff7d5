import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, assert_same_bits, normal

import hrx_runtime as hrx
from hrx_runtime.dispatch.plan import Plan
from hrx_runtime.sparse import top
from hrx_runtime.sparse.reference import select_keys_reference


def inputs(rng, queries, batch, pools, dtype=FLOAT16):
    return (
        normal(rng, (*queries, 4, 32), dtype),
        normal(rng, (batch, pools, 32), dtype),
        normal(rng, (*queries, 4)),
    )


@settings(max_examples=40)
@given(st.integers(0, 2**32))
@example(1000002)  # a range that starts within the tail
def test_it_selects_from_the_scores_however_many_rounds_they_take(backend, seed):
    rng = np.random.default_rng(seed)
    batch, q_len, pools, pool_size = (int(rng.choice(x)) for x in ([1, 3], [1, 5, 19], [9, 140], [1, 4]))
    q, k, weights = inputs(rng, (batch, q_len), batch, pools, rng.choice([FLOAT16, BFLOAT16, FLOAT32]))
    k = k.astype(FLOAT8) if rng.random() < 0.3 else k
    horizon = {"pool_size": pool_size, "causal": rng.random() < 0.5}
    if rng.random() < 0.5:
        horizon["kv_lens"] = rng.integers(0, pools * pool_size + 1, batch)
    if rng.random() < 0.5:
        horizon["key_ranges"] = rng.integers(0, pools * pool_size + 1, (batch, q_len, 2))
    choice = {"top_k": int(rng.choice([1, 7, 200])), "include_tail": rng.random() < 0.5}
    scores = backend.run(hrx.indexer_scores, q, k, weights, **horizon)
    expected = select_keys_reference(scores, **choice, **horizon)
    assert_same_bits(backend.run(hrx.select_keys, scores, **choice, **horizon), expected)

    if rng.random() < 0.5:
        q, weights, expected = (x.reshape(-1, *x.shape[2:]) for x in (q, weights, expected))
        horizon["cu_seqlens_q"] = q_len * np.arange(batch + 1)
        if "key_ranges" in horizon:
            horizon["key_ranges"] = horizon["key_ranges"].reshape(-1, 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(top, "SCORE_BYTES", 4 * pools * int(rng.choice([0, 3, 11, 40, 1000])))
        assert_same_bits(backend.run(hrx.top_keys, q, k, weights, **choice, **horizon), expected)


def test_a_prompt_of_131072_tokens_holds_256_mib_of_scores():
    tokens, one = 131072, torch.zeros((), dtype=torch.bfloat16)
    q, k = one.new_zeros(128).expand(1, tokens, 64, 128), one.new_zeros(128).expand(1, tokens, 128)
    plan = hrx.explain(hrx.top_keys, q, k, one.expand(1, tokens, 64), 16, causal=True)
    assert set(plan.kernels) == {"indexer_scores_d128_bfloat16", "select_keys"}
    assert plan.workspace_bytes == 256 << 20


def test_keys_outside_a_range_are_inert(backend, rng):
    q, k, weights = inputs(rng, (1, 3), 1, 300)
    options = {"key_ranges": np.array([[[130, 140], [135, 290], [200, 200]]])}
    expected = backend.run(hrx.top_keys, q, k, weights, 12, **options)
    assert (expected < 300).sum(-1).tolist() == [[10, 12, 0]]
    k[:, :130] = k[:, 290:] = np.inf
    assert_same_bits(backend.run(hrx.top_keys, q, k, weights, 12, **options), expected)


@pytest.mark.parametrize("offsets", [[0, 9, 2], [-5, 2**40, 6], [4, 4, 4]], ids=str)
def test_wild_boundaries_raise_or_stay_within_the_arrays(backend, rng, monkeypatch, offsets):
    arrays = inputs(rng, (6,), 2, 20)
    with pytest.raises(ValueError, match="cu_seqlens_q"):
        hrx.top_keys(*arrays, 3, cu_seqlens_q=offsets)
    monkeypatch.setattr(Plan, "check_contents", lambda *_: None)
    out = np.full((8, 3), -7, np.int32)
    backend.run(hrx.top_keys, *arrays, 3, cu_seqlens_q=np.array(offsets), out=out[1:7])
    assert (out[[0, 7]] == -7).all()


def test_limits(rng):
    arrays = inputs(rng, (1, 2), 1, 20)
    assert hrx.top_keys(*arrays, 4096).shape == (1, 2, 4096)
    with pytest.raises(hrx.UnsupportedError, match="top_k is 4097"):
        hrx.top_keys(*arrays, 4097)
    assert hrx.top_keys(*arrays, 0).shape == (1, 2, 0)
