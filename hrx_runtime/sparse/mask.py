"""Validation and matcher of `indices_to_mask`."""

from dataclasses import dataclass

from ..dispatch import validation as check
from ..dispatch.operand import Operand
from ..dispatch.plan import Plan
from ..dispatch.registry import Operands, Operation, Parameter
from .pools import count


@dataclass(frozen=True)
class MaskRequest:
    indices: Operand
    out: Operand


def _validate(plan: Plan, operands: Operands, kv_len: object) -> MaskRequest:
    indices, out = check.required(operands.get("indices"), "indices"), operands.get("out")
    check.expect(indices, check.INTEGER_TYPES, batch=None, q_len=None, n_sel=None)
    batch, q_len, _ = indices.shape
    axes = {"batch": batch, "heads": 1, "q_len": q_len, "kv_len": count("kv_len", kv_len, at_least=0)}
    check.expect(out, ["bool"], **axes)
    return MaskRequest(indices, plan.result("out", "bool", tuple(axes.values()), out))


def _match(request: MaskRequest, plan: Plan) -> None:
    if request.out.size:
        indices, mask = plan.read(request.indices).with_new_axis(1), plan.write(request.out)
        plan.launch_over_runs("mask_clear", mask, "IndexMaskParams", mask=mask)
        plan.launch_over_runs("mask_scatter", indices, "IndexMaskParams", indices=indices, mask=mask)


INDICES_TO_MASK = Operation(
    "indices_to_mask",
    (Parameter("indices", small="integer"), Parameter("out")),
    _validate,
    {"mask_scatter": _match},
)
