"""Our prefill beside a plain Triton one, both compiled for gfx1100 and read by the same rules."""

import listing
import pytest
from triton_prefill import compile_listing

from hrx_runtime.isa.figures import read_figures


# Of 32 and 64 keys, those that give Triton the higher share without spills.
@pytest.mark.parametrize(("d", "keys"), [(64, 64), (128, 32)])
@pytest.mark.parametrize("element", ["float16", "bfloat16"])
def test_our_loop_leaves_more_to_the_matrix_unit(monkeypatch, tmp_path, element, d, keys):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    theirs = listing.read_figures(compile_listing("gfx1100", element, d, keys), "gfx1100")["hot_loop"]
    ours = read_figures("gfx1100")[f"attention_prefill_d{d}_{element}"].hot_loop
    # A fair peer does the same products in a turn, and moves no register to scratch in it.
    assert theirs["mix"]["wmma"] == ours.mix["wmma"]
    assert not any(name.startswith("scratch_") for name in theirs["instructions"])
    assert ours.wmma_share > theirs["wmma_share"] > 0.5
