"""Where FlashAttention's arguments and results differ from `attention`'s."""

from collections.abc import Sequence
from typing import Any

from ...dispatch.frameworks import Array
from ..sdpa import plain

Window = Sequence[int] | Array | None


def score_options(
    softmax_scale: float | None, causal: bool, window_size: Window, softcap: float, alibi_slopes: Array | None
) -> dict[str, Any]:
    """`attention`'s options. In FlashAttention any negative number turns off a window's side or the cap."""
    window = (-1, -1) if window_size is None else plain(window_size)
    if isinstance(window, (tuple, list)):
        window = tuple([_at_least(-1, side) for side in window])
    return {
        "scale": plain(softmax_scale),
        "causal": plain(causal),
        "window_size": window,
        "softcap": _at_least(0.0, softcap),
        "alibi_slopes": alibi_slopes,
    }


def with_lse_by_head(result: Any, has_lse: bool) -> Any:
    """FlashAttention's LSE has heads before tokens."""
    return (result[0], result[1].transpose(-1, -2).contiguous()) if has_lse else result


def _at_least(lowest: float, value: Any) -> Any:
    """What is not a number passes, for `attention` to refuse by name."""
    number = plain(value)
    return lowest if isinstance(number, (int, float)) and number < lowest else number
