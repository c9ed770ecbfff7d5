"""The stride rule: the one predicate that says whether a kernel can address a view."""

from dataclasses import dataclass

from .operand import VECTOR_BYTES, Operand


@dataclass(frozen=True)
class Access:
    """How a kernel goes through an array. Zero, negative and transposed strides are always fine."""

    piece_bytes: int = 0
    """If set, rows move in pieces of this size, so the last axis is packed and every row is aligned."""
    nested: bool = False
    """The view is a slice of a packed buffer: each axis that moves steps over all of the axes inside it."""


ELEMENTS = Access()
VECTORS = Access(piece_bytes=VECTOR_BYTES)
BYTE_PAIRS = Access(piece_bytes=2)
NESTED = Access(nested=True)


def stride_fault(operand: Operand, access: Access) -> str | None:
    """Why a kernel with this access cannot address the view, or None if it can."""
    if operand.size == 0:
        return None
    unit_bytes = access.piece_bytes or operand.element_bytes
    for axis, (extent, stride_bytes) in enumerate(zip(operand.shape, operand.stride_bytes, strict=True)):
        if extent == 1:
            continue
        if access.piece_bytes and axis == operand.rank - 1:
            if stride_bytes != operand.element_bytes:
                return f"axis {axis} has a stride of {stride_bytes} bytes, not {operand.element_bytes}"
        elif stride_bytes % unit_bytes:
            return f"axis {axis} has a stride of {stride_bytes} bytes, not a multiple of {unit_bytes}"
    if operand.alignment_bytes < unit_bytes:
        return f"its address is aligned to {operand.alignment_bytes} bytes, not {unit_bytes}"
    return _nesting_fault(operand) if access.nested else None


def _nesting_fault(operand: Operand) -> str | None:
    span_bytes = operand.element_bytes
    # Of two axes with equal strides, the earlier one counts as the outer.
    for axis in sorted(range(operand.rank), key=lambda axis: (abs(operand.stride_bytes[axis]), -axis)):
        extent, stride_bytes = operand.shape[axis], operand.stride_bytes[axis]
        if extent > 1 and 0 < abs(stride_bytes) < span_bytes:
            return (
                f"axis {axis} has a stride of {stride_bytes} bytes, less than the {span_bytes} that the axes "
                "inside it span"
            )
        span_bytes += (extent - 1) * abs(stride_bytes)
    return None
