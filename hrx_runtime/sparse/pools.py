"""The arguments that say which pools a query sees. Scoring and selecting share them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from numpy.typing import NDArray

from ..dispatch import validation as check
from ..dispatch.errors import UnsupportedError
from ..dispatch.operand import Operand
from ..dispatch.plan import FieldValue, Plan
from ..dispatch.registry import MAX_EXTENT


@dataclass(frozen=True)
class Horizon:
    kv_len: int
    kv_lens: Operand | None
    pool_size: int
    causal: bool

    def fields(self, plan: Plan) -> dict[str, FieldValue]:
        return vars(self) | {"kv_lens": plan.read_optional(self.kv_lens)}


def count(name: str, value: object, *, at_least: int) -> int:
    number = check.integer(name, value)
    if number < at_least:
        raise ValueError(f"{name} is {value}; at least {at_least} is wanted")
    if number > MAX_EXTENT:
        raise UnsupportedError(f"{name} is {value}; it is limited to {MAX_EXTENT}")
    return number


def validate_horizon(
    plan: Plan,
    batch: int,
    pools: int,
    kv_lens: Operand | None,
    pool_size: object,
    causal: object,
    kv_len: object,
) -> Horizon:
    pool_cells = count("pool_size", pool_size, at_least=1)
    cells = count("kv_len", pools * pool_cells if kv_len is None else kv_len, at_least=0)
    if cells // pool_cells > pools:
        raise ValueError(
            f"kv_len is {cells}; at most {(pools + 1) * pool_cells - 1} is wanted, "
            f"for {pools} pools of {pool_cells} cells and an unfinished one"
        )
    check.expect(kv_lens, check.INTEGER_TYPES, batch=batch)
    if kv_lens:
        plan.check_contents(partial(_check_lengths, cells), kv_lens)
    return Horizon(cells, kv_lens, pool_cells, check.flag("causal", causal))


def _check_lengths(kv_len: int, _: object, kv_lens: NDArray[Any]) -> None:
    check.expect_within("kv_lens", kv_lens, (kv_lens < 0) | (kv_lens > kv_len), f"0 to kv_len={kv_len}")
