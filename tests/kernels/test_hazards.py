"""No AMD kernel breaks a rule of hazards.py, and each rule catches a planted fault."""

import re

import pytest
from hazards import find_hazards, rules_for

from hrx_runtime.dispatch.targets import KERNEL_FOLDER, instances
from hrx_runtime.isa.figures import built_architectures

LISTINGS = KERNEL_FOLDER / "listings"
needs_listings = pytest.mark.skipif(not LISTINGS.is_dir(), reason="built without HRX_TESTS")

LOAD = "global_load_b32 v1, v[8:9], off"
WMMA = "v_wmma_f32_16x16x16_f16 v[0:7], v[8:15], v[16:23], v[0:7]"
FILLER = "v_mov_b32_e32 v9, 0"
USE = "v_add_f32_e32 v3, v1, v3"

# A rule, an architecture, and code whose `<wrong|right>` part makes it break or keep that rule.
PLANTED = [
    ("missing_wait", "gfx1100", f"{LOAD}; <|s_waitcnt vmcnt(0)>; {USE}"),
    ("missing_wait", "gfx1100", f"{LOAD}; global_load_b32 v2, v[8:9], off; s_waitcnt vmcnt(<2|1>); {USE}"),
    ("missing_wait", "gfx1100", f"{LOAD}; s_waitcnt <lgkmcnt|vmcnt>(0); v_mov_b32_e32 v1, 0"),
    ("missing_wait", "gfx1100", f"{LOAD}; <ds_load_b32 v1, v8|{LOAD}>"),
    ("missing_wait", "gfx1100", "global_load_d16_hi_b16 v1, v[8:9], off; v_mov_b16_e32 v<1|2>.l, 0"),
    (
        "missing_wait",
        "gfx1100",
        f"ds_load_b64 v[0:1], v8; <s_load_b32 s0, s[2:3], 0|ds_store_b32 v8, v9>;s_waitcnt lgkmcnt(1); {USE}",
    ),
    (
        "missing_wait",
        "gfx1100",
        "s_load_b32 s0, s[2:3], 0; s_load_b32 s1, s[2:3], 0; s_waitcnt lgkmcnt(<1|0>); s_cmp_eq_u32 s0, 0",
    ),
    ("missing_wait", "gfx1100", f"{LOAD}; <s_cbranch_scc1 .LBB0_1|>; s_waitcnt vmcnt(0); .LBB0_1:; {USE}"),
    ("missing_wait", "gfx1100", f".LBB0_1:; <|s_waitcnt vmcnt(0)>; {USE}; {LOAD}; s_cbranch_scc1 .LBB0_1"),
    ("missing_wait", "gfx12-generic", f"{LOAD}; s_wait_<dscnt|loadcnt> 0x0; {USE}"),
    ("missing_wait", "gfx12-generic", f"ds_load_b32 v1, v8; s_wait_<kmcnt|dscnt> 0x0; {USE}"),
    (
        "missing_wait",
        "gfx12-generic",
        "s_load_b32 s0, s[2:3], 0; s_wait_<dscnt|kmcnt> 0x0; s_cmp_eq_u32 s0, 0",
    ),
    ("missing_wait", "gfx12-generic", f"{LOAD}; s_wait_loadcnt_dscnt <0x100|0x1>; {USE}"),
    ("missing_wait", "gfx12-generic", f"{LOAD}; <|s_wait_loadcnt 0x0>; {LOAD}"),
    (
        "lds_access_pending_at_a_barrier",
        "gfx1151",
        "ds_store_b32 v8, v9; s_waitcnt <vmcnt|lgkmcnt>(0); s_barrier",
    ),
    (
        "lds_access_pending_at_a_barrier",
        "gfx12-generic",
        "ds_load_b32 v1, v8; s_wait_dscnt <0x1|0x0>; s_barrier_signal -1",
    ),
    ("dual_issue_interlock", "gfx1151", "v_dual_add_f32 v0, v4, v9 :: v_dual_add_f32 v1, v<6|5>, v10"),
    (
        "dual_issue_interlock",
        "gfx1100",
        "v_dual_mul_f32 v0, s0, v9 :: v_dual_fmamk_f32 v1, v5, 0x40, v<11|10>",
    ),
    (
        "transcendental_used_too_soon",
        "gfx1100",
        f"v_exp_f32_e32 v1, v2; {f'{FILLER};' * 5} <|{FILLER}>; {USE}",
    ),
    (
        "transcendental_used_too_soon",
        "gfx11-generic",
        f"v_rcp_f32_e32 v1, v2; s_waitcnt_depctr depctr_<sa_sdst|va_vdst>(0); {USE}",
    ),
    (
        "wmma_result_as_the_next_factor",
        "gfx1100",
        f"{WMMA}; <s_nop 0|v_nop>; v_wmma_f32_16x16x16_f16 v[24:31], v[0:7], v[8:15], 0",
    ),
    (
        "permlane_after_a_compare_into_exec",
        "gfx12-generic",
        f"v_cmpx_gt_u32_e32 4, v0; <v_nop|{FILLER}>; v_permlanex16_b32 v1, v1, 0, 0",
    ),
    ("wide_multiply_over_its_own_source", "gfx1100", "v_mad_u64_u32 v[0:1], null, v<0|2>, s4, v[4:5]"),
    ("registers_released_without_a_nop", "gfx1100", "<|s_nop 0>; s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)"),
    (
        "scalar_register_read_too_soon",
        "gfx12-generic",
        "v_mov_b32_e32 v0, s1; s_mov_b32 s0, 1; <|s_wait_alu depctr_sa_sdst(0)>; v_mov_b32_e32 v0, s0",
    ),
    (
        "scalar_register_read_too_soon",
        "gfx12-generic",
        ".LBB0_1:; v_cmp_eq_u32_e32 vcc_lo, 0, v0; s_wait_alu depctr_va_<sdst|vcc>(0);"
        "v_cndmask_b32_e32 v0, 0, v1, vcc_lo; s_cbranch_scc1 .LBB0_1",
    ),
]


def listing_of(code, choice):
    lines = re.sub(r"<(.*?)\|(.*?)>", rf"\{choice}", code).split(";")
    return "\n".join(["; %bb.0:", *map(str.strip, lines), "s_endpgm", ".Lfunc_end0:"])


@pytest.mark.parametrize(("rule", "architecture", "code"), PLANTED)
def test_a_planted_fault_is_caught_and_its_cure_passes(rule, architecture, code):
    assert list(find_hazards(listing_of(code, 1), architecture)) == [rule]
    assert not find_hazards(listing_of(code, 2), architecture)


def test_every_rule_has_a_planted_fault():
    assert {rule for rule, *_ in PLANTED} == {*rules_for("gfx1100"), *rules_for("gfx1201")}


@needs_listings
@pytest.mark.parametrize(
    ("architecture", "wait", "rule"),
    [
        ("gfx1100", r"s_waitcnt vmcnt\(0\)", "missing_wait"),
        ("gfx1100", r"s_waitcnt lgkmcnt\(0\)(?=\s+s_barrier)", "lds_access_pending_at_a_barrier"),
        ("gfx1100", r"s_waitcnt_depctr .*", "transcendental_used_too_soon"),
        ("gfx12-generic", r"s_wait_dscnt .*", "missing_wait"),
        ("gfx12-generic", r"s_wait_alu .*", "scalar_register_read_too_soon"),
    ],
)
def test_a_real_kernel_without_its_waits_is_caught(architecture, wait, rule):
    listing = (LISTINGS / architecture / "select_keys.s").read_text()
    assert rule in find_hazards(re.sub(wait, "", listing), architecture)


@needs_listings
@pytest.mark.parametrize("name", instances("gfx11"))
@pytest.mark.parametrize("architecture", built_architectures())
def test_no_kernel_has_a_hazard(architecture, name):
    assert not find_hazards((LISTINGS / architecture / f"{name}.s").read_text(), architecture)
