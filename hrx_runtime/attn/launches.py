"""The launches that one attention kernel comes to: its grid, its schedule and the merge of its splits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import _native
from ..dispatch.operand import Operand, ceil_div
from ..dispatch.plan import Plan
from ..dispatch.switches import turned_off
from ..dispatch.targets import Instance
from .arguments import Call, Fields, divisor_fields
from .division import PREFILL_ROWS, Division, Share, SplitRule, split_rule
from .kernels import flash_kernel
from .prepasses import Piece, pieces
from .request import AttentionRequest

L2_SHARE = 2 / 3
"""For the keys that prefill works on at a time. Queries and results pass through the rest."""
WAVE_SIZE = 32
MERGE_GROUPS_ON_EACH_UNIT = 16

Launcher = Callable[[Plan, Instance, int, Fields], None]
"""Launches a kernel over so many items, which are tiles of rows or their splits."""


def launch_items(plan: Plan, kernel: Instance, items: int, fields: Fields) -> None:
    out = fields["out"]
    channels = out.shape[-1] if isinstance(out, Operand) and kernel.constants.get("slices_values") else 1
    for first_channel in range(0, channels, kernel.constants.get("value_dim", 1)):
        plan.launch(kernel, items, "AttentionParams", **fields, first_channel=first_channel)


class Part(NamedTuple):
    """One kernel's share of a call."""

    kernel: Instance
    share: Share
    rule: SplitRule | None = None
    launch: Launcher = launch_items


Parts = Callable[[AttentionRequest, Plan, Instance, Share], list[Part]]


def one_part(request: AttentionRequest, plan: Plan, kernel: Instance, share: Share) -> list[Part]:
    return [Part(kernel, share)]


def decode_parts(request: AttentionRequest, plan: Plan, kernel: Instance, share: Share) -> list[Part]:
    """A sequence with several tiles of rows takes them two at a time, if that spares widening its keys."""
    drafts = flash_kernel("attention_drafts", request, plan)
    if isinstance(drafts, str) or request.listed or turned_off(drafts.name):
        return [Part(kernel, share)]
    most = kernel.constants["rows"] // request.head_ratio
    if most >= min(request.q_len, share.max_q_len):
        return [Part(kernel, share)]
    if not (most and request.packed):
        return [Part(drafts, share)]
    return [Part(drafts, share._replace(min_q_len=most + 1)), Part(kernel, share._replace(max_q_len=most))]


def attend(call: Call, parts: Sequence[Part]) -> None:
    """One launch makes the first schedules of all the parts."""
    request, plan = call.request, call.plan
    divided = []
    with plan.scratch():
        for part in parts:
            rule = (
                split_rule(part.kernel, plan.target, request.head_ratio) if part.rule is None else part.rule
            )
            division = Division(request, part.kernel.constants["rows"], rule, part.share)
            share = part.share._asdict() | {"tile_rows": division.tile_rows}
            if division.splits > 1:
                share |= {f"splitting.{name}": value for name, value in rule._asdict().items()}
            own: Fields = {f"share.{name}": value for name, value in share.items()}
            if division.needs_schedule:
                rows = request.sequences + request.packed + 1
                own["schedule"] = plan.temporary("schedule", "int32", (rows, _native.SCHEDULE_COLUMNS))
            divided.append((division, own))
        if scheduled := [(division, own) for division, own in divided if "schedule" in own]:
            _schedule(call, scheduled, 0)
        for part, (division, own) in zip(parts, divided, strict=True):
            with plan.scratch():
                (_attend_by_schedule if "schedule" in own else _attend_evenly)(call, part, division, own)


def _schedule(call: Call, shares: Sequence[tuple[Division, Fields]], round_index: int) -> None:
    fields = {f"call.{name}": value for name, value in call.fields.items()}
    for index, (division, own) in enumerate(shares):
        share = own | {"round_turns": division.schedule().round_turns}
        fields |= {f"shares[{index}].{name}": value for name, value in share.items()}
    kernel = call.plan.instance("attention_schedule")
    call.plan.launch(kernel, len(shares), "ScheduleParams", **fields, round=round_index)


def _attend_evenly(call: Call, part: Part, division: Division, own: Fields) -> None:
    request, plan, splits, fields = call.request, call.plan, division.splits, call.fields | own
    sequence_groups = division.tiles(request.q_len) * splits
    if splits > 1:
        fields |= _partials(call, division, request.sequences, request.q_len * splits)
    for piece in pieces(call, part.kernel, sequence_groups, fields):
        heads_together = _heads_together(call, piece)
        grid = {
            "whole_heads": sequence_groups == 1 and not (request.cu_seqlens_k or part.share.thin_q_len),
            "sequence_groups": sequence_groups,
            "heads_together": heads_together,
            **divisor_fields("by_heads_together", heads_together),
            **divisor_fields("by_sequence_groups", sequence_groups),
        }
        part.launch(plan, piece.kernel, piece.heads * sequence_groups, piece.fields | grid)
    if splits > 1:
        _merge(call, division, request.sequences * request.q_len, fields)


def _attend_by_schedule(call: Call, part: Part, division: Division, own: Fields) -> None:
    request, plan, schedule, fields = call.request, call.plan, division.schedule(), call.fields | own
    if schedule.split_slots:
        fields |= _partials(call, division, 1, schedule.split_slots)
    for index in range(schedule.rounds):
        if index:
            _schedule(call, [(division, own)], index)
        turns = schedule.split_turns + (schedule.unsplit_turns if index == 0 else 0)
        part.launch(plan, part.kernel, turns * request.kv_heads, fields)
        if schedule.split_slots:
            _merge(
                call,
                division,
                min(schedule.split_slots // 2, request.q.size // request.q_heads // request.d),
                fields,
            )


def _partials(call: Call, division: Division, owners: int, slots: int) -> Fields:
    shape = (owners, call.request.q_heads, slots)
    return {
        "split_means": call.plan.temporary("split_means", "float32", (*shape, division.partial_channels)),
        "split_states": call.plan.temporary("split_states", "float32", (*shape, 2)),
    }


def _merge(call: Call, division: Division, tokens: int, fields: Fields) -> None:
    request, plan = call.request, call.plan

    def grid(merge: Instance) -> tuple[int, int]:
        row_waves = max(ceil_div(request.dv, merge.constants["channels"]), 1)
        return row_waves, ceil_div(tokens * request.q_heads * row_waves * WAVE_SIZE, merge.threads)

    # The wide one has fewer waves, and takes the few splits for which the two give the same bits.
    merge, wide = plan.instance("attention_merge_splits"), plan.instance("attention_merge_wide_splits")
    fills_the_card = grid(merge)[1] > wide.constants["resident_groups"] * plan.target.compute_units
    if fills_the_card and division.splits <= wide.constants["in_flight"]:
        merge = wide
    row_waves, groups = grid(merge)
    if "schedule" in fields:
        groups = min(groups, MERGE_GROUPS_ON_EACH_UNIT * plan.target.compute_units)
    plan.launch(
        merge,
        groups,
        "AttentionParams",
        **fields,
        work_items=groups,
        merge_row_waves=row_waves,
        **divisor_fields("by_q_len", request.q_len),
        **divisor_fields("by_merge_row_waves", row_waves),
        **divisor_fields("by_q_heads", request.q_heads),
    )


def _heads_together(call: Call, piece: Piece) -> int:
    """A divisor of the piece's number of (sequence, KV head) pairs."""
    request = call.request
    if request.q_len < PREFILL_ROWS or request.listed:
        return request.kv_heads  # they lie side by side in memory
    head_bytes = max(request.slot_bound * (request.d + request.dv) * max(request.k.element_bytes, 2), 1)
    most = min(max(int(L2_SHARE * call.plan.target.l2_bytes) // head_bytes, 1), piece.heads)
    return next(count for count in range(most, 0, -1) if piece.heads % count == 0)
