"""The token axes of new rows, which come batched or packed, and the integers that go with them."""

from ..dispatch import validation as check
from ..dispatch.operand import Operand
from ..dispatch.plan import Plan


def token_axes(rows: Operand) -> dict[str, int]:
    """The axes before heads and channels."""
    check.expect_dtype(rows, check.ELEMENT_TYPES)
    if rows.rank not in (3, 4) or rows.shape[-1] == 0:
        raise ValueError(
            f"{rows.name} has shape {rows.shape}; [batch, tokens, heads, d] or [tokens, heads, d], "
            "with d at least 1, is wanted"
        )
    return dict(zip(("batch", "tokens")[4 - rows.rank :], rows.shape, strict=False))


def expect_reachable(integers: Operand, plan: Plan) -> None:
    """Only a vector can travel from the host inside a launch."""
    if integers.device != plan.device and integers.rank > 1:
        raise ValueError(
            f"{integers.name} has shape {integers.shape} and is on {integers.device}; "
            f"a flat list, or an array on {plan.device}, is wanted"
        )
