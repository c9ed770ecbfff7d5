"""The arguments that say which pools a query sees. Scoring and selecting share them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ..dispatch import validation as check
from ..dispatch.errors import UnsupportedError
from ..dispatch.operand import Operand, ceil_div
from ..dispatch.plan import FieldValue, Plan
from ..dispatch.registry import MAX_EXTENT, Operands, Parameter

HORIZON_PARAMETERS = tuple(
    Parameter(name, small="integer") for name in ("kv_lens", "cu_seqlens_q", "key_ranges")
)


class Round(NamedTuple):
    """The queries of one launch: whole batch entries, or a part of one."""

    first_batch: int
    batches: int
    first_token: int
    tokens: int


@dataclass(frozen=True)
class Horizon:
    queries: tuple[int, ...]
    """The shape `[batch, q_len]`, or `[tokens]` if they are packed."""
    kv_len: int
    kv_lens: Operand | None
    cu_seqlens_q: Operand | None
    key_ranges: Operand | None
    pool_size: int
    causal: bool

    @property
    def whole(self) -> Round:
        return Round(0, 1 if self.cu_seqlens_q else self.queries[0], 0, self.queries[-1])

    def batched(self, operand: Operand) -> Operand:
        """An array of the queries, with the batch axis that the kernels want."""
        return operand.with_new_axis(0) if self.cu_seqlens_q else operand

    def tile_slots(self, queries: Round, tile_tokens: int) -> int:
        """How many `find_queries` in hip/sparse/pools.h numbers."""
        if self.cu_seqlens_q and queries.tokens:
            return queries.tokens // tile_tokens + self.cu_seqlens_q.size - 1
        return queries.batches * ceil_div(queries.tokens, tile_tokens)

    def fields(self, plan: Plan) -> dict[str, FieldValue]:
        return {
            "horizon.kv_lens": plan.read_optional(self.kv_lens),
            "horizon.cu_seqlens_q": plan.read_optional(self.cu_seqlens_q),
            "horizon.key_ranges": self.key_ranges and self.batched(plan.read(self.key_ranges)),
            "horizon.q_len": self.queries[-1],
            "horizon.kv_len": self.kv_len,
            "horizon.pool_size": self.pool_size,
            "horizon.causal": self.causal,
        }


def round_fields(queries: Round) -> dict[str, FieldValue]:
    return {f"horizon.{name}": getattr(queries, name) for name in ("first_batch", "first_token", "tokens")}


def count(name: str, value: object, *, at_least: int) -> int:
    number = check.integer(name, value)
    if number < at_least:
        raise ValueError(f"{name} is {value}; at least {at_least} is wanted")
    if number > MAX_EXTENT:
        raise UnsupportedError(f"{name} is {value}; it is limited to {MAX_EXTENT}")
    return number


def query_axes(operands: Operands, shape: tuple[int, ...] | None = None) -> dict[str, int | None]:
    """For `check.expect`: the leading axes of an array of the queries, with the extents of `shape`."""
    names = ("tokens",) if operands.get("cu_seqlens_q") else ("batch", "q_len")
    return {name: shape[axis] if shape else None for axis, name in enumerate(names)}


def count_sequences(operands: Operands, lead: Operand) -> int:
    if not (offsets := operands.get("cu_seqlens_q")):
        return lead.shape[0]
    check.expect(offsets, check.INTEGER_TYPES, boundaries=None)
    if offsets.size < 1 + (lead.shape[0] > 0):
        raise ValueError(
            f"cu_seqlens_q has shape {offsets.shape}; one more boundary than there are sequences is wanted"
        )
    return offsets.size - 1


def validate_horizon(
    plan: Plan,
    operands: Operands,
    lead: Operand,
    pools: int,
    pool_size: object,
    causal: object,
    kv_len: object,
) -> Horizon:
    """`lead` is an array of the queries."""
    kv_lens, offsets, ranges = (operands.get(parameter.name) for parameter in HORIZON_PARAMETERS)
    pool_cells = count("pool_size", pool_size, at_least=1)
    cells = count("kv_len", pools * pool_cells if kv_len is None else kv_len, at_least=0)
    if cells // pool_cells > pools:
        raise ValueError(
            f"kv_len is {cells}; at most {(pools + 1) * pool_cells - 1} is wanted, "
            f"for {pools} pools of {pool_cells} cells and an unfinished one"
        )
    axes = query_axes(operands, lead.shape)
    check.expect(kv_lens, check.INTEGER_TYPES, batch=count_sequences(operands, lead))
    check.expect(ranges, check.INTEGER_TYPES, **axes, first_and_end=2)
    for operand in filter(None, (kv_lens, ranges)):
        plan.check_contents(partial(_check_cells, operand.name, cells), operand)
    if offsets:
        plan.check_contents(partial(_check_offsets, lead.name), offsets)
    causal = check.flag("causal", causal)
    return Horizon(lead.shape[: len(axes)], cells, kv_lens, offsets, ranges, pool_cells, causal)


def _check_cells(name: str, kv_len: int, _: object, cells: NDArray[Any]) -> None:
    check.expect_within(name, cells, (cells < 0) | (cells > kv_len), f"0 to kv_len={kv_len}")


def _check_offsets(lead: str, shapes: Mapping[str, tuple[int, ...]], offsets: NDArray[Any]) -> None:
    check.expect_boundaries("cu_seqlens_q", offsets, shapes[lead][0])
