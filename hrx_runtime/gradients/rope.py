"""`rope_backward`, which is `rope` the other way round."""

from dataclasses import replace

from ..cache.rope import ROPE, RopeRequest
from ..dispatch import validation as check
from ..dispatch.plan import Plan
from ..dispatch.registry import Operands, Operation, Parameter


def _validate(
    plan: Plan,
    operands: Operands,
    theta: object,
    rotary_dim: object,
    interleaved: object,
    sections: object,
    section_mode: object,
    scale: object,
) -> RopeRequest:
    turned = {"x": check.required(operands.get("grad_out"), "grad_out"), "out": operands.get("grad_x")}
    options = theta, rotary_dim, interleaved, sections, section_mode, scale
    return replace(ROPE.validate(plan, {**operands, **turned}, *options), backwards=True)


ROPE_BACKWARD = Operation(
    "rope_backward",
    (
        Parameter("grad_out"),
        Parameter("positions", small="integer"),
        Parameter("inv_freq", small="real"),
        Parameter("grad_x"),
    ),
    _validate,
    ROPE.matchers,
)
