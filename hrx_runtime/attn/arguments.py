"""An attention call's arrays and options as the kernels take them."""

from dataclasses import dataclass

from ..dispatch.cache_formats import CacheFormat
from ..dispatch.errors import UnsupportedError
from ..dispatch.operand import Operand, ceil_div
from ..dispatch.plan import FieldValue, Plan
from ..dispatch.registry import MAX_EXTENT
from ..dispatch.strides import BYTE_PAIRS, VECTORS, Access, stride_fault
from .request import AttentionRequest

Fields = dict[str, FieldValue]
"""Of AttentionParams."""

ARRAYS = ("gate", "mask", "sinks", "alibi_slopes", "kv_lens", "block_table", "cu_seqlens_q", "cu_seqlens_k")
NUMBERS = (
    *("scale", "v_scale", "softcap", "k_format", "v_format", "window_left", "window_right"),
    *("sequences", "kv_heads", "head_ratio"),
)


@dataclass(frozen=True)
class Call:
    """A request whose arrays are ready for any number of kernels."""

    request: AttentionRequest
    plan: Plan
    fields: Fields


def divisor_fields(name: str, value: int) -> Fields:
    """A Divisor of hip/attention/division.h. Its inverse travels as the signed number with the same bits."""
    shift = (value - 1).bit_length()
    inverse = ceil_div(1 << 31 + shift, value)
    return {f"{name}.inverse": inverse - (1 << 32), f"{name}.shift": shift}


def is_plain_out(out: Operand | None, request: AttentionRequest) -> bool:
    """Whether a kernel may store its results in `out` as they are, and is then done."""
    if out is None or request.gate or request.out_q8:
        return False
    return out.dtype == request.q.dtype != "float32" and not stride_fault(out, VECTORS)


def prepare(request: AttentionRequest, plan: Plan, access: Access) -> Call | None:
    """None if there is nothing to compute."""
    rows = request.q_len * request.head_ratio
    if rows > MAX_EXTENT:
        raise UnsupportedError(f"takes up to {MAX_EXTENT} (token, head) rows for each KV head, not {rows}")
    if not request.q.size:
        return None

    def cache(operand: Operand | None, cache_format: CacheFormat) -> Operand | None:
        in_pairs = access == VECTORS and cache_format != CacheFormat.PLAIN
        return plan.read_optional(operand, BYTE_PAIRS if in_pairs else access)

    indices = plan.read_optional(request.indices)
    out = request.out and plan.write(request.out)
    fields: Fields = {
        "q": plan.read(request.q, access),
        "k": cache(request.k, request.k_format),
        "v": cache(request.v, request.v_format),
        "out": out,
        "plain_out": is_plain_out(out, request),
        "out_q8": request.out_q8 and plan.write(request.out_q8),
        "lse": request.lse,
        **divisor_fields("by_head_ratio", request.head_ratio),
        **divisor_fields("by_kv_heads", request.kv_heads),
        "indices": indices and indices.with_new_axis(indices.rank - 1),
        **{name: plan.read_optional(getattr(request, name)) for name in ARRAYS},
        **{name: getattr(request, name) for name in NUMBERS},
    }
    if request.block_table:
        fields |= divisor_fields("by_page_size", max(request.k.shape[1], 1))
    if not out:
        fields |= {"v": fields["k"], "v_format": request.k_format}  # the loop has no way round its loads
    if request.max_visible is not None:
        lists = (*request.q.shape[:-2], request.kv_heads)
        fields["indices"] = plan.temporary("indices", "int32", (*lists, request.slot_bound))
        fields["index_counts"] = counts = plan.temporary("index_counts", "int32", lists)
        plan.launch(plan.instance("attention_list_visible"), counts.size, "AttentionParams", **fields)
    return Call(request, plan, fields)
