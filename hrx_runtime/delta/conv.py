"""Validation and matchers of `causal_conv1d`."""

from dataclasses import dataclass
from functools import partial

from ..dispatch import validation as check
from ..dispatch.operand import Operand, ceil_div
from ..dispatch.plan import RUN_ELEMENTS, Plan
from ..dispatch.registry import Operands, Operation, Parameter
from ..dispatch.strides import NESTED
from ..dispatch.validation import ELEMENT_TYPES, FLOAT_TYPES
from .options import activation_code
from .sequences import STATE_PARAMETERS, Sequences, validate_sequences


@dataclass(frozen=True)
class ConvRequest:
    x: Operand
    weight: Operand
    bias: Operand | None
    out: Operand
    sequences: Sequences
    activation: int


def _validate(plan: Plan, operands: Operands, activation: object) -> ConvRequest:
    x, weight = (check.required(operands.get(name), name) for name in ("x", "weight"))
    bias, out, initial_state = (operands.get(name) for name in ("bias", "out", "initial_state"))
    check.expect(x, ELEMENT_TYPES, batch=None, T=None, channels=None)
    batch, tokens, channels = x.shape
    check.expect(weight, FLOAT_TYPES, channels=channels, width=None)
    if weight.shape[1] == 0:
        raise ValueError(f"weight has shape {weight.shape}; a width of at least 1 is wanted")
    check.expect(bias, FLOAT_TYPES, channels=channels)
    check.expect(out, [x.dtype], batch=batch, T=tokens, channels=channels)
    code = activation_code("activation", activation, ("silu", None))

    out = plan.result("out", x.dtype, x.shape, out)
    # Either type holds the inputs exactly, so where a sequence is cut changes no bit.
    state_dtype = "float32" if initial_state and initial_state.dtype == "float32" else x.dtype
    sequences = validate_sequences(
        plan, operands, x, state_dtype, past_tokens=weight.shape[1] - 1, channels=channels
    )
    return ConvRequest(x, weight, bias, out, sequences, code)


def _match(name: str, request: ConvRequest, plan: Plan) -> str | None:
    kernel = plan.instance(name)
    channels, width = request.weight.shape
    if width > kernel.constants["taps"]:
        return f"takes a width of up to {kernel.constants['taps']}, not {width}"
    if request.sequences.count == 0:
        return None
    slots = request.sequences.tile_slots(kernel.constants["tokens"])
    plan.launch(
        kernel,
        slots * ceil_div(channels, kernel.threads * RUN_ELEMENTS),
        "ConvParams",
        x=plan.read(request.x, NESTED),
        weight=plan.read(request.weight),
        bias=plan.read_optional(request.bias),
        out=plan.write(request.out),
        activation=request.activation,
        **request.sequences.fields(plan),
    )
    return None


CAUSAL_CONV1D = Operation(
    "causal_conv1d",
    (*(Parameter(name) for name in ("x", "weight", "bias", "out")), *STATE_PARAMETERS),
    _validate,
    {name: partial(_match, name) for name in ("causal_conv1d_w4", "causal_conv1d_w8")},
    token_axes={"x": 1, "out": 1},
    packed_by="cu_seqlens",
)
