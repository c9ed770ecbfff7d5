"""Validation and matchers of `indexer_scores`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dispatch import validation as check
from ..dispatch.operand import VECTOR_BYTES, Operand, ceil_div
from ..dispatch.plan import FieldValue, Plan
from ..dispatch.registry import Operands, Operation, Parameter
from ..dispatch.strides import ELEMENTS, VECTORS
from ..dispatch.targets import Instance
from ..dispatch.validation import ELEMENT_TYPES, FLOAT_TYPES, INTEGER_TYPES
from .pools import (
    HORIZON_PARAMETERS,
    Horizon,
    Round,
    count,
    count_sequences,
    query_axes,
    round_fields,
    validate_horizon,
)

FP8 = "float8_e4m3fn"
MAX_MATRIX_HEADS = 2**16
"""Keeps a workgroup's count of rows far inside 32 bits."""
MATRIX_WIDTHS = (128, 256)
SCORING_PARAMETERS = (
    *map(Parameter, ("q", "k", "weights", "k_scales")),
    Parameter("block_table", small="integer"),
    *HORIZON_PARAMETERS,
    Parameter("out"),
)


@dataclass(frozen=True)
class Scoring:
    q: Operand
    k: Operand
    weights: Operand
    k_scales: Operand | None
    block_table: Operand | None
    pools: int
    horizon: Horizon
    scale: float


class Scorer:
    """Launches one kernel, for any part of the queries. Arguments that need a copy are copied once."""

    def __init__(self, scoring: Scoring, plan: Plan, kernel: Instance) -> None:
        self.scoring, self.plan, self.kernel = scoring, plan, kernel
        access = VECTORS if "head_dim" in kernel.constants else ELEMENTS
        k, batched = plan.read(scoring.k, access), scoring.horizon.batched
        self.horizon_fields = scoring.horizon.fields(plan)
        self.fields: dict[str, FieldValue] = {
            "q": batched(plan.read(scoring.q, access)),
            "k": k if k.rank == 4 else k.with_new_axis(2),
            "weights": batched(plan.read(scoring.weights)),
            "k_scales": plan.read_optional(scoring.k_scales),
            "block_table": plan.read_optional(scoring.block_table),
            "fp8_keys": k.dtype == FP8,
            "scale": scoring.scale,
        }

    def launch(self, queries: Round, out: Operand, *, fills_hidden: bool) -> None:
        constants = self.kernel.constants
        slots = self.scoring.horizon.tile_slots(queries, constants["queries"])
        self.plan.launch(
            self.kernel,
            slots * ceil_div(self.scoring.pools, constants["pools"]),
            "IndexerParams",
            **self.fields | self.horizon_fields | round_fields(queries),
            out=out,
            fills_hidden=fills_hidden,
        )


def validate_scoring(
    plan: Plan, operands: Operands, scale: object, pool_size: object, causal: object, kv_len: object
) -> Scoring:
    q, k, weights = (check.required(operands.get(name), name) for name in ("q", "k", "weights"))
    kv_lens, block_table, k_scales = (operands.get(name) for name in ("kv_lens", "block_table", "k_scales"))
    check.expect(q, ELEMENT_TYPES, **query_axes(operands), heads=None, d=None)
    batch, (heads, d) = count_sequences(operands, q), q.shape[-2:]
    if heads == 0 or d == 0:
        raise ValueError(f"q has shape {q.shape}; at least one head and one channel are wanted")
    places = {"pages": None, "page_size": None} if block_table else {"batch": batch, "pools": None}
    check.expect(k, (*ELEMENT_TYPES, FP8), **places, **({"kv_heads": 1} if k.rank == 4 else {}), d=d)
    check.expect(k_scales, FLOAT_TYPES, **dict(zip(places, k.shape, strict=False)))
    check.expect(weights, FLOAT_TYPES, **query_axes(operands, q.shape), heads=heads)
    check.expect(block_table, INTEGER_TYPES, batch=batch, max_pages=None)
    pools = (
        count("max_pages * page_size", block_table.shape[1] * k.shape[1], at_least=0)
        if block_table
        else k.shape[1]
    )
    horizon = validate_horizon(plan, operands, q, pools, pool_size, causal, kv_len)
    if block_table:
        if not kv_lens:
            raise ValueError("block_table is given and kv_lens is None; both are wanted")
        plan.check_contents(partial(_check_pages, horizon.pool_size), block_table, kv_lens)
    return Scoring(q, k, weights, k_scales, block_table, pools, horizon, check.real("scale", scale))


def _check_pages(
    pool_size: int, shapes: Mapping[str, tuple[int, ...]], table: NDArray[Any], kv_lens: NDArray[Any]
) -> None:
    pages, page_size = shapes["k"][:2]
    used = np.arange(table.shape[1]) * page_size < kv_lens[:, None] // pool_size
    outside = (table < 0) | (table >= pages)
    check.expect_within("block_table", table, used & outside, f"0 to {pages - 1} (k's pages)")


def _matrix_kernel(width: int, scoring: Scoring, plan: Plan) -> Instance | str:
    q, k = scoring.q, scoring.k
    if q.dtype == "float32" or k.dtype not in (q.dtype, FP8):
        return f"q is {q.dtype} and k is {k.dtype}, and it takes one 16-bit type, or fp8 keys"
    (heads, d), step = q.shape[-2:], VECTOR_BYTES // k.element_bytes
    if d > width or d % step:
        return f"d is {d}, and it takes multiples of {step} up to {width}"
    if heads > MAX_MATRIX_HEADS:
        return f"there are {heads} heads, and it takes at most {MAX_MATRIX_HEADS}"
    return plan.instance(f"indexer_scores_d{width}_{q.dtype}")


SCORING_KERNELS: dict[str, Callable[[Scoring, Plan], Instance | str]] = {
    **{f"indexer_scores_d{width}": partial(_matrix_kernel, width) for width in MATRIX_WIDTHS},
    "indexer_scores_general": lambda _, plan: plan.instance("indexer_scores_general"),
}
"""Each gives its kernel, or the reason why that cannot score these."""


def _validate(
    plan: Plan, operands: Operands, scale: object, pool_size: object, causal: object, kv_len: object
) -> tuple[Scoring, Operand]:
    scoring, out = validate_scoring(plan, operands, scale, pool_size, causal, kv_len), operands.get("out")
    check.expect(out, ["float32"], **query_axes(operands, scoring.q.shape), pools=scoring.pools)
    return scoring, plan.result("out", "float32", (*scoring.horizon.queries, scoring.pools), out)


def _match(name: str, request: tuple[Scoring, Operand], plan: Plan) -> str | None:
    scoring, out = request
    if isinstance(kernel := SCORING_KERNELS[name](scoring, plan), str):
        return kernel
    if out.size:
        scorer, horizon = Scorer(scoring, plan, kernel), scoring.horizon
        scorer.launch(horizon.whole, horizon.batched(plan.write(out)), fills_hidden=True)
    return None


INDEXER_SCORES = Operation(
    "indexer_scores", SCORING_PARAMETERS, _validate, {name: partial(_match, name) for name in SCORING_KERNELS}
)
