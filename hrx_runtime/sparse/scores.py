"""Validation and matchers of `indexer_scores`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dispatch import validation as check
from ..dispatch.operand import Operand, ceil_div
from ..dispatch.plan import RUN_ELEMENTS, Plan
from ..dispatch.registry import Operands, Operation, Parameter
from ..dispatch.strides import ELEMENTS, VECTORS, Access
from ..dispatch.targets import Instance
from ..dispatch.validation import ELEMENT_TYPES, FLOAT_TYPES, INTEGER_TYPES
from .pools import Horizon, count, validate_horizon

MAX_MATRIX_HEADS = 2**16
"""Keeps a workgroup's count of rows far inside 32 bits."""


@dataclass(frozen=True)
class ScoresRequest:
    q: Operand
    k: Operand
    weights: Operand
    block_table: Operand | None
    out: Operand
    horizon: Horizon
    scale: float


def _validate(
    plan: Plan, operands: Operands, scale: object, pool_size: object, causal: object, kv_len: object
) -> ScoresRequest:
    q, k, weights = (check.required(operands.get(name), name) for name in ("q", "k", "weights"))
    kv_lens, block_table, out = (operands.get(name) for name in ("kv_lens", "block_table", "out"))
    check.expect(q, ELEMENT_TYPES, batch=None, q_len=None, heads=None, d=None)
    batch, q_len, heads, d = q.shape
    if heads == 0 or d == 0:
        raise ValueError(f"q has shape {q.shape}; at least one head and one channel are wanted")
    places = {"pages": None, "page_size": None} if block_table else {"batch": batch, "pools": None}
    check.expect(k, ELEMENT_TYPES, **places, **({"kv_heads": 1} if k.rank == 4 else {}), d=d)
    check.expect(weights, FLOAT_TYPES, batch=batch, q_len=q_len, heads=heads)
    check.expect(block_table, INTEGER_TYPES, batch=batch, max_pages=None)
    pools = (
        count("max_pages * page_size", block_table.shape[1] * k.shape[1], at_least=0)
        if block_table
        else k.shape[1]
    )
    horizon = validate_horizon(plan, batch, pools, kv_lens, pool_size, causal, kv_len)
    if block_table:
        if not kv_lens:
            raise ValueError("block_table is given and kv_lens is None; both are wanted")
        plan.check_contents(partial(_check_pages, horizon.pool_size), block_table, kv_lens)
    check.expect(out, ["float32"], batch=batch, q_len=q_len, pools=pools)
    out = plan.result("out", "float32", (batch, q_len, pools), out)
    return ScoresRequest(q, k, weights, block_table, out, horizon, check.real("scale", scale))


def _check_pages(
    pool_size: int, shapes: Mapping[str, tuple[int, ...]], table: NDArray[Any], kv_lens: NDArray[Any]
) -> None:
    pages, page_size = shapes["k"][:2]
    used = np.arange(table.shape[1]) * page_size < kv_lens[:, None] // pool_size
    outside = (table < 0) | (table >= pages)
    check.expect_within("block_table", table, used & outside, f"0 to {pages - 1} (k's pages)")


def _launch(request: ScoresRequest, plan: Plan, kernel: Instance, groups: int, access: Access) -> None:
    if not groups:
        return
    k = plan.read(request.k, access)
    plan.launch(
        kernel,
        groups,
        "IndexerParams",
        q=plan.read(request.q, access),
        k=k if k.rank == 4 else k.with_new_axis(2),
        weights=plan.read(request.weights),
        block_table=plan.read_optional(request.block_table),
        out=plan.write(request.out),
        scale=request.scale,
        **request.horizon.fields(plan),
    )


def _match_matrix(request: ScoresRequest, plan: Plan) -> str | None:
    q, k = request.q, request.k
    if q.dtype != k.dtype or q.dtype == "float32":
        return f"q is {q.dtype} and k is {k.dtype}, and it takes one 16-bit type"
    kernel = plan.instance(f"indexer_scores_d128_{q.dtype}")
    heads, d = q.shape[2:]
    if d > (most := kernel.constants["head_dim"]) or d % RUN_ELEMENTS:
        return f"d is {d}, and it takes multiples of {RUN_ELEMENTS} up to {most}"
    if heads > MAX_MATRIX_HEADS:
        return f"there are {heads} heads, and it takes at most {MAX_MATRIX_HEADS}"
    batch, q_len, pools = request.out.shape
    tiles = ceil_div(q_len, kernel.constants["queries"]) * ceil_div(pools, kernel.constants["pools"])
    _launch(request, plan, kernel, batch * tiles, VECTORS)
    return None


def _match_general(request: ScoresRequest, plan: Plan) -> None:
    kernel = plan.instance("indexer_scores_general")
    batch, q_len, pools = request.out.shape
    _launch(request, plan, kernel, batch * q_len * ceil_div(pools, kernel.threads), ELEMENTS)


INDEXER_SCORES = Operation(
    "indexer_scores",
    (
        Parameter("q"),
        Parameter("k"),
        Parameter("weights"),
        Parameter("kv_lens", small="integer"),
        Parameter("block_table", small="integer"),
        Parameter("out"),
    ),
    _validate,
    {"indexer_scores_d128": _match_matrix, "indexer_scores_general": _match_general},
)
