"""Which calls Hopper's own kernels take, and why not the others. None of this needs a device."""

from dataclasses import replace

import pytest

from hrx_runtime import _native
from hrx_runtime.attn.api import ATTENTION
from hrx_runtime.attn.arguments import divisor_fields
from hrx_runtime.dispatch.operand import Operand, packed_stride_bytes
from hrx_runtime.dispatch.targets import target_for

OPTIONS = {
    "scale": None,
    "causal": True,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "max_visible": None,
    "k_scale": 1.0,
    "v_scale": 1.0,
    "return_lse": False,
}
MLA_VALUES = ("bfloat16", (512,))
"""Stands for a view of k's first channels."""


def plan_for(q_len, kv_len=4096, d=128, batch=1, architecture="sm_90", arrays=None, **options):
    described = {
        "q": ("bfloat16", (batch, q_len, 64, d)),
        "k": ("bfloat16", (batch, kv_len, 8, d)),
        "v": ("bfloat16", (batch, kv_len, 8, d)),
    } | (arrays or {})
    operands = {
        name: Operand(name, slot, dtype, shape, packed_stride_bytes(shape, dtype))
        for slot, (name, (dtype, shape)) in enumerate(described.items())
    }
    if described["v"] == MLA_VALUES:
        k = operands["k"]
        operands["v"] = replace(k, name="v", slot=2, shape=(*k.shape[:-1], 512), starts_at="k")
    return ATTENTION.plan(operands, tuple((OPTIONS | options).values()), target_for(architecture))


def attending(plan):
    return [name for name in plan.kernels if not any(x in name for x in ("schedule", "merge", "summarise"))]


def caches(dtype, row, v_row=None, batch=1, keys=4096, heads=8):
    return {"k": (dtype, (batch, keys, heads, row)), "v": (dtype, (batch, keys, heads, v_row or row))}


@pytest.mark.parametrize(
    ("call", "kernel"),
    [
        ({"q_len": 16, "kv_len": 1024}, "prefill_d128"),
        ({"q_len": 500, "d": 192}, "prefill_d256"),
        ({"q_len": 500, "d": 64, "window_size": (127, 0)}, "window_d64"),
        ({"q_len": 500, "d": 64, "window_size": (1023, 0)}, "prefill_d64"),
        ({"q_len": 500, "softcap": 30.0}, "biased_d128"),
        ({"q_len": 500, "scale": -1.0}, "biased_d128"),
        ({"q_len": 500, "arrays": {"mask": ("bool", (500, 4096))}}, "biased_d128"),
        ({"q_len": 1, "kv_len": 512, "batch": 5}, "cluster_d128"),
        ({"q_len": 1, "kv_len": 512, "batch": 6}, "decode_d128"),
        ({"q_len": 1, "kv_len": 513, "batch": 6}, "cluster_d128"),
        ({"q_len": 1, "batch": 6, "window_size": (127, 0)}, "decode_d128"),
        ({"q_len": 1, "batch": 49}, "cluster_d128"),
        ({"q_len": 1, "kv_len": 8192, "batch": 50}, "decode_d128"),
        ({"q_len": 1, "kv_len": 8193, "batch": 50}, "cluster_d128"),
        ({"q_len": 1, "arrays": caches("uint8", 136)}, "cluster_q8_d128"),
        ({"q_len": 1, "batch": 6, "arrays": caches("uint8", 136, batch=6)}, "decode_q8_d128"),
        ({"q_len": 1, "d": 320}, "wide"),
        ({"q_len": 1, "d": 320, "softcap": 30.0}, "masked_wide"),
    ],
)
def test_taken(call, kernel):
    assert attending(plan_for(**call))[0] == f"attention_hopper_{kernel}_bfloat16"


@pytest.mark.parametrize(
    ("call", "matcher", "reason"),
    [
        ({"q_len": 99, "arrays": {"q": ("float32", (1, 99, 64, 128))}}, "prefill", "queries, not float32"),
        ({"q_len": 99, "arrays": caches("uint8", 136)}, "prefill", "no quantised cache"),
        ({"q_len": 1, "d": 96}, "decode", "64 or 128, not d=96"),
        ({"q_len": 1, "softcap": 30.0}, "decode", "no softcap"),
        ({"q_len": 1, "arrays": {"indices": ("int32", (1, 1, 64))}}, "decode", "no list of keys"),
        ({"q_len": 1, "arrays": caches("uint8", 136, 72)}, "decode", "both 16-bit or both q8_0"),
        ({"q_len": 1, "arrays": {"alibi_slopes": ("float32", (64,))}}, "decode", "no ALiBi"),
    ],
)
def test_declined(call, matcher, reason):
    plan = plan_for(**call)
    assert reason in plan.declined[f"attention_hopper_{matcher}"]
    assert not any("hopper" in kernel or "general" in kernel for kernel in plan.kernels)


@pytest.mark.parametrize(
    ("call", "kernels"),
    [
        ({"q_len": 16}, ["prefill"]),
        ({"q_len": 128, "kv_len": 16384}, ["prefill"]),
        ({"q_len": 129, "kv_len": 16384}, ["hopper_prefill"]),
        ({"q_len": 16, "arrays": {"kv_lens": ("int32", (1,))}}, ["prefill", "hopper_prefill"]),
    ],
)
def test_a_few_queries_on_many_keys_go_to_the_kernel_that_can_split_them(call, kernels):
    assert attending(plan_for(**call)) == [f"attention_{kernel}_d128_bfloat16" for kernel in kernels]


@pytest.mark.parametrize(
    ("q_len", "keys", "more", "kernels"),
    [
        (1, 16384, {}, ["hopper_cluster_q8"]),
        (1, 16385, {}, ["decode_quantized"]),
        (3, 16385, {}, ["drafts_quantized"]),
        (1, 16385, {"kv_lens": ("int32", (1,))}, ["decode_quantized", "hopper_cluster_q8"]),
    ],
)
def test_so_does_a_long_decode_over_q8_0(q_len, keys, more, kernels):
    plan = plan_for(q_len, arrays=caches("uint8", 136, keys=keys) | more)
    assert attending(plan) == [f"attention_{kernel}_d128_bfloat16" for kernel in kernels]


def test_a_decode_that_leaves_long_sequences_checks_each_ones_length():
    arrays = caches("uint8", 136, keys=16385, heads=64) | {"kv_lens": ("int32", (1,))}
    (step,) = (step for step in plan_for(1, arrays=arrays).steps if "hopper" in step.kernel.name)
    assert (step.fields["sequence_groups"], step.fields["whole_heads"]) == (1, False)


@pytest.mark.parametrize(
    ("arrays", "splits"),
    [
        (caches("bfloat16", 128, keys=1 << 20), False),
        (caches("bfloat16", 128, keys=4096, heads=4), False),
        (caches("bfloat16", 128, keys=4097, heads=4), True),
        (caches("uint8", 136, keys=8192), False),
        (caches("uint8", 136, keys=8193), True),
    ],
)
def test_a_decode_is_split_only_for_few_heads_or_where_one_workgroup_may_take_it(arrays, splits):
    assert ("attention_merge_splits" in plan_for(1, arrays=arrays).kernels) == splits


@pytest.mark.parametrize(
    ("arrays", "q_len", "whole_heads", "plain_out"),
    [
        ({}, 2, True, True),
        ({}, 3, False, True),
        (caches("bfloat16", 128, keys=4097, heads=4), 1, False, True),
        ({"gate": ("bfloat16", (1, 1, 64, 128))}, 1, True, False),
        ({"out_q8": ("uint8", (1, 1, 64, 144))}, 1, True, False),
    ],
)
def test_the_short_way_through_decode_is_only_for_plain_calls(arrays, q_len, whole_heads, plain_out):
    fields = plan_for(q_len, arrays=arrays).steps[0].fields
    assert (fields["whole_heads"], fields["plain_out"]) == (whole_heads, plain_out)


PACKED_LISTS = {
    "q": ("bfloat16", (16, 64, 576)),
    "indices": ("int32", (16, 2048)),
    "cu_seqlens_q": ("int32", (17,)),
    "block_table": ("int32", (16, 1)),
    "kv_lens": ("int32", (16,)),
}


def listed_mla(batch=16, heads=64, slots=2048, q_len=1, **arrays):
    return {
        "q": ("bfloat16", (batch, q_len, heads, 576)),
        "k": ("bfloat16", (batch, 4096, 1, 576)),
        "v": MLA_VALUES,
        "indices": ("int32", (batch, q_len, slots)),
    } | arrays


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"batch": 200, "slots": 1281},
        {"q_len": 42},
        {"heads": 128},
        {"heads": 5},
        {"slots": 257},
        {"slots": 3072},
    ],
)
def test_mla_over_lists_takes_one_launch(shape):
    assert plan_for(1, arrays=listed_mla(**shape)).kernels == ["attention_hopper_listed_mla_bfloat16"]


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ({"batch": 17, "slots": 1280}, {}, "1 of each 6 workgroups idle"),
        ({"batch": 9, "heads": 128, "slots": 512}, {}, "4 of each 6 workgroups idle"),
        ({"batch": 1, "q_len": 43}, {}, "1 of each 6 workgroups idle"),
        ({"batch": 1, "heads": 70}, {}, "or a multiple of that, not 70"),
        ({"slots": 256}, {}, "257 to 3072 keys, not 256"),
        ({"slots": 3073}, {}, "257 to 3072 keys, not 3073"),
        ({"gate": ("bfloat16", (16, 1, 64, 512))}, {}, "no gate"),
        (PACKED_LISTS, {}, "unpacked queries"),
        ({}, {"softcap": 30.0}, "no softcap"),
    ],
)
def test_other_mla_lists_stay_with_the_general_mla_kernel(shape, options, reason):
    plan = plan_for(1, arrays=listed_mla(**shape), **options)
    assert reason in plan.declined["attention_hopper_listed_mla"]
    assert attending(plan) in (["attention_hopper_mla_bfloat16"], ["attention_hopper_masked_mla_bfloat16"])


@pytest.mark.parametrize("shape", [{"batch": 0}, {"q_len": 0}, {"heads": 0}])
def test_mla_lists_without_queries_launch_nothing(shape):
    assert plan_for(1, arrays=listed_mla(**shape)).kernels == []


@pytest.mark.parametrize("architecture", ["sm_89", "sm_100", "gfx1100"])
def test_other_architectures_do_not_hear_of_them(architecture):
    assert "hopper" not in str(plan_for(99, architecture=architecture))


def test_short_sequences_of_a_packed_batch_get_the_kernel_that_they_would_alone(monkeypatch):
    arrays = {
        "q": ("bfloat16", (300, 64, 128)),
        "k": ("uint8", (4096, 8, 136)),
        "v": ("uint8", (4096, 8, 136)),
        "cu_seqlens_q": ("int32", (3,)),
        "cu_seqlens_k": ("int32", (3,)),
    }
    prefill = "attention_prefill_quantized_d128_bfloat16"
    assert attending(plan_for(0, arrays=arrays)) == [prefill, "attention_hopper_cluster_q8_d128_bfloat16"]
    monkeypatch.setenv("HRX_DISABLE", "attention_hopper_decode")
    short = [f"attention_{kind}_quantized_d128_bfloat16" for kind in ("drafts", "decode")]
    assert attending(plan_for(0, arrays=arrays)) == [prefill, *short]
    monkeypatch.setenv("HRX_DISABLE", "attention*_decode")
    assert "turns off the decode kernels" in plan_for(0, arrays=arrays).declined["attention_prefill"]


@pytest.mark.parametrize("divisor", [1, 2, 3, 6, 7, 641, 2**20, 2**20 + 1, 2**29])
def test_the_kernels_divide_exactly_with_the_hosts_inverse(divisor):
    """`attention_divide` is `divide` of hip/attention/division.h, compiled for the host."""
    inverse, shift = divisor_fields("by", divisor).values()
    largest_multiple = (2**31 - 1) // divisor * divisor
    for n in (0, divisor - 1, divisor, largest_multiple - 1, largest_multiple, 2**31 - 1):
        assert _native.attention_divide(n, inverse, shift) == n // divisor
