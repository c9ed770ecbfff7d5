"""The token axes of new rows, which come batched or packed."""

from ..dispatch import validation as check
from ..dispatch.operand import Operand


def token_axes(rows: Operand) -> dict[str, int]:
    """The axes before heads and channels."""
    check.expect_dtype(rows, check.ELEMENT_TYPES)
    if rows.rank not in (3, 4) or rows.shape[-1] == 0:
        raise ValueError(
            f"{rows.name} has shape {rows.shape}; [batch, tokens, heads, d] or [tokens, heads, d], "
            "with d at least 1, is wanted"
        )
    return dict(zip(("batch", "tokens")[4 - rows.rank :], rows.shape, strict=False))
