"""What the shipped AMD code objects say of themselves."""

import json

import msgpack
import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from hrx_runtime import _native
from hrx_runtime.dispatch.targets import KERNEL_FOLDER, instances
from hrx_runtime.isa.figures import read_figures

# VOP3P encodings, by their top 16 bits.
WMMA_OPCODES = {"float16": 0xCC40, "bfloat16": 0xCC41}


MATRIX_KERNELS = (
    "attention_prefill",
    "attention_decode",
    "attention_mla",
    "attention_wide",
    "attention_backward_queries",
    "attention_backward_keys",
    "indexer_scores_d",
    "delta_solve",
    "delta_scan",
    "delta_backward_chunk",
)


def read_code_object(architecture, name):
    with (KERNEL_FOLDER / architecture / f"{name}.hsaco").open("rb") as file:
        elf = ELFFile(file)
        (note,) = elf.get_section_by_name(".note").iter_notes()
        return msgpack.unpackb(note["n_desc"]), np.frombuffer(elf.get_section_by_name(".text").data(), "<u4")


@pytest.mark.parametrize("architecture", ["gfx1100", "gfx1151", "gfx11-generic", "gfx12-generic"])
@pytest.mark.parametrize("instance", instances("gfx11").values(), ids=lambda instance: instance.name)
def test_code_object(architecture, instance):
    metadata, code = read_code_object(architecture, instance.name)
    (kernel,) = metadata["amdhsa.kernels"]
    assert metadata["amdhsa.target"].endswith(architecture)
    assert kernel[".name"] == f"hrx_{instance.name}"
    assert (kernel[".wavefront_size"], kernel[".max_flat_workgroup_size"]) == (32, instance.threads)
    assert (kernel[".private_segment_fixed_size"], kernel[".vgpr_spill_count"]) == (0, 0)
    assert not kernel[".uses_dynamic_stack"]
    assert kernel[".group_segment_fixed_size"] <= 64 << 10

    figures = read_figures(architecture)[instance.name]
    shown = figures.vgprs, figures.sgprs, figures.sgpr_spills, figures.lds_bytes
    keys = "vgpr_count", "sgpr_count", "sgpr_spill_count", "group_segment_fixed_size"
    assert shown == tuple(kernel[f".{key}"] for key in keys), "hrx isa describes another code object"

    params = kernel[".args"][0]
    assert (params[".offset"], params[".value_kind"]) == (0, "by_value")
    assert params[".size"] in {size for size, _ in _native.layouts().values()}

    if instance.group.startswith(MATRIX_KERNELS):
        counts = {element: np.count_nonzero(code >> 16 == opcode) for element, opcode in WMMA_OPCODES.items()}
        assert counts.pop(instance.element or "float16") >= 8
        assert not any(counts.values())


@pytest.mark.skipif(not (KERNEL_FOLDER / "nvidia").is_dir(), reason="built without nvcc")
@pytest.mark.parametrize("name", instances("nvidia"))
def test_nvidia_shared_memory_fits_every_card_that_runs_the_kernel(name):
    limit_kib = 227 if instances("nvidia")[name].constants.get("hopper_only") else 99
    assert (
        json.loads((KERNEL_FOLDER / "nvidia" / f"{name}.json").read_text())["shared_bytes"] <= limit_kib << 10
    )


@pytest.mark.parametrize("struct", _native.layouts())
def test_every_field_of_an_argument_struct_is_listed(struct):
    size, fields = _native.layouts()[struct]
    end = 0
    for offset, field_size in [*sorted(fields.values()), (size, 0)]:
        assert offset in (end, -(-end // 8) * 8)
        end = offset + field_size
