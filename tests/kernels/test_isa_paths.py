"""What `hrx isa` says of attention's paged, masked and quantised paths, and its estimated rates."""

from dataclasses import replace

import pytest

from hrx_runtime.dispatch.targets import instances
from hrx_runtime.isa.chips import CHIPS
from hrx_runtime.isa.figures import read_figures
from hrx_runtime.isa.paths import Path, paths

FORMATS = ["q8_0", "q4_0", "fp8"]
MASKS = ["shared mask", "shared additive mask", "shared bias", "mask for each head"]
PREFILL = instances("gfx11")["attention_prefill_d128_float16"]
DECODE = instances("gfx11")["attention_decode_quantized_d128_float16"]


@pytest.fixture(params=["gfx1100", "gfx1151", "gfx11-generic"])
def kernels(request):
    return read_figures(request.param)


def paths_of(kernels, *prefixes):
    chosen = {name: paths(name, kernels) for name in kernels if name.startswith(prefixes)}
    assert chosen
    return chosen.items()


def test_every_path_is_found_and_costs_more_than_the_dense_one(kernels):
    """A side path whose mark was lost would come out free, or be missing."""
    for name, found in paths_of(
        kernels, *(f"attention_{kind}" for kind in ("prefill", "decode", "wide", "mla"))
    ):
        loop, prefill = kernels[name].hot_loop, "prefill" in name
        formats = [f"{one} " for one in FORMATS] if "quantized" in name else [""]
        ways = ["dense", "paged", "repacked"] if prefill else ["dense", "paged"]
        masks = [formats[0] + mask for mask in MASKS if prefill]
        assert list(found) == [one + way for one in formats for way in ways] + masks, name
        assert found[f"{formats[0]}dense"].issue_cycles == loop.issue_cycles, name
        free = {extra for extra, (issue, _) in loop.extras.items() if issue <= 0}
        assert free == (set() if prefill else {"summary"}), name
        assert loop.extras["scan"][1] > 0, name  # it stores its findings, unless its inner loop was missed
        for one in formats:
            dense, paged = found[f"{one}dense"], found[f"{one}paged"]
            assert paged.issue_cycles > dense.issue_cycles, name
            assert paged.lds_cycles > dense.lds_cycles, name
            if one:  # every format is widened and stored
                # A wave of d512 has the work of one of d256.
                twin = kernels[name.replace("_quantized", "").replace("d512", "d256")].hot_loop
                assert dense.issue_cycles - dense.wmma_cycles > twin.issue_cycles - twin.wmma_cycles + 100, (
                    name
                )
                assert dense.lds_cycles == loop.lds_cycles, name


def test_other_kernels_have_no_paths(kernels):
    assert not paths("attention_general", kernels)


def test_pages_and_shared_masks_cost_prefill_little(kernels):
    for name, found in paths_of(kernels, "attention_prefill_d"):
        for way in ("paged", "shared mask", "shared additive mask"):
            assert found[way].wmma_share >= 0.92 * found["dense"].wmma_share, (name, way)


def test_a_repacked_cache_runs_the_dense_loop_and_pays_for_its_copy(kernels):
    for name, found in paths_of(kernels, "attention_prefill_quantized"):
        dense = paths(name.replace("_quantized", ""), kernels)["dense"]
        for one in FORMATS:
            ways = found[f"{one} dense"], found[f"{one} repacked"], dense
            direct, repacked, plain = (way.estimates(CHIPS["gfx1100"])["tflops"] for way in ways)
            assert found[f"{one} repacked"].wmma_share == dense.wmma_share, name
            assert max(direct, 0.92 * plain) < repacked < plain, name


def test_decode_of_16_bit_caches_waits_for_memory(kernels):
    for name, found in paths_of(kernels, "attention_decode_d"):
        for path in found.values():
            assert max(path.estimates(CHIPS["gfx1100"]).values()) < 0.6, name


def test_so_does_decode_of_8_bit_caches(kernels):
    for name, found in paths_of(kernels, "attention_decode_quantized_d"):
        for way in ("q8_0 dense", "q8_0 paged", "fp8 dense", "fp8 paged"):
            assert max(found[way].estimates(CHIPS["gfx1100"]).values()) < 0.6, (name, way)


def test_drafts_cost_less_than_two_tiles_of_decode(kernels):
    for name, found in paths_of(kernels, "attention_drafts"):
        for way, path in paths(name.replace("drafts", "decode"), kernels).items():
            one, two = (max(each.estimates(CHIPS["gfx1100"]).values()) for each in (path, found[way]))
            assert one < two < 2 * one, (name, way)


@pytest.mark.parametrize(("chip", "peak"), [("gfx1100", 122.9), ("gfx1151", 59.4)])
@pytest.mark.parametrize("limit", ["issue_cycles", "lds_cycles"])
def test_the_rate_is_two_thirds_of_the_peak_times_the_share(chip, peak, limit):
    wmma_cycles = read_figures("gfx1100")[PREFILL.name].hot_loop.wmma_cycles
    path = replace(Path(PREFILL, "16-bit", wmma_cycles, wmma_cycles, wmma_cycles), **{limit: 2 * wmma_cycles})
    assert path.estimates(CHIPS[chip]) == pytest.approx({"tflops": peak / 3}, rel=1e-3)


@pytest.mark.parametrize(("cache_format", "row_bytes"), [("q8_0", 136), ("q4_0", 72), ("fp8", 128)])
def test_decode_is_set_against_its_own_bytes(cache_format, row_bytes):
    # gfx1100's memory gives a WGP 8 bytes a clock, and four waves have a SIMD each.
    memory_cycles = 2 * DECODE.constants["keys"] * row_bytes / 8
    path = Path(DECODE, cache_format, 0, memory_cycles, memory_cycles / 2)
    assert path.estimates(CHIPS["gfx1100"]) == pytest.approx({"issue_over_bytes": 1, "lds_over_bytes": 0.5})
