"""Validation and matcher of `merge_attention`."""

from dataclasses import dataclass
from functools import lru_cache, partial

from .. import _native
from ..dispatch import validation as check
from ..dispatch.operand import Operand
from ..dispatch.plan import FieldValue, Plan
from ..dispatch.registry import Operands, Operation, Parameter
from ..dispatch.validation import FLOAT_TYPES
from .rescale import row_axes


@dataclass(frozen=True)
class MergeRequest:
    parts: list[tuple[Operand, Operand]]
    """(out, lse) of one part, or of several stacked along a first axis."""
    sinks: Operand | None
    out: Operand
    lse: Operand


@lru_cache(maxsize=16)
def merge_operation(part_count: int | None) -> Operation[MergeRequest]:
    """The operation for that many separate parts; for None, for one array of stacked parts."""
    suffixes = [""] if part_count is None else [f"[{part}]" for part in range(part_count)]
    parameters = [Parameter(name + suffix) for name in ("outs", "lses") for suffix in suffixes]
    return Operation(
        "merge_attention",
        (*parameters, Parameter("sinks", small="real")),
        partial(_validate, suffixes),
        {"attention_merge_parts": _match},
    )


def _validate(suffixes: list[str], plan: Plan, operands: Operands) -> MergeRequest:
    outs, lses = (
        [check.required(operands.get(name + suffix), name + suffix) for suffix in suffixes]
        for name in ("outs", "lses")
    )
    first, stacked = outs[0], suffixes == [""]
    rows = row_axes(first, skipped_axes=int(stacked))
    stack = {"parts": first.shape[0]} if stacked else {}
    for out, lse in zip(outs, lses, strict=True):
        check.expect(out, [first.dtype], **stack, **rows, dv=first.shape[-1])
        check.expect(lse, FLOAT_TYPES, **stack, **rows)
    if first.shape[-1] == 0:
        raise ValueError(f"{first.name} has shape {first.shape}; a head size of at least 1 is wanted")
    sinks = operands.get("sinks")
    check.expect(sinks, FLOAT_TYPES, q_heads=rows["q_heads"])

    parts = list(zip(outs, lses, strict=True))
    if stacked and "batch" not in rows:
        parts = [(first.with_new_axis(1), lses[0].with_new_axis(1))]
    row_shape = tuple(rows.values())
    merged = plan.result("out", first.dtype, (*row_shape, first.shape[-1]))
    return MergeRequest(parts, sinks, merged, plan.result("lse", "float32", row_shape))


def _match(request: MergeRequest, plan: Plan) -> None:
    def launch(
        parts: list[tuple[Operand, Operand]], out: Operand, lse: Operand, sinks: Operand | None
    ) -> None:
        fields: dict[str, FieldValue] = {"out": out, "lse": lse, "sinks": sinks, "stacks": len(parts)}
        for index, (part_out, part_lse) in enumerate(parts):
            fields |= {f"outs[{index}]": plan.read(part_out), f"lses[{index}]": plan.read(part_lse)}
        plan.launch_over_runs("attention_merge_parts", out, "MergeParams", **fields)

    # A launch has room for only so many arrays, so more are first folded into a float32 part. Two such parts
    # take turns, because a fold reads the last one.
    most = _native.MERGE_STACKS
    parts = request.parts[:most]
    folds: list[tuple[Operand, Operand]] = []
    for turn, first in enumerate(range(most, len(request.parts), most - 1)):
        if turn < 2:
            out, lse = (plan.temporary(x.name, "float32", x.shape) for x in (request.out, request.lse))
            folds.append((out, lse))
        launch(parts, *folds[turn % 2], None)
        parts = [folds[turn % 2], *request.parts[first : first + most - 1]]
    launch(parts, request.out, request.lse, plan.read_optional(request.sinks))
