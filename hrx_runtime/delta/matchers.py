"""Which delta-rule kernels take a request, and with what grids.

Whether a sequence is chunked follows from its own length. Packed lengths are known only on the device, so
both kinds of kernel are then launched, and each passes over the other's tokens.
"""

from functools import partial

from ..dispatch.operand import ceil_div
from ..dispatch.plan import FieldValue, Plan
from ..dispatch.registry import MAX_EXTENT, Matcher
from ..dispatch.strides import NESTED
from ..dispatch.switches import turned_off
from ..dispatch.targets import HOPPER, Instance
from .norm import NormRequest, launch_norm
from .request import DeltaRequest
from .step import launch_server_step, match_step, server_step_name, step_fault

MIN_CHUNKED_TOKENS = 16
TUNED_WIDTHS = (64, 128)
"""A narrower key is padded to the next of these."""
MIN_KDA_COLUMNS = 16
"""With fewer, most of a tile would be idle, and the workspace would dwarf the inputs."""
HOPPER_SCAN = "delta_scan_hopper_d128"
FEW_HEADS = 128
"""Below this many in the batch, whole heads would leave a large GPU idle. Splitting them changes no bit."""


def match_prefill(request: DeltaRequest, plan: Plan) -> str | None:
    if request.per_channel_decay and request.dv < MIN_KDA_COLUMNS:
        return f"with a decay for each channel, takes dv from {MIN_KDA_COLUMNS}, not {request.dv}"
    tokens = request.sequences.tokens - request.sequences.snapshot_count
    if tokens < MIN_CHUNKED_TOKENS:
        return f"takes {MIN_CHUNKED_TOKENS} or more tokens without a snapshot, not {max(tokens, 0)}"
    return _match_tuned(request, plan, chunked=True)


def match_general(request: DeltaRequest, plan: Plan) -> str | None:
    limit = plan.instance("delta_general").constants["head_dim"]
    if request.dk > limit:
        return _width_reason(request, limit)
    return _launch(request, plan, "delta_general", None)


def _match_tuned(request: DeltaRequest, plan: Plan, *, chunked: bool) -> str | None:
    for width in TUNED_WIDTHS:
        if request.dk <= width:
            split = width == 128 and _few_heads(request) and not request.output_norm
            name = f"delta_decode_split_d{width}" if split else f"delta_decode_d{width}"
            return _launch(request, plan, name, width if chunked else None)
    return _width_reason(request, TUNED_WIDTHS[-1])


MATCHERS: dict[str, Matcher[DeltaRequest]] = {
    "delta_prefill": match_prefill,
    "delta_step": match_step,
    "delta_decode": partial(_match_tuned, chunked=False),
    "delta_general": match_general,
}


def _few_heads(request: DeltaRequest) -> bool:
    return request.sequences.count * request.v_heads < FEW_HEADS


def _width_reason(request: DeltaRequest, limit: int) -> str:
    return f"takes key widths up to {limit}, not dk={request.dk}"


def _launch(request: DeltaRequest, plan: Plan, recurrent_name: str, chunked_width: int | None) -> str | None:
    sequences, norm = request.sequences, request.output_norm
    all_heads = sequences.count * request.v_heads
    if all_heads == 0:
        return None
    recurrent = plan.instance(recurrent_name)
    g = plan.read(request.g)
    fields: dict[str, FieldValue] = {
        "q": plan.read(request.q, NESTED),
        "k": plan.read(request.k, NESTED),
        "v": plan.read(request.v, NESTED),
        "g": g if request.per_channel_decay else g.with_new_axis(3),
        "beta": plan.read(request.beta),
        "scale": request.scale,
        "l2norm": request.l2norm,
        "root_eps": request.root_eps,
        "tiled_heads": request.tiled_heads,
        "min_chunked_tokens": MIN_CHUNKED_TOKENS if chunked_width else MAX_EXTENT + 1,
        **sequences.fields(plan),
    }

    # The norm is fused where one workgroup has a whole row. Elsewhere it reads float32, for the same bits.
    separate_norm = None
    if norm and (chunked_width or request.dv > recurrent.constants["columns"]):
        separate_norm = NormRequest(
            plan.temporary("unnormalised", "float32", request.out.shape), request.out, norm
        )
    elif norm:
        fields |= {"norm_gate": plan.read_optional(norm.gate), **norm.fields(plan)}
    fields["out"] = out = separate_norm.x if separate_norm else plan.write(request.out)

    if chunked_width:
        _launch_chunked(request, plan, chunked_width, fields)
    if chunked_width and not (step_fault(request) or turned_off("delta_step", server_step_name(request))):
        launch_server_step(request, plan, out, None, MIN_CHUNKED_TOKENS)
    elif not chunked_width or sequences.cu_seqlens or sequences.state_indices or sequences.snapshot_count:
        plan.launch(recurrent, scan_groups(request, recurrent), "DeltaParams", **fields)
    return launch_norm(separate_norm, plan) if separate_norm else None


def _launch_chunked(request: DeltaRequest, plan: Plan, width: int, fields: dict[str, FieldValue]) -> None:
    shape = "kda_d128" if request.per_channel_decay else f"d{width}"
    solve, scan = plan.instance(f"delta_solve_{shape}"), _choose_scan(request, plan, shape)
    slots = request.sequences.tile_slots(solve.constants["tokens"])
    records = plan.temporary("records", "uint8", (slots, request.v_heads, solve.constants["record_bytes"]))
    solves = slots * (request.v_heads if request.per_channel_decay else request.k_heads)
    plan.launch(solve, solves, "DeltaParams", **fields, records=records)
    plan.launch(scan, scan_groups(request, scan), "DeltaParams", **fields, records=records)


def _choose_scan(request: DeltaRequest, plan: Plan, shape: str) -> Instance:
    """All three give the same bits, so this may look at the batch."""
    whole = plan.instance(f"delta_scan_{shape}")
    if shape != "d128" or request.k.dtype == "float32":
        return whole
    split = plan.instance("delta_scan_split_d128")
    if scan_groups(request, split) <= plan.target.compute_units and not turned_off(split.name):
        return split
    on_hopper = plan.target.architecture == HOPPER and not turned_off(HOPPER_SCAN)
    return plan.instance(HOPPER_SCAN) if on_hopper else whole


def scan_groups(request: DeltaRequest, scan: Instance) -> int:
    return request.sequences.count * request.v_heads * ceil_div(request.dv, scan.constants["columns"])
