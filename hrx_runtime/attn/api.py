"""The public attention functions. docs/attention.md has the full reference."""

from collections.abc import Sequence
from typing import Any

from ..dispatch.frameworks import Array
from ..dispatch.registry import Operation, explainable
from .epilogue import QUANTIZE_Q8, SIGMOID_GATE
from .matchers import MATCHERS
from .merge import merge_operation
from .rescale import SINK_RESCALE
from .validation import PACKED_TOKEN_AXES, PARAMETERS, validate_attention

ATTENTION = Operation(
    "attention",
    PARAMETERS,
    validate_attention,
    MATCHERS,
    token_axes=PACKED_TOKEN_AXES,
    packed_by="cu_seqlens_q",
)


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
    gate: Array | None = None,
    kv_lens: Array | None = None,
    block_table: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    indices: Array | None = None,
    max_visible: int | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    out: Array | None = None,
    out_q8: Array | None = None,
    return_lse: bool = False,
) -> Any:
    """Softmax attention. Runs where the arrays are, on the current stream, without synchronising.

    Args:
        q: `[batch, q_len, q_heads, d]`, float16, bfloat16 or float32.
        k: `[batch, kv_len, kv_heads, d]`; `q_heads` is a multiple of `kv_heads`. Also float8_e4m3fn, or
            uint8 rows of ggml q8_0 or q4_0 blocks.
        v: `[batch, kv_len, kv_heads, dv]`, in any of those formats. May be a view of `k`.
        scale: Multiplies the dot products; `d ** -0.5` by default.
        causal: Query `i` sits at key position `p = i + kv_len - q_len` and sees keys up to `p`.
        window_size: `(left, right)` sees keys `p - left` to `p + right`; -1 is unbounded.
        mask: Broadcasts to `[batch, q_heads, q_len, kv_len]`. Boolean (True is visible) or additive.
        sinks: `[q_heads]`, one more logit in each denominator.
        softcap: If positive, a scaled score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: `[q_heads]` or `[batch, q_heads]`; subtracts `slope * abs(p - key)`.
        gate: Shaped like the result, which is multiplied by `sigmoid(gate)`.
        kv_lens: `[batch]`, read on the device; keys from there on are hidden.
        block_table: `[batch, max_pages]`, with `kv_lens`; `k` and `v` are `[pages, page_size, kv_heads, d]`.
        cu_seqlens_q: `[batch + 1]` offsets; `q` and all that is shaped like it are `[tokens, heads, ...]`.
        cu_seqlens_k: Likewise for `k` and `v`.
        indices: `[batch, q_len, n_sel]`, the only keys that each query sees; slots out of range are dead.
        max_visible: With `mask`, a bound on the visible keys of a row, so that work follows it.
        k_scale: Multiplies the stored K.
        v_scale: Multiplies the stored V.
        out: Receives the result.
        out_q8: uint8 `[batch, q_len, q_heads, dv / 32 * 36]`; also receives it, as ggml q8_1 blocks.
        return_lse: Also return the float32 log-sum-exp, `[batch, q_len, q_heads]`, sink included.

    Returns:
        `[batch, q_len, q_heads, dv]` of the kind and type of `q`; zero for a row that sees no key.
    """
    return ATTENTION.call(
        (
            q,
            k,
            v,
            mask,
            sinks,
            alibi_slopes,
            gate,
            kv_lens,
            block_table,
            cu_seqlens_q,
            cu_seqlens_k,
            indices,
            out,
            out_q8,
        ),
        (scale, causal, window_size, softcap, max_visible, k_scale, v_scale, return_lse),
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
        operation, arrays = merge_operation(len(outs)), (*outs, *lses, sinks)
    else:
        operation, arrays = merge_operation(None), (outs, lses, sinks)
    results: tuple[Array, Array] = operation.call(arrays, ())
    return results


@explainable
def sigmoid_gate(x: Array, gate: Array, *, out: Array | None = None) -> Array:
    """`x * sigmoid(gate)`: attention's `gate` as a step of its own. `out` may be `x`."""
    return SIGMOID_GATE.call((x, gate, out), ())


@explainable
def quantize_q8(x: Array, *, out: Array | None = None) -> Array:
    """ggml q8_1 blocks, 36 bytes for each 32 channels of `x`: attention's `out_q8` as a step of its own."""
    return QUANTIZE_Q8.call((x, out), ())


def _parts(name: str, parts: Sequence[Array] | Array) -> list[Array]:
    try:
        return list(parts)
    except TypeError:
        raise TypeError(
            f"{name} is a {type(parts).__name__}; a list of arrays, or a stack of them, is wanted"
        ) from None
