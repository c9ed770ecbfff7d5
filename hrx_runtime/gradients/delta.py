"""Validation and matchers of `gated_delta_rule_backward`.

hip/gradients/delta_spans.h and delta_chunk.h have the maths.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..delta.matchers import MATCHERS, scan_groups
from ..delta.norm import ROW_LANES, Formula, NormRequest, launch_norm
from ..delta.request import DeltaRequest, validate_delta
from ..dispatch import validation as check
from ..dispatch.operand import Operand, ceil_div
from ..dispatch.plan import RUN_ELEMENTS, FieldValue, Plan
from ..dispatch.registry import Operands, Operation, Parameter
from ..dispatch.targets import Instance
from .norm import NormBackward, launch_norm_backward
from .planning import declare_gradients, incoming, of_forward, validate_forward

LAYOUT = "DeltaBackwardParams"
KEY_WIDTHS = (128, 512)
FORWARDS, BACKWARDS = DIRECTIONS = range(2)

Fields = dict[str, FieldValue]


@dataclass(frozen=True)
class DeltaBackward:
    forward: DeltaRequest
    grad_out: Operand
    grad_final_state: Operand | None
    gradients: Mapping[str, Operand]


def _validate(
    plan: Plan,
    operands: Operands,
    scale: object,
    l2norm: object,
    eps: object,
    head_map: object,
    norm_eps: object,
    norm_activation: object,
) -> DeltaBackward:
    options = scale, l2norm, eps, head_map, norm_eps, norm_activation
    forward = validate_forward(validate_delta, plan, operands, *options)
    grad_out, grad_final_state = (
        incoming(operands, "grad_out", forward.v.shape),
        operands.get("grad_final_state"),
    )
    check.expect_like(grad_final_state, ["float32"], forward.sequences.final_state.shape)
    names = "q", "k", "v", "g", "beta", "initial_state", "norm_gate", "norm_weight"
    return DeltaBackward(forward, grad_out, grad_final_state, declare_gradients(plan, operands, *names))


def _match_matrix(request: DeltaBackward, plan: Plan) -> str | None:
    forward, sequences = request.forward, request.forward.sequences
    solve, scan, tokens = (
        plan.instance(f"delta_backward_chunk_{name}") for name in ("solve", "scan", "tokens")
    )
    if reason := _matrix_fault(forward, solve.constants["width"]):
        return reason
    written = {name: plan.write(request.gradients[f"grad_{name}"]) for name in "qkv"}
    fields = _fields(request, plan, {"q": forward.q, "k": forward.k}, written)
    if forward.output_norm:
        out = plan.temporary("unnormalised", "float32", forward.v.shape)
        _repeat_forward(forward, plan, out)
        fields |= _through_output_norm(request, plan, forward.output_norm, out)
    slots = sequences.tile_slots(solve.constants["tokens"])
    for name, heads, size in (
        ("forward.records", forward.v_heads, "record_bytes"),
        ("key_records", forward.k_heads, "key_record_bytes"),
    ):
        fields[name] = plan.temporary("records", "uint8", (slots, heads, solve.constants[size]))
    plan.launch(solve, slots * forward.v_heads, LAYOUT, **fields)
    plan.launch(scan, len(DIRECTIONS) * scan_groups(forward, scan), LAYOUT, **fields)
    plan.launch(tokens, slots * forward.k_heads, LAYOUT, **fields)
    return None


def _matrix_fault(forward: DeltaRequest, width: int) -> str | None:
    # Only then does plain autograd round more than float16 operands do.
    if not forward.l2norm or {forward.q.dtype, forward.k.dtype} != {"bfloat16"}:
        return "takes bfloat16 q and k with l2norm"
    if forward.per_channel_decay:
        return "takes one decay for each head, not one for each channel"
    if max(forward.dk, forward.dv) > width:
        return f"takes head sizes up to {width}, not dk={forward.dk}, dv={forward.dv}"
    return None if forward.v.size and forward.sequences.count else "takes at least one token"


def _repeat_forward(forward: DeltaRequest, plan: Plan, out: Operand) -> None:
    with plan.scratch():
        final_state = plan.temporary("final_state", "float32", forward.sequences.final_state.shape)
        sequences = replace(forward.sequences, final_state=final_state)
        unnormalised = replace(forward, out=out, output_norm=None, sequences=sequences)
        if MATCHERS["delta_prefill"](unnormalised, plan):
            MATCHERS["delta_decode"](unnormalised, plan)


def _through_output_norm(request: DeltaBackward, plan: Plan, norm: Formula, out: Operand) -> Fields:
    """Replaces the unnormalised output by its gradient."""
    of_norm = request.gradients["grad_norm_gate"], request.gradients.get("grad_norm_weight")
    launch_norm_backward(NormBackward(out, norm, request.grad_out, out, *of_norm), plan)
    return {"grad_out": out}


def _match_general(request: DeltaBackward, plan: Plan) -> str | None:
    forward, gradients = request.forward, request.gradients
    if forward.dk > KEY_WIDTHS[-1]:
        return f"takes key widths up to {KEY_WIDTHS[-1]}, not dk={forward.dk}"
    scan = plan.instance(f"delta_backward_scan_d{min(width for width in KEY_WIDTHS if width >= forward.dk)}")
    sequences = forward.sequences
    slots = sequences.count and sequences.tile_slots(scan.constants["span_tokens"])
    written = {name: plan.write(gradients[f"grad_{name}"]) for name in "qkv"}
    l2_norm = Formula(forward.root_eps)
    inputs = {name: getattr(forward, name) for name in "qk"}
    normalised = {}
    if forward.l2norm:  # each of these is later overwritten with its gradient
        normalised = {name: plan.temporary(f"normalised_{name}", "float32", forward.q.shape) for name in "qk"}
    for name, temporary in normalised.items():
        launch_norm(NormRequest(inputs[name], temporary, l2_norm), plan)

    fields = _fields(request, plan, inputs | normalised, written | normalised)
    states = (slots, forward.v_heads, forward.dk, _in_whole_runs(forward.dv))
    for direction in DIRECTIONS:
        fields[f"solved[{direction}]"] = plan.temporary("solved", "float32", forward.v.shape)
        fields[f"checkpoints[{direction}]"] = plan.temporary("checkpoints", "float32", states)
    fields |= _scan(request, plan, scan, fields)
    _finish(forward, plan, fields, slots)
    for name, gradient in normalised.items():
        launch_norm_backward(NormBackward(inputs[name], l2_norm, gradient, written[name]), plan)
    return None


def _fields(
    request: DeltaBackward, plan: Plan, keyed: Mapping[str, Operand], written: Mapping[str, Operand]
) -> Fields:
    forward, gradients = request.forward, request.gradients

    def by_channel(decays: Operand) -> Operand:
        return decays if forward.per_channel_decay else decays.with_new_axis(3)

    inputs: Fields = {
        **{name: plan.read(x) for name, x in {**keyed, "v": forward.v, "beta": forward.beta}.items()},
        **forward.sequences.fields(plan),
        "final_state": None,
        "g": by_channel(plan.read(forward.g)),
        "scale": forward.scale,
        "root_eps": forward.root_eps,
        "tiled_heads": forward.tiled_heads,
    }
    return of_forward(inputs) | {
        **{f"grad_{name}": gradient for name, gradient in written.items()},
        "grad_out": plan.read(request.grad_out),
        "grad_final_state": plan.read_optional(request.grad_final_state),
        "grad_g": by_channel(gradients["grad_g"]),
        "grad_beta": gradients["grad_beta"],
        "grad_initial_state": gradients.get("grad_initial_state"),
    }


def _scan(request: DeltaBackward, plan: Plan, scan: Instance, fields: Fields) -> Fields:
    """Both directions run at once, unless the output norm lies between them. Returns what that changes."""
    forward = request.forward
    groups = scan_groups(forward, scan)
    if not forward.output_norm:
        plan.launch(scan, len(DIRECTIONS) * groups, LAYOUT, **fields, directions=len(DIRECTIONS))
        return {}
    out = plan.temporary("unnormalised", "float32", forward.v.shape)
    plan.launch(scan, groups, LAYOUT, **fields, **of_forward({"out": out}), directions=1)
    changed = _through_output_norm(request, plan, forward.output_norm, out)
    plan.launch(scan, groups, LAYOUT, **fields | changed, first_direction=BACKWARDS, directions=1)
    return changed


def _finish(forward: DeltaRequest, plan: Plan, fields: Fields, slots: int) -> None:
    rows, tokens, decays = (plan.instance(f"delta_backward_{name}") for name in ("rows", "tokens", "decays"))
    shape = (*forward.beta.shape, _in_whole_runs(forward.dk))
    row_blocks = ceil_div(forward.dk, rows.constants["rows"])
    token_decays = forward.v_heads * (forward.dk if forward.per_channel_decay else 1)
    with plan.scratch():
        terms = {
            name: plan.temporary(name, "float32", shape)
            for name in ("query_terms", "key_terms", "decay_terms")
        }
        for kernel, groups in (
            (rows, slots * forward.v_heads * row_blocks),
            (tokens, ceil_div(forward.k.size // forward.dk * ROW_LANES, tokens.threads)),
            (decays, slots * ceil_div(token_decays, decays.threads)),
        ):
            plan.launch(kernel, groups, LAYOUT, **fields, **terms)


def _in_whole_runs(channels: int) -> int:
    return ceil_div(channels, RUN_ELEMENTS) * RUN_ELEMENTS


GATED_DELTA_RULE_BACKWARD = Operation(
    "gated_delta_rule_backward",
    (
        *map(Parameter, ("grad_out", "q", "k", "v", "g", "beta", "grad_final_state", "initial_state")),
        Parameter("cu_seqlens", small="integer"),
        *map(Parameter, ("norm_gate", "norm_weight", "grad_q", "grad_k", "grad_v")),
    ),
    _validate,
    {"delta_backward_chunks": _match_matrix, "delta_backward": _match_general},
)
