"""Work that a long prefill does once, and not for each tile of rows. No bit of the result depends on it."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from ..dispatch.cache_formats import CacheFormat
from ..dispatch.operand import VECTOR_BYTES, Operand, ceil_div
from ..dispatch.targets import Instance
from .arguments import Call, Fields, divisor_fields
from .division import WORKSPACE_BYTES, split_rule
from .kernels import dense_twin

SUMMARY_BYTES = 32 << 20
SUMMARY_WORD_KEYS = 32


class Piece(NamedTuple):
    """One launch over some of the (sequence, KV head) pairs."""

    kernel: Instance
    heads: int
    fields: Fields


def pieces(call: Call, kernel: Instance, sequence_groups: int, fields: Fields) -> Iterator[Piece]:
    """Each is to be launched before the next is asked for, as they share their memory."""
    request, twin = call.request, dense_twin(kernel, call.plan)
    piece_heads = _heads_to_repack(call, kernel, sequence_groups) if twin else 0
    if kernel.constants.get("reads_summaries") and request.mask and (piece_heads or not request.block_table):
        fields = fields | _summarise(call, request.mask, kernel.constants["rows"], fields)
    if twin and piece_heads:
        yield from _repack(call, twin, piece_heads, fields)
    else:
        yield Piece(kernel, request.sequences * request.kv_heads, fields)


def _summarise(call: Call, mask: Operand, tile_rows: int, fields: Fields) -> Fields:
    """Only where several heads or sequences share the mask: each would otherwise scan it for itself."""
    request, plan = call.request, call.plan

    def varies(axis: int) -> bool:
        return mask.rank >= -axis and mask.shape[axis] > 1 and mask.stride_bytes[axis] != 0

    sequences = request.sequences if varies(-4) or request.kv_lens or request.cu_seqlens_k else 1
    heads = request.kv_heads if varies(-3) else 1
    tiles = ceil_div(request.q_len * request.head_ratio, tile_rows)
    words = request.key_bound // SUMMARY_WORD_KEYS + 2  # a tile's keys may start within a word
    shared = sequences * heads < request.sequences * request.kv_heads
    if not shared or sequences * heads * tiles * words * 8 > SUMMARY_BYTES:
        return {}
    summary: Fields = {
        "mask_summary": plan.temporary("mask_summary", "int64", (sequences, heads, tiles, words))
    }
    kernel = plan.instance("attention_summarise_mask")
    groups = sequences * heads * tiles * ceil_div(words * SUMMARY_WORD_KEYS, kernel.threads)
    plan.launch(kernel, groups, "AttentionParams", **fields, **summary)
    return summary


def _heads_to_repack(call: Call, kernel: Instance, sequence_groups: int) -> int:
    """In each piece: whole sequences' or part of one's. 0 if the cache is better read where it is."""
    request, plan = call.request, call.plan
    quantized = kernel.constants["quantized"]
    readers = request.head_ratio * min(request.q_len, request.window_left + request.window_right + 1)
    if not request.v or not (quantized or request.block_table):
        return 0
    repaying = plan.instance(f"attention_repack_{kernel.element}").constants
    if readers < repaying["quantized_readers" if quantized else "paged_readers"]:
        return 0
    lengths_bytes = 4 * request.sequences + VECTOR_BYTES
    other_bytes = plan.workspace_in_use_bytes + lengths_bytes + (SUMMARY_BYTES if request.mask else 0)
    head_bytes = 2 * request.key_bound * (kernel.constants["head_dim"] + kernel.constants["value_dim"])
    most = (WORKSPACE_BYTES - other_bytes) // head_bytes
    if most <= 0:
        return 0
    unit, units = (request.kv_heads, request.sequences) if most >= request.kv_heads else (1, request.kv_heads)
    heads = ceil_div(units, ceil_div(units, most // unit)) * unit
    alone = heads == request.sequences * request.kv_heads
    return heads if alone or heads * sequence_groups >= split_rule(kernel, plan.target).least_groups else 0


def _repack(call: Call, kernel: Instance, piece_heads: int, fields: Fields) -> Iterator[Piece]:
    request, plan = call.request, call.plan
    repack = plan.instance(f"attention_repack_{kernel.element}")
    sequences, heads = ceil_div(piece_heads, request.kv_heads), min(piece_heads, request.kv_heads)

    def rows(name: str, channels: int) -> Operand:
        head_major = plan.temporary(
            name, str(kernel.element), (sequences, heads, request.key_bound, channels)
        )
        return head_major.permuted(0, 2, 1, 3)

    dense: Fields = {
        "k": rows("repacked_k", kernel.constants["head_dim"]),
        "v": rows("repacked_v", kernel.constants["value_dim"]),
        "kv_lens": plan.temporary("repacked_lens", "int32", (request.sequences,)),
    }
    plain: Fields = {"k_format": CacheFormat.PLAIN, "v_format": CacheFormat.PLAIN}
    plain |= {"block_table": None, "cu_seqlens_k": None}
    key_tiles = ceil_div(request.key_bound, repack.constants["keys"])
    for batch, kv_head in product(range(0, request.sequences, sequences), range(0, request.kv_heads, heads)):
        own_heads = min(heads, request.kv_heads - kv_head)
        count = min(sequences, request.sequences - batch) * own_heads
        start = fields | {"first_batch": batch, "first_kv_head": kv_head}
        source = start | {
            "sequence_groups": key_tiles,
            "heads_together": own_heads,
            **divisor_fields("by_heads_together", own_heads),
            **divisor_fields("by_sequence_groups", key_tiles),
        }
        plan.launch(
            repack,
            count * key_tiles,
            "RepackParams",
            **{f"from.{name}": value for name, value in source.items()},
            **dense,
        )
        yield Piece(kernel, count, start | dense | plain)
