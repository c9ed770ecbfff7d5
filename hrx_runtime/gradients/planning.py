"""What the backward operations plan alike."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from ..dispatch import validation as check
from ..dispatch.operand import Operand, ceil_div
from ..dispatch.plan import FieldValue, Plan
from ..dispatch.registry import Operands

Request = TypeVar("Request")


def validate_forward(
    validate: Callable[..., Request], plan: Plan, operands: Operands, *options: object
) -> Request:
    """The request of the call that is differentiated. Its results are no part of `plan`."""
    forward = plan.fork()
    request = validate(forward, operands, *options)
    plan.content_checks, plan.any_length = forward.content_checks, False
    return request


def incoming(operands: Operands, name: str, shape: tuple[int, ...]) -> Operand:
    """The gradient of one of the forward's results."""
    operand = check.required(operands.get(name), name)
    check.expect_like(operand, check.FLOAT_TYPES, shape)
    return operand


def declare_gradients(plan: Plan, operands: Operands, *names: str) -> dict[str, Operand]:
    """A result for each of those arguments that is given, by the result's name."""
    gradients = {}
    for name in names:
        if of := operands.get(name):
            dtype, given = "float32" if of.dtype == "float64" else of.dtype, operands.get(f"grad_{name}")
            check.expect_like(given, [dtype], of.shape)
            gradients[f"grad_{name}"] = plan.result(f"grad_{name}", dtype, of.shape, given)
    return gradients


def of_forward(fields: Mapping[str, FieldValue]) -> dict[str, FieldValue]:
    """The forward's fields, under their names in a backward kernel's arguments."""
    return {f"forward.{name}": value for name, value in fields.items()}


def sum_columns(plan: Plan, terms: Operand | None, sums: Operand) -> None:
    """Totals `[rows, sums.size]` in a fixed tree. Without terms, every total is zero."""
    kernel = plan.instance("column_sums")
    rows, most_rows = terms.shape[0] if terms else 0, kernel.constants["rows"]
    while True:
        blocks = ceil_div(rows, most_rows)
        totals = plan.temporary("partial_sums", "float32", (blocks, sums.size)) if blocks > 1 else sums
        groups = ceil_div(totals.size, kernel.threads)
        plan.launch(kernel, groups, "ColumnSumsParams", terms=terms, sums=totals, rows=rows)
        if totals is sums:
            return
        terms, rows = totals, blocks
