"""The single step: one token for each batch entry, in the usual layout."""

from dataclasses import replace

from ..dispatch.operand import Operand, ceil_div, packed_stride_bytes
from ..dispatch.plan import Plan
from ..dispatch.strides import ELEMENTS, VECTORS, stride_fault
from .request import DeltaRequest

RECIPROCAL_ONE = 2**30
"""The kernel divides by reciprocals in this fixed point, exactly while dividend x divisor is within it."""
FEW_STEP_HEADS = 64
"""Below this many in the batch, narrower workgroups share the GPU more evenly. That changes no bit."""


def match_step(request: DeltaRequest, plan: Plan) -> str | None:
    sequences, element = request.sequences, request.q.dtype
    if sequences.tokens != 1 or sequences.cu_seqlens or sequences.snapshots or not sequences.initial_state:
        return "takes one token for each batch entry, from an initial state, without snapshots"
    all_heads = sequences.count * request.v_heads
    if all_heads * request.v_heads > RECIPROCAL_ONE:
        return f"takes batch x v_heads x v_heads up to {RECIPROCAL_ONE}, not {all_heads * request.v_heads}"
    if (request.dk, request.dv) != (128, 128):
        return f"takes dk = dv = 128, not dk={request.dk}, dv={request.dv}"
    if element == "float32" or {request.k.dtype, request.v.dtype} != {element}:
        return "takes q, k and v of one 16-bit type"
    if request.per_channel_decay or request.output_norm or "float64" in (request.g.dtype, request.beta.dtype):
        return "takes no decay for each channel, output norm or float64 gate"

    arrays = {
        "q": request.q,
        "k": request.k,
        "v": request.v,
        "g": request.g,
        "beta": request.beta,
        "out": request.out,
        "initial_state": sequences.initial_state,
        "final_state": sequences.final_state,
    }
    for name, operand in arrays.items():
        access = ELEMENTS if name in ("g", "beta") else VECTORS
        if fault := stride_fault(operand, access) or _packing_fault(operand):
            return f"{operand.name}: {fault}"
    if all_heads == 0:
        return None

    group = "delta_step_d128_split" if all_heads < FEW_STEP_HEADS else "delta_step_d128"
    kernel = plan.instance(f"{group}_{element}")
    adjacent_heads = 1 if request.tiled_heads else request.v_heads // request.k_heads
    plan.launch(
        kernel,
        all_heads * request.dv // kernel.constants["columns"],
        "StepParams",
        **{name: _first_axis(operand) for name, operand in arrays.items()},
        state_indices=plan.read_optional(sequences.state_indices),
        value_heads=request.v_heads,
        key_heads=request.k_heads,
        per_value_heads=ceil_div(RECIPROCAL_ONE, request.v_heads),
        per_key_heads=ceil_div(RECIPROCAL_ONE, request.k_heads),
        per_adjacent_heads=ceil_div(RECIPROCAL_ONE, adjacent_heads),
        l2norm=request.l2norm,
        scale=request.scale,
        root_eps=request.root_eps,
    )
    return None


def _packing_fault(operand: Operand) -> str | None:
    for axis, packed_bytes in enumerate(packed_stride_bytes(operand.shape, operand.dtype)):
        if axis > 0 and operand.shape[axis] > 1 and operand.stride_bytes[axis] != packed_bytes:
            return f"axis {axis} has a stride of {operand.stride_bytes[axis]} bytes, not {packed_bytes}"
    return None


def _first_axis(operand: Operand) -> Operand:
    return replace(
        operand, shape=operand.shape[:1], stride_bytes=operand.stride_bytes[:1], slot_axes=operand.axes[:1]
    )
