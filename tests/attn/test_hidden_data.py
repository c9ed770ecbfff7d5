"""Hidden K and V rows never change an output bit.

Queries are float32 where the kernel allows it, so that the output is too: rounding it to 16 bits would
hide most changes in the last bit of a sum.
"""

import ml_dtypes
import numpy as np
import pytest
from support import BFLOAT16, FLOAT16, FLOAT32, assert_same_bits, each_16_bit_type, normal, random_qkv

import hrx_runtime as hrx
from hrx_runtime.dispatch.switches import turned_off
from hrx_runtime.dispatch.targets import HOPPER, target_for

FINITE = {
    "random": lambda rng, x: normal(rng, x.shape, x.dtype) * x.dtype.type(100),
    "+x": lambda rng, x: np.abs(x),
    "-x": lambda rng, x: -np.abs(x),
    "+0": lambda rng, x: np.full_like(x, 0.0),
    "-0": lambda rng, x: np.full_like(x, -0.0),
    "largest": lambda rng, x: np.copysign(ml_dtypes.finfo(x.dtype).max, x).astype(x.dtype),
}
NON_FINITE = {
    "inf": lambda rng, x: np.full_like(x, np.inf),
    "-inf": lambda rng, x: np.full_like(x, -np.inf),
    "nan": lambda rng, x: np.full_like(x, np.nan),
}
each_fill = pytest.mark.parametrize("fills", [FINITE, NON_FINITE], ids=["finite", "non-finite"])


def assert_inert(backend, rng, q, k, v, hidden, fills, rows=slice(None), **options):
    """`hidden` indexes [batch, key]; `rows` are the queries that must not notice."""
    out, lse = backend.attention(q, k, v, return_lse=True, **options)
    assert np.isfinite(out.astype(np.float32)).all()
    assert out[:, rows].any()
    for fill in fills.values():
        stale_k, stale_v = k.copy(), v.copy()
        stale_k[hidden], stale_v[hidden] = fill(rng, k[hidden]), fill(rng, v[hidden])
        assert stale_v[hidden].size
        stale_out, stale_lse = backend.attention(q, stale_k, stale_v, return_lse=True, **options)
        assert_same_bits((stale_out[:, rows], stale_lse[:, rows]), (out[:, rows], lse[:, rows]))


def hide_from(how, length, kv_len):
    visible = np.arange(kv_len) < length
    return {
        "kv_lens": {"kv_lens": [length]},
        "boolean mask": {"mask": visible},
        "additive mask": {"mask": np.where(visible, 0, -np.inf).astype(np.float16)},
    }[how]


@each_fill
@pytest.mark.parametrize("how", ["kv_lens", "boolean mask", "additive mask"])
@pytest.mark.parametrize("q_len", [1, 5, 40], ids=["decode-1", "decode-5", "prefill"])
@pytest.mark.parametrize(
    ("length", "kv_len"),
    [(37, 256), (200, 384), (128, 256), (261, 300), (299, 300)],
    ids=["first block", "inside a block", "block edge", "partial last block", "all but one"],
)
def test_stale_tail(backend, rng, fills, how, q_len, length, kv_len):
    q, k, v = random_qkv(rng, q_len, kv_len, heads=(4, 2))
    assert_inert(
        backend, rng, q.astype(FLOAT32), k, v, np.s_[:, length:], fills, **hide_from(how, length, kv_len)
    )


@each_fill
@pytest.mark.parametrize("q_len", [2, 40])
@pytest.mark.parametrize(
    ("dtype", "d"), [(BFLOAT16, 80), (FLOAT16, 128), (BFLOAT16, 256), (FLOAT32, 64), (FLOAT16, 50)], ids=str
)
def test_left_of_the_window_and_past_the_length(backend, rng, fills, q_len, dtype, d):
    q, k, v = random_qkv(rng, q_len, 400, heads=(2, 1), d=d, dtype=dtype)
    keys = np.arange(400)
    hidden = (keys < 333 - q_len - 150) | (keys >= 333)
    assert_inert(
        backend, rng, q, k, v, np.s_[:, hidden], fills, causal=True, window_size=(150, 0), kv_lens=[333]
    )


@pytest.mark.parametrize("q_len", [6, 40])
def test_hidden_only_by_mask_and_causality_together(backend, rng, q_len):
    """The mask shows the last key only to queries that come before it."""
    q, k, v = random_qkv(rng, q_len, 100)
    mask = np.ones((q_len, 100), bool)
    mask[-1, -1] = False
    assert_inert(backend, rng, q, k, v, np.s_[:, -1], NON_FINITE, causal=True, mask=mask)


@pytest.mark.parametrize("case", range(40))
def test_random_sweep(backend, rng, case):
    q_len, kv_len = int(rng.choice([1, 3, 15, 16, 33])), int(rng.integers(60, 420))
    dtype, d = (FLOAT16, BFLOAT16)[case % 2], int(rng.choice([64, 72, 128, 256]))
    q, k, v = random_qkv(rng, q_len, kv_len, heads=(int(rng.choice([1, 3])), 1), d=d, batch=2, dtype=dtype)
    kv_lens = rng.integers(40, kv_len + 1, 2)
    holes = rng.random((2, kv_len)) < rng.uniform(0.05, 0.8)
    mask = (rng.random((2, 1, q_len, kv_len)) < rng.choice([0.7, 1])) & ~holes[:, None, None]
    hidden = holes | (np.arange(kv_len) >= kv_lens[:, None])
    options = {
        "mask": mask,
        "kv_lens": kv_lens,
        "causal": bool(rng.integers(2)),
        "sinks": normal(rng, q.shape[2]),
    }
    assert_inert(
        backend,
        rng,
        q.astype(FLOAT32 if case % 4 < 2 else dtype),
        k,
        v,
        hidden,
        FINITE | NON_FINITE,
        **options,
    )


@each_16_bit_type
@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize(("q_len", "kept"), [(8, 3), (15, 14), (100, 21), (100, 70)])
def test_later_tokens_leave_earlier_rows_alone(backend, rng, dtype, d, q_len, kept):
    q, k, v = random_qkv(rng, q_len, 141, heads=(2, 1), d=d, dtype=dtype)
    later = np.s_[:, 141 - q_len + kept :]
    assert_inert(backend, rng, q.astype(FLOAT32), k, v, later, FINITE, rows=slice(kept), causal=True)


each_draft = pytest.mark.parametrize(
    ("shape", "q_len", "d", "hopper_kernel"),
    [
        ("tree", 6, 64, None),
        ("tree", 32, 64, "biased_d64"),
        ("tree", 32, 128, "biased_d128"),
        ("tree", 32, 256, "biased_d256"),
        ("tree", 6, 320, "masked_wide"),
        ("chain", 6, 64, "cluster_d64"),
        ("chain", 6, 128, "cluster_d128"),
        ("chain", 32, 64, "prefill_d64"),
        ("chain", 32, 128, "prefill_d128"),
        ("chain", 32, 256, "prefill_d256"),
        ("chain", 6, 320, "wide"),
    ],
)


def draft(shape, q_len):
    """Of 90 keys, the drafted ones; the queries that do not see them; and the options that say so."""
    if shape == "chain":
        return np.s_[:, 90 - q_len // 2 :], slice(q_len // 2), {"causal": True}
    mask = np.ones((q_len, 90), bool)
    mask[::2, 60:75] = False
    return np.s_[:, 60:75], slice(0, None, 2), {"mask": mask}


def assert_reaches(plan, hopper_kernel, dtype):
    reached = [kernel for kernel in plan.kernels if "hopper" in kernel]
    assert reached == ([f"attention_hopper_{hopper_kernel}_{dtype}"] if hopper_kernel else [])


@each_draft
@each_16_bit_type
def test_a_draft_leaves_other_branches_alone(backend, rng, dtype, shape, q_len, d, hopper_kernel):
    """Hopper's own kernels take only 16-bit queries, so those are tried as well."""
    q, k, v = random_qkv(rng, q_len, 90, heads=(4, 1), d=d, dtype=dtype)
    drafted, rows, options = draft(shape, q_len)
    plan = backend.explain(hrx.attention, q, k, v, return_lse=True, **options)
    if plan.target.architecture == HOPPER and not turned_off(f"attention_hopper_{hopper_kernel}"):
        assert_reaches(plan, hopper_kernel, dtype)
    for queries in (q, q.astype(FLOAT32)):
        assert_inert(backend, rng, queries, k, v, drafted, FINITE, rows=rows, **options)


@each_draft
@each_16_bit_type
def test_those_drafts_are_planned_onto_hoppers_kernels(
    monkeypatch, rng, dtype, shape, q_len, d, hopper_kernel
):
    monkeypatch.setattr("hrx_runtime.dispatch.registry.target_of", lambda _: target_for(HOPPER))
    q, k, v = random_qkv(rng, q_len, 90, heads=(4, 1), d=d, dtype=dtype)
    options = draft(shape, q_len)[2] | {"return_lse": True}
    assert_reaches(hrx.explain(hrx.attention, q, k, v, **options), hopper_kernel, dtype)
    assert_reaches(hrx.explain(hrx.attention, q.astype(FLOAT32), k, v, **options), None, dtype)
