"""`hrx isa`, and the limits that the shipped gfx11 kernels keep by its figures."""

import argparse
import json
from dataclasses import replace

import listing
import pytest

from hrx_runtime.dispatch.targets import instances
from hrx_runtime.isa import command
from hrx_runtime.isa.figures import Figures, read_figures, register_files

ARCHITECTURES = ["gfx1100", "gfx1151", "gfx11-generic"]
each_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)

LISTING = """\
; %bb.0:
	v_mov_b32_e32 v0, 0
.LBB0_1:                                ; =>This Loop Header: Depth=1
                                        ;     Child Loop BB0_3 Depth 2
	global_load_b128 v[0:3], v[4:5], off
	ds_load_b128 v[8:11], v6
	ds_load_b128 v[12:15], v6 offset:16
	s_waitcnt lgkmcnt(1)
	v_wmma_f32_16x16x16_f16 v[16:23], v[8:15], v[8:15], v[16:23]
	s_waitcnt lgkmcnt(0)
	s_delay_alu instid0(VALU_DEP_1)
	v_wmma_f32_16x16x16_f16 v[16:23], v[8:15], v[8:15], v[16:23]
	s_cbranch_vccz .LBB0_4
; %bb.2:                                ;   in Loop: Header=BB0_1 Depth=1
	;;#ASMSTART
	; side path: mask
	;;#ASMEND
.LBB0_3:                                ;   Parent Loop BB0_1 Depth=1
                                        ; =>  This Inner Loop Header: Depth=2
	v_log_f32_e32 v7, v7
	s_cbranch_scc1 .LBB0_3
.LBB0_4:                                ;   in Loop: Header=BB0_1 Depth=1
	s_cbranch_scc1 .LBB0_6
; %bb.5:                                ;   in Loop: Header=BB0_1 Depth=1
	v_exp_f32_e32 v7, v7
	s_branch .LBB0_7
.LBB0_6:                                ;   in Loop: Header=BB0_1 Depth=1
	v_add_f32_e32 v7, v7, v7
	v_add_f32_e32 v7, v7, v7
.LBB0_7:                                ;   in Loop: Header=BB0_1 Depth=1
	v_dual_mov_b32 v6, 0 :: v_dual_mov_b32 v7, 0
	s_waitcnt vmcnt(0)
	s_cbranch_vccnz .LBB0_1
; %bb.8:
	s_endpgm
.Lfunc_end0:
"""


def hot_loop(text):
    return listing.hot_loop(text, 32)


def test_the_costliest_turn_outside_the_side_paths_is_counted():
    loop = hot_loop(LISTING)
    expected = {"wmma": 2, "transcendental": 1, "vector": 1, "lds": 2, "global": 1, "wait": 3, "scalar": 4}
    assert loop["mix"] == expected
    assert (loop["issue_cycles"], loop["lds_cycles"]) == (64 + 4 + 1 + 2 + 1, 32)
    assert loop["wmma_share"] == pytest.approx(64 / 72, abs=1e-4)
    assert (loop["wmmas_over_lds_loads"], loop["wmmas_over_global_loads"]) == (1, 2)
    assert loop["side_paths"] == ["mask"]


def test_a_branch_without_a_mark_is_counted():
    assert hot_loop(LISTING.replace("; side path: mask", ""))["mix"]["transcendental"] == 2


@pytest.mark.parametrize(
    ("instruction", "cycles"),
    [
        ("ds_load_u8_d16 v7, v6", 4),
        ("ds_swizzle_b32 v7, v6 offset:swizzle(SWAP,16)", 4),
        ("ds_store_2addr_stride64_b32 v6, v7, v8 offset1:2", 8),
        ("ds_store_b96 v6, v[7:9]", 12),
        ("ds_load_2addr_b64 v[8:11], v6 offset1:1", 16),
    ],
)
def test_lds_cycles_follow_the_bytes_and_can_set_the_share(instruction, cycles):
    loop = hot_loop(LISTING.replace("\tv_exp_f32_e32 v7, v7\n", f"\t{instruction}\n" * 20))
    assert loop["lds_cycles"] == 32 + 20 * cycles > loop["issue_cycles"]
    assert loop["wmma_share"] == pytest.approx(64 / loop["lds_cycles"], abs=1e-4)


CHOICE = """\
; %bb.0:
.LBB0_1:                                ; =>This Inner Loop Header: Depth=1
	s_mov_b32 s5, -1
	s_cbranch_scc0 .LBB0_3
; %bb.2:                                ;   in Loop: Header=BB0_1 Depth=1
	v_exp_f32_e32 v7, v7
	s_mov_b32 s5, 0
	{after}
.LBB0_3:                                ;   in Loop: Header=BB0_1 Depth=1
	{test}
; %bb.4:                                ;   in Loop: Header=BB0_1 Depth=1
	v_log_f32_e32 v7, v7
.LBB0_5:                                ;   in Loop: Header=BB0_1 Depth=1
	s_cbranch_scc0 .LBB0_1
; %bb.6:
	s_endpgm
.Lfunc_end0:
"""
IF_CLEAR = "s_and_b32 vcc_lo, exec_lo, s5\n\ts_cbranch_vccz .LBB0_5"


@pytest.mark.parametrize(
    ("after", "test", "branches_paid"),
    [
        ("", IF_CLEAR, 1),
        ("", "s_and_not1_b32 vcc_lo, exec_lo, s5\n\ts_cbranch_vccnz .LBB0_5", 1),
        ("", IF_CLEAR.replace("vccz", "vccnz"), 2),
        ("s_cmp_eq_u32 s5, 1", IF_CLEAR, 1),
        ("s_cselect_b32 s5, -1, 0", IF_CLEAR, 2),
        ("s_load_b64 s[4:5], s[0:1], 0x0", IF_CLEAR, 2),
        ("v_add_co_u32 v0, s5, v0, v1", IF_CLEAR, 2),
        ("s_cbranch_execnz .LBB0_5", "", 1),
        ("s_and_saveexec_b32 s6, vcc_lo\n\ts_cbranch_execnz .LBB0_5", "", 2),
    ],
)
def test_branches_that_exclude_each_other_are_paid_for_once(after, test, branches_paid):
    assert hot_loop(CHOICE.format(after=after, test=test))["mix"]["transcendental"] == branches_paid


def test_gfx12_waits_are_understood():
    loop = hot_loop(LISTING.replace("s_waitcnt lgkmcnt(1)", "s_wait_loadcnt_dscnt 0x1"))
    assert (loop["wmmas_over_lds_loads"], loop["wmmas_over_global_loads"]) == (1, 0)


@pytest.mark.parametrize(
    ("changes", "large", "small"),
    [
        ({"vgprs": 240}, (3, 6), (2, 4)),
        ({"vgprs": 241}, (2, 4), (2, 4)),
        ({"vgprs": 160}, (4, 8), (3, 6)),
        ({"lds_bytes": 64 << 10}, (2, 4), (2, 4)),
        ({"threads": 128}, (16, 16), (16, 16)),
    ],
    ids=str,
)
def test_occupancy(changes, large, small):
    figures = replace(Figures(256, 32, 32, 0, 0, 0, 0, None), **changes)
    assert (figures.occupancy("large"), figures.occupancy("small")) == (large, small)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "gfx12-generic"])
def test_every_kernel_fits(architecture):
    kernels = read_figures(architecture)
    assert kernels.keys() == instances("gfx11").keys()
    for name, figures in kernels.items():
        assert (figures.scratch_bytes, figures.vgpr_spills, figures.sgpr_spills) == (0, 0, 0), name
        assert figures.lds_bytes <= 64 << 10, name
        for file in register_files(architecture):
            assert figures.occupancy(file).workgroups_per_wgp >= 2, name


def flash_kernels(architecture, *prefixes):
    kernels = read_figures(architecture)
    chosen = {name: kernels[name] for name in instances("gfx11") if name.startswith(prefixes)}
    assert chosen
    return chosen.items()


@each_architecture
@pytest.mark.parametrize(("d", "share"), [(64, 0.73), (128, 0.8)])
def test_prefill_keeps_the_matrix_unit_busy(architecture, d, share):
    for name, figures in flash_kernels(architecture, f"attention_prefill_d{d}_"):
        loop = figures.hot_loop
        assert loop.wmma_share >= share, name
        # The counted turn is a whole one: both products, the softmax, and the next tile's loads and stores.
        scores = instances("gfx11")[name].constants["keys"] // 2
        assert (loop.mix["wmma"], loop.mix["transcendental"]) == (scores * d // 64, scores), name
        assert (loop.instructions["global_load_b128"], loop.instructions["ds_store_b128"]) == (4, 2), name
        assert loop.wmmas_over_lds_loads >= loop.mix["wmma"] - 2, name
    for name, figures in flash_kernels(
        architecture, f"attention_prefill_d{d}_", f"attention_prefill_quantized_d{d}_"
    ):
        assert figures.vgprs <= 240, name


@each_architecture
@pytest.mark.parametrize(
    ("kernel", "share"),
    [
        ("prefill_d32", 0.56),
        ("prefill_d80", 0.71),
        ("prefill_d96", 0.74),
        ("prefill_d192", 0.68),
        ("prefill_d256", 0.77),
        ("mla", 0.65),
        *((f"backward_{side}_d{d}", 0.7) for side in ("queries", "keys") for d in (64, 128)),
        *((f"backward_{side}_d256", 0.58) for side in ("queries", "keys")),
    ],
)
def test_other_kernels_keep_their_share(architecture, kernel, share):
    for name, figures in flash_kernels(architecture, f"attention_{kernel}_"):
        assert figures.hot_loop.wmma_share >= share, name


@each_architecture
def test_keys_come_in_wide_loads_that_span_the_products(architecture):
    kinds = "prefill", "decode", "drafts", "wide", "mla"
    for name, figures in flash_kernels(architecture, *(f"attention_{kind}" for kind in kinds)):
        loop, shape = figures.hot_loop, instances("gfx11")[name].constants
        loads = {instruction for instruction in loop.instructions if instruction.startswith("global_")}
        block_scales = {"global_load_b32"} if "quantized" in name else set()
        # A wave that owns its keys gives each lane a sixteenth of its channels of V.
        own_values = {f"global_load_b{shape['value_dim'] // shape['channel_waves'] // 2}"}
        assert loads == {"global_load_b128"} | block_scales | (own_values if shape["owns_keys"] else set()), (
            name
        )
        assert loop.wmmas_over_global_loads == loop.mix["wmma"] > 0, name


def run(capsys, *arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    assert command.run(parser.parse_args(arguments)) == 0
    return capsys.readouterr().out


def test_the_table_has_every_kernel_of_every_architecture(capsys):
    first_words = [line.split()[0] for line in run(capsys).splitlines() if line]
    for name in instances("gfx11"):
        assert first_words.count(name) >= len(ARCHITECTURES)
    assert set(ARCHITECTURES) <= set(first_words)


def test_the_table_and_the_json_agree(capsys):
    name, chosen = "attention_prefill_d128_float16", ("prefill_d128_float16", "--arch", "gfx11-generic")
    figures = json.loads(run(capsys, *chosen, "--json"))["gfx11-generic"][name]
    _, headings, row, *rest = run(capsys, *chosen, "--instructions").splitlines()
    cells = dict(zip(headings.split(), row.split(), strict=True))
    waves = [figures["occupancy"][file]["waves_per_simd"] for file in ("large", "small")]
    assert (cells["kernel"], cells["VGPR"]) == (name, str(figures["vgprs"]))
    assert cells["waves"] == "{:g}/{:g}".format(*waves)
    assert cells["share"] == f"{figures['hot_loop']['wmma_share']:.1%}"
    assert (cells["issue"], cells["LDS-time"]) == tuple(
        str(figures["hot_loop"][key]) for key in ("issue_cycles", "lds_cycles")
    )
    assert "not counted: ALiBi, hidden scores" in "\n".join(rest)
    paged = figures["paths"]["paged"]
    rates = "{gfx1100[tflops]:.1f}/{gfx1151[tflops]:.1f}".format(**paged["estimates"])
    (line,) = (line for line in rest if ": paged " in line)
    assert {f"{paged['wmma_share']:.1%}", rates} <= set(line.split())


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--arch", "gfx900"], "one of gfx1100, "), (["rope", "ropes"], "has 'ropes'")]
)
def test_unknown_names_are_refused(capsys, arguments, message):
    with pytest.raises(ValueError, match=message):
        run(capsys, *arguments)
    assert not capsys.readouterr().out
