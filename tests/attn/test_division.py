"""Dividing the work fills the card within a bounded workspace, and no way of doing it changes a bit."""

import re
from itertools import product

import numpy as np
import pytest
from cache_layouts import offsets, packed, paged, random_cache
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FLOAT8, assert_accurate, assert_same_bits, each_16_bit_type, each_type, normal, random_qkv

import hrx_runtime as hrx
from hrx_runtime import _native
from hrx_runtime.attn import division, prepasses
from hrx_runtime.attn import launches as launching
from hrx_runtime.attn.api import ATTENTION
from hrx_runtime.attn.request import AttentionRequest
from hrx_runtime.cache.reference import quantise_blocks
from hrx_runtime.dispatch.cache_formats import CacheFormat
from hrx_runtime.dispatch.operand import Operand, packed_stride_bytes
from hrx_runtime.dispatch.targets import instances, target_for

MIB = 1 << 20


def described(arrays):
    return {
        name: Operand(name, slot, dtype, shape, packed_stride_bytes(shape, dtype))
        for slot, (name, (dtype, shape)) in enumerate(arrays.items())
    }


def plan_for(architecture, window_left=-1, **arrays):
    options = (None, True, (window_left, -1), 0.0, None, 1.0, 1.0, False)
    return ATTENTION.plan(described(arrays), options, target_for(architecture))


@pytest.fixture
def retune(monkeypatch):
    """Sets a limit of the planner, so that a small call goes the way of a large one."""

    def set_limit(module, name, value):
        monkeypatch.setattr(module, name, value)
        ATTENTION.dispatcher.forget_plans()

    monkeypatch.setenv("HRX_DISABLE", "*hopper*")
    ATTENTION.dispatcher.forget_plans()
    yield set_limit
    ATTENTION.dispatcher.forget_plans()


def launches(backend, part, *args, **options):
    return sum(part in name for name in backend.explain(hrx.attention, *args, **options).kernels)


@pytest.mark.parametrize("architecture", ["gfx1100", "sm_89"])
@pytest.mark.parametrize("heads", [(1, 1), (8, 1), (32, 4), (32, 8), (24, 24)], ids=str)
@pytest.mark.parametrize("d", [64, 128, 256, 512])
def test_a_long_sequence_fills_the_card_at_any_query_count(architecture, heads, d):
    keys = 16384 if architecture == "gfx1100" else 65536  # for nearly three times the compute units
    cache = ("float16", (1, keys, heads[1], d))
    least = target_for(architecture).compute_units * (2 if architecture == "gfx1100" else 0.75)
    for q_len in (1, 2, 5, 15, 16, 17, 33, 64, 100, 256, 700, 1500, 4096):
        plan = plan_for(architecture, q=("float16", (1, q_len, heads[0], d)), k=cache, v=cache)
        assert plan.steps[0].groups >= least, q_len


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    architecture=st.sampled_from(["gfx1100", "sm_89", "sm_90"]),
    layout=st.sampled_from(["dense", "paged", "packed", "packed and paged"]),
    sequences=st.sampled_from([1, 3, 256, 1000]),
    q_len=st.sampled_from([1, 4, 30, 600]),
    keys=st.sampled_from([32, 4096, 131072]),
    heads=st.sampled_from([(12, 12), (32, 8), (128, 1)]),
    d=st.sampled_from([64, 256, 512, 1024]),
    dtype=st.sampled_from(["float16", "float32", "float8_e4m3fn"]),
)
def test_the_workspace_is_bounded(architecture, layout, sequences, q_len, keys, heads, d, dtype):
    rows = (sequences * q_len,) if "packed" in layout else (sequences, q_len)
    arrays = {"q": ("float16", (*rows, heads[0], d))}
    offsets = ("int32", (sequences + 1,))
    if "paged" in layout:
        tokens = (4096, 16)
        arrays |= {"block_table": ("int32", (sequences, keys // 16)), "kv_lens": ("int32", (sequences,))}
    elif layout == "packed":
        tokens, arrays["cu_seqlens_k"] = (sequences * keys,), offsets
    else:
        tokens, arrays["mask"] = (sequences, keys), ("bool", (q_len, keys))
    if "packed" in layout:
        arrays["cu_seqlens_q"] = offsets
    cache = (dtype, (*tokens, heads[1], d))
    assert plan_for(architecture, **arrays, k=cache, v=cache).workspace_bytes <= 256 * MIB


@pytest.mark.parametrize("rows", [1, 4, 128, 4096])
@pytest.mark.parametrize("kernel", ["decode_d128", "prefill_d128", "wide"])
def test_splits_never_fall_as_a_cache_grows_or_rise_with_the_queries(kernel, rows):
    rule = division.split_rule(instances("gfx11")[f"attention_{kernel}_float16"], target_for("gfx1100"))
    limits = [_native.attention_split_limit(rule, keys, rows, 2) for keys in range(0, 400000, 97)]
    assert limits == sorted(limits)
    assert (limits[0], limits[-1]) == (1, min(rule.most_groups // 2, 400000 // rows + 1))
    limits = [_native.attention_split_limit(rule, 50000, rows * groups, groups) for groups in range(1, 300)]
    assert limits == sorted(limits, reverse=True)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    lengths=st.lists(
        st.tuples(st.sampled_from([0, 1, 3, 15, 16, 40, 130]), st.sampled_from([0, 1, 129, 257, 1025, 9000])),
        min_size=1,
        max_size=40,
    ).filter(lambda lengths: sum(q_len for q_len, _ in lengths) >= 16),
    heads=st.sampled_from([(1, 1), (8, 2), (21, 3), (160, 1)]),
    kernel=st.sampled_from(["decode_d64", "prefill_d64", "wide"]),
    capacity=st.sampled_from([1 << 30, 3000]),
    window=st.sampled_from([1 << 30, 120, 1020]),
)
def test_the_hosts_bounds_hold_for_any_packed_lengths(lengths, heads, kernel, capacity, window):
    tokens, keys = np.sum(lengths, 0).tolist()
    offsets = ("int32", (len(lengths) + 1,))
    arrays = {"q": ("float16", (tokens, heads[0], 64)), "k": ("float16", (keys, heads[1], 64))}
    operands = described(arrays | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets})
    request = AttentionRequest(
        **operands, k_format=CacheFormat.PLAIN, sequences=len(lengths), scale=1.0, window_left=window
    )
    shares = {
        "d": division.Share(max_q_len=15),
        "p": division.Share(min_q_len=3),
        "w": division.EVERY_SEQUENCE,
    }
    share = shares[kernel[0]]
    instance = instances("gfx11")[f"attention_{kernel}_float16"]
    rule = division.split_rule(instance, target_for("gfx1100"), request.head_ratio)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(division.Division, "slot_capacity", capacity)
        divided = division.Division(request, instance.constants["rows"], rule, share)
        bounds = divided.schedule()

    turns, slots, earlier = np.zeros(bounds.rounds, int), np.zeros(bounds.rounds, int), 0
    for q_len, kv_len in lengths:
        if not share.min_q_len <= q_len <= share.max_q_len:
            continue
        tiles = divided.tiles(q_len)
        seen = min(kv_len, window + q_len)
        splits = _native.attention_split_limit(rule, seen, q_len * request.head_ratio, tiles * heads[1])
        assert splits <= divided.splits
        own_round = earlier // bounds.round_turns if splits > 1 else 0
        turns[own_round] += tiles * splits
        slots[own_round] += q_len * splits * (splits > 1)
        earlier += tiles * splits * (splits > 1)
    assert turns[0] <= bounds.unsplit_turns + bounds.split_turns
    assert (turns[1:] <= bounds.split_turns).all()
    assert slots.max() <= bounds.split_slots


@pytest.mark.parametrize("architecture", ["gfx1100", "sm_90"])
def test_a_windows_decodes_are_planned_alike_beside_a_short_prompt_and_a_long_one(architecture):
    def decode_groups(tokens, window_left):
        cache = ("float16", (4096, 16, 2, 64))
        layout = {"block_table": ("int32", (4, 1024)), "kv_lens": ("int32", (4,))}
        queries = {"q": ("float16", (tokens, 8, 64)), "cu_seqlens_q": ("int32", (5,))}
        steps = plan_for(architecture, window_left, k=cache, v=cache, **layout, **queries).steps
        (decode,) = (step for step in steps if re.search("decode|cluster", step.kernel.name))
        return decode.groups

    assert decode_groups(8192, 127) == decode_groups(256, 127) < decode_groups(8192, -1)


@pytest.mark.parametrize("q_len", [1, 20])
@pytest.mark.parametrize(("storage", "d"), [(np.float16, 64), ("q8_0", 128), (np.float32, 8)], ids=str)
@pytest.mark.parametrize(("page_size", "first_key"), [(16, 0), (48, 80), (16, 8), (24, 0)])
def test_one_workgroup_finds_its_pages_past_the_first_scan(
    backend, rng, retune, q_len, storage, d, page_size, first_key
):
    """A scan covers 4,096 keys where pages hold whole runs of 16 from the first visible one, or else 256."""
    retune(launching, "split_rule", lambda *_: division.SplitRule())
    keys = 4290
    q = normal(rng, (1, q_len, 1, d), np.float32)
    k, v = (random_cache(rng, (1, keys, 1, d), storage)[0] for _ in "kv")
    options = {"window_size": (keys - q_len - first_key, 0)}
    *pools, layout = paged(rng, (k, v), [keys], page_size)
    assert not launches(backend, "merge", q, *pools, **layout, **options)
    assert_same_bits(backend.attention(q, *pools, **layout, **options), backend.attention(q, k, v, **options))


@each_type
@pytest.mark.parametrize("window", [-1, 700])
def test_a_short_prefill_is_split_accurately(backend, rng, retune, dtype, window):
    q, k, v = random_qkv(rng, 20, 1100, heads=(2, 1), dtype=dtype)
    options = {"causal": True, "window_size": (window, 0), "sinks": normal(rng, 2, np.float32)}
    assert launches(backend, "merge", q, k, v, **options) == 1
    assert_accurate(backend, q, k, v, **options)


@pytest.mark.parametrize("q_len", [2, 20])
def test_a_split_sequence_keeps_its_bits_beside_others_and_in_rounds(backend, rng, retune, q_len):
    lengths = np.array([1100, 0, 90, 600, 1030, 300], np.int32)
    q, k, v = random_qkv(rng, q_len, 1100, heads=(2, 1), batch=6)
    options = {"causal": True, "return_lse": True}
    alone = [
        backend.attention(q[None, i], k[None, i, :n], v[None, i, :n], **options)
        for i, n in enumerate(lengths)
    ]
    out, lse = (np.concatenate(parts) for parts in zip(*alone, strict=True))
    packed = {
        "cu_seqlens_q": np.arange(7, dtype=np.int32) * q_len,
        "kv_lens": lengths,
        "block_table": np.arange(6, dtype=np.int32)[:, None],
    }
    for partials_bytes in (division.PARTIALS_BYTES, 20000):
        retune(division, "PARTIALS_BYTES", partials_bytes)
        rounds = launches(backend, "schedule", q, k, v, kv_lens=lengths, **options)
        assert (rounds > 1) == (partials_bytes == 20000)
        assert_same_bits(backend.attention(q, k, v, kv_lens=lengths, **options), (out, lse))
        flat = [x.reshape(-1, *x.shape[2:]) for x in (q, out, lse)]
        assert_same_bits(backend.attention(flat[0], k, v, **packed, **options), tuple(flat[1:]))


@pytest.mark.parametrize(
    ("heads", "row", "fewest"),
    [
        ((32, 8), ("float16", 128), 16),
        ((32, 4), ("float16", 128), 9),
        ((32, 4), ("uint8", 136), 9),
        ((24, 4), ("float16", 256), 6),
        ((24, 4), ("uint8", 272), 6),
        ((128, 1), ("float16", 128), 2),
    ],
    ids=str,
)
def test_drafts_take_the_prefill_kernel_once_their_rows_repay_its_tile(heads, row, fewest):
    cache, d = (row[0], (1, 4096, heads[1], row[1])), row[1] // 128 * 128
    for q_len, matcher in ((fewest - 1, "attention_decode"), (fewest, "attention_prefill")):
        plan = plan_for("gfx1100", q=("float16", (1, q_len, heads[0], d)), k=cache, v=cache)
        assert plan.matcher == matcher
        assert (plan.steps[0].groups >= 8 * heads[1]) == (q_len < 16)  # split as finely as decode


def test_quantised_keys_are_widened_once_for_two_tiles_of_rows(monkeypatch):
    def kinds(q_len, row=("uint8", 136), **more):
        cache = (row[0], (1, 4096, 2, row[1]))
        q = (q_len, 16, 128) if "cu_seqlens_q" in more else (1, q_len, 16, 128)
        plan = plan_for("gfx1100", q=("float16", q), k=cache, v=cache, **more)
        return re.findall("prefill|drafts|decode", " ".join(plan.kernels))

    assert [kinds(q_len) for q_len in (2, 3, 8, 9)] == [["decode"], ["drafts"], ["drafts"], ["prefill"]]
    assert kinds(3, ("float16", 128)) == kinds(3, indices=("int32", (1, 3, 64))) == ["decode"]
    batch = {"cu_seqlens_q": ("int32", (5,)), "kv_lens": ("int32", (4,)), "block_table": ("int32", (4, 1))}
    assert kinds(1, **batch) == ["decode"]
    assert kinds(100, **batch) == ["prefill", "drafts", "decode"]
    monkeypatch.setenv("HRX_DISABLE", "attention_drafts*")
    assert kinds(3) == ["decode"]


@pytest.mark.parametrize(
    ("q_len", "q_heads", "listed", "matcher"),
    [
        (2, 8, False, "attention_decode"),
        (3, 8, False, "attention_wide"),
        (15, 1, False, "attention_decode"),
        (16, 1, False, "attention_wide"),
        (1, 17, False, "attention_wide"),
        (40, 16, True, "attention_decode"),
        (40, 17, True, "attention_wide"),
    ],
)
def test_wide_quantised_heads_take_the_decode_kernel_for_one_tile_of_rows(q_len, q_heads, listed, matcher):
    cache, lists = ("uint8", (1, 4096, 1, 544)), {"indices": ("int32", (1, q_len, 64))} if listed else {}
    plan = plan_for("gfx1100", q=("float16", (1, q_len, q_heads, 512)), k=cache, v=cache, **lists)
    assert plan.matcher == matcher


@pytest.mark.parametrize(
    ("kind", "d", "q_heads"),
    [
        *(("plain", d, 16) for d in (64, 256)),
        *(("q4_0", 128, 16), ("fp8", 64, 6), ("q8_0", 256, 7), ("fp8", 128, 20)),
        *(("q8_0", 512, 5), ("fp8", 264, 17)),
    ],
)
@pytest.mark.parametrize("keys", [300, 1300])
def test_drafts_keep_their_bits_in_a_packed_batch(backend, rng, kind, d, q_heads, keys):
    q_lens = [1, 2, 3, 4, 5, 15]
    q, k, v = random_qkv(rng, 15, keys, heads=(q_heads, 1), d=d)
    assert_accurate(backend, q[:, :5], k, v, causal=True)
    k, v = stored_as(kind, k), stored_as(kind, v)
    alone = [backend.attention(q[:, :n], k, v, causal=True)[0] for n in q_lens]
    together = backend.attention(
        np.concatenate([q[0, :n] for n in q_lens]),
        k,
        v,
        causal=True,
        cu_seqlens_q=offsets(q_lens),
        kv_lens=np.full(6, keys),
        block_table=np.zeros((6, 1), np.int32),
    )
    assert_same_bits(together, np.concatenate(alone))


@pytest.mark.parametrize(("keys", "wide"), [(200, 1), (700, 1), (1024, 1), (1100, 0)])
def test_either_merge_gives_the_same_bits(backend, rng, retune, monkeypatch, keys, wide):
    q, k, v = random_qkv(rng, 2, keys, heads=(2, 1), d=72)
    options = {"sinks": normal(rng, 2, np.float32), "return_lse": True}
    assert launches(backend, "merge_splits", q, k, v, **options) == 1
    narrow = backend.attention(q.astype(np.float32), k, v, **options)
    for family in ("gfx11", "nvidia"):  # any rows fill the card
        monkeypatch.setitem(instances(family)["attention_merge_wide_splits"].constants, "resident_groups", 0)
    ATTENTION.dispatcher.forget_plans()
    assert launches(backend, "merge_wide_splits", q, k, v, **options) == wide
    assert_same_bits(backend.attention(q.astype(np.float32), k, v, **options), narrow)


def test_a_schedule_counts_more_sequences_than_it_has_threads(backend, rng):
    q_lens = rng.integers(0, 2, 300)
    q_lens[[3, 280]] = 17, 2
    kv_lens = np.where(np.isin(np.arange(300), [255, 256, 280]), 300, q_lens * 2)
    q_starts, k_starts = (np.cumsum([0, *lengths], dtype=np.int32) for lengths in (q_lens, kv_lens))
    q, k = normal(rng, (q_starts[-1], 1, 64)), normal(rng, (k_starts[-1], 1, 64))
    out = backend.attention(q, k, k, cu_seqlens_q=q_starts, cu_seqlens_k=k_starts)
    for i in (3, *range(250, 260), 280, 299):
        rows, keys = slice(*q_starts[i : i + 2]), k[None, k_starts[i] : k_starts[i + 1]]
        assert_same_bits(out[rows], backend.attention(q[None, rows], keys, keys)[0])


def stored_as(kind, x):
    if kind == "plain":
        return x
    return x.astype(FLOAT8) if kind == "fp8" else quantise_blocks(x, CacheFormat[kind.upper()])


@each_16_bit_type
@pytest.mark.parametrize(
    ("kinds", "d"),
    [(("q8_0", "q4_0"), 64), (("fp8", "fp8"), 72), (("plain", "q8_0"), 160), (("plain", "plain"), 32)],
    ids=str,
)
def test_repacking_changes_no_bit(backend, rng, retune, monkeypatch, dtype, kinds, d):
    q, k, v = random_qkv(rng, 18, 96, heads=(3, 3), d=d, batch=3, dtype=dtype)
    lengths = np.array([96, 0, 41], np.int32)
    k[2, 41:] = v[2, 41:] = k[0, :20] = np.nan if kinds[0] in ("plain", "fp8") else 1e4
    table = rng.permutation(18).astype(np.int32)
    pools = [
        stored_as(kind, x.reshape(18, 16, 3, d)[np.argsort(table)])
        for kind, x in zip(kinds, (k, v), strict=True)
    ]
    options = {
        "block_table": table.reshape(3, 6),
        "kv_lens": lengths,
        "window_size": (50, 0),
        "mask": rng.random((18, 96)) < 0.9,
        "return_lse": True,
    }
    assert launches(backend, "repack", q, *pools, **options) == 0
    in_place = backend.attention(q, *pools, **options)
    assert np.isfinite(in_place[0].astype(np.float32)).all()

    for family, readers in product(("gfx11", "nvidia"), ("quantized_readers", "paged_readers")):
        monkeypatch.setitem(instances(family)[f"attention_repack_{dtype.name}"].constants, readers, 1)
    monkeypatch.setattr(prepasses, "split_rule", lambda *_: division.SplitRule())  # any piece fills the card
    head_bytes = (
        96 * 4 * backend.explain(hrx.attention, q, *pools, **options).steps[-1].kernel.constants["head_dim"]
    )
    for heads, pieces in ((9, 1), (6, 2), (2, 6)):
        retune(prepasses, "WORKSPACE_BYTES", prepasses.SUMMARY_BYTES + heads * head_bytes + 100)
        assert launches(backend, "repack", q, *pools, **options) == pieces
        assert_same_bits(backend.attention(q, *pools, **options), in_place)


def test_packed_keys_are_repacked_to_their_own_sequences(backend, rng):
    lengths = [40, 0, 7, 33]
    q, k, v = random_qkv(rng, 32, 40, heads=(32, 1), d=32, batch=4)
    k, v = (stored_as("q8_0", x) for x in (k, v))
    call = q, packed(k, lengths), packed(v, lengths)
    assert launches(backend, "repack", *call, cu_seqlens_k=offsets(lengths)) == 1
    assert_same_bits(
        backend.attention(*call, cu_seqlens_k=offsets(lengths)), backend.attention(q, k, v, kv_lens=lengths)
    )


@pytest.mark.parametrize(
    ("q_len", "keys", "kind", "repacks"),
    [
        (256, 4096, "q8_0", 1),
        (255, 4096, "q8_0", 0),
        (2048, 4096, "pages", 1),
        (2047, 4096, "pages", 0),
        (2048, 131072, "q8_0", 3),
        (512, 131072, "q8_0", 0),
        (512, 1 << 20, "q8_0", 0),
    ],
)
def test_a_cache_is_repacked_for_many_readers_if_each_piece_fills_the_card(q_len, keys, kind, repacks):
    cache, arrays = ("uint8", (1, keys, 8, 136)), {"q": ("float16", (1, q_len, 32, 128))}
    if kind == "pages":
        cache = ("float16", (keys // 16, 16, 8, 128))
        arrays |= {"block_table": ("int32", (1, keys // 16)), "kv_lens": ("int32", (1,))}
    assert (
        plan_for("gfx1100", **arrays, k=cache, v=cache).kernels.count("attention_repack_float16") == repacks
    )


@pytest.mark.parametrize(("keys", "window"), [(700, -1), (700, 333), (8300, -1)])
@pytest.mark.parametrize("additive", [False, True])
def test_a_masks_summary_changes_no_bit(backend, rng, retune, keys, window, additive):
    q_len = 70 if keys < 1000 else 16
    q, k, v = random_qkv(rng, q_len, keys, heads=(4, 2), d=32, batch=2)
    blocks = rng.random((2, 1, 2, keys // 50)) < 30 / (keys // 10)
    mask = blocks.repeat(q_len // 2, 2).repeat(50, 3)
    mask[..., -3:] = rng.random((2, 1, q_len, 3)) < 0.5
    k[~mask.any((1, 2))] = np.nan
    if additive:
        mask = np.where(mask, (rng.random(keys) < 0.01).astype(np.float16), np.float16(-np.inf))
    options = {
        "mask": mask,
        "window_size": (window, 0),
        "kv_lens": np.array([keys, keys - 77]),
        "return_lse": True,
    }
    assert launches(backend, "summarise", q, k, v, **options) == 1
    summarised = backend.attention(q, k, v, **options)
    assert np.isfinite(summarised[0]).all()
    assert summarised[0].any()
    retune(prepasses, "SUMMARY_BYTES", 0)
    assert launches(backend, "summarise", q, k, v, **options) == 0
    assert_same_bits(backend.attention(q, k, v, **options), summarised)


@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize(("q_len", "summaries"), [(1, 0), (16, 0), (16, 1)])
@pytest.mark.parametrize("first_key", [0, 21])
def test_no_lone_key_is_passed_over_with_the_hidden_ones(
    backend, rng, retune, d, q_len, summaries, first_key
):
    """Up to 32 words of 32 hidden keys go at once, within a scan of 256 keys or a summary of 8,192."""
    retune(launching, "split_rule", lambda *_: division.SplitRule())
    retune(prepasses, "SUMMARY_BYTES", summaries * MIB)
    shown = [47, 96, 144, 255, 512, 639, 1728, 2815, 3872, 4944, 8191, 8240, 8448, 9600]
    q, k, v = random_qkv(rng, q_len, first_key + 9700, heads=(2, 2), d=d)
    mask = np.zeros((q_len, k.shape[1]), bool)
    mask[:, first_key + np.array(shown)] = True
    options = {"mask": mask, "window_size": (9700 - q_len, 0)}
    assert launches(backend, "summarise", q, k, v, **options) == summaries
    assert_accurate(backend, q, k, v, **options)


@pytest.mark.parametrize("true_byte", [1, 2, 128])
@pytest.mark.parametrize("heads", [(2, 2), (6, 2)])
def test_a_summary_from_wide_loads_misses_no_single_flag(backend, rng, retune, heads, true_byte):
    q, k, v = random_qkv(rng, 150, 320, heads=heads, d=32)
    mask = np.zeros((150, 320), bool)
    mask[:, :128] = True
    mask[[0, 63, 70, 127, 149], [5, 31, 48, 95, 96]] = False
    mask[[0, 63, 70, 127, 149], [130, 175, 208, 255, 319]] = True
    k[:, ~mask.any(0)] = np.nan
    flags = (mask * np.uint8(true_byte)).view(bool)
    assert launches(backend, "summarise", q, k, v, mask=flags) == 1
    summarised = backend.attention(q, k, v, mask=flags)
    assert np.isfinite(summarised).all()
    retune(prepasses, "SUMMARY_BYTES", 0)
    assert_same_bits(backend.attention(q, k, v, mask=mask), summarised)


@pytest.mark.parametrize("layout", ["kv_lens", "cu_seqlens_k"])
def test_sequences_of_other_lengths_do_not_share_a_masks_summary(backend, rng, layout):
    q, k, v = random_qkv(rng, 20, 150, heads=(4, 2), batch=2)
    lengths, options = [30, 150], {"mask": rng.random(150) < 0.5, "causal": True}
    expected = backend.attention(q[1:], k[1:], v[1:], **options)
    if layout == "cu_seqlens_k":
        k, v, lengths = packed(k, lengths), packed(v, lengths), offsets(lengths)
    assert_same_bits(backend.attention(q, k, v, **options, **{layout: lengths})[1:], expected)
