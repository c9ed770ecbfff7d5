"""Validation and matcher of the two norms' backward."""

from dataclasses import dataclass, replace

from ..delta.norm import GATED_RMS_NORM, L2_NORM, MAX_RANK, ROW_LANES, Formula, NormRequest
from ..dispatch.operand import Operand, ceil_div
from ..dispatch.plan import Plan
from ..dispatch.registry import Operands, Operation, Parameter
from .planning import declare_gradients, incoming, of_forward, sum_columns, validate_forward


@dataclass(frozen=True)
class NormBackward:
    x: Operand
    formula: Formula
    grad_out: Operand
    grad_x: Operand
    grad_gate: Operand | None = None
    grad_weight: Operand | None = None


def launch_norm_backward(request: NormBackward, plan: Plan) -> str | None:
    x, kernel = request.x, plan.instance("row_norm_backward")
    if x.rank > MAX_RANK:
        return f"takes up to {MAX_RANK} axes, not {x.rank}"
    rows = x.size and x.size // x.shape[-1]
    with plan.scratch():
        forward = {"x": plan.read(x), "gate": plan.read_optional(request.formula.gate)}
        fields = of_forward(forward | request.formula.fields(plan)) | {
            "grad_out": plan.read(request.grad_out)
        }
        terms = request.grad_weight and plan.temporary("weight_terms", "float32", (rows, x.shape[-1]))
        plan.launch(
            kernel,
            ceil_div(rows * ROW_LANES, kernel.threads),
            "NormBackwardParams",
            **fields,
            grad_x=request.grad_x,
            grad_gate=request.grad_gate,
            weight_terms=terms,
        )
        if request.grad_weight:
            sum_columns(plan, terms, request.grad_weight)
    return None


def _match(request: NormBackward, plan: Plan) -> str | None:
    return launch_norm_backward(replace(request, grad_x=plan.write(request.grad_x)), plan)


def _request(forward: NormRequest, plan: Plan, operands: Operands) -> NormBackward:
    grad_out = incoming(operands, "grad_out", forward.x.shape)
    gradients = declare_gradients(plan, operands, "x", "gate", "weight")
    if operands.get("grad_x"):
        plan.in_place.append((gradients["grad_x"], grad_out))
    return NormBackward(forward.x, forward.formula, grad_out, **gradients)


def _validate_l2(plan: Plan, operands: Operands, eps: object) -> NormBackward:
    return _request(validate_forward(L2_NORM.validate, plan, operands, eps), plan, operands)


def _validate_gated(plan: Plan, operands: Operands, eps: object, activation: object) -> NormBackward:
    return _request(
        validate_forward(GATED_RMS_NORM.validate, plan, operands, eps, activation), plan, operands
    )


L2_NORM_BACKWARD = Operation(
    "l2_norm_backward",
    [Parameter(name) for name in ("grad_out", "x", "grad_x")],
    _validate_l2,
    {"row_norm_backward": _match},
)
GATED_RMS_NORM_BACKWARD = Operation(
    "gated_rms_norm_backward",
    [Parameter(name) for name in ("grad_out", "x", "gate", "weight", "grad_x")],
    _validate_gated,
    {"row_norm_backward": _match},
)
