"""Attention's backward against float64 autograd, and the promises that it shares with the forward."""

import gradient_support as plain
import numpy as np
import pytest
from cache_layouts import offsets, packed
from gradient_support import assert_accurate_gradients, attention_gradients
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    assert_same_bits,
    bits,
    each_16_bit_type,
    each_type,
    normal,
    picker,
    random_qkv,
    restrided,
)

import hrx_runtime as hrx


def inputs(rng, *shape, **options):
    q, k, v = random_qkv(rng, *shape, **options)
    return normal(rng, (*q.shape[:-1], v.shape[-1]), q.dtype), {"q": q, "k": k, "v": v}


def check(backend, grad_out, arguments, grad_lse=None):
    found = attention_gradients(backend, grad_out, grad_lse=grad_lse, **arguments)
    assert_accurate_gradients(found, plain.attention, arguments, (grad_out, grad_lse))


@each_type
@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_several_tiles_each_way(backend, rng, dtype, d, causal):
    grad_out, arguments = inputs(rng, 150, 170, heads=(2, 1), d=d, dtype=dtype)
    check(backend, grad_out, arguments | {"causal": causal})


def draw_options(rng, batch, q_heads, q_len, kv_len, dv):
    mask_shape = np.where(rng.random(4) < 0.6, (batch, q_heads, q_len, kv_len), 1)
    hidden = rng.random(mask_shape) < rng.choice([0.2, 0.7])
    options = {
        "scale": rng.choice([0.09, -0.05]),
        "causal": True,
        "window_size": tuple(map(int, rng.integers(-1, 100, 2))),
        "mask": ~hidden if rng.integers(2) else np.where(hidden, -np.inf, normal(rng, mask_shape, FLOAT32)),
        "softcap": 3.0,
        "alibi_slopes": rng.random(q_heads) / 8,
        "gate": normal(rng, (batch, q_len, q_heads, dv)),
        "k_scale": 0.8,
        "v_scale": 2.5,
    }
    return {name: value for name, value in options.items() if rng.random() < 0.35}


@settings(max_examples=80)
@given(seed=st.integers(0, 2**32 - 1))
@example(seed=50312)  # half of the queries see one key
def test_any_combination(backend, seed):
    rng = np.random.default_rng(seed)
    pick = picker(rng)
    batch, q_len, kv_len = 3, pick(3, 15, 17, 45, 70), int(rng.integers(8, 200))
    heads, dtype = pick((1, 1), (4, 1), (6, 2), (3, 3)), pick(FLOAT16, BFLOAT16, FLOAT32)
    d, dv = pick((64, 64), (32, 96), (128, 128), (192, 128), (264, 40), (50, 21), (72, 72))
    sinks = {}
    if rng.random() < 0.25:  # with many heads, since the ratio of two single errors is chance
        heads, q_len, sinks = (16, pick(1, 4)), min(q_len, 17), {"sinks": rng.standard_normal(16)}
    grad_out, arguments = inputs(rng, q_len, kv_len, heads, d, dv, batch, dtype)
    arguments |= sinks | draw_options(rng, batch, heads[0], q_len, kv_len, dv)
    if rng.integers(2):
        q_lens = rng.permutation([q_len, *rng.integers(0, q_len + 1, batch - 1)])
        arguments |= {name: packed(arguments[name], q_lens) for name in ("q", "gate") if name in arguments}
        grad_out, arguments["cu_seqlens_q"] = packed(grad_out, q_lens), offsets(q_lens)
    kv_lens = rng.permutation([kv_len, *rng.integers(0, kv_len + 1, batch - 1)])
    if rng.integers(2):
        arguments |= {name: packed(arguments[name], kv_lens) for name in "kv"}
        arguments["cu_seqlens_k"] = offsets(kv_lens)
    elif rng.integers(2):
        arguments["kv_lens"] = kv_lens
    grad_lse = normal(rng, grad_out.shape[:-1], FLOAT32) if rng.integers(2) else None

    found = attention_gradients(backend, grad_out, grad_lse=grad_lse, **arguments)
    assert_accurate_gradients(found, plain.attention, arguments, (grad_out, grad_lse))
    views = {name: restrided(rng, x) for name, x in arguments.items()}
    assert_same_bits(
        attention_gradients(backend, restrided(rng, grad_out), grad_lse=grad_lse, **views), found
    )


KEYS = np.arange(150)
HIDING = {
    "kv_lens": ({"kv_lens": [101]}, KEYS >= 101),
    "window": ({"causal": True, "window_size": (30, 0)}, KEYS < 150 - 20 - 30),
    "Boolean mask": ({"mask": KEYS % 3 > 0}, KEYS % 3 == 0),
    "additive mask": ({"mask": np.where(KEYS % 70 < 66, -np.inf, 0.5), "softcap": 5.0}, KEYS % 70 < 66),
}


@pytest.mark.parametrize(
    ("d", "dtype"), [(64, FLOAT16), (128, BFLOAT16), (200, FLOAT16), (20, FLOAT32)], ids=str
)
@pytest.mark.parametrize("how", HIDING)
def test_a_hidden_key_moves_no_bit_and_has_a_gradient_of_plus_zero(backend, rng, how, d, dtype):
    options, hidden = HIDING[how]
    grad_out, arguments = inputs(rng, 20, len(KEYS), heads=(2, 1), d=d, dtype=dtype)
    expected = attention_gradients(backend, grad_out, sinks=[0.5, 1], **arguments, **options)
    for gradient in expected[1:3]:
        assert not bits(gradient[:, hidden]).any()
        assert bits(gradient[:, ~hidden]).any(axis=-1).all()
    for junk in (np.nan, np.inf, -0.0):
        arguments["k"][:, hidden] = arguments["v"][:, hidden] = junk
        assert_same_bits(
            attention_gradients(backend, grad_out, sinks=[0.5, 1], **arguments, **options), expected
        )


@pytest.mark.parametrize(("d", "dtype"), [(64, BFLOAT16), (128, FLOAT16), (20, FLOAT32)], ids=str)
def test_a_sequence_has_its_own_bits_alone_padded_and_packed(backend, rng, d, dtype):
    q_lens, kv_lens = [70, 0, 5, 70], [90, 9, 40, 75]
    grad_out, arguments = inputs(rng, 70, 90, heads=(3, 1), d=d, batch=4, dtype=dtype)
    padded = attention_gradients(backend, grad_out, causal=True, kv_lens=kv_lens, **arguments)
    lengths = dict(zip("qkv", (q_lens, kv_lens, kv_lens), strict=True))
    together = attention_gradients(
        backend,
        packed(grad_out, q_lens),
        causal=True,
        cu_seqlens_q=offsets(q_lens),
        cu_seqlens_k=offsets(kv_lens),
        **{name: packed(x, lengths[name]) for name, x in arguments.items()},
    )
    for index, q_len in enumerate(q_lens):
        own = {name: x[index, None, : lengths[name][index]] for name, x in arguments.items()}
        alone = attention_gradients(backend, grad_out[index, None, :q_len], causal=True, **own)
        for counts, one, in_pack, in_batch in zip(lengths.values(), alone, together, padded, strict=True):
            assert_same_bits(in_pack[slice(*offsets(counts)[index : index + 2])], one[0])
            if q_len == 70:
                assert_same_bits(in_batch[index, : counts[index]], one[0])


@each_type
def test_a_row_that_a_finite_mask_blinds_still_shares_its_weight(backend, rng, dtype):
    """transformers pads with the lowest number, beside which the LSE loses the count of keys."""
    grad_out, arguments = inputs(rng, 20, 40, heads=(1, 1), dtype=dtype)
    mask = np.full((20, 40), np.finfo(np.float32).min)
    grad_v = attention_gradients(backend, grad_out, mask=mask, **arguments)[2]
    expected = grad_out.astype(np.float64).sum(1, keepdims=True) / 40
    np.testing.assert_allclose(grad_v.astype(np.float64), expected.repeat(40, 1), rtol=0.01, atol=1e-3)


@each_16_bit_type
@pytest.mark.parametrize(("scale", "first_keys_bias"), [(2.0, 0), (0.125, 10)])
def test_weights_that_lie_on_one_key(backend, rng, dtype, scale, first_keys_bias):
    grad_out, arguments = inputs(rng, 60, 60, heads=(2, 1), dtype=dtype)
    mask = first_keys_bias * np.eye(1, 60, dtype=FLOAT32)[None, None]
    check(backend, grad_out, arguments | {"scale": scale, "causal": True, "mask": mask})


@each_16_bit_type
@pytest.mark.parametrize("d", [64, 20])
@pytest.mark.parametrize(
    "hiding",
    [{"kv_lens": [1, 1]}, {"window_size": (0, 0)}, {"mask": np.arange(30).reshape(1, 1, 1, -1) == 19}],
    ids="".join,
)
def test_the_score_of_a_querys_only_key_has_no_gradient(backend, rng, dtype, d, hiding):
    """A gate and V's scale round the output, which is then no longer that key's v."""
    grad_out, arguments = inputs(rng, 9, 30, heads=(4, 2), d=d, batch=2, dtype=dtype)
    options = {"gate": normal(rng, grad_out.shape), "v_scale": 2.5, **hiding}
    grad_q, grad_k, grad_v, _ = attention_gradients(backend, grad_out, **arguments, **options)
    assert max(np.abs(x.astype(FLOAT32)).max() for x in (grad_q, grad_k)) < 2e-5 * np.abs(grad_v).max()
    check(backend, grad_out, arguments | options | {"sinks": np.float32([0, 1, 2, 3])})


def splits_rows(backend, grad_out, **arguments):
    lse = np.zeros(grad_out.shape[:-1], FLOAT32)
    plan = backend.explain(hrx.attention_backward, grad_out, out=grad_out, lse=lse, **arguments)
    return "attention_backward_merge_rows" in plan.kernels


@pytest.mark.parametrize(
    ("d", "dv", "dtype"), [(64, 64, FLOAT16), (72, 128, BFLOAT16), (256, 40, FLOAT16)], ids=str
)
def test_many_rows_on_a_few_keys_are_split(backend, rng, d, dv, dtype):
    grad_out, arguments = inputs(rng, 1030, 80, heads=(4, 1), d=d, dv=dv, dtype=dtype)
    arguments |= {"kv_lens": [70], "mask": np.arange(80) % 7 > 0, "window_size": (-1, 1000)}
    assert splits_rows(backend, grad_out, **arguments)
    assert not splits_rows(backend, grad_out[:, :1023], **arguments | {"q": arguments["q"][:, :1023]})
    found = attention_gradients(backend, grad_out, **arguments)
    assert_accurate_gradients(
        found, plain.attention, arguments | {"mask": arguments["mask"][None, None, None]}, (grad_out, None)
    )
    hidden = ~arguments["mask"] | (np.arange(80) >= 70)
    assert not any(bits(x[:, hidden]).any() for x in found[1:])
    arguments["k"][:, hidden] = arguments["v"][:, hidden] = np.nan
    assert_same_bits(attention_gradients(backend, grad_out, **arguments), found)


@pytest.mark.parametrize("packs_keys", [False, True])
@pytest.mark.parametrize("q_lens", [[520, 3, 0, 770], [520, *[1] * 30, 770]], ids=["few", "many"])
def test_split_rows_have_their_own_bits_in_any_batch(backend, rng, q_lens, packs_keys):
    kv_lens = [70, *[9] * (len(q_lens) - 2), 20]
    grad_out, arguments = inputs(rng, 770, 140, heads=(16, 2), d=8, batch=len(q_lens))
    batch = {**arguments, "q": packed(arguments["q"], q_lens), "cu_seqlens_q": offsets(q_lens)}
    if packs_keys:
        batch |= {name: packed(arguments[name], kv_lens) for name in "kv"} | {
            "cu_seqlens_k": offsets(kv_lens)
        }
    else:
        batch["kv_lens"] = kv_lens
    together = attention_gradients(backend, packed(grad_out, q_lens), **batch)
    for index in (0, 1, len(q_lens) - 1):
        lengths = q_lens[index], kv_lens[index], kv_lens[index]
        own = {name: x[index, None, :n] for (name, x), n in zip(arguments.items(), lengths, strict=True)}
        assert splits_rows(backend, grad_out[index, None, : lengths[0]], **own) == (index != 1)
        alone = attention_gradients(backend, grad_out[index, None, : lengths[0]], **own)
        for one, every in zip(alone[1:], together[1:], strict=True):
            rows = every[offsets(kv_lens)[index] :] if packs_keys else every[index]
            assert_same_bits(rows[: kv_lens[index]], one[0])
            assert packs_keys or not bits(rows[kv_lens[index] :]).any()


@pytest.mark.parametrize("heads", [(8, 1), (16, 2), (32, 8), (12, 12)], ids=str)
@pytest.mark.parametrize(("q_len", "kv_len"), [(4096, 77), (2048, 2048), (4096, 4096), (65536, 65536)])
def test_partial_sums_take_at_most_twice_the_room_of_q(heads, q_len, kv_len):
    q, k = (np.empty((1, n, count, 128), FLOAT16) for n, count in zip((q_len, kv_len), heads, strict=True))
    lse = np.empty(q.shape[:-1], FLOAT32)
    for lengths in ({}, {"kv_lens": [5]}):
        plan = hrx.explain(hrx.attention_backward, q, q, k, k, q, lse, **lengths)
        assert plan.workspace_bytes <= 4 * lse.nbytes + 2 * q.nbytes


def test_the_sinks_of_more_rows_than_one_round_sums(backend, rng):
    grad_out, arguments = inputs(rng, 2100, 3, heads=(1, 1), d=8, batch=2, dtype=FLOAT32)
    check(backend, grad_out, arguments | {"sinks": np.float32([0.3])})


def test_a_float32_query_over_16_bit_keys_and_a_broadcast_gradient(backend, rng):
    _, arguments = inputs(rng, 20, 40)
    q = arguments["q"].astype(FLOAT32)
    grad_out = np.broadcast_to(np.float32(1), q.shape)
    found = attention_gradients(backend, grad_out, **arguments | {"q": q})
    assert [x.dtype for x in found] == [FLOAT32, FLOAT16, FLOAT16]
    assert_accurate_gradients(
        attention_gradients(backend, grad_out, **arguments), plain.attention, arguments, (grad_out, None)
    )
    for actual, expected in zip(
        found, plain.autograd(plain.attention, arguments, (grad_out, None), True).values(), strict=True
    ):
        assert np.linalg.norm(actual - expected) < 2e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(("batch", "q_len", "kv_len"), [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_inputs_give_zeros(backend, rng, batch, q_len, kv_len):
    grad_out, arguments = inputs(rng, q_len, kv_len, heads=(2, 1), batch=batch)
    found = attention_gradients(backend, grad_out, sinks=np.float32([1, 2]), **arguments)
    assert [x.shape for x in found] == [*(x.shape for x in arguments.values()), (2,)]
    assert not any(x.any() for x in found)


def test_the_workspace_is_linear_and_the_matrix_kernels_are_preferred():
    def plan(tokens, dtype=FLOAT16):
        x, lse = np.empty((1, tokens, 4, 128), dtype), np.empty((1, tokens, 4), FLOAT32)
        return hrx.explain(hrx.attention_backward, x, x, x, x, x, lse, causal=True)

    assert plan(8192).workspace_bytes == 8 * plan(1024).workspace_bytes == 8192 * 4 * 16
    sides = [f"attention_backward_{side}_d128_float16" for side in ("queries", "keys")]
    assert plan(1024).kernels == ["attention_backward_rows", *sides]
    assert "one 16-bit type, not float32" in plan(1024, FLOAT32).declined["attention_backward"]


def test_gradients_go_into_views_of_one_buffer_but_never_over_an_input(backend, rng):
    grad_out, arguments = inputs(rng, 20, 20, heads=(2, 2))
    out, lse = backend.attention(**arguments, return_lse=True)
    call = {"grad_out": grad_out, **arguments, "out": out, "lse": lse}
    for padding in (0, 1):
        together = np.zeros((1, 20, 3, 2, 64 + padding), FLOAT16)[..., padding:]
        into = {f"grad_{name}": together[:, :, index] for index, name in enumerate("qkv")}
        backend.run(hrx.attention_backward, **call, **into)
        assert_same_bits(tuple(into.values()), backend.run(hrx.attention_backward, **call))
    for name, x in call.items():
        if name != "lse":
            with pytest.raises(hrx.AliasError, match=rf"grad_k.*\b{name}\b|\b{name}\b.*grad_k"):
                backend.run(hrx.attention_backward, **call, grad_k=x)


@pytest.mark.parametrize(
    ("name", "bad", "error", "message"),
    [
        (
            "grad_out",
            np.ones((1, 3, 2, 9), FLOAT16),
            ValueError,
            r"grad_out has shape .*\(1, 3, 2, 8\) is wanted",
        ),
        ("grad_out", None, TypeError, "grad_out is None"),
        ("out", np.ones((1, 3, 2, 8), FLOAT32), TypeError, "out has dtype float32; float16"),
        ("lse", np.ones((1, 2, 3), FLOAT32), ValueError, "lse has shape .*q_len=3"),
        ("grad_lse", np.ones((1, 3), FLOAT32), ValueError, "grad_lse has shape"),
        ("k", np.ones((1, 3, 2, 34), np.uint8), TypeError, "k has dtype uint8"),
        ("grad_q", np.ones((1, 3, 2, 8), FLOAT32), TypeError, "grad_q has dtype float32; float16"),
        ("kv_lens", [4], ValueError, r"kv_lens\[0\] is 4"),
    ],
)
def test_a_bad_argument_is_named(name, bad, error, message):
    call = dict.fromkeys(("grad_out", "q", "k", "v", "out"), np.ones((1, 3, 2, 8), FLOAT16))
    call["lse"] = np.ones((1, 3, 2), FLOAT32)
    assert len(hrx.attention_backward(**call)) == 3
    with pytest.raises(error, match=message):
        hrx.attention_backward(**call | {name: bad})


def test_the_widest_head(backend, rng):
    check(backend, *inputs(rng, 9, 11, heads=(2, 1), d=1024))
    x = np.ones((1, 1, 1, 1025), FLOAT16)
    with pytest.raises(hrx.UnsupportedError, match="head sizes up to 1024"):
        hrx.attention_backward(x, x, x, x, x, np.ones((1, 1, 1), FLOAT32))
