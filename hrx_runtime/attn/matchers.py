"""Which attention kernel takes a request.

The choice follows from one sequence's lengths, heads and types, never from the batch, the cache's capacity
or its layout, except between kernels that give the same bits. That keeps a sequence's bits its own.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..dispatch.plan import Plan
from ..dispatch.registry import Matcher, OnlyOn
from ..dispatch.strides import ELEMENTS, VECTORS, stride_fault
from ..dispatch.switches import turned_off
from ..dispatch.targets import HOPPER, Instance
from . import hopper
from .arguments import Call, prepare
from .division import EVERY_SEQUENCE, LONG_SEQUENCES, PREFILL_ROWS, SHORT_SEQUENCES, Share
from .kernels import LARGEST_NARROW_HEAD, flash_kernel
from .launches import attend
from .request import AttentionRequest

GENERAL_PREFILL_HEADS = (64, 128, 256)


class Route(NamedTuple):
    """A family of kernels: how to find the one for a request, and how to launch it."""

    find: Callable[[AttentionRequest, Plan], Instance | str]
    attend: Callable[[Call, Instance, Share], None] = attend
    architecture: str | None = None


def match_prefill(route: Route, request: AttentionRequest, plan: Plan) -> str | None:
    """With packed queries, the kernel that would take a short sequence alone follows it and takes those."""
    if request.q_len < PREFILL_ROWS:
        return f"takes {PREFILL_ROWS} or more query rows, not {request.q_len}"
    if request.listed:
        return "shares each key among many queries, and these have their own lists of keys"
    if not request.packed:
        return _follow(route, request, plan)
    prefill = route.find(request, plan)
    if isinstance(prefill, str):
        return prefill
    for name, (match, short) in ROUTES.items():
        if match is match_decode and short.architecture in (None, plan.target.architecture):
            decode = short.find(request, plan)
            if isinstance(decode, Instance) and not turned_off(name, decode.name):
                break
    else:
        return "HRX_DISABLE turns off the decode kernels, which take a packed batch's short sequences"
    if call := prepare(request, plan, VECTORS):
        route.attend(call, prefill, LONG_SEQUENCES)
        short.attend(call, decode, SHORT_SEQUENCES)
    return None


def match_decode(route: Route, request: AttentionRequest, plan: Plan) -> str | None:
    if request.q_len >= PREFILL_ROWS and not request.listed:
        return f"takes up to {PREFILL_ROWS - 1} query rows, not {request.q_len}"
    return _follow(route, request, plan)


def match_mla(route: Route, request: AttentionRequest, plan: Plan) -> str | None:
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
    return _narrow(request) or _follow(route, replace(request, v=None), plan)


def match_wide(route: Route, request: AttentionRequest, plan: Plan) -> str | None:
    return _narrow(request) or _follow(route, request, plan)


def match_general(request: AttentionRequest, plan: Plan) -> str | None:
    kernel = plan.instance("attention_general")
    if max(request.d, request.dv) > kernel.constants["head_dim"]:
        return f"takes head sizes up to {kernel.constants['head_dim']}, not d={request.d}, dv={request.dv}"
    sizes = [size for size in GENERAL_PREFILL_HEADS if max(request.d, request.dv) <= size]
    if call := prepare(request, plan, ELEMENTS):
        share = EVERY_SEQUENCE
        if sizes and request.q_len >= PREFILL_ROWS and not request.listed:
            attend(call, plan.instance(f"attention_general_prefill_d{sizes[0]}"), LONG_SEQUENCES)
            if not request.packed:
                return None
            share = SHORT_SEQUENCES
        attend(call, kernel, share)
    return None


def _shared(prefix: str) -> Route:
    return Route(partial(flash_kernel, prefix))


ROUTES: dict[str, tuple[Callable[[Route, AttentionRequest, Plan], str | None], Route]] = {
    "attention_hopper_prefill": (match_prefill, Route(hopper.prefill_kernel, hopper.prefill, HOPPER)),
    "attention_prefill": (match_prefill, _shared("attention_prefill")),
    "attention_hopper_decode": (match_decode, Route(hopper.decode_kernel, hopper.attend, HOPPER)),
    "attention_decode": (match_decode, _shared("attention_decode")),
    "attention_hopper_listed_mla": (
        match_mla,
        Route(hopper.listed_mla_kernel, hopper.attend_in_clusters, HOPPER),
    ),
    "attention_hopper_mla": (match_mla, Route(partial(hopper.wide_kernel, "mla"), hopper.attend, HOPPER)),
    "attention_hopper_wide": (match_wide, Route(partial(hopper.wide_kernel, "wide"), hopper.attend, HOPPER)),
    "attention_mla": (match_mla, _shared("attention_mla")),
    "attention_wide": (match_wide, _shared("attention_wide")),
}

MATCHERS: dict[str, Matcher[AttentionRequest]] = {
    name: OnlyOn(route.architecture, partial(match, route)) if route.architecture else partial(match, route)
    for name, (match, route) in ROUTES.items()
} | {"attention_general": match_general}


def _follow(route: Route, request: AttentionRequest, plan: Plan) -> str | None:
    kernel = route.find(request, plan)
    if isinstance(kernel, str):
        return kernel
    if call := prepare(request, plan, VECTORS):
        route.attend(call, kernel, EVERY_SEQUENCE)
    return None


def _narrow(request: AttentionRequest) -> str | None:
    if max(request.d, request.dv) <= LARGEST_NARROW_HEAD:
        return f"takes head sizes above {LARGEST_NARROW_HEAD}, not d={request.d}, dv={request.dv}"
    return None
