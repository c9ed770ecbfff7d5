"""One plan serves a bucket of token totals, and nothing of a call shows it."""

from itertools import pairwise

import numpy as np
import pytest
from support import assert_same_bits, normal

import hrx_runtime as hrx
from hrx_runtime.dispatch.registry import OPERATIONS

TOTALS = (45, 33, 63, 58)
"""Of one bucket. Later ones are both smaller and larger than the one that is planned."""


@pytest.fixture
def plans():
    """Counts the plans of an operation that the test has made."""
    operations = list(OPERATIONS.values())
    for operation in operations:
        operation.dispatcher.forget_plans()
    return lambda name: sum(known.dispatcher.cached_plans() for known in operations if known.name == name)


def offsets(total):
    """A decode, an empty sequence, a draft and a prompt."""
    return np.array([0, 1, 1, 5, total])


def spans(ends):
    return [(index, slice(*pair)) for index, pair in enumerate(pairwise(ends)) if pair[0] < pair[1]]


def self_attend(q, **options):
    ends = options.pop("ends", [0, len(q)])
    return hrx.attention(q, q, q, cu_seqlens_q=ends, cu_seqlens_k=ends, **options)


@pytest.mark.parametrize("listed", [False, True])
def test_a_paged_step_has_the_bits_of_each_sequence_alone(backend, rng, plans, listed):
    k, v = normal(rng, (2, 80, 16, 1, 64))
    table, kv_lens = rng.permutation(80).reshape(4, 20), np.array([300, 7, 290, 70])
    steps = []
    for total in TOTALS:
        rows = {"q": normal(rng, (total, 2, 64)), "gate": normal(rng, (total, 2, 64))}
        rows["out_q8"] = np.zeros((total, 2, 72), np.uint8)
        if listed:
            rows["indices"] = rng.integers(0, 70, (total, 9))
        layout = {"cu_seqlens_q": offsets(total), "block_table": table, "kv_lens": kv_lens}
        steps.append((rows, *backend.attention(k=k, v=v, causal=True, return_lse=True, **rows, **layout)))
    assert plans("attention") == 1

    for total, (rows, out, lse) in zip(TOTALS, steps, strict=True):
        assert (out.shape, lse.shape) == ((total, 2, 64), (total, 2))
        for index, span in spans(offsets(total)):
            own = {name: array[None, span].copy() for name, array in rows.items()}
            own["out_q8"][:] = 0
            layout = {"block_table": table[None, index], "kv_lens": kv_lens[None, index]}
            alone = backend.attention(k=k, v=v, causal=True, return_lse=True, **own, **layout)
            assert_same_bits(
                (out[None, span], lse[None, span], rows["out_q8"][None, span]), (*alone, own["out_q8"])
            )


@pytest.mark.parametrize("heads_first", [False, True])
def test_packed_keys_have_a_total_of_their_own(backend, rng, plans, heads_first):
    steps = []
    for total, keys in zip(TOTALS, (70, 128, 65, 99), strict=True):
        q = normal(rng, (2, total, 64)).swapaxes(0, 1) if heads_first else normal(rng, (total, 2, 64))
        k, v = normal(rng, (2, keys, 1, 64))
        room = np.full((64, 2, 64), 7, np.float16)
        backend.attention(q, k, v, cu_seqlens_q=[0, total], cu_seqlens_k=[0, keys], out=room[:total])
        steps.append((q, k, v, room))
    assert plans("attention") == 1
    for q, k, v, room in steps:
        assert_same_bits(room[None, : len(q)], backend.attention(q[None], k[None], v[None]))
        assert (room[len(q) :] == 7).all()


def test_a_bucket_lies_between_powers_of_two(plans):
    made = []
    for total in range(18):
        self_attend(np.zeros((total, 0, 8), np.float16))
        made.append(plans("attention"))
    assert made == [1, 2, 3, 4, 5, 6, 6, 6, 7, 8, 8, 8, 8, 8, 8, 8, 9, 10]


def test_explain_shows_the_plan_that_runs():
    def explained(total):
        q = np.zeros((total, 2, 64), np.float16)
        return hrx.explain(hrx.attention, q, q, q, cu_seqlens_q=[0, total], cu_seqlens_k=[0, total])

    assert str(explained(33)) == str(explained(63))
    assert "up to 63" in str(explained(33))
    assert explained(33).results[0].shape == (33, 2, 64)
    assert not any("prefill" in kernel for kernel in explained(9).kernels)


@pytest.mark.parametrize("wrong", ["gate", "indices", "out", "out_q8"])
@pytest.mark.parametrize(("total", "other"), [(40, 41), (40, 63), (63, 40)])
def test_totals_that_disagree_are_refused_after_a_plan_is_kept(wrong, total, other):
    def call(**totals):
        rows = {"gate": ((1, 32), "f2"), "indices": ((1,), "i4"), "out": ((1, 32), "f2")}
        rows["out_q8"] = (1, 36), "u1"
        arrays = {
            name: np.zeros((totals.get(name, total), *row), dtype) for name, (row, dtype) in rows.items()
        }
        self_attend(np.zeros((total, 1, 32), np.float16), **arrays)

    call()
    with pytest.raises(ValueError, match=rf"{wrong} has shape \({other},.*tokens={total}\b"):
        call(**{wrong: other})


def test_contents_and_aliases_are_judged_by_the_calls_own_total(plans):
    room = np.zeros((120, 1, 32), np.float16)
    self_attend(room[:40], out=room[40:80])
    with pytest.raises(hrx.AliasError):
        self_attend(room[:41], out=room[40:81])
    with pytest.raises(ValueError, match="at most the 39 packed tokens"):
        self_attend(room[:39], out=room[40:79], ends=[0, 40])
    assert plans("attention") == 1


@pytest.mark.parametrize("why", ["densified", "max_visible"])
def test_a_plan_of_one_size_serves_no_other(rng, plans, why):
    k = normal(rng, (1, 64, 1, 64))
    options = {"mask": np.arange(64) % 8 == 0, "max_visible": 8} if why == "max_visible" else {}
    queries = [
        normal(rng, (total, 1, 128))[..., :: 2 if why == "densified" else 1][..., :64] for total in (35, 40)
    ]
    outs = [hrx.attention(q, k, k, cu_seqlens_q=[0, len(q)], **options) for q in queries]
    assert plans("attention") == 2
    for q, out in zip(queries, outs, strict=True):
        assert_same_bits(out[None], hrx.attention(q[None], k, k, **options))


def test_a_registered_kernel_sees_each_total():
    seen = []

    def matcher(call, launch):
        seen.append(call.q.shape[0])
        return "only looks"

    remove = hrx.register_kernel(hrx.attention, print, matcher, name="onlooker")
    try:
        for total in TOTALS:
            self_attend(np.zeros((total, 0, 8), np.float16))
    finally:
        remove()
    assert tuple(seen) == TOTALS


@pytest.mark.parametrize("batch", [(), (1,), (2,)])
def test_rope_and_append_touch_only_their_own_tokens(backend, rng, plans, batch):
    x, slots = normal(rng, (*batch, 64, 2, 32)), np.arange(64 * np.prod(batch, dtype=int)).reshape(*batch, 64)
    whole = backend.run(hrx.rope, x, slots)
    for total in TOTALS:
        rows, own_slots = x[..., :total, :, :].copy(), slots[..., :total].copy()
        turned = backend.run(hrx.rope, rows, own_slots)
        assert_same_bits(turned, whole[..., :total, :, :])
        caches, expected = np.zeros((2, 2, 1, 128, 2, 32), np.float16)
        backend.run(hrx.append_kv, turned, rows, *caches, own_slots)
        expected[0, 0, own_slots], expected[1, 0, own_slots] = turned, rows
        assert_same_bits(caches, expected)
    assert (plans("rope"), plans("append_kv")) == (2, 1)


@pytest.mark.parametrize("name", ["gated_delta_rule", "with_norm", "causal_conv1d"])
def test_a_packed_delta_layer_has_the_bits_of_each_sequence_alone(backend, rng, plans, name):
    function = hrx.causal_conv1d if name == "causal_conv1d" else hrx.gated_delta_rule
    fixed = {"weight": normal(rng, (16, 4))} if name == "causal_conv1d" else {"l2norm": True}

    def inputs(total):
        if name == "causal_conv1d":
            return {"x": normal(rng, (1, total, 16))}
        wide = ["q", "k", "v"] + ["norm_gate"] * (name == "with_norm")
        gates = rng.random((2, 1, total, 1), np.float32)
        return {key: normal(rng, (1, total, 1, 32)) for key in wide} | {
            "g": -gates[0],
            "beta": gates[1].copy(),
        }

    steps = {total: inputs(total) for total in (100, 65, 127)}
    results = [backend.run(function, cu_seqlens=offsets(total), **steps[total], **fixed) for total in steps]
    with pytest.raises(ValueError, match=r"65 \(the number of tokens\)"):
        function(cu_seqlens=offsets(100), **steps[65], **fixed)
    assert plans(function.__name__) == 1 + backend.on_gpu

    for (total, rows), (out, states) in zip(steps.items(), results, strict=True):
        assert out.shape[:2] == (1, total)
        for index, span in spans(offsets(total)):
            alone = backend.run(function, **{key: x[:, span] for key, x in rows.items()}, **fixed)
            assert_same_bits((out[:, span], states[None, index]), alone)


def test_the_varlen_drop_in_shares_a_plan(plans):
    torch = pytest.importorskip("torch")
    from hrx_runtime.integrations.flash_attn import flash_attn_varlen_func

    for total in TOTALS:
        q, k, v = torch.ones(total, 3, 1, 32, dtype=torch.float16).unbind(1)
        ends = torch.tensor(offsets(total), dtype=torch.int32)
        out, lse, _ = flash_attn_varlen_func(q, k, v, ends, ends, total, total, return_attn_probs=True)
        assert torch.equal(out, v)
        assert lse.shape == (1, total)
    assert plans("attention") == 1


def test_a_graph_records_its_own_total_after_a_plan_is_kept(rng):
    q, ends = normal(rng, (40, 1, 64)), offsets(40)
    self_attend(normal(rng, (50, 1, 64)), ends=offsets(50))
    with hrx.Graph() as graph:
        out = self_attend(hrx.rope(q, np.arange(40)), ends=ends)
    graph.compile(outputs=[out]).run()
    assert_same_bits(out, self_attend(hrx.rope(q, np.arange(40)), ends=ends))
