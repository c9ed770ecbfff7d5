"""Validates an attention call and states it in the kernels' terms."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ..dispatch import validation as check
from ..dispatch.operand import Operand
from ..dispatch.plan import Plan
from ..dispatch.registry import Operands, Parameter
from ..dispatch.validation import ELEMENT_TYPES, FLOAT_TYPES, INTEGER_TYPES

UNBOUNDED = 2**30
"""A window side that reaches past any key."""

PARAMETERS = (
    Parameter("q"),
    Parameter("k", growing_axis=-3),
    Parameter("v", growing_axis=-3),
    Parameter("mask", growing_axis=-1),
    Parameter("sinks", small="real"),
    Parameter("alibi_slopes", small="real"),
    Parameter("kv_lens", small="integer"),
    Parameter("out"),
)


@dataclass(frozen=True)
class AttentionRequest:
    q: Operand
    k: Operand
    scale: float
    v: Operand | None = None
    """None, like `out`, when only the LSE is wanted."""
    out: Operand | None = None
    lse: Operand | None = None
    mask: Operand | None = None
    sinks: Operand | None = None
    alibi_slopes: Operand | None = None
    kv_lens: Operand | None = None
    softcap: float = 0.0
    window_left: int = UNBOUNDED
    window_right: int = UNBOUNDED

    @property
    def batch(self) -> int:
        return self.q.shape[0]

    @property
    def q_len(self) -> int:
        return self.q.shape[1]

    @property
    def q_heads(self) -> int:
        return self.q.shape[2]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[2]

    @property
    def head_ratio(self) -> int:
        return self.q_heads // max(self.kv_heads, 1)

    @property
    def d(self) -> int:
        return self.q.shape[3]

    @property
    def dv(self) -> int:
        return self.v.shape[3] if self.v else 0

    @property
    def key_bound(self) -> int:
        """The most keys that a sequence can see, for any cache length that shares this plan."""
        capacity = 1 << max(self.k.shape[1] - 1, 0).bit_length()
        return min(capacity, self.window_left + self.q_len)


def validate_scores(q: Operand, k: Operand, mask: Operand | None, scale: object) -> float:
    """Checks what the scores are made of, and returns the scale."""
    check.expect(q, ELEMENT_TYPES, batch=None, q_len=None, q_heads=None, d=None)
    batch, q_len, q_heads, d = q.shape
    check.expect(k, ELEMENT_TYPES, batch=batch, kv_len=None, kv_heads=None, d=d)
    _, kv_len, kv_heads, _ = k.shape
    if d == 0:
        raise ValueError(f"q has shape {q.shape}; a head size of at least 1 is wanted")
    if q_heads % kv_heads if kv_heads else q_heads:
        raise ValueError(
            f"q has {q_heads} heads and k has {kv_heads}; a whole number of query heads for each KV head is "
            "wanted (the layout is [batch, tokens, heads, d])"
        )
    if mask:
        check.expect_dtype(mask, ("bool", *FLOAT_TYPES))
        check.expect_broadcast(mask, batch=batch, q_heads=q_heads, q_len=q_len, kv_len=kv_len)
    return float(d**-0.5) if scale is None else check.real("scale", scale)


def window_sides(window_size: object, causal: bool) -> tuple[int, int]:
    if not (
        isinstance(window_size, tuple | list)
        and len(window_size) == 2
        and all(map(check.is_integer, window_size))
    ):
        raise TypeError(f"window_size is {window_size!r}; two integers, (left, right), are wanted")
    if min(window_size) < -1:
        raise ValueError(f"window_size is {window_size!r}; each side must be -1 (unbounded) or at least 0")
    left, right = (UNBOUNDED if side == -1 else min(int(side), UNBOUNDED) for side in window_size)
    return left, 0 if causal else right


def validate_attention(
    plan: Plan,
    operands: Operands,
    scale: object,
    causal: object,
    window_size: object,
    softcap: object,
    return_lse: object,
) -> AttentionRequest:
    q, k, v = (check.required(operands.get(name), name) for name in "qkv")
    mask, sinks, alibi_slopes, kv_lens, out = (
        operands.get(name) for name in ("mask", "sinks", "alibi_slopes", "kv_lens", "out")
    )
    checked_scale = validate_scores(q, k, mask, scale)
    batch, q_len, q_heads, _ = q.shape
    check.expect(v, ELEMENT_TYPES, batch=batch, kv_len=k.shape[1], kv_heads=k.shape[2], dv=None)
    dv = v.shape[3]
    if dv == 0:
        raise ValueError(f"v has shape {v.shape}; a head size of at least 1 is wanted")
    check.expect(sinks, FLOAT_TYPES, q_heads=q_heads)
    check.expect(alibi_slopes, FLOAT_TYPES, q_heads=q_heads)
    check.expect(kv_lens, INTEGER_TYPES, batch=batch)
    check.expect(out, [q.dtype], batch=batch, q_len=q_len, q_heads=q_heads, dv=dv)
    window_left, window_right = window_sides(window_size, check.flag("causal", causal))

    if kv_lens:
        plan.check_contents(_check_kv_lens, kv_lens)
    out = plan.result("out", q.dtype, (batch, q_len, q_heads, dv), out)
    lse = plan.result("lse", "float32", q.shape[:3]) if check.flag("return_lse", return_lse) else None
    return AttentionRequest(
        q=q,
        k=k,
        v=v,
        out=out,
        lse=lse,
        mask=mask,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        kv_lens=kv_lens,
        scale=checked_scale,
        softcap=check.real("softcap", softcap, at_least=0),
        window_left=window_left,
        window_right=window_right,
    )


def _check_kv_lens(shapes: Mapping[str, tuple[int, ...]], kv_lens: NDArray[Any]) -> None:
    capacity = shapes["k"][1]
    check.expect_within(
        "kv_lens", kv_lens, (kv_lens < 0) | (kv_lens > capacity), f"0 to {capacity} (k's length)"
    )
