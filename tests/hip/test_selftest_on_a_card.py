"""`hrx selftest` and `hrx info` on their GPU path, with a card that works and cards that do not."""

import re
import sys


def report_of(card):
    return (card.folder / "hrx-selftest.txt").read_text(encoding="utf-8")


def test_info(card):
    card.environment["HIP_FORCE_DEV_KERNARG"] = "1"
    shown = card.hrx("info", architecture="gfx1102:xnack-")
    assert "HIP_FORCE_DEV_KERNARG=1" in shown
    assert "a test double, through cupy" in shown
    assert "gfx1102:xnack-, kernels from gfx11-generic; 20 WGPs, 2 MiB of L2, HIP 7.2" in shown
    assert re.search(r"Built .*gfx1100 \(\d+ kernels\)", shown)
    assert "no kernel is built for this GPU (gfx1030)" in card.hrx("info", architecture="gfx1030")


def test_a_card_that_works(card):
    shown = card.hrx("selftest paged --quick")
    assert "PASSED: 2 of 2 checks" in shown
    assert "No GPU" not in shown
    assert shown.startswith(report_of(card))
    assert any("hrx_attention_prefill_d128" in call for call in card.calls("hipModuleLaunchKernel"))


def test_a_fault_that_needs_a_busy_card_is_found(card):
    card.hrx("selftest sigmoid_gate --quick")
    assert "safe on views, steady" in report_of(card)
    card.hrx("selftest append_kv quantised --quick", fault="busy hrx_append_kv", status=1)
    assert re.search(r"safe on views\n +not steady: .* in call 1 of 2 on a busy card", report_of(card))


def test_a_graph_that_loses_a_launch_is_found(card):
    card.hrx("selftest replayed")
    assert len(card.calls("hipGraphInstantiateWithFlags")) == 2
    assert "stream=0" not in card.calls("hipGraphLaunch")
    card.hrx("selftest replayed", fault="graph hrx_row_norm", status=1)
    assert re.search(r"not invariant: .* as one graph", report_of(card))


def test_a_type_that_the_library_lacks_is_said_to_be_unchecked(card):
    card.hrx("selftest append_kv --quick")
    assert re.search(r"skipped append_kv fp8 +CuPy has no float8_e4m3fn", report_of(card))
    assert re.search(r"PASSED: 1 of 1 checks.* 1 could not be made", report_of(card))


def test_a_timing_is_shown_only_for_a_right_result(card):
    card.hrx("selftest speed --quick", fault="skip hrx_attention_decode_d128_float16", status=1)
    assert len(re.findall(r"^ok +speed of .* [\d.]+ µs", report_of(card), re.MULTILINE)) == 3
    assert re.search(r"FAILED +speed of attention decode .*\n +not accurate", report_of(card))


def test_an_error_is_reported(card):
    card.hrx("selftest rope", fail="hipModuleLaunchKernel 719", status=1)
    assert re.search(r"FAILED +rope +RuntimeError: HIP could not launch rope", report_of(card))


def test_a_crash_is_reported_and_the_other_checks_run(card):
    card.hrx("selftest causal_conv1d width --quick", fault="abort hrx_causal_conv1d_w4", status=1)
    report = report_of(card)
    cause = r"status \w+" if sys.platform == "win32" else "Aborted"
    assert re.search(rf"CRASHED causal_conv1d width 4 +the process died \({cause}\)\n +Memory access", report)
    assert re.search(r"ok +causal_conv1d width 7", report)
    assert "FAILED: 1 of 2 checks passed" in report
    assert ".../calls.log" in report
    assert card.folder.name not in report


def test_it_stops_after_a_few_crashes(card):
    card.hrx("selftest attention --quick", fault="abort hrx_upload", status=1)
    assert report_of(card).count("CRASHED") == 3
    assert "Stopped after 3 crashes" in report_of(card)


def test_a_hang_is_reported(card):
    setup = "from hrx_runtime.selftest import runner; runner.CHECK_SECONDS = 1"
    card.hrx("selftest rope --quick", setup=setup, fault="hang hrx_rope", status=1)
    assert re.search(r"CRASHED rope +no answer in 1 s", report_of(card))


def test_an_unsupported_card_keeps_the_last_report(card):
    (card.folder / "hrx-selftest.txt").write_text("earlier")
    assert "hrx: no kernel is built for this GPU" in card.hrx("selftest", architecture="gfx1030", status=2)
    assert report_of(card) == "earlier"
