"""Finds the compiled matrix-unit kernel for a request, or says why there is none."""

from ..dispatch.cache_formats import CacheFormat
from ..dispatch.plan import RUN_ELEMENTS, Plan
from ..dispatch.targets import Instance, instances
from .request import AttentionRequest

MATRIX_TYPES = ("float16", "bfloat16")
LARGEST_NARROW_HEAD = 256


def largest_head() -> int:
    return instances("gfx11")["attention_general"].constants["head_dim"]


def flash_kernel(prefix: str, request: AttentionRequest, plan: Plan) -> Instance | str:
    """The smallest instance under `prefix` that takes the request."""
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
        dv = d if kernel.constants.get("slices_values") else dv
        if request.d <= d and request.dv <= dv:
            return kernel
    return f"takes head sizes up to d={d}, dv={dv}, not d={request.d}, dv={request.dv}"


def dense_twin(kernel: Instance, plan: Plan) -> Instance | None:
    """For a prefill kernel, the one that gives the same bits from a 16-bit copy of the cache."""
    if not kernel.group.startswith("attention_prefill"):
        return None
    return plan.instance(f"attention_prefill_d{kernel.constants['head_dim']}_{kernel.element}")
