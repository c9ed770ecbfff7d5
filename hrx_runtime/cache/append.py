"""Validation and matcher of `append_kv`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dispatch import validation as check
from ..dispatch.cache_formats import CACHE_TYPES, CacheFormat, cache_format
from ..dispatch.operand import Operand, ceil_div
from ..dispatch.plan import RUN_ELEMENTS, FieldValue, Plan
from ..dispatch.registry import Operands, Operation, Parameter
from ..dispatch.validation import ELEMENT_TYPES, FLOAT32_SMALLEST_NORMAL, INTEGER_TYPES
from .tokens import token_axes


@dataclass(frozen=True)
class Side:
    """K or V."""

    rows: Operand
    cache: Operand
    format: CacheFormat
    scale: float


@dataclass(frozen=True)
class AppendRequest:
    sides: list[Side]
    slots: Operand


def _side(plan: Plan, rows: Operand, cache: Operand, scale: object) -> Side:
    plan.result(cache.name, cache.dtype, cache.shape, cache)
    stored_as, _ = cache_format(cache, rows.shape[-1])
    return Side(
        rows, cache, stored_as, check.real(f"{rows.name}_scale", scale, at_least=FLOAT32_SMALLEST_NORMAL)
    )


def validate_append(plan: Plan, operands: Operands, k_scale: object, v_scale: object) -> AppendRequest:
    k, k_cache, slots = (check.required(operands.get(name), name) for name in ("k", "k_cache", "slots"))
    v, v_cache = operands.get("v"), operands.get("v_cache")
    tokens, kv_heads = token_axes(k), k.shape[-2]
    flat = {" * ".join(tokens): math.prod(tokens.values())}
    check.expect(slots, INTEGER_TYPES, **(flat if slots.rank == 1 else tokens))
    check.expect(k_cache, CACHE_TYPES, pages=None, page_size=None, kv_heads=kv_heads, row=None)
    sides = [_side(plan, k, k_cache, k_scale)]
    if v or v_cache:
        v, v_cache = check.required(v, "v"), check.required(v_cache, "v_cache")
        check.expect(v, ELEMENT_TYPES, **tokens, kv_heads=kv_heads, dv=None)
        token_axes(v)
        pages, page_size = k_cache.shape[:2]
        check.expect(v_cache, CACHE_TYPES, pages=pages, page_size=page_size, kv_heads=kv_heads, row=None)
        sides.append(_side(plan, v, v_cache, v_scale))
    plan.check_contents(_check_slots, slots)
    return AppendRequest(sides, slots)


def _check_slots(shapes: Mapping[str, tuple[int, ...]], slots: NDArray[Any]) -> None:
    capacity = shapes["k_cache"][0] * shapes["k_cache"][1]
    check.expect_within("slots", slots, slots >= capacity, f"less than {capacity} (the cache's cells)")
    repeated = (slots >= 0).flatten()
    repeated[np.unique(slots, return_index=True)[1]] = False
    check.expect_within("slots", slots, repeated.reshape(slots.shape), "a slot that no earlier token has")


def append_fields(request: AppendRequest, plan: Plan) -> dict[str, FieldValue]:
    tokens = request.sides[0].rows.shape[:-2]
    fields: dict[str, FieldValue] = {"slots": plan.read_flat_as(request.slots, tokens)}
    for index, side in enumerate(request.sides):
        fields |= {
            f"rows[{index}]": plan.read(side.rows),
            f"caches[{index}]": plan.write(side.cache, keep=True),
            f"formats[{index}]": side.format,
            f"scales[{index}]": side.scale,
        }
    return fields


def _match(request: AppendRequest, plan: Plan) -> None:
    if request.sides[0].rows.size == 0:
        return
    kernel = plan.instance("append_kv")
    groups = [
        ceil_div(
            request.slots.size * side.rows.shape[-2] * ceil_div(side.rows.shape[-1], RUN_ELEMENTS),
            kernel.threads,
        )
        for side in request.sides
    ]
    plan.launch(kernel, sum(groups), "AppendParams", key_groups=groups[0], **append_fields(request, plan))


APPEND_KV = Operation(
    "append_kv",
    (
        Parameter("k"),
        Parameter("v"),
        Parameter("k_cache", growing_axis=-3, updated=True),
        Parameter("v_cache", growing_axis=-3, updated=True),
        Parameter("slots", small="integer"),
    ),
    validate_append,
    {"append_kv": _match},
    token_axes={"k": -3, "v": -3, "slots": -1},
)
