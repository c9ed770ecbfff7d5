"""Finds the compiled matrix-unit kernel for a request, or says why there is none."""

from .. import _native
from ..dispatch.cache_formats import CacheFormat
from ..dispatch.operand import Operand, ceil_div
from ..dispatch.plan import RUN_ELEMENTS, Plan
from ..dispatch.strides import VECTORS, stride_fault
from ..dispatch.targets import Instance, instances
from .request import AttentionRequest

MATRIX_TYPES = ("float16", "bfloat16")
LARGEST_NARROW_HEAD = 256
CLUSTERED_ITEMS = 40
"""A decode's items are its (sequence, KV head, tile of rows) triples. So few need a cluster each."""
FILLING_ITEMS = 400
"""So many keep a GPU evenly busy with one workgroup each."""
SHORT_ELEMENTS = 1 << 16
"""A head with no more in K is not worth a cluster's launch."""
SOLO_KEYS = 8192
"""With more, one workgroup could hold up the whole batch."""
WIDE_SPLIT_KEYS = 256
"""A row of a wide head is as large as a key, so its splits must be longer to outweigh their results."""
RESIDENT_CLUSTERS = 16
"""So many of `attention_hopper_listed_mla` fit an H100 at once, so their idle workgroups cost nothing."""


def log2_up(value: int) -> int:
    return (value - 1).bit_length()


def is_plain_out(out: Operand | None, request: AttentionRequest) -> bool:
    """Whether a kernel may store its results in `out` as they are, and is then done."""
    if out is None or request.gate or request.out_q8:
        return False
    return out.dtype == request.q.dtype and not stride_fault(out, VECTORS)


def is_wide(kernel: Instance) -> bool:
    return kernel.constants.get("value_dim", 0) > LARGEST_NARROW_HEAD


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
        if request.d <= d and request.dv <= dv:
            return kernel
    return f"takes head sizes up to d={d}, dv={dv}, not d={request.d}, dv={request.dv}"


def hopper_prefill_kernel(request: AttentionRequest, plan: Plan) -> Instance | str:
    prefix = "attention_hopper_prefill" if _bias(request) is None else "attention_hopper_biased"
    kernel = _hopper_fault(request) or flash_kernel(prefix, request, plan)
    if isinstance(kernel, str):
        return kernel

    def padded_keys(candidate: Instance) -> int:
        tokens = ceil_div(candidate.constants["rows"], max(request.head_ratio, 1))
        keys = candidate.constants["keys"]
        return ceil_div(request.window_left + request.window_right + tokens, keys) * keys

    # A narrow window may fill short tiles much better.
    short = instances(plan.target.family).get(kernel.name.replace("_prefill_", "_window_"), kernel)
    return short if padded_keys(short) < 0.8 * padded_keys(kernel) else kernel


def hopper_decode_kernel(request: AttentionRequest, plan: Plan) -> Instance | str:
    if fault := _hopper_fault(request):
        return fault
    if bias := _bias(request) or ("list of keys" if request.listed else None):
        return f"takes no {bias}"
    if request.k_format != request.v_format or request.k_format not in (CacheFormat.PLAIN, CacheFormat.Q8_0):
        return "takes k and v that are both 16-bit or both q8_0"
    solo = flash_kernel("attention_hopper_decode", request, plan)
    if isinstance(solo, str):
        return solo
    if not request.d == request.dv == solo.constants["head_dim"]:
        return f"takes whole head sizes of 64 or 128, not d={request.d}, dv={request.dv}"
    q_len = 1 if request.packed else request.q_len
    tiles = _native.attention_row_tiles(q_len, request.head_ratio, solo.constants["rows"], request.listed)
    # The only choice that looks at the batch and the capacity: both kernels give the same bits.
    items = request.sequences * request.kv_heads * tiles
    if items > CLUSTERED_ITEMS and (
        solo.constants["quantized"]  # slow to start in clusters, and so split at SOLO_KEYS
        or request.slot_bound * request.d <= SHORT_ELEMENTS
        or (items >= FILLING_ITEMS and request.slot_bound <= SOLO_KEYS)
    ):
        return solo
    return plan.instance(solo.name.replace("_decode_", "_cluster_"))


def hopper_wide_kernel(kind: str, request: AttentionRequest, plan: Plan) -> Instance | str:
    prefix = f"attention_hopper_masked_{kind}" if _bias(request) else f"attention_hopper_{kind}"
    return _hopper_fault(request) or flash_kernel(prefix, request, plan)


def hopper_listed_mla_kernel(request: AttentionRequest, plan: Plan) -> Instance | str:
    """It gives the bits of `attention_hopper_mla`, so this may look at the batch and at `out`."""
    if not request.indices or request.packed:
        return "takes `indices` for unpacked queries"
    if bias := _bias(request):
        return f"takes no {bias}"
    kernel = _hopper_fault(request) or flash_kernel("attention_hopper_listed_mla", request, plan)
    if isinstance(kernel, str):
        return kernel
    if not is_plain_out(request.out, request):
        return "takes an `out` with aligned, packed rows, and no gate or Q8 copy"
    rows, cluster, slots = kernel.constants["rows"], kernel.constants["cluster"], request.slot_bound
    if request.head_ratio > rows and request.head_ratio % rows:
        return f"takes up to {rows} heads on a KV head, or a multiple of that, not {request.head_ratio}"
    longest = 2 * WIDE_SPLIT_KEYS * cluster
    if not WIDE_SPLIT_KEYS < slots <= longest:
        return f"takes lists of {WIDE_SPLIT_KEYS + 1} to {longest} keys, not {slots}"
    tiles = request.kv_heads * _native.attention_row_tiles(request.q_len, request.head_ratio, rows, True)
    splits = _native.attention_split_limit(slots, log2_up(WIDE_SPLIT_KEYS), cluster, max(tiles, 1))
    if splits < cluster and request.sequences * tiles > RESIDENT_CLUSTERS:
        return (
            f"would leave {cluster - splits} of each {cluster} workgroups idle, in a batch that fills the GPU"
        )
    return kernel


def _hopper_fault(request: AttentionRequest) -> str | None:
    if not request.out:
        return "gives no LSE without a result"
    if request.q.dtype not in MATRIX_TYPES:
        return f"takes float16 or bfloat16 queries, not {request.q.dtype}"
    return None


def _bias(request: AttentionRequest) -> str | None:
    """What stands between the products and the softmax, besides a window."""
    if request.mask:
        return "mask"
    if request.softcap:
        return "softcap"
    if request.alibi_slopes:
        return "ALiBi"
    # Within the bounds of scores_stay_unscaled in hip/attention/scores.h.
    return None if 1e-19 < request.scale < 1e19 else f"scale of {request.scale:g}"
