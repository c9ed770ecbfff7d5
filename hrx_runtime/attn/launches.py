"""The grids and workspaces of the attention kernels.

Lengths may be known only on the device, so everything here is an upper bound. How a sequence is really
split is decided there, by hip/attention/work.h.
"""

from .. import _native
from .._native import PREFILL_ROWS
from ..dispatch.cache_formats import CacheFormat
from ..dispatch.errors import UnsupportedError
from ..dispatch.operand import Operand, ceil_div
from ..dispatch.plan import RUN_ELEMENTS, FieldValue, Plan
from ..dispatch.registry import MAX_EXTENT
from ..dispatch.strides import BYTE_PAIRS, VECTORS, Access
from ..dispatch.targets import Instance
from .kernels import SOLO_KEYS, WIDE_SPLIT_KEYS, is_plain_out, is_wide, log2_up
from .request import AttentionRequest

SHORT_SPLITS = 8
"""See split_limit in hip/attention/params.h. An instance may set its own."""
SPLIT_KEYS = 128
SECTIONED_SPLIT_KEYS = 4096
"""For a kernel that spreads a split over a cluster by itself."""
FILLING_HEADS = 8
"""The clusters of this many KV heads take all of the memory's bandwidth, unsplit."""
L2_SHARE = 2 / 3
"""For the keys that prefill works on at a time. Queries and results pass through the rest."""
PACKED_MERGE_TOKENS = 4
WAVE_SIZE = 32
TENSOR_MAP_BYTES = 128


def divisor_fields(name: str, value: int) -> dict[str, FieldValue]:
    """A Divisor of hip/attention/params.h. Its inverse travels as the signed number with the same bits."""
    shift = log2_up(value)
    inverse = ceil_div(1 << 31 + shift, value)
    return {f"{name}.inverse": inverse - (1 << 32), f"{name}.shift": shift}


class AttentionLaunches:
    """Prepares a request's arrays once; `attend` then adds a kernel over them."""

    def __init__(self, request: AttentionRequest, plan: Plan, access: Access) -> None:
        self.request, self.plan = request, plan
        rows = request.q_len * request.head_ratio
        if rows > MAX_EXTENT:
            raise UnsupportedError(
                f"takes up to {MAX_EXTENT} (token, head) rows for each KV head, not {rows}"
            )
        self.fields = self._prepare(access) if request.q.size else {}

    def attend(self, kernel: Instance, min_q_len: int, max_q_len: int) -> None:
        """Launches `kernel` for the sequences with that many queries, and the merge if it may split them."""
        request, tile_rows = self.request, kernel.constants["rows"]
        if not self.fields:
            return
        split_bits = log2_up(self._split_keys(kernel))
        split_groups = kernel.constants.get("sections", 1)
        short_splits = kernel.constants.get("short_splits", SHORT_SPLITS)
        joins_splits = kernel.constants.get("joins_splits", False)  # by itself, with no workspace or merge

        def tiles(q_len: int) -> int:
            return _native.attention_row_tiles(q_len, request.head_ratio, tile_rows, request.listed)

        longest = min(max_q_len, request.q_len)
        splits: dict[int, int] = {}  # by each query count that may be split
        for q_len in range(min_q_len, longest + 1) if request.packed else [longest]:
            count = _native.attention_split_limit(
                request.slot_bound, split_bits, short_splits, tiles(q_len) * request.kv_heads * split_groups
            )
            if count == 1 or joins_splits or (q_len >= PREFILL_ROWS and not request.listed):
                break
            splits[q_len] = count

        follow_tokens = request.packed and (longest >= PREFILL_ROWS or request.listed)
        unsplit_groups = 1 if follow_tokens else tiles(longest)
        sequence_groups = max([unsplit_groups, *(tiles(q_len) * count for q_len, count in splits.items())])
        groups = (request.sequences + request.packed) * sequence_groups + follow_tokens * tiles(request.q_len)
        heads_together = self._heads_together(longest)
        fields = self.fields | {
            "tile_rows": tile_rows,
            "min_q_len": min_q_len,
            "max_q_len": max_q_len,
            "sequence_groups": sequence_groups,
            "groups_follow_tokens": follow_tokens,
            "heads_together": heads_together,
            "split_bits": split_bits if splits or joins_splits else 0,
            "split_groups": split_groups,
            "short_splits": short_splits,
            "whole_heads": sequence_groups == 1 and not request.packed,
            **divisor_fields("by_heads_together", heads_together),
            **divisor_fields("by_sequence_groups", sequence_groups),
        }
        if splits:
            fields |= self._split_fields(splits)
        self._launch(kernel, groups * request.kv_heads, fields)
        if splits:
            self._merge(kernel, min(longest, PACKED_MERGE_TOKENS) if request.packed else longest, fields)

    def _merge(self, kernel: Instance, tokens: int, fields: dict[str, FieldValue]) -> None:
        request = self.request
        merge = self.plan.instance(
            "attention_merge_wide_splits" if is_wide(kernel) else "attention_merge_splits"
        )
        row_waves = max(ceil_div(request.dv, merge.constants["channels"]), 1)
        waves = request.sequences * tokens * request.q_heads * row_waves
        self.plan.launch(
            merge,
            ceil_div(waves * WAVE_SIZE, merge.threads),
            "AttentionParams",
            **fields,
            merge_tokens=tokens,
            merge_row_waves=row_waves,
            **divisor_fields("by_merge_tokens", tokens),
            **divisor_fields("by_merge_row_waves", row_waves),
            **divisor_fields("by_q_heads", request.q_heads),
        )

    def _launch(self, kernel: Instance, items: int, fields: dict[str, FieldValue]) -> None:
        groups = items * kernel.constants.get("cluster", 1)
        if kernel.constants.get("persistent"):
            if items > MAX_EXTENT:
                raise UnsupportedError(
                    f"takes up to {MAX_EXTENT} tiles of rows, not {items}; split the batch"
                )
            groups = min(items, self.plan.target.compute_units)
            maps = self.plan.temporary("tensor_maps", "uint8", ((2 * groups + 1) * TENSOR_MAP_BYTES,))
            fields = fields | {"tensor_maps": maps}
        self.plan.launch(kernel, groups, "AttentionParams", work_items=items, **fields)

    def _split_keys(self, kernel: Instance) -> int:
        if "sections" in kernel.constants:
            if self.request.kv_heads < FILLING_HEADS:
                return SECTIONED_SPLIT_KEYS
            return SOLO_KEYS if kernel.constants["quantized"] else MAX_EXTENT
        return WIDE_SPLIT_KEYS if is_wide(kernel) else SPLIT_KEYS

    def _heads_together(self, q_len: int) -> int:
        """A divisor of the number of (sequence, KV head) pairs."""
        request = self.request
        if q_len < PREFILL_ROWS or request.listed or request.packed:
            return request.kv_heads  # they lie side by side in memory
        head_bytes = request.slot_bound * (request.d + request.dv) * request.k.element_bytes
        heads = request.sequences * request.kv_heads
        most = min(max(int(L2_SHARE * self.plan.target.l2_bytes) // head_bytes, 1), heads)
        return next(count for count in range(most, 0, -1) if heads % count == 0)

    def _split_fields(self, splits: dict[int, int]) -> dict[str, FieldValue]:
        """Slots go by sequence or, where that takes less room, by packed token."""
        request = self.request
        owners, slots = request.sequences, max(q_len * count for q_len, count in splits.items())
        token_slots = max(splits.values())
        by_token = request.packed and request.q_len * token_slots < owners * slots
        shape = (
            (1, request.q_heads, request.q_len * token_slots)
            if by_token
            else (owners, request.q_heads, slots)
        )
        channels = ceil_div(request.dv, RUN_ELEMENTS) * RUN_ELEMENTS
        return {
            "split_means": self.plan.temporary("split_means", "float32", (*shape, channels)),
            "split_states": self.plan.temporary("split_states", "float32", (*shape, 2)),
            "token_slots": token_slots if by_token else 0,
        }

    def _prepare(self, access: Access) -> dict[str, FieldValue]:
        request, plan = self.request, self.plan

        def cache(operand: Operand | None, cache_format: CacheFormat) -> Operand | None:
            in_pairs = access == VECTORS and cache_format != CacheFormat.PLAIN
            return plan.read_optional(operand, BYTE_PAIRS if in_pairs else access)

        indices = plan.read_optional(request.indices)
        out = request.out and plan.write(request.out)
        fields: dict[str, FieldValue] = {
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
        }
        for name in (
            "gate",
            "mask",
            "sinks",
            "alibi_slopes",
            "kv_lens",
            "block_table",
            "cu_seqlens_q",
            "cu_seqlens_k",
        ):
            fields[name] = plan.read_optional(getattr(request, name))
        for name in (
            "scale",
            "v_scale",
            "softcap",
            "k_format",
            "v_format",
            "window_left",
            "window_right",
            "sequences",
            "head_ratio",
        ):
            fields[name] = getattr(request, name)

        if request.max_visible is not None:
            lists = (*request.q.shape[:-2], request.kv_heads)
            fields["indices"] = plan.temporary("indices", "int32", (*lists, request.slot_bound))
            fields["index_counts"] = counts = plan.temporary("index_counts", "int32", lists)
            plan.launch(plan.instance("attention_list_visible"), counts.size, "AttentionParams", **fields)
        return fields
