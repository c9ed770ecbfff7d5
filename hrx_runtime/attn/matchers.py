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
from .arguments import prepare
from .division import EVERY_SEQUENCE, PREFILL_ROWS, Share, decode_queries, prefill_queries
from .kernels import LARGEST_NARROW_HEAD, flash_kernel
from .launches import Part, Parts, attend, decode_parts, one_part
from .request import AttentionRequest

GENERAL_PREFILL_HEADS = (64, 128, 256)


class Route(NamedTuple):
    """A family of kernels: how to find the one for a request, and how to launch it."""

    find: Callable[[AttentionRequest, Plan], Instance | str]
    parts: Parts = one_part
    architecture: str | None = None


class Decode(NamedTuple):
    """The kernel that would take a short sequence alone."""

    route: Route
    kernel: Instance


def match_prefill(route: Route, request: AttentionRequest, plan: Plan) -> str | None:
    """With packed queries, the kernel that would take a short sequence alone follows it and takes those."""
    decode = _find_decode(request, plan)
    shared = flash_kernel("attention_prefill", request, plan)
    fewest = PREFILL_ROWS
    if decode and decode.route.architecture is None and isinstance(shared, Instance):
        fewest = prefill_queries(shared, request.head_ratio)
    if request.q_len < fewest:
        return f"takes {fewest} or more query rows, not {request.q_len}"
    if request.listed:
        return "shares each key among many queries, and these have their own lists of keys"
    if not request.packed:
        return _follow(route, request, plan)
    return _follow_beside_decode(route, decode, fewest, request, plan)


def _follow_beside_decode(
    route: Route, decode: Decode | None, fewest: int, request: AttentionRequest, plan: Plan
) -> str | None:
    kernel = route.find(request, plan)
    if isinstance(kernel, str):
        return kernel
    if not decode:
        return "HRX_DISABLE turns off the decode kernels, which take a packed batch's short sequences"
    if call := prepare(request, plan, VECTORS):
        long = route.parts(request, plan, kernel, Share(min_q_len=fewest))
        attend(call, long + decode.route.parts(request, plan, decode.kernel, Share(max_q_len=fewest - 1)))
    return None


def _find_decode(request: AttentionRequest, plan: Plan) -> Decode | None:
    for name, (match, route) in ROUTES.items():
        if match is match_decode and route.architecture in (None, plan.target.architecture):
            kernel = route.find(request, plan)
            if isinstance(kernel, Instance) and not turned_off(name, kernel.name):
                return Decode(route, kernel)
    return None


def match_decode(route: Route, request: AttentionRequest, plan: Plan) -> str | None:
    kernel = route.find(request, plan)
    most = PREFILL_ROWS - 1 if isinstance(kernel, str) else decode_queries(kernel, request.head_ratio)
    if not most:
        return f"takes up to {PREFILL_ROWS} query heads of this size on a KV head, not {request.head_ratio}"
    if request.q_len > most and not request.listed:
        return f"takes up to {most} query rows, not {request.q_len}"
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
    if fault := _narrow(request):
        return fault
    decode = _find_decode(request, plan) if request.packed and not request.listed else None
    if decode and (most := decode_queries(decode.kernel, request.head_ratio)):
        return _follow_beside_decode(route, decode, most + 1, request, plan)
    return _follow(route, request, plan)


def match_general(request: AttentionRequest, plan: Plan) -> str | None:
    kernel = plan.instance("attention_general")
    if max(request.d, request.dv) > kernel.constants["head_dim"]:
        return f"takes head sizes up to {kernel.constants['head_dim']}, not d={request.d}, dv={request.dv}"
    sizes = [size for size in GENERAL_PREFILL_HEADS if max(request.d, request.dv) <= size]
    if call := prepare(request, plan, ELEMENTS):
        parts = [Part(kernel, EVERY_SEQUENCE)]
        if sizes and request.q_len >= PREFILL_ROWS and not request.listed:
            parts = [
                Part(plan.instance(f"attention_general_prefill_d{sizes[0]}"), Share(min_q_len=PREFILL_ROWS))
            ]
            if request.packed:
                parts.append(Part(kernel, Share(max_q_len=PREFILL_ROWS - 1)))
        attend(call, parts)
    return None


def _shared(prefix: str, parts: Parts = one_part) -> Route:
    return Route(partial(flash_kernel, prefix), parts)


ROUTES: dict[str, tuple[Callable[[Route, AttentionRequest, Plan], str | None], Route]] = {
    "attention_hopper_prefill": (match_prefill, Route(hopper.prefill_kernel, hopper.prefill_parts, HOPPER)),
    "attention_prefill": (match_prefill, _shared("attention_prefill")),
    "attention_hopper_decode": (match_decode, Route(hopper.decode_kernel, hopper.decode_parts, HOPPER)),
    "attention_decode": (match_decode, _shared("attention_decode", decode_parts)),
    "attention_hopper_listed_mla": (
        match_mla,
        Route(hopper.listed_mla_kernel, hopper.parts_in_clusters, HOPPER),
    ),
    "attention_hopper_mla": (match_mla, Route(partial(hopper.wide_kernel, "mla"), hopper.parts, HOPPER)),
    "attention_hopper_wide": (match_wide, Route(partial(hopper.wide_kernel, "wide"), hopper.parts, HOPPER)),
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
        attend(call, route.parts(request, plan, kernel, EVERY_SEQUENCE))
    return None


def _narrow(request: AttentionRequest) -> str | None:
    if max(request.d, request.dv) <= LARGEST_NARROW_HEAD:
        return f"takes head sizes above {LARGEST_NARROW_HEAD}, not d={request.d}, dv={request.dv}"
    return None
