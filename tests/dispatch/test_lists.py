"""Small integer arguments as lists, flat or nested."""

import numpy as np
import pytest
import torch
from graph_support import assert_as_eager
from support import FLOAT16, assert_same_bits, needs_gpu, normal, random_qkv

import hrx_runtime as hrx
from hrx_runtime.dispatch.plan import UPLOAD_BYTES

TABLE = [[3, 0, 4], [1, 2, -1]]


def paged(q, k, integers):
    return hrx.attention(q, *[k.reshape(5, 4, 1, 16)] * 2, block_table=integers, kv_lens=[11, 6])


def paged_scores(q, k, integers):
    return hrx.indexer_scores(q, k.reshape(5, 4, 16), q[..., 0], block_table=integers, kv_lens=[11, 6])


def listed(q, k, integers):
    return hrx.attention(q, k, k, indices=integers)


def rotated(q, k, integers):
    return hrx.rope(k[:, :3], integers)


@pytest.mark.parametrize(
    ("call", "integers"),
    [(paged, TABLE), (paged_scores, TABLE), (listed, [[row] for row in TABLE]), (rotated, TABLE)],
)
def test_a_nested_list_gives_the_bits_of_its_array(backend, rng, call, integers):
    q, k, _ = random_qkv(rng, 1, 10, heads=(2, 1), d=16, batch=2)
    assert_same_bits(backend.run(call, q, k, integers), backend.run(call, q, k, np.array(integers)))
    assert_as_eager(lambda _, q, k: call(q, k, integers), q, k, backend=backend)


def test_a_mask_from_a_list():
    assert hrx.indices_to_mask([[[2, -1, 0]]], 4).tolist() == [[[[True, False, True, False]]]]


@pytest.mark.parametrize(
    ("table", "error", "message"),
    [
        ([[3, 0, 4], [1, 2]], TypeError, "block_table is not a list of integer numbers, or of equally long"),
        ([[3, 0, 4.0], [1, 2, 0]], TypeError, "block_table is a list of float64"),
        ([3, 0, 4], ValueError, r"block_table has shape \(3,\)"),
        ([[3, 0, 5], [1, 2, -1]], ValueError, r"block_table\[0, 2\] is 5"),
    ],
)
def test_a_bad_table_is_refused(backend, rng, table, error, message):
    q, k, _ = random_qkv(rng, 1, 10, heads=(2, 1), d=16, batch=2)
    with pytest.raises(error, match=message):
        backend.run(paged, q, k, table)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("tokens", [(1, 1), (1, 3), (3, 1), (2, 3)])
def test_the_slots_of_a_batch_are_flat_or_shaped_like_it(backend, rng, tokens, nested):
    k, cache = normal(rng, (*tokens, 1, 16)), np.zeros((2, 4, 1, 16), FLOAT16)
    slots = np.array([3, 7, 0, 5, 1, 6])[: np.prod(tokens)]
    given = (slots.reshape(tokens) if nested else slots).tolist()

    def step(_, k, cache):
        hrx.append_kv(hrx.rope(k, [1] * tokens[1]), None, cache, None, given)

    assert assert_as_eager(step, k, cache, backend=backend).census.fusions == 1
    expected = cache.copy()
    expected.reshape(8, 16)[slots] = k.reshape(-1, 16)
    backend.run(hrx.append_kv, k, None, cache, None, given)
    assert_same_bits(cache, expected)
    with pytest.raises(ValueError, match=rf"slots has shape .*batch \* tokens={slots.size}"):
        backend.run(hrx.append_kv, k, None, cache, None, [*slots, 2])


def test_a_host_table_of_several_launches_reaches_the_kernel_in_order(monkeypatch, rng):
    """The simulator stands in for a device, to which every host array is uploaded."""
    x, positions = normal(rng, (3, UPLOAD_BYTES // 16, 1, 2)), rng.integers(0, 99, (UPLOAD_BYTES // 16, 3)).T
    expected = hrx.rope(x, positions.copy())
    read = hrx.Plan.read
    monkeypatch.setattr(
        hrx.Plan, "read", lambda plan, x: (hrx.Plan._upload if x.name == "positions" else read)(plan, x)
    )
    assert hrx.explain(hrx.rope, x, positions).kernels == ["upload", "upload", "rope"]
    assert_same_bits(hrx.rope(x, positions), expected)


@needs_gpu
def test_a_host_table_beside_device_arrays(rng):
    q, k, _ = (torch.from_numpy(x).cuda() for x in random_qkv(rng, 1, 10, heads=(2, 1), d=16, batch=2))
    assert torch.equal(paged(q, k, np.asfortranarray(TABLE)), paged(q, k, torch.tensor(TABLE).cuda()))
