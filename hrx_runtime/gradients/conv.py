"""Validation and matcher of `causal_conv1d_backward`."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..delta.conv import CAUSAL_CONV1D, ConvRequest
from ..dispatch import validation as check
from ..dispatch.operand import Operand, ceil_div
from ..dispatch.plan import Plan
from ..dispatch.registry import Operands, Operation, Parameter
from .planning import declare_gradients, incoming, of_forward, sum_columns, validate_forward


@dataclass(frozen=True)
class ConvBackward:
    forward: ConvRequest
    grad_out: Operand
    grad_final_state: Operand | None
    gradients: Mapping[str, Operand]


def _validate(plan: Plan, operands: Operands, activation: object) -> ConvBackward:
    forward = validate_forward(CAUSAL_CONV1D.validate, plan, operands, activation)
    grad_out, grad_final_state = (
        incoming(operands, "grad_out", forward.x.shape),
        operands.get("grad_final_state"),
    )
    check.expect_like(grad_final_state, check.FLOAT_TYPES, forward.sequences.final_state.shape)
    gradients = declare_gradients(plan, operands, "x", "weight", "bias", "initial_state")
    return ConvBackward(forward, grad_out, grad_final_state, gradients)


def _match(request: ConvBackward, plan: Plan) -> str | None:
    forward, gradients, kernel = request.forward, request.gradients, plan.instance("causal_conv1d_backward")
    channels, width = forward.weight.shape
    if width > kernel.constants["taps"]:
        return f"takes a width of up to {kernel.constants['taps']}, not {width}"
    slots = forward.sequences.count and forward.sequences.tile_slots(kernel.constants["tokens"])
    terms = {
        name: plan.temporary(f"{name}_terms", "float32", (slots, gradient.size))
        for name in ("weight", "bias")
        if (gradient := gradients.get(f"grad_{name}"))
    }
    arrays = {name: plan.read_optional(getattr(forward, name)) for name in ("x", "weight", "bias")}
    states = forward.sequences.fields(plan) | {"final_state": None}
    plan.launch(
        kernel,
        slots * ceil_div(channels, kernel.threads),
        "ConvBackwardParams",
        **of_forward({**arrays, **states, "activation": forward.activation}),
        grad_out=plan.read(request.grad_out),
        grad_final_state=plan.read_optional(request.grad_final_state),
        grad_x=plan.write(gradients["grad_x"]),
        grad_initial_state=gradients.get("grad_initial_state"),
        **{f"{name}_terms": own for name, own in terms.items()},
    )
    for name, own in terms.items():
        sum_columns(plan, own, gradients[f"grad_{name}"])
    return None


CAUSAL_CONV1D_BACKWARD = Operation(
    "causal_conv1d_backward",
    (
        *map(Parameter, ("grad_out", "x", "weight", "bias", "grad_final_state", "initial_state")),
        Parameter("cu_seqlens", small="integer"),
        Parameter("grad_x"),
    ),
    _validate,
    {"causal_conv1d_backward": _match},
)
