"""The public attention functions. docs/attention.md has the full reference."""

from collections.abc import Sequence
from typing import Any

from ..dispatch.frameworks import Array
from ..dispatch.registry import Operation, explainable
from .matchers import MATCHERS
from .merge import merge_operation
from .request import PARAMETERS, validate_attention
from .rescale import SINK_RESCALE

ATTENTION = Operation("attention", PARAMETERS, validate_attention, MATCHERS)


@explainable
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    mask: Array | None = None,
    sinks: Array | None = None,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    kv_lens: Array | None = None,
    out: Array | None = None,
    return_lse: bool = False,
) -> Any:
    """Softmax attention. Runs where the arrays are, on the current stream, without synchronising.

    Args:
        q: `[batch, q_len, q_heads, d]`, float16, bfloat16 or float32.
        k: `[batch, kv_len, kv_heads, d]`; `q_heads` is a multiple of `kv_heads`.
        v: `[batch, kv_len, kv_heads, dv]`.
        scale: Multiplies the dot products; `d ** -0.5` by default.
        causal: Query `i` sits at key position `p = i + kv_len - q_len` and sees keys up to `p`.
        window_size: `(left, right)` sees keys `p - left` to `p + right`; -1 is unbounded.
        mask: Broadcasts to `[batch, q_heads, q_len, kv_len]`. Boolean (True is visible) or additive.
        sinks: `[q_heads]`, one more logit in each denominator.
        softcap: If positive, a scaled score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: `[q_heads]`; subtracts `slope * abs(p - key)`.
        kv_lens: `[batch]`, read on the device; keys from there on are hidden.
        out: Receives the result.
        return_lse: Also return the float32 log-sum-exp, `[batch, q_len, q_heads]`, sink included.

    Returns:
        `[batch, q_len, q_heads, dv]` of the kind and type of `q`; zero for a row that sees no key.
    """
    return ATTENTION.call(
        (q, k, v, mask, sinks, alibi_slopes, kv_lens, out), (scale, causal, window_size, softcap, return_lse)
    )


@explainable
def sink_rescale(
    out: Array,
    sinks: Array,
    *,
    lse: Array | None = None,
    q: Array | None = None,
    k: Array | None = None,
    mask: Array | None = None,
    scale: float | None = None,
) -> Array:
    """Adds sinks to a sink-free result, in place: `out *= sigmoid(lse - sink)`. Returns `out`.

    Without `lse`, it is recomputed from `q`, `k`, `mask` and `scale`, so this can follow any kernel.
    """
    return SINK_RESCALE.call((out, sinks, lse, q, k, mask), (scale,))


@explainable
def merge_attention(
    outs: Sequence[Array] | Array, lses: Sequence[Array] | Array, *, sinks: Array | None = None
) -> tuple[Array, Array]:
    """Joins sink-free results over disjoint keys into `(out, lse)`, counting `sinks` once.

    `outs` and `lses` are each a list of arrays, or one array with the parts along its first axis.
    """
    if isinstance(outs, list | tuple) or isinstance(lses, list | tuple):
        outs, lses = _parts("outs", outs), _parts("lses", lses)
        if len(outs) != len(lses) or not outs:
            raise ValueError(
                f"outs has {len(outs)} parts, lses {len(lses)}; equal, non-zero counts are wanted"
            )
        out, lse = merge_operation(len(outs)).call((*outs, *lses, sinks), ())
    else:
        out, lse = merge_operation(None).call((outs, lses, sinks), ())
    return out, lse


def _parts(name: str, parts: Sequence[Array] | Array) -> list[Array]:
    try:
        return list(parts)
    except TypeError:
        raise TypeError(
            f"{name} is a {type(parts).__name__}; a list of arrays, or a stack of them, is wanted"
        ) from None
