"""Packed sequences and carried state, which the delta rule and the convolution treat alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dispatch import validation as check
from ..dispatch.operand import Operand, ceil_div
from ..dispatch.plan import FieldValue, PerToken, Plan
from ..dispatch.registry import Operands, Parameter
from ..dispatch.validation import INTEGER_TYPES

STATE_PARAMETERS = (
    Parameter("initial_state", updated=True),
    Parameter("final_state"),
    Parameter("snapshots", updated=True),
    Parameter("cu_seqlens", small="integer"),
    Parameter("state_indices", small="integer"),
)


@dataclass(frozen=True)
class Sequences:
    count: int
    tokens: int
    """The extent of the token axis: each sequence's length, or with `cu_seqlens` a bound on their total."""
    initial_state: Operand | None
    final_state: Operand
    snapshots: Operand | None
    cu_seqlens: Operand | None
    state_indices: Operand | None

    @property
    def snapshot_count(self) -> int:
        return self.snapshots.shape[1] if self.snapshots else 0

    def tile_slots(self, tile_tokens: int) -> int:
        """How many slots `TileSlots` in hip/delta/sequences.h numbers."""
        if self.cu_seqlens:
            return self.tokens // tile_tokens + self.count
        return self.count * max(ceil_div(self.tokens, tile_tokens), 1)

    def fields(self, plan: Plan) -> dict[str, FieldValue]:
        pooled = self.state_indices is not None
        final_state = plan.write(self.final_state, keep=pooled)
        return {
            "initial_state": final_state if pooled else plan.read_optional(self.initial_state),
            "final_state": final_state,
            "snapshots": self.snapshots and plan.write(self.snapshots, keep=True),
            "sequences.cu_seqlens": plan.read_optional(self.cu_seqlens),
            "sequences.state_indices": plan.read_optional(self.state_indices),
            "sequences.count": self.count,
            "sequences.tokens": PerToken(self.tokens),
            "sequences.state_slots": self.final_state.shape[0],
        }


def validate_sequences(
    plan: Plan, operands: Operands, lead: Operand, state_dtype: str, /, **state_axes: int
) -> Sequences:
    """Declares the final state as the call's next result. `lead` is `[batch, T, ...]`."""
    initial, final, snapshots, cu_seqlens, indices = (operands.get(p.name) for p in STATE_PARAMETERS)
    count, tokens = lead.shape[:2]
    if cu_seqlens:
        check.expect(cu_seqlens, INTEGER_TYPES, boundaries=None)
        if count != 1:
            raise ValueError(f"{lead.name} has shape {lead.shape}; with cu_seqlens, a batch of 1 is wanted")
        if cu_seqlens.size == 0:
            raise ValueError("cu_seqlens is empty; one more boundary than there are sequences is wanted")
        count = cu_seqlens.size - 1
        plan.check_contents(
            lambda shapes, values: check.expect_boundaries("cu_seqlens", values, shapes[lead.name][1]),
            cu_seqlens,
        )

    check.expect(indices, INTEGER_TYPES, sequences=count)
    if indices:
        if not initial:
            raise ValueError("initial_state is None; with state_indices, a pool of states is wanted")
        if final:
            raise ValueError(
                "final_state is another array than initial_state; with state_indices the pool is updated in "
                "place, so None or initial_state itself is wanted"
            )
        check.expect(initial, [state_dtype], slots=None, **state_axes)
        plan.check_contents(_check_state_indices, indices)
        final = initial
    else:
        for state in (initial, final):
            check.expect(state, [state_dtype], sequences=count, **state_axes)
        if initial and final:
            plan.in_place.append((final, initial))
    check.expect(snapshots, [state_dtype], sequences=count, n=None, **state_axes)

    final = plan.result("final_state", state_dtype, (count, *state_axes.values()), final)
    if snapshots:
        plan.declare_written(snapshots)
    return Sequences(count, tokens, initial, final, snapshots, cu_seqlens, indices)


def _check_state_indices(shapes: Mapping[str, tuple[int, ...]], values: NDArray[Any]) -> None:
    slots = shapes["initial_state"][0]
    check.expect_within("state_indices", values, values >= slots, f"less than {slots} (the pool's size)")
    repeated = values >= 0
    repeated[np.unique(values, return_index=True)[1]] = False
    check.expect_within("state_indices", values, repeated, "a slot that no other sequence has")
