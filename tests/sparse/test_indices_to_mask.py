import numpy as np
import pytest
from support import FLOAT32, normal, random_qkv

from hrx_runtime.attn.reference import NMSE_BOUNDS, attention_reference, nmse
from hrx_runtime.sparse.api import indexer_scores, indices_to_mask, select_keys
from hrx_runtime.sparse.reference import (
    indexer_scores_reference,
    indices_to_mask_reference,
    select_keys_reference,
)


def test_dead_and_wild_slots_unmask_nothing(backend):
    dead = [-1, 5, 6, 2**31, 2**32, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)]
    mask = backend.run(indices_to_mask, np.array([[[*dead, 3, 3], [*dead, -1, 5]]]), 5)
    np.testing.assert_array_equal(mask, np.array([[[[0, 0, 0, 1, 0], [0] * 5]]], bool), strict=True)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("kv_len", [1, 61, 2048])
@pytest.mark.parametrize("step", [1, -2])
def test_views_match_the_reference_and_stale_cells_are_cleared(backend, rng, dtype, kv_len, step):
    indices = rng.integers(-2, kv_len + 2, (2, 3, 38), dtype)[..., ::step]
    buffer = np.ones((2, 2, 3, kv_len * abs(step)), bool)
    expected = buffer.copy()
    expected[:, 1:, :, ::step] = indices_to_mask_reference(indices, kv_len)
    backend.run(indices_to_mask, indices, kv_len, out=buffer[:, 1:, :, ::step])
    np.testing.assert_array_equal(buffer, expected)


@pytest.mark.parametrize(("shape", "kv_len"), [((0, 2, 3), 4), ((1, 2, 0), 4), ((1, 2, 3), 0)])
def test_empty(backend, shape, kv_len):
    mask = backend.run(indices_to_mask, np.zeros(shape, np.int32), kv_len)
    np.testing.assert_array_equal(mask, np.zeros((shape[0], 1, 2, kv_len), bool), strict=True)


def test_the_indexer_feeds_attention(backend, rng):
    q, k, v = random_qkv(rng, 5, 203, batch=2)
    indexer = normal(rng, (2, 5, 16, 64)), normal(rng, (2, 50, 64)), normal(rng, (2, 5, 16), FLOAT32)
    pools = {"pool_size": 4, "causal": True, "kv_len": 203, "kv_lens": [203, 90]}
    scores = backend.run(indexer_scores, *indexer, **pools)
    indices = backend.run(select_keys, scores, 8, include_tail=True, **pools)
    out = backend.attention(q, k, v, mask=backend.run(indices_to_mask, indices, 203))

    expected = select_keys_reference(
        indexer_scores_reference(*indexer, **pools), 8, include_tail=True, **pools
    )
    np.testing.assert_array_equal(indices, expected)
    expected_out, _ = attention_reference(q, k, v, mask=indices_to_mask_reference(expected, 203))
    assert nmse(out, expected_out) < NMSE_BOUNDS["float16"]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": np.zeros((2, 3), np.int32)}, ValueError, "indices has shape"),
        ({"indices": np.zeros((1, 2, 3), FLOAT32)}, TypeError, "indices has dtype float32"),
        ({"kv_len": -1}, ValueError, "kv_len is -1"),
        ({"kv_len": 5}, ValueError, "out has shape"),
    ],
)
def test_refusals_write_nothing(changes, error, message):
    out = np.ones((1, 1, 2, 4), bool)
    with pytest.raises(error, match=message):
        indices_to_mask(**{"indices": np.zeros((1, 2, 3), np.int32), "kv_len": 4, "out": out} | changes)
    assert out.all()
