"""Which attention kernel takes a request, and with what grid.

The choice of kernel and the splits follow from one sequence's lengths and heads, never from the batch or
the cache's capacity: those only size the grid. That keeps a sequence's bits its own.
"""

from .. import _native
from ..dispatch.operand import ceil_div
from ..dispatch.plan import RUN_ELEMENTS, Plan
from ..dispatch.registry import MAX_EXTENT, Matcher
from ..dispatch.strides import ELEMENTS, VECTORS, Access
from ..dispatch.targets import Instance, instances
from .request import AttentionRequest

PREFILL_ROWS = 16
GROUPS_FOR_ONE_SEQUENCE = 256
"""A long decode is split until it fills a large GPU by itself."""
MAX_SPLITS = 64
CACHE_BYTES = 32 << 20
"""The last-level cache that prefill counts on: gfx1151's, and less than gfx1100's or the H100's."""
MERGE_CHANNELS = 32
"""A wave of the merge takes this many channels of one row."""
WAVE_SIZE = 32


def match_prefill(request: AttentionRequest, plan: Plan) -> str | None:
    if request.q_len < PREFILL_ROWS:
        return f"takes {PREFILL_ROWS} or more query rows, not {request.q_len}"
    return _match_flash("attention_prefill", request, plan)


def match_decode(request: AttentionRequest, plan: Plan) -> str | None:
    if request.q_len >= PREFILL_ROWS:
        return f"takes up to {PREFILL_ROWS - 1} query rows, not {request.q_len}"
    return _match_flash("attention_decode", request, plan)


def match_general(request: AttentionRequest, plan: Plan) -> str | None:
    kernel = plan.instance("attention_general")
    if max(request.d, request.dv) > kernel.constants["head_dim"]:
        return _head_size_reason(request, kernel.constants["head_dim"])
    return _launch(kernel, ELEMENTS, request, plan)


MATCHERS: dict[str, Matcher[AttentionRequest]] = {
    "attention_prefill": match_prefill,
    "attention_decode": match_decode,
    "attention_general": match_general,
}


def _head_size_reason(request: AttentionRequest, limit: int) -> str:
    return f"takes head sizes up to {limit}, not d={request.d}, dv={request.dv}"


def _match_flash(prefix: str, request: AttentionRequest, plan: Plan) -> str | None:
    element = request.k.dtype
    kernels = [
        kernel
        for kernel in instances(plan.target.family).values()
        if kernel.group.startswith(prefix) and kernel.element == element
    ]
    if not kernels:
        return f"takes float16 or bfloat16 keys, not {element}"
    if request.v and request.v.dtype != element:
        return f"takes k and v of one type, not {element} and {request.v.dtype}"
    if request.q.dtype not in (element, "float32"):
        return f"takes {element} or float32 queries over {element} keys, not {request.q.dtype}"
    if request.d % RUN_ELEMENTS or request.dv % RUN_ELEMENTS:
        return f"takes head sizes that are multiples of {RUN_ELEMENTS}, not d={request.d}, dv={request.dv}"
    kernels.sort(key=lambda kernel: kernel.constants["head_dim"])
    for kernel in kernels:
        if max(request.d, request.dv) <= kernel.constants["head_dim"]:
            return _launch(kernel, VECTORS, request, plan)
    return _head_size_reason(request, kernels[-1].constants["head_dim"])


def _launch(kernel: Instance, access: Access, request: AttentionRequest, plan: Plan) -> str | None:
    if request.q.size == 0:
        return None
    rows = request.q_len * request.head_ratio
    if rows > MAX_EXTENT:
        return f"takes up to {MAX_EXTENT} (token, head) rows for each KV head, not {rows}"
    row_tiles = ceil_div(rows, kernel.constants["rows"])
    all_heads = request.batch * request.kv_heads
    if request.q_len < PREFILL_ROWS:
        max_splits = min(max(GROUPS_FOR_ONE_SEQUENCE // (request.kv_heads * row_tiles), 1), MAX_SPLITS)
        heads_together = request.kv_heads
    else:
        max_splits = 1
        head_bytes = request.key_bound * (request.d + request.dv) * request.k.element_bytes
        heads_together = min(max(CACHE_BYTES // head_bytes, 1), all_heads)
    splits = _native.attention_split_limit(request.key_bound, max_splits)

    split_means = split_states = None
    if splits > 1:
        per_split = (request.batch, request.q_len, request.q_heads, splits)
        channels = ceil_div(request.dv, RUN_ELEMENTS) * RUN_ELEMENTS
        split_means = plan.temporary("split_means", "float32", (*per_split, channels))
        split_states = plan.temporary("split_states", "float32", (*per_split, 2))

    plan.launch(
        kernel,
        all_heads * row_tiles * splits,
        "AttentionParams",
        q=plan.read(request.q, access),
        k=plan.read(request.k, access),
        v=plan.read_optional(request.v, access),
        out=request.out and plan.write(request.out),
        lse=request.lse,
        mask=plan.read_optional(request.mask),
        sinks=plan.read_optional(request.sinks),
        alibi_slopes=plan.read_optional(request.alibi_slopes),
        kv_lens=plan.read_optional(request.kv_lens),
        split_means=split_means,
        split_states=split_states,
        scale=request.scale,
        softcap=request.softcap,
        window_left=request.window_left,
        window_right=request.window_right,
        head_ratio=request.head_ratio,
        row_tiles=row_tiles,
        grid_splits=splits,
        max_splits=max_splits,
        heads_together=heads_together,
    )
    if splits > 1:
        merge = plan.instance("attention_merge_splits")
        waves = request.q.size // request.d * max(ceil_div(request.dv, MERGE_CHANNELS), 1)
        plan.launch(
            merge, ceil_div(waves * WAVE_SIZE, merge.threads), "AttentionParams", **plan.steps[-1].fields
        )
    return None
