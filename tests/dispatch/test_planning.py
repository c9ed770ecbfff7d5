"""Matchers, explain and the plan cache. None of this needs a device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same_bits, normal, random_qkv

import hrx_runtime as hrx
from hrx_runtime.attn.api import ATTENTION
from hrx_runtime.attn.reference import attention_reference, nmse
from hrx_runtime.dispatch import targets
from hrx_runtime.dispatch.operand import Operand, packed_stride_bytes
from hrx_runtime.dispatch.targets import target_for


def plan_for(architecture, q_len, kv_len, d=128, batch=1, dtype="bfloat16"):
    shapes = {"q": (batch, q_len, 32, d), "k": (batch, kv_len, 8, d), "v": (batch, kv_len, 8, d)}
    operands = {
        name: Operand(name, slot, dtype, shape, packed_stride_bytes(shape, dtype))
        for slot, (name, shape) in enumerate(shapes.items())
    }
    return ATTENTION.plan(
        operands, (None, True, (-1, -1), 0.0, None, 1.0, 1.0, False), target_for(architecture)
    )


@pytest.mark.parametrize("architecture", ["gfx1100", "gfx1151", "gfx1103", "sm_80", "sm_120", "simulator"])
@pytest.mark.parametrize(
    ("shape", "kernels", "declined"),
    [
        ((16, 512), ["attention_prefill_d128_bfloat16"], "up to 15 query rows, not 16"),
        (
            (2, 4096),
            ["attention_decode_d128_bfloat16", "attention_merge_splits"],
            "16 or more query rows, not 2",
        ),
        ((15, 128), ["attention_decode_d128_bfloat16"], "16 or more query rows, not 15"),
        ((1, 128), ["attention_decode_d128_bfloat16"], "attention_decode is preferred"),
        ((1, 100, 136), ["attention_decode_d256_bfloat16"], "9 or more"),
        ((64, 100, 100), ["attention_general_prefill_d128"], "multiples of 8, not d=100"),
        ((64, 100, 64, 1, "float32"), ["attention_general_prefill_d64"], "keys, not float32"),
        ((15, 100, 64, 1, "float32"), ["attention_general"], "float16 or bfloat16 keys, not float32"),
    ],
)
def test_choice_of_kernel(architecture, shape, kernels, declined):
    plan = plan_for(architecture, *shape)
    assert plan.kernels == kernels
    assert any(declined in reason for reason in plan.declined.values())


def test_no_score_matrix():
    assert plan_for("gfx1100", 16384, 16384).workspace_bytes == 0
    assert (
        plan_for("gfx1100", 1, 2**20).workspace_bytes == plan_for("gfx1100", 1, 2**15).workspace_bytes < 2**20
    )


@pytest.mark.parametrize(("kv_len", "heads"), [(8192, 1), (2048, 4), (16, 24), (400, 12)])
def test_as_many_kv_heads_run_together_as_fit_the_l2(kv_len, heads):
    assert plan_for("gfx1100", 512, kv_len, batch=3).steps[0].fields["heads_together"] == heads


@pytest.mark.parametrize(
    ("architecture", "folder"), [("gfx1100", "gfx1100"), ("gfx1151", "gfx1151"), ("gfx1102", "gfx11-generic")]
)
def test_choice_of_image(architecture, folder):
    image = target_for(architecture).image_path(targets.instances("gfx11")["sink_rescale"])
    assert image.parent.name == folder
    assert image.exists()


@pytest.mark.parametrize("architecture", ["gfx1030", "gfx942", "sm_75"])
def test_other_gpus_are_refused(architecture):
    with pytest.raises(hrx.UnsupportedError, match=f"{architecture}.*gfx1100"):
        target_for(architecture)


def test_explain_launches_nothing_and_prints_its_reasons(rng):
    q, k, v = random_qkv(rng, 1, 300, d=67)
    out = np.zeros((1, 1, 8, 64), np.float16)
    plan = hrx.explain(hrx.attention, q[..., :64].copy(), k[..., :64], v[..., :64].copy(), out=out)
    assert not out.any()
    assert plan.kernels == ["copy", "attention_decode_d64_float16", "attention_merge_splits"]
    assert "densified  k: axis 1 has a stride of 268 bytes, not a multiple of 16" in str(plan)
    assert "declined   attention_prefill: takes 16 or more query rows, not 1" in str(plan)


def test_explain_takes_only_the_librarys_functions_and_leaves_calls_working(rng):
    q, k, v = random_qkv(rng, 1, 8)
    with pytest.raises(TypeError, match=r"one of hrx\.attention"):
        hrx.explain(print, q)
    with pytest.raises(TypeError, match="v is None"):
        hrx.explain(hrx.attention, q, k, None)
    assert isinstance(hrx.attention(q, k, v), np.ndarray)


@pytest.mark.parametrize("growth", ["slice", "concatenate"])
def test_a_growing_cache_keeps_its_plan_and_stays_right(rng, growth):
    q, k, v = random_qkv(rng, 1, 512, heads=(10, 2), batch=2)
    mask = rng.random((2, 1, 1, 512)) < 0.9
    grow = np.copy if growth == "concatenate" else np.asarray
    before = ATTENTION.dispatcher.cached_plans()
    for length in range(257, 512, 9):
        step = q, grow(k[:, :length]), grow(v[:, :length])
        options = {"mask": grow(mask[..., :length]), "kv_lens": [length, 200], "softcap": 7.25}
        assert nmse(hrx.attention(*step, **options), attention_reference(*step, **options)[0]) < 1e-5
    assert ATTENTION.dispatcher.cached_plans() <= before + 1


def test_a_shared_plan_still_checks_each_calls_lengths(rng):
    q, k, v = random_qkv(rng, 1, 120)
    hrx.attention(q, k[:, :100], v[:, :100], mask=np.ones(100, bool), kv_lens=[100])
    with pytest.raises(ValueError, match="v has shape"):
        hrx.attention(q, k[:, :100], v[:, :101], mask=np.ones(100, bool), kv_lens=[100])
    with pytest.raises(ValueError, match="mask has shape"):
        hrx.attention(q, k[:, :99], v[:, :99], mask=np.ones(100, bool), kv_lens=[99])
    with pytest.raises(ValueError, match="0 to 99"):
        hrx.attention(q, k[:, :99], v[:, :99], mask=np.ones(99, bool), kv_lens=[100])


def test_a_densified_cache_is_copied_at_each_length(rng):
    q, k, v = random_qkv(rng, 1, 120)
    awkward = np.repeat(k, 2, axis=3)[..., ::2]
    for length in (70, 110, 90):
        assert_same_bits(
            hrx.attention(q, awkward[:, :length], v[:, :length]),
            hrx.attention(q, k[:, :length], v[:, :length]),
        )


def test_the_plan_cache_is_bounded():
    empty = np.zeros((0, 1, 1, 8), np.float16)
    for scale in range(1100):
        hrx.attention(empty, empty, empty, scale=scale)
    assert ATTENTION.dispatcher.cached_plans() <= 1024


def test_calls_from_several_threads(backend, rng, threads):
    _, k, v = random_qkv(rng, 1, 200)
    queries = [normal(rng, (1, q_len, 8, 64)) for q_len in range(1, 25)]
    with ThreadPoolExecutor(threads) as pool:
        together = list(pool.map(lambda q: backend.attention(q, k, v, causal=True), queries))
    for q, out in zip(queries, together, strict=True):
        assert_same_bits(out, backend.attention(q, k, v, causal=True))
