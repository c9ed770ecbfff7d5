"""The stride rule, on descriptions alone."""

import pytest

from hrx_runtime.dispatch.operand import Operand
from hrx_runtime.dispatch.strides import ELEMENTS, NESTED, VECTORS, stride_fault


def view(stride_bytes, shape=(512, 16, 128), alignment_bytes=16):
    """Float32; by default 512 tokens, each a row of 8192 bytes."""
    return Operand("x", 0, "float32", shape, stride_bytes, alignment_bytes)


@pytest.mark.parametrize(
    ("access", "stride_bytes", "fault"),
    [
        (NESTED, (8192, 512, 4), None),
        (NESTED, (40960, 512, 4), None),
        (NESTED, (8196, 512, 4), None),
        (NESTED, (-8192, 512, -4), None),
        (NESTED, (512, 0, 4), None),
        (NESTED, (4, 2048, 32768), None),
        (NESTED, (8188, 512, 4), "axis 0 has a stride of 8188 bytes, less than the 8192 that"),
        (NESTED, (-8188, 512, 4), "axis 0 has a stride of -8188 bytes, less than the 8192 that"),
        (NESTED, (8194, 512, 4), "axis 0 has a stride of 8194 bytes, not a multiple of 4"),
        (NESTED, (8192, 508, 4), "axis 1 has a stride of 508 bytes, less than the 512 that"),
        (NESTED, (512, 512, 4), "axis 0 has a stride of 512 bytes, less than the 8192 that"),
        (NESTED, (8432, 528, 4), None),
        (NESTED, (8428, 528, 4), "axis 0 has a stride of 8428 bytes, less than the 8432 that"),
        (ELEMENTS, (8188, 512, 4), None),
        (ELEMENTS, (8194, 512, 4), "axis 0 has a stride of 8194 bytes, not a multiple of 4"),
        (VECTORS, (8176, -512, 4), None),
        (VECTORS, (8196, 512, 4), "axis 0 has a stride of 8196 bytes, not a multiple of 16"),
        (VECTORS, (16384, 1024, 8), "axis 2 has a stride of 8 bytes, not 4"),
    ],
)
def test_strides(access, stride_bytes, fault):
    found = stride_fault(view(stride_bytes), access)
    assert found is None if fault is None else found.startswith(fault)


@pytest.mark.parametrize(("access", "unit_bytes"), [(ELEMENTS, 4), (NESTED, 4), (VECTORS, 16)])
def test_the_address_is_aligned(access, unit_bytes):
    assert stride_fault(view((8192, 512, 4), alignment_bytes=unit_bytes), access) is None
    fault = stride_fault(view((8192, 512, 4), alignment_bytes=unit_bytes // 2), access)
    assert fault == f"its address is aligned to {unit_bytes // 2} bytes, not {unit_bytes}"


@pytest.mark.parametrize("access", [ELEMENTS, NESTED, VECTORS])
@pytest.mark.parametrize("tokens", [0, 1])
def test_a_stride_that_is_never_taken_does_not_count(access, tokens):
    assert stride_fault(view((3, 512, 4), shape=(tokens, 16, 128)), access) is None
