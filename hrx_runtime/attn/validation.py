"""Checks the arguments of an attention call and makes its request."""

from dataclasses import replace

from ..dispatch import validation as check
from ..dispatch.cache_formats import BLOCK_CHANNELS, CACHE_TYPES, cache_format
from ..dispatch.errors import UnsupportedError
from ..dispatch.plan import Plan
from ..dispatch.registry import MAX_EXTENT, Operands, Parameter
from ..dispatch.validation import ELEMENT_TYPES, FLOAT_TYPES, INTEGER_TYPES
from .contents import check_layout_contents
from .request import UNBOUNDED, AttentionRequest

Q8_1_BLOCK_BYTES = 36

PARAMETERS = (
    Parameter("q"),
    Parameter("k", growing_axis=-3),
    Parameter("v", growing_axis=-3, may_view="k"),
    Parameter("mask", growing_axis=-1),
    Parameter("sinks", small="real"),
    Parameter("alibi_slopes", small="real"),
    Parameter("gate"),
    Parameter("kv_lens", small="integer"),
    Parameter("block_table", small="integer"),
    Parameter("cu_seqlens_q", small="integer"),
    Parameter("cu_seqlens_k", small="integer"),
    Parameter("indices", small="integer"),
    Parameter("out"),
    Parameter("out_q8"),
)
PACKED_TOKEN_AXES = dict.fromkeys(("q", "gate", "indices", "out", "out_q8", "lse"), 0)


def _cache_axes(operands: Operands, sequences: int) -> dict[str, int | None]:
    """The axes of k and v before their heads."""
    if operands.get("block_table"):
        return {"pages": None, "page_size": None}
    return {"kv_tokens": None} if operands.get("cu_seqlens_k") else {"batch": sequences, "kv_len": None}


def _validate_sequences(operands: Operands) -> int:
    """Checks q and what divides the call into sequences, and returns how many there are."""
    q = check.required(operands.get("q"), "q")
    kv_lens, block_table, cu_seqlens_q, cu_seqlens_k = map(
        operands.get, ("kv_lens", "block_table", "cu_seqlens_q", "cu_seqlens_k")
    )
    if cu_seqlens_q:
        check.expect(q, ELEMENT_TYPES, tokens=None, q_heads=None, d=None)
        check.expect(cu_seqlens_q, INTEGER_TYPES, **{"batch + 1": None})
        if cu_seqlens_q.size == 0:
            raise ValueError("cu_seqlens_q is empty; [batch + 1] offsets, the first one 0, are wanted")
    else:
        check.expect(q, ELEMENT_TYPES, batch=None, q_len=None, q_heads=None, d=None)
    sequences = cu_seqlens_q.size - 1 if cu_seqlens_q else q.shape[0]
    check.expect(cu_seqlens_k, INTEGER_TYPES, **{"batch + 1": sequences + 1})
    check.expect(kv_lens, INTEGER_TYPES, batch=sequences)
    check.expect(block_table, INTEGER_TYPES, batch=sequences, max_pages=None)
    if block_table and cu_seqlens_k:
        raise ValueError("block_table and cu_seqlens_k were both given; k is either paged or packed")
    if block_table and not kv_lens:
        raise ValueError("block_table was given and kv_lens is None; a paged cache needs its lengths")
    return sequences


def validate_scores(plan: Plan, operands: Operands, scale: object) -> AttentionRequest:
    """Checks what the scores are made of: q, k, where their sequences lie, and the mask."""
    sequences = _validate_sequences(operands)
    q, k = (check.required(operands.get(name), name) for name in "qk")
    q_heads, d = q.shape[-2:]
    row = {"row_bytes": None} if k.dtype == "uint8" else {"d": d}
    check.expect(k, CACHE_TYPES, **_cache_axes(operands, sequences), kv_heads=None, **row)
    kv_heads = k.shape[-2]
    if d == 0:
        raise ValueError(f"q has shape {q.shape}; a head size of at least 1 is wanted")
    if q_heads % kv_heads if kv_heads else q_heads:
        raise ValueError(
            f"q has {q_heads} heads and k has {kv_heads}; a whole number of query heads for each KV head is "
            "wanted (the layout is [batch, tokens, heads, d])"
        )
    request = AttentionRequest(
        q=q,
        k=k,
        k_format=cache_format(k, d)[0],
        sequences=sequences,
        scale=float(d**-0.5) if scale is None else check.real("scale", scale),
        mask=operands.get("mask"),
        kv_lens=operands.get("kv_lens"),
        block_table=operands.get("block_table"),
        cu_seqlens_q=operands.get("cu_seqlens_q"),
        cu_seqlens_k=operands.get("cu_seqlens_k"),
    )
    if request.block_table:
        plan.any_length = False  # the axis that grows in a dense cache is the page size here
        if request.capacity > MAX_EXTENT:
            raise UnsupportedError(
                f"block_table spans {request.capacity} keys; a sequence is limited to {MAX_EXTENT}"
            )
    if mask := request.mask:
        # Where the lengths are on the device, the mask need only cover the longest sequence.
        *_, mask_queries, mask_keys = (1, 1, *mask.shape)
        check.expect_dtype(mask, ("bool", *FLOAT_TYPES))
        check.expect_broadcast(
            mask,
            batch=sequences,
            q_heads=q_heads,
            q_len=mask_queries if request.packed else request.q_len,
            kv_len=mask_keys if request.block_table or request.cu_seqlens_k else k.shape[1],
        )
    check_layout_contents(plan, request)
    return request


def _window_sides(window_size: object, causal: bool) -> tuple[int, int]:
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


def _softcap(softcap: object) -> float:
    """The kernels multiply by its reciprocal, which the hardware gives only between normal numbers."""
    cap = check.real("softcap", softcap, at_least=0)
    return cap and min(max(cap, check.FLOAT32_SMALLEST_NORMAL), 1 / check.FLOAT32_SMALLEST_NORMAL)


def _visible_bound(max_visible: object, operands: Operands) -> int | None:
    if max_visible is None:
        return None
    check.integer("max_visible", max_visible)
    bound = int(check.real("max_visible", max_visible, at_least=0))
    if not operands.get("mask"):
        raise ValueError(f"max_visible is {bound} and mask is None; it bounds the keys that a mask shows")
    return None if operands.get("indices") else bound  # work already follows the indices


def validate_attention(
    plan: Plan,
    operands: Operands,
    scale: object,
    causal: object,
    window_size: object,
    softcap: object,
    max_visible: object,
    k_scale: object,
    v_scale: object,
    return_lse: object,
) -> AttentionRequest:
    scores = validate_scores(plan, operands, scale)
    q, k, v = scores.q, scores.k, check.required(operands.get("v"), "v")
    sinks, alibi_slopes, gate, indices, out, out_q8 = map(
        operands.get, ("sinks", "alibi_slopes", "gate", "indices", "out", "out_q8")
    )
    key_axes = dict(zip(_cache_axes(operands, scores.sequences), k.shape, strict=False))
    check.expect(v, CACHE_TYPES, **key_axes, kv_heads=scores.kv_heads, dv=None)
    v_format, dv = cache_format(v, None, preferred=scores.k_format)
    if dv == 0:
        raise ValueError(f"v has shape {v.shape}; a head size of at least 1 is wanted")
    rows = scores.row_axes
    check.expect(sinks, FLOAT_TYPES, q_heads=scores.q_heads)
    if alibi_slopes and alibi_slopes.rank > 1:
        slope_rows = 1 if alibi_slopes.shape[0] == 1 else scores.sequences
        check.expect(alibi_slopes, FLOAT_TYPES, batch=slope_rows, q_heads=scores.q_heads)
    else:
        check.expect(alibi_slopes, FLOAT_TYPES, q_heads=scores.q_heads)
    check.expect(
        indices, INTEGER_TYPES, **{name: rows[name] for name in rows if name != "q_heads"}, n_sel=None
    )
    check.expect(gate, FLOAT_TYPES, **rows, dv=dv)
    check.expect(out, [q.dtype], **rows, dv=dv)
    if out_q8:
        if dv % BLOCK_CHANNELS:
            raise ValueError(
                f"out_q8 was given and dv is {dv}; q8_1 blocks need a multiple of {BLOCK_CHANNELS}"
            )
        check.expect(out_q8, ["uint8"], **rows, row_bytes=dv // BLOCK_CHANNELS * Q8_1_BLOCK_BYTES)
        plan.declare_written(out_q8)
    window_left, window_right = _window_sides(window_size, check.flag("causal", causal))
    if max_visible is not None:
        plan.any_total = False  # a list of keys for each spare token would be too much workspace

    return replace(
        scores,
        v=v,
        v_format=v_format,
        out=plan.result("out", q.dtype, (*q.shape[:-1], dv), out),
        lse=plan.result("lse", "float32", q.shape[:-1]) if check.flag("return_lse", return_lse) else None,
        out_q8=out_q8,
        gate=gate,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        indices=indices,
        max_visible=_visible_bound(max_visible, operands),
        scale=check.real("scale * k_scale", scores.scale * check.real("k_scale", k_scale)),
        v_scale=check.real("v_scale", v_scale),
        softcap=_softcap(softcap),
        window_left=window_left,
        window_right=window_right,
    )
