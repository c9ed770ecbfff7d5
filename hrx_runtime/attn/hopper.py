"""The planning of Hopper's own attention kernels: which calls they take, their splits and their grids."""

from .. import _native
from ..dispatch.cache_formats import CacheFormat
from ..dispatch.errors import UnsupportedError
from ..dispatch.operand import ceil_div
from ..dispatch.plan import Plan
from ..dispatch.registry import MAX_EXTENT
from ..dispatch.switches import turned_off
from ..dispatch.targets import Instance, instances
from .arguments import Fields, is_plain_out
from .division import Share, SplitRule
from .kernels import MATRIX_TYPES, flash_kernel
from .launches import Part, Parts, one_part
from .launches import decode_parts as shared_decode_parts
from .request import AttentionRequest

FILLING_GROUPS = 256
MOST_SPLITS = 64
SECTIONED_SPLIT_KEYS = 4096
"""For a decode, which spreads a split over a cluster by itself."""
FILLING_HEADS = 8
"""The clusters of this many KV heads take all of the memory's bandwidth, unsplit."""
TENSOR_MAP_BYTES = 128
CLUSTERED_ITEMS = 40
"""A decode's items are its (sequence, KV head, tile of rows) triples. So few need a cluster each."""
FILLING_ITEMS = 400
"""So many keep a GPU evenly busy with one workgroup each."""
SHORT_ELEMENTS = 1 << 16
"""A head with no more in K is not worth a cluster's launch."""
SOLO_KEYS = 8192
"""With more, one workgroup could hold up the whole batch."""
THIN_PREFILL_KEYS = 1024
"""With more, a few queries are better off with the shared prefill, which can split keys."""
THIN_Q8_KEYS = 2 * SOLO_KEYS
"""With more, the shared decode's finer splits repay its second launch."""
WIDE_SPLIT_KEYS = 256
"""A row of a wide head is as large as a key, so its splits must be longer to outweigh their results."""
RESIDENT_CLUSTERS = 16
"""So many of `attention_hopper_listed_mla` fit an H100 at once, so their idle workgroups cost nothing."""


def prefill_kernel(request: AttentionRequest, plan: Plan) -> Instance | str:
    prefix = "attention_hopper_prefill" if _bias(request) is None else "attention_hopper_biased"
    kernel = _hopper_fault(request) or flash_kernel(prefix, request, plan)
    if isinstance(kernel, str):
        return kernel

    if 128 < request.d <= 192 and request.dv <= 128:
        return f"would pad d={request.d}, dv={request.dv} to 256, and the shared kernel is then faster"

    def padded_keys(candidate: Instance) -> int:
        tokens = ceil_div(candidate.constants["rows"], max(request.head_ratio, 1))
        keys = candidate.constants["keys"]
        return ceil_div(request.window_left + request.window_right + tokens, keys) * keys

    # A narrow window may fill short tiles much better.
    short = instances(plan.target.family).get(kernel.name.replace("_prefill_", "_window_"), kernel)
    return short if padded_keys(short) < 0.8 * padded_keys(kernel) else kernel


def decode_kernel(request: AttentionRequest, plan: Plan) -> Instance | str:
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


def wide_kernel(kind: str, request: AttentionRequest, plan: Plan) -> Instance | str:
    prefix = f"attention_hopper_masked_{kind}" if _bias(request) else f"attention_hopper_{kind}"
    return _hopper_fault(request) or flash_kernel(prefix, request, plan)


def listed_mla_kernel(request: AttentionRequest, plan: Plan) -> Instance | str:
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
    splits = _cluster_splits(kernel, request)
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


def parts(request: AttentionRequest, _: Plan, kernel: Instance, share: Share) -> list[Part]:
    return [Part(kernel, share, _split_rule(kernel, request), _launch)]


def parts_in_clusters(request: AttentionRequest, _: Plan, kernel: Instance, share: Share) -> list[Part]:
    """The kernel joins its splits by itself, with no workspace or merge."""

    def launch(plan: Plan, kernel: Instance, items: int, fields: Fields) -> None:
        _launch(plan, kernel, items, fields | {"cluster_splits": _cluster_splits(kernel, request)})

    return [Part(kernel, share, SplitRule(), launch)]


def prefill_parts(request: AttentionRequest, plan: Plan, kernel: Instance, share: Share) -> list[Part]:
    """It cannot split keys, so the shared kernel takes the sequences that would leave the GPU half idle."""
    tiles = plan.target.compute_units // 2 // request.kv_heads
    thin_q_len = tiles * kernel.constants["rows"] // request.head_ratio
    thin = share._replace(max_q_len=thin_q_len, thin_q_len=thin_q_len, thin_keys=THIN_PREFILL_KEYS)
    own = Part(kernel, share, SplitRule(), _launch)
    return _leave_thin(request, plan, own, "attention_prefill", one_part, thin)


def decode_parts(request: AttentionRequest, plan: Plan, kernel: Instance, share: Share) -> list[Part]:
    (own,) = parts(request, plan, kernel, share)
    if not kernel.constants["quantized"]:
        return [own]
    thin = share._replace(thin_q_len=share.max_q_len, thin_keys=THIN_Q8_KEYS)
    return _leave_thin(request, plan, own, "attention_decode", shared_decode_parts, thin)


def _leave_thin(
    request: AttentionRequest, plan: Plan, own: Part, matcher: str, parts_of: Parts, thin: Share
) -> list[Part]:
    """`own` takes what the shared kernel of `matcher` does not. Only the device may know which that is."""
    shared = flash_kernel(matcher, request, plan)
    q_len = thin.min_q_len if request.packed else request.q_len

    def is_thin(keys: int) -> bool:
        return _native.attention_is_thin(keys, q_len * request.head_ratio, thin.thin_keys)

    if (
        isinstance(shared, str)
        or turned_off(matcher, shared.name)
        or q_len > thin.thin_q_len
        or not is_thin(request.slot_bound_for(min(thin.thin_q_len, request.q_len)))
    ):
        return [own]
    others = parts_of(request, plan, shared, thin._replace(takes_thin=True))
    fewest_keys = min(request.key_bound // 2 + 1, request.slot_bound)
    if not (request.packed or request.kv_lens) and is_thin(fewest_keys):
        return others
    return [*others, own._replace(share=thin._replace(max_q_len=own.share.max_q_len))]


def _split_rule(kernel: Instance, request: AttentionRequest) -> SplitRule:
    if "sections" not in kernel.constants:
        keys = WIDE_SPLIT_KEYS
    elif request.kv_heads < FILLING_HEADS:
        keys = SECTIONED_SPLIT_KEYS
    elif kernel.constants["quantized"]:
        keys = SOLO_KEYS
    else:
        return SplitRule()
    return SplitRule(
        most_groups=FILLING_GROUPS // kernel.constants.get("sections", 1),
        most_splits=MOST_SPLITS,
        short_bits=keys.bit_length() - 1,
        short_splits=kernel.constants["short_splits"],
        short_rows=MAX_EXTENT,
        keys_for_each_group=2 * keys,
        long_keys=2 * keys,
    )


def _cluster_splits(kernel: Instance, request: AttentionRequest) -> int:
    tiles = _native.attention_row_tiles(request.q_len, request.head_ratio, kernel.constants["rows"], True)
    groups = max(tiles * request.kv_heads, 1)
    return _native.attention_split_limit(
        _split_rule(kernel, request), request.slot_bound, request.head_ratio, groups
    )


def _launch(plan: Plan, kernel: Instance, items: int, fields: Fields) -> None:
    groups = items * kernel.constants["cluster"]
    if kernel.constants.get("persistent"):
        if items > MAX_EXTENT:
            raise UnsupportedError(f"takes up to {MAX_EXTENT} tiles of rows, not {items}; split the batch")
        groups = min(items, plan.target.compute_units)
        maps = plan.temporary("tensor_maps", "uint8", ((2 * groups + 1) * TENSOR_MAP_BYTES,))
        fields = fields | {"tensor_maps": maps}
    plan.launch(kernel, groups, "AttentionParams", work_items=items, **fields)
