"""The single step: one token for each sequence, in the usual layout."""

from ..dispatch.operand import Operand, ceil_div, packed_stride_bytes
from ..dispatch.plan import FieldValue, Plan
from ..dispatch.registry import MAX_EXTENT
from ..dispatch.strides import ELEMENTS, VECTORS, stride_fault
from .norm import Formula
from .request import DeltaRequest

RECIPROCAL_ONE = 2**30
"""The kernel divides by reciprocals in this fixed point, exactly while dividend x divisor is within it."""
FEW_STEP_HEADS = 64
"""Below this many in the batch, narrower workgroups share the GPU more evenly. That changes no bit."""


def match_step(request: DeltaRequest, plan: Plan) -> str | None:
    if reason := step_fault(request):
        return reason
    all_heads = request.sequences.count * request.v_heads
    if request.sequences.cu_seqlens or request.output_norm:
        launch_server_step(request, plan, request.out, request.output_norm, MAX_EXTENT + 1)
    elif all_heads:
        group = "delta_step_d128_split" if all_heads < FEW_STEP_HEADS else "delta_step_d128"
        kernel = plan.instance(f"{group}_{request.q.dtype}")
        groups = all_heads * request.dv // kernel.constants["columns"]
        plan.launch(kernel, groups, "StepParams", **_fields(request, plan), out=request.out.permuted(0))
    return None


def step_fault(request: DeltaRequest) -> str | None:
    sequences, element = request.sequences, request.q.dtype
    # A plan serves totals up to a power of two, which for a token each is under two each.
    most_tokens = 2 * sequences.count - 1 if sequences.cu_seqlens else 1
    if not 0 < sequences.tokens <= most_tokens or sequences.snapshots or not sequences.initial_state:
        return "takes one token for each sequence, from an initial state, without snapshots"
    all_heads = sequences.count * request.v_heads
    if all_heads * request.v_heads > RECIPROCAL_ONE:
        return f"takes batch x v_heads x v_heads up to {RECIPROCAL_ONE}, not {all_heads * request.v_heads}"
    if (request.dk, request.dv) != (128, 128):
        return f"takes dk = dv = 128, not dk={request.dk}, dv={request.dv}"
    if element == "float32" or {request.k.dtype, request.v.dtype} != {element}:
        return "takes q, k and v of one 16-bit type"
    if request.per_channel_decay or "float64" in (request.g.dtype, request.beta.dtype):
        return "takes no decay for each channel, and no float64 gate"

    states = (sequences.initial_state, sequences.final_state)
    for operand in (request.q, request.k, request.v, request.g, request.beta, request.out, *states):
        access = ELEMENTS if operand in (request.g, request.beta) else VECTORS
        first_packed_axis = 1 if operand in states else 2
        if fault := stride_fault(operand, access) or _packing_fault(operand, first_packed_axis):
            return f"{operand.name}: {fault}"
    return None


def server_step_name(request: DeltaRequest) -> str:
    return f"delta_step_d128_server_{request.q.dtype}"


def launch_server_step(
    request: DeltaRequest, plan: Plan, out: Operand, norm: Formula | None, min_chunked_tokens: int
) -> None:
    if not request.sequences.count * request.v_heads:
        return
    axis, gate = _token_axis(request), plan.read_optional(norm.gate) if norm else None
    plan.launch(
        plan.instance(server_step_name(request)),
        request.sequences.count * request.v_heads,
        "ServerStepParams",
        **{f"step.{name}": value for name, value in _fields(request, plan).items()},
        **(norm.fields(plan) if norm else {}),
        cu_seqlens=plan.read_optional(request.sequences.cu_seqlens),
        out=out.permuted(axis, 2, 3),
        norm_gate=gate and gate.permuted(axis, 2, 3),
        min_chunked_tokens=min_chunked_tokens,
    )


def _fields(request: DeltaRequest, plan: Plan) -> dict[str, FieldValue]:
    sequences, axis = request.sequences, _token_axis(request)
    adjacent_heads = 1 if request.tiled_heads else request.v_heads // request.k_heads
    return {
        **{name: getattr(request, name).permuted(axis) for name in ("q", "k", "v", "g", "beta")},
        "initial_state": sequences.initial_state and sequences.initial_state.permuted(0),
        "final_state": sequences.final_state.permuted(0),
        "state_indices": plan.read_optional(sequences.state_indices),
        "value_heads": request.v_heads,
        "key_heads": request.k_heads,
        "per_value_heads": ceil_div(RECIPROCAL_ONE, request.v_heads),
        "per_key_heads": ceil_div(RECIPROCAL_ONE, request.k_heads),
        "per_adjacent_heads": ceil_div(RECIPROCAL_ONE, adjacent_heads),
        "l2norm": request.l2norm,
        "scale": request.scale,
        "root_eps": request.root_eps,
    }


def _token_axis(request: DeltaRequest) -> int:
    """The one of the first two that leads from token to token."""
    return 1 if request.sequences.cu_seqlens else 0


def _packing_fault(operand: Operand, first_axis: int) -> str | None:
    for axis, packed_bytes in enumerate(packed_stride_bytes(operand.shape, operand.dtype)):
        if axis >= first_axis and operand.shape[axis] > 1 and operand.stride_bytes[axis] != packed_bytes:
            return f"axis {axis} has a stride of {operand.stride_bytes[axis]} bytes, not {packed_bytes}"
    return None
