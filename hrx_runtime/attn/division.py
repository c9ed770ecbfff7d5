"""How attention's work is divided: each kernel's rule for splitting keys, and what a launch must allow for.

The kernels apply the rule to each sequence's real lengths; see hip/attention/division.h. The host may know
only the capacities, so its counts are upper bounds.
"""

from dataclasses import dataclass
from typing import NamedTuple

from .. import _native
from ..dispatch.operand import ceil_div
from ..dispatch.plan import RUN_ELEMENTS
from ..dispatch.registry import MAX_EXTENT
from ..dispatch.targets import Instance, Target
from .kernels import LARGEST_NARROW_HEAD
from .request import AttentionRequest

PREFILL_ROWS = 16
"""A sequence with so many queries takes a prefill kernel, whatever its heads."""
SHORTEST_SPLIT_BITS = 7
WORKSPACE_BYTES = 256 << 20
PARTIALS_BYTES = 192 << 20
"""Their part of the workspace. One sequence's need far less: it takes about a GPU's worth of workgroups."""


class SplitRule(NamedTuple):
    """As in hip/attention/division.h. The default never splits."""

    most_groups: int = 0
    least_groups: int = 0
    most_splits: int = 0
    short_bits: int = 0
    short_splits: int = 0
    short_rows: int = 0
    keys_for_each_group: int = 0
    long_keys: int = 0


class Share(NamedTuple):
    """The sequences that one kernel takes; see hip/attention/params.h."""

    min_q_len: int = 1
    max_q_len: int = MAX_EXTENT
    thin_q_len: int = 0
    thin_keys: int = 0
    takes_thin: bool = False


EVERY_SEQUENCE = Share()


def prefill_queries(prefill: Instance, head_ratio: int) -> int:
    """With so many, one tile of this kernel's rows costs less than decode's, which each read the keys."""
    decode_rows = prefill.constants["rows"] // 2
    return min(max(decode_rows // max(head_ratio, 1), 1) + 1, PREFILL_ROWS)


def decode_queries(decode: Instance, head_ratio: int) -> int:
    """The most that it takes: for wide heads, a second tile of rows costs more than the wide kernel's one."""
    if decode.constants["head_dim"] <= LARGEST_NARROW_HEAD:
        return PREFILL_ROWS - 1
    return min(decode.constants["rows"] // max(head_ratio, 1), PREFILL_ROWS - 1)


def split_rule(kernel: Instance, target: Target, head_ratio: int = 1) -> SplitRule:
    resident = kernel.constants["resident_groups"] * target.compute_units
    return SplitRule(
        most_groups=resident,
        least_groups=resident * 3 // 4,
        most_splits=resident,
        short_bits=SHORTEST_SPLIT_BITS,
        short_splits=kernel.constants.get("short_splits", 1),
        short_rows=min((PREFILL_ROWS - 1) * head_ratio, MAX_EXTENT),
        keys_for_each_group=1 << SHORTEST_SPLIT_BITS,
        long_keys=kernel.constants["long_split_keys"],
    )


@dataclass(frozen=True)
class Schedule:
    """What the device's schedule may come to. A turn is one workgroup on each KV head."""

    unsplit_turns: int
    """All in the first round."""
    split_turns: int
    """In any one round, like `split_slots`."""
    split_slots: int
    rounds: int = 1
    round_turns: int = MAX_EXTENT


@dataclass(frozen=True)
class Division:
    request: AttentionRequest
    tile_rows: int
    rule: SplitRule
    share: Share

    @property
    def fewest_queries(self) -> int:
        return self.share.min_q_len if self.request.packed else self.request.q_len

    @property
    def most_queries(self) -> int:
        return min(self.share.max_q_len, self.request.q_len)

    def tiles(self, q_len: int) -> int:
        return _native.attention_row_tiles(
            q_len, self.request.head_ratio, self.tile_rows, self.request.listed
        )

    @property
    def splits(self) -> int:
        """The most for any sequence: more queries never mean more splits."""
        request, q_len = self.request, self.fewest_queries
        rows = request.head_ratio * (1 if request.listed else q_len)
        groups = self.tiles(q_len) * request.kv_heads
        slots = request.slot_bound_for(self.most_queries)
        return _native.attention_split_limit(self.rule, slots, rows, groups)

    @property
    def partial_channels(self) -> int:
        return ceil_div(self.request.dv, RUN_ELEMENTS) * RUN_ELEMENTS

    @property
    def slot_capacity(self) -> int:
        """The (token, split) pairs whose partial results fit the workspace."""
        return PARTIALS_BYTES // (self.request.q_heads * (self.partial_channels + 2) * 4)

    @property
    def needs_schedule(self) -> bool:
        request = self.request
        slots = request.sequences * request.q_len * self.splits
        return request.packed or (self.splits > 1 and slots > self.slot_capacity)

    def schedule(self) -> Schedule:
        request, rule, splits = self.request, self.rule, self.splits
        if request.packed:
            sequences = min(request.sequences + 1, request.q_len // self.fewest_queries)
            tokens = min(request.q_len, sequences * self.most_queries)
            tiles = min(sequences * self.tiles(self.most_queries), self.tiles(tokens) + sequences - 1)
        else:
            sequences, tokens = request.sequences, request.sequences * request.q_len
            tiles = sequences * self.tiles(request.q_len)
        if splits == 1:
            return Schedule(tiles, 0, 0)

        sequence_turns = max(rule.most_groups, 2 * rule.least_groups) // request.kv_heads
        turns = min(tiles * splits, sequences * sequence_turns)
        if request.cu_seqlens_k and not request.listed:
            # The sequences share these keys, and a split has at least half of its due of them.
            keys = 2 * request.key_bound
            turns = min(turns, keys // self.tile_rows + (keys >> rule.short_bits) + 1)

        # A turn's tokens, as a fraction.
        if request.packed and not request.listed:
            some_tokens, their_turns = (
                min(self.tile_rows, self.most_queries * request.head_ratio),
                request.head_ratio,
            )
        else:
            some_tokens, their_turns = request.q_len, self.tiles(request.q_len)
        slots = min(tokens * splits, ceil_div(turns * some_tokens, their_turns))
        if slots <= self.slot_capacity:
            return Schedule(min(tiles, max(tiles * splits - turns, 0)), turns, max(slots, splits))
        # A round's last sequence may reach past its turns.
        round_turns = max(self.slot_capacity * their_turns // some_tokens - sequence_turns, 1)
        most_turns = round_turns + sequence_turns
        slots = ceil_div(most_turns * some_tokens, their_turns)
        return Schedule(tiles, most_turns, slots, ceil_div(turns, round_turns), round_turns)
