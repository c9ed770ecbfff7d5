"""Which attention kernel takes a request.

The choice follows from one sequence's lengths, heads and types, never from the batch, the cache's capacity
or its layout. That keeps a sequence's bits its own.
"""

from dataclasses import replace

from .._native import PREFILL_ROWS
from ..dispatch.cache_formats import CacheFormat
from ..dispatch.plan import RUN_ELEMENTS, Plan
from ..dispatch.registry import MAX_EXTENT, Matcher
from ..dispatch.strides import ELEMENTS, VECTORS, stride_fault
from ..dispatch.targets import Instance, instances
from .launches import AttentionLaunches
from .request import AttentionRequest

MATRIX_TYPES = ("float16", "bfloat16")
LARGEST_NARROW_HEAD = 256


def match_prefill(request: AttentionRequest, plan: Plan) -> str | None:
    """With packed queries, the decode kernel follows it and takes the short sequences."""
    if request.q_len < PREFILL_ROWS:
        return f"takes {PREFILL_ROWS} or more query rows, not {request.q_len}"
    if request.listed:
        return "shares each key among many queries, and these have their own lists of keys"
    prefill, decode = (
        _flash_kernel(prefix, request, plan) for prefix in ("attention_prefill", "attention_decode")
    )
    if isinstance(prefill, str):
        return prefill
    launches = AttentionLaunches(request, plan, VECTORS)
    launches.attend(prefill, PREFILL_ROWS, MAX_EXTENT)
    if request.packed and isinstance(decode, Instance):
        launches.attend(decode, 1, PREFILL_ROWS - 1)
    return None


def match_decode(request: AttentionRequest, plan: Plan) -> str | None:
    if request.q_len >= PREFILL_ROWS and not request.listed:
        return f"takes up to {PREFILL_ROWS - 1} query rows, not {request.q_len}"
    return _attend_with(_flash_kernel("attention_decode", request, plan), request, plan)


def match_mla(request: AttentionRequest, plan: Plan) -> str | None:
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
    return _attend_with(_wide_kernel("attention_mla", request, plan), replace(request, v=None), plan)


def match_wide(request: AttentionRequest, plan: Plan) -> str | None:
    return _attend_with(_wide_kernel("attention_wide", request, plan), request, plan)


def match_general(request: AttentionRequest, plan: Plan) -> str | None:
    kernel = plan.instance("attention_general")
    if max(request.d, request.dv) > kernel.constants["head_dim"]:
        return f"takes head sizes up to {kernel.constants['head_dim']}, not d={request.d}, dv={request.dv}"
    AttentionLaunches(request, plan, ELEMENTS).attend(kernel, 1, MAX_EXTENT)
    return None


MATCHERS: dict[str, Matcher[AttentionRequest]] = {
    "attention_prefill": match_prefill,
    "attention_decode": match_decode,
    "attention_mla": match_mla,
    "attention_wide": match_wide,
    "attention_general": match_general,
}


def _attend_with(kernel: Instance | str, request: AttentionRequest, plan: Plan) -> str | None:
    if isinstance(kernel, str):
        return kernel
    AttentionLaunches(request, plan, VECTORS).attend(kernel, 1, MAX_EXTENT)
    return None


def _wide_kernel(prefix: str, request: AttentionRequest, plan: Plan) -> Instance | str:
    if max(request.d, request.dv) <= LARGEST_NARROW_HEAD:
        return f"takes head sizes above {LARGEST_NARROW_HEAD}, not d={request.d}, dv={request.dv}"
    return _flash_kernel(prefix, request, plan)


def _flash_kernel(prefix: str, request: AttentionRequest, plan: Plan) -> Instance | str:
    """The smallest matrix-unit instance under `prefix` that takes the request, or why none does."""
    q, caches = request.q, [(request.k, request.k_format), (request.v, request.v_format)]
    plain = [cache.dtype for cache, cache_format in caches if cache and cache_format == CacheFormat.PLAIN]
    quantized = any(cache_format != CacheFormat.PLAIN for _, cache_format in caches)
    element = plain[0] if plain else "bfloat16" if q.dtype == "bfloat16" else "float16"
    if element not in MATRIX_TYPES:
        return f"takes float16 or bfloat16 keys, not {element}"
    if len(set(plain)) > 1:
        return f"takes k and v of one type, not {' and '.join(plain)}"
    if q.dtype not in (element, "float32"):
        return f"takes {element} or float32 queries over {element} keys, not {q.dtype}"
    if request.d % RUN_ELEMENTS or request.dv % RUN_ELEMENTS:
        return f"takes head sizes that are multiples of {RUN_ELEMENTS}, not d={request.d}, dv={request.dv}"

    kernels = [
        kernel
        for kernel in instances(plan.target.family).values()
        if kernel.group.startswith(prefix)
        and (kernel.element, kernel.constants["quantized"]) == (element, quantized)
    ]
    if not kernels:
        return "takes no quantised cache"
    for kernel in sorted(kernels, key=lambda kernel: kernel.constants["head_dim"]):
        d, dv = kernel.constants["head_dim"], kernel.constants["value_dim"]
        if request.d <= d and request.dv <= dv:
            return kernel
    return f"takes head sizes up to d={d}, dv={dv}, not d={request.d}, dv={request.dv}"
