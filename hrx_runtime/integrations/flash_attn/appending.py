"""`append_kv` and then `attention`, as one operation: either is refused before anything is written."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from ...attn.api import ATTENTION, attention
from ...attn.request import AttentionRequest
from ...cache.append import APPEND_KV
from ...dispatch.frameworks import Array
from ...dispatch.plan import Plan
from ...dispatch.registry import Operands, Operation, Parameter

_APPEND_NAMES = {"k": "new_k", "v": "new_v", "k_cache": "k", "v_cache": "v", "slots": "slots"}


@functools.wraps(ATTENTION.validate)  # for the names of its options
def _validate(plan: Plan, operands: Operands, *options: object) -> AttentionRequest:
    """Leaves the append in the plan that attention's matchers go on with."""
    renamed = {name: operands[own] for name, own in _APPEND_NAMES.items()}
    appended = APPEND_KV.validate(plan, renamed, k_scale=1.0, v_scale=1.0)
    APPEND_KV.matchers["append_kv"](appended, plan)
    plan.finish()
    plan.results.clear()
    plan.content_checks.clear()
    plan.check_contents(_check_slots, appended.slots)
    return ATTENTION.validate(plan, operands, *options)


def _check_slots(shapes: Mapping[str, tuple[int, ...]], slots: NDArray[Any]) -> None:
    """Unlike `append_kv`, FlashAttention lets two sequences write one slot, and never skips a token."""
    outside = ((slots < 0) | (slots >= shapes["k"][0] * shapes["k"][1])).any(axis=1)
    if outside.any():
        raise ValueError(
            f"the cache has no slots for the new keys of sequence {outside.argmax()}; cache_seqlens that "
            "leave room, and a block_table or cache_batch_idx inside the cache, are wanted"
        )


# It has attention's name, so the kernels that users register for attention compete here too.
_OPERATION = Operation(
    ATTENTION.name,
    (
        *(replace(p, updated=True) if p.name in ("k", "v") else p for p in ATTENTION.parameters),
        *(Parameter(name) for name in ("new_k", "new_v", "slots")),
    ),
    _validate,
    ATTENTION.matchers,
)


def append_and_attend(
    q: Array,
    k: Array,
    v: Array,
    new_k: Array,
    new_v: Array,
    slots: Array,
    *,
    scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    mask: Array | None = None,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    kv_lens: Array | None = None,
    block_table: Array | None = None,
    out: Array | None = None,
    return_lse: bool = False,
) -> Any:
    """Writes `new_k` and `new_v` into the caches `k` and `v` at `slots`, and returns `attention`'s result."""
    arguments = {**(attention.__kwdefaults__ or {}), **locals()}
    return _OPERATION.call(
        tuple(map(arguments.get, _OPERATION.names)), tuple(map(arguments.get, _OPERATION.option_names))
    )
