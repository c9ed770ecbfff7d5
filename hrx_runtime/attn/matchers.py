"""Which attention kernel takes a request.

The choice follows from one sequence's lengths, heads and types, never from the batch, the cache's capacity
or its layout, except between kernels that give the same bits. That keeps a sequence's bits its own.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from .._native import PREFILL_ROWS
from ..dispatch.plan import Plan
from ..dispatch.registry import MAX_EXTENT, Matcher, OnlyOn
from ..dispatch.strides import ELEMENTS, VECTORS, stride_fault
from ..dispatch.switches import turned_off
from ..dispatch.targets import HOPPER, Instance
from .kernels import (
    LARGEST_NARROW_HEAD,
    flash_kernel,
    hopper_decode_kernel,
    hopper_listed_mla_kernel,
    hopper_prefill_kernel,
    hopper_wide_kernel,
)
from .launches import AttentionLaunches
from .request import AttentionRequest

Finder = Callable[[AttentionRequest, Plan], Instance | str]
flash_decode_kernel = partial(flash_kernel, "attention_decode")


def match_prefill(find: Finder, request: AttentionRequest, plan: Plan) -> str | None:
    """With packed queries, the kernel that would take a short sequence alone follows it and takes those."""
    if request.q_len < PREFILL_ROWS:
        return f"takes {PREFILL_ROWS} or more query rows, not {request.q_len}"
    if request.listed:
        return "shares each key among many queries, and these have their own lists of keys"
    prefill = find(request, plan)
    if isinstance(prefill, str):
        return prefill
    if not request.packed:
        return _attend_with(prefill, request, plan)
    found = {"attention_decode": flash_decode_kernel(request, plan)}
    if plan.target.architecture == HOPPER:
        found = {"attention_hopper_decode": hopper_decode_kernel(request, plan)} | found
    decodes = [
        kernel
        for name, kernel in found.items()
        if isinstance(kernel, Instance) and not turned_off(name, kernel.name)
    ]
    if not decodes:
        return "HRX_DISABLE turns off the decode kernels, which take a packed batch's short sequences"
    launches = AttentionLaunches(request, plan, VECTORS)
    launches.attend(prefill, PREFILL_ROWS, MAX_EXTENT)
    launches.attend(decodes[0], 1, PREFILL_ROWS - 1)
    return None


def match_decode(find: Finder, request: AttentionRequest, plan: Plan) -> str | None:
    if request.q_len >= PREFILL_ROWS and not request.listed:
        return f"takes up to {PREFILL_ROWS - 1} query rows, not {request.q_len}"
    return _attend_with(find(request, plan), request, plan)


def match_mla(find: Finder, request: AttentionRequest, plan: Plan) -> str | None:
    k, v = request.k, request.v
    if not (
        v
        and v.starts_at == k.name
        and (v.dtype, v.stride_bytes) == (k.dtype, k.stride_bytes)
        and request.dv <= request.d
    ):
        return "takes v as a view of the first channels of k"
    if fault := stride_fault(k, VECTORS):
        return f"reads k in place, and {fault}"
    return _narrow(request) or _attend_with(find(request, plan), replace(request, v=None), plan)


def match_wide(find: Finder, request: AttentionRequest, plan: Plan) -> str | None:
    return _narrow(request) or _attend_with(find(request, plan), request, plan)


def match_general(request: AttentionRequest, plan: Plan) -> str | None:
    kernel = plan.instance("attention_general")
    if max(request.d, request.dv) > kernel.constants["head_dim"]:
        return f"takes head sizes up to {kernel.constants['head_dim']}, not d={request.d}, dv={request.dv}"
    AttentionLaunches(request, plan, ELEMENTS).attend(kernel, 1, MAX_EXTENT)
    return None


MATCHERS: dict[str, Matcher[AttentionRequest]] = {
    "attention_hopper_prefill": OnlyOn(HOPPER, partial(match_prefill, hopper_prefill_kernel)),
    "attention_prefill": partial(match_prefill, partial(flash_kernel, "attention_prefill")),
    "attention_hopper_decode": OnlyOn(HOPPER, partial(match_decode, hopper_decode_kernel)),
    "attention_decode": partial(match_decode, flash_decode_kernel),
    "attention_hopper_listed_mla": OnlyOn(HOPPER, partial(match_mla, hopper_listed_mla_kernel)),
    "attention_hopper_mla": OnlyOn(HOPPER, partial(match_mla, partial(hopper_wide_kernel, "mla"))),
    "attention_hopper_wide": OnlyOn(HOPPER, partial(match_wide, partial(hopper_wide_kernel, "wide"))),
    "attention_mla": partial(match_mla, partial(flash_kernel, "attention_mla")),
    "attention_wide": partial(match_wide, partial(flash_kernel, "attention_wide")),
    "attention_general": match_general,
}


def _attend_with(kernel: Instance | str, request: AttentionRequest, plan: Plan) -> str | None:
    if isinstance(kernel, str):
        return kernel
    AttentionLaunches(request, plan, VECTORS).attend(kernel, 1, MAX_EXTENT)
    return None


def _narrow(request: AttentionRequest) -> str | None:
    if max(request.d, request.dv) <= LARGEST_NARROW_HEAD:
        return f"takes head sizes above {LARGEST_NARROW_HEAD}, not d={request.d}, dv={request.dv}"
    return None
