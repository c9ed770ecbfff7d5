"""Validation and matchers of `attention_backward`. hip/gradients/attention_rows.h has the maths."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from .. import _native
from ..attn.arguments import Fields, prepare
from ..attn.division import EVERY_SEQUENCE, SplitRule
from ..attn.kernels import MATRIX_TYPES
from ..attn.launches import Part, attend
from ..attn.request import AttentionRequest
from ..attn.validation import validate_attention
from ..dispatch import validation as check
from ..dispatch.operand import Operand, ceil_div
from ..dispatch.plan import RUN_ELEMENTS, Plan
from ..dispatch.registry import Operands, Operation, Parameter
from ..dispatch.strides import ELEMENTS, VECTORS, Access, stride_fault
from ..dispatch.targets import Instance
from .planning import declare_gradients, incoming, of_forward, sum_columns, validate_forward

LAYOUT = "AttentionBackwardParams"
MATRIX_HEADS = (64, 128, 256)
GENERAL_HEADS = (256, 1024)
ROW_TERMS = 4
FILLING_ROUNDS = 1.5
"""Of workgroups on the GPU. A causal mask gives the first keys twice the mean work; later ones fill in."""


@dataclass(frozen=True)
class BackwardRequest:
    forward: AttentionRequest
    v: Operand
    out: Operand
    lse: Operand
    grad_out: Operand
    grad_lse: Operand | None
    gradients: Mapping[str, Operand]

    @property
    def head_size(self) -> int:
        return max(self.forward.d, self.forward.dv)


def _validate(
    plan: Plan,
    operands: Operands,
    scale: object,
    causal: object,
    window_size: object,
    softcap: object,
    k_scale: object,
    v_scale: object,
) -> BackwardRequest:
    k, v, out, lse = (check.required(operands.get(name), name) for name in ("k", "v", "out", "lse"))
    for cache in (k, v):
        check.expect_dtype(cache, check.ELEMENT_TYPES)
    options = scale, causal, window_size, softcap, None, k_scale, v_scale, False
    forward = validate_forward(validate_attention, plan, {**operands, "out": None}, *options)
    rows, grad_lse = forward.row_axes, operands.get("grad_lse")
    check.expect(out, [forward.q.dtype], **rows, dv=forward.dv)
    check.expect(lse, ["float32"], **rows)
    check.expect(grad_lse, check.FLOAT_TYPES, **rows)
    grad_out = incoming(operands, "grad_out", out.shape)
    gradients = declare_gradients(plan, operands, "q", "k", "v", "sinks", "gate")
    return BackwardRequest(forward, v, out, lse, grad_out, grad_lse, gradients)


def _match_matrix(request: BackwardRequest, plan: Plan) -> str | None:
    forward = request.forward
    types = list(dict.fromkeys(x.dtype for x in (forward.q, forward.k, request.v)))
    if len(types) > 1 or types[0] not in MATRIX_TYPES:
        return f"takes q, k and v of one 16-bit type, not {' and '.join(types)}"
    if forward.d % RUN_ELEMENTS or forward.dv % RUN_ELEMENTS:
        return f"takes head sizes that are multiples of {RUN_ELEMENTS}, not d={forward.d}, dv={forward.dv}"
    return _match(request, plan, "attention_backward_{side}_d{size}_" + types[0], MATRIX_HEADS, VECTORS)


def _match_general(request: BackwardRequest, plan: Plan) -> str | None:
    return _match(request, plan, "attention_backward_general_{side}_d{size}", GENERAL_HEADS, ELEMENTS)


def _match(
    request: BackwardRequest, plan: Plan, names: str, sizes: tuple[int, ...], access: Access
) -> str | None:
    forward, gradients = request.forward, request.gradients
    if request.head_size > sizes[-1]:
        return f"takes head sizes up to {sizes[-1]}, not d={forward.d}, dv={forward.dv}"
    size = min(size for size in sizes if size >= request.head_size)
    queries, keys = (plan.instance(names.format(side=side, size=size)) for side in ("queries", "keys"))
    call = prepare(replace(forward, out=plan.read(request.out), lse=plan.read(request.lse)), plan, access)
    if call is None:
        for gradient in gradients.values():
            sum_columns(plan, None, plan.write(gradient))
        return None

    own = _own_fields(request, plan, access)
    fields = of_forward(call.fields) | own
    rows = plan.instance("attention_backward_rows")
    row_threads = request.lse.size * rows.constants["row_lanes"]
    plan.launch(rows, ceil_div(row_threads, rows.threads), LAYOUT, **fields)

    def launch_queries(plan: Plan, kernel: Instance, items: int, divided: Fields) -> None:
        plan.launch(kernel, items, LAYOUT, **of_forward(divided), **own)

    attend(call, [Part(queries, EVERY_SEQUENCE, SplitRule(), launch_queries)])
    _launch_keys(forward, plan, keys, fields)
    if isinstance(sink_terms := own.get("sink_terms"), Operand):
        sum_columns(plan, sink_terms, gradients["grad_sinks"])
    return None


def _own_fields(request: BackwardRequest, plan: Plan, access: Access) -> Fields:
    forward, grad_out = request.forward, plan.read(request.grad_out)
    dtype = forward.q.dtype if access == VECTORS else "float32"
    unusable = access == VECTORS and (grad_out.dtype != dtype or stride_fault(grad_out, access))
    differs = forward.gate or forward.v_scale != 1 or unusable
    fields: Fields = {
        "grad_out": grad_out,
        "grad_lse": plan.read_optional(request.grad_lse),
        "grad_mean": plan.temporary("grad_mean", dtype, grad_out.shape) if differs else grad_out,
        "grad_gate": request.gradients.get("grad_gate"),
        "row_terms": plan.temporary("row_terms", "float32", (*request.lse.shape, ROW_TERMS)),
        **{name: plan.write(request.gradients[name], access) for name in ("grad_q", "grad_k", "grad_v")},
    }
    if forward.sinks:
        tokens = math.prod(request.lse.shape[:-1])
        fields["sink_terms"] = plan.temporary("sink_terms", "float32", (tokens, forward.q_heads))
    return fields


def _launch_keys(forward: AttentionRequest, plan: Plan, kernel: Instance, fields: Fields) -> None:
    """With the slots that `find_key_work` in hip/gradients/key_work.h numbers."""
    tile_keys, packed = kernel.constants["rows"], bool(forward.cu_seqlens_k)
    if packed:
        slots = forward.capacity // tile_keys + forward.sequences + 1
    else:
        slots = forward.sequences * ceil_div(forward.capacity, tile_keys)
    resident = kernel.constants.get("resident_groups", 0) * plan.target.compute_units
    filling_tiles = math.ceil(FILLING_ROUNDS * resident / forward.kv_heads)
    sequence_slots = _sequence_splits(forward, tile_keys, filling_tiles)
    if not sequence_slots:
        plan.launch(kernel, slots * forward.kv_heads, LAYOUT, **fields)
        return

    split_slots = forward.sequences * sequence_slots
    by_rows = _native.attention_most_row_splits(tile_keys, forward.q_len * forward.head_ratio)
    if forward.packed and by_rows < split_slots:
        split_slots, sequence_slots = by_rows, 0
    shape = (split_slots, forward.kv_heads, 2 * tile_keys, kernel.constants["head_dim"])
    fields = fields | {
        "partial_sums": plan.temporary("partial_sums", "float32", shape),
        "filling_tiles": filling_tiles,
        "tile_keys": tile_keys,
        "sequence_slots": sequence_slots,
    }
    for each in (kernel, plan.instance("attention_backward_merge_rows")):
        plan.launch(each, (slots + split_slots) * forward.kv_heads, LAYOUT, **fields)


def _sequence_splits(forward: AttentionRequest, tile_keys: int, filling_tiles: int) -> int:
    """The most (tile, split) pairs of one sequence, or 0 if none can be split."""
    rows, tiles = forward.q_len * forward.head_ratio, ceil_div(forward.capacity, tile_keys)
    known = not (forward.kv_lens or forward.cu_seqlens_k)
    counts = [tiles] if known else range(1, min(tiles, filling_tiles) + 1)
    splits = {n: _native.attention_row_splits(filling_tiles, tile_keys, n * tile_keys, rows) for n in counts}
    return max((count * each for count, each in splits.items() if each > 1), default=0)


ATTENTION_BACKWARD = Operation(
    "attention_backward",
    (
        *map(Parameter, ("grad_out", "q", "k", "v", "out", "lse", "grad_lse", "mask")),
        *(Parameter(name, small="real") for name in ("sinks", "alibi_slopes")),
        Parameter("gate"),
        *(Parameter(name, small="integer") for name in ("kv_lens", "cu_seqlens_q", "cu_seqlens_k")),
        *map(Parameter, ("grad_q", "grad_k", "grad_v")),
    ),
    _validate,
    {"attention_backward": _match_matrix, "attention_backward_general": _match_general},
)
