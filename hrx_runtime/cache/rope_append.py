"""`rope` of K and `append_kv` as one operation. Only a graph's fusion calls it."""

from ..dispatch import validation as check
from ..dispatch.plan import RUN_ELEMENTS, Plan
from ..dispatch.registry import Operands, Operation, Parameter
from .append import APPEND_KV, AppendRequest, append_fields, validate_append
from .rope import Rotation, past_limits, rotation_fields, validate_rotation


def _validate(
    plan: Plan,
    operands: Operands,
    k_scale: object,
    v_scale: object,
    theta: object,
    rotary_dim: object,
    interleaved: object,
    sections: object,
    section_mode: object,
    scale: object,
) -> tuple[Rotation, AppendRequest]:
    k = check.required(operands.get("k"), "k")
    rotation = validate_rotation(k, operands, theta, rotary_dim, interleaved, sections, section_mode, scale)
    return rotation, validate_append(plan, operands, k_scale, v_scale)


def _match(request: tuple[Rotation, AppendRequest], plan: Plan) -> str | None:
    rotation, append = request
    kernel = plan.instance("rope_append_kv")
    if len(rotation.sections) > 1:
        return f"takes a text rotation, with one position axis, not {len(rotation.sections)}"
    if rotation.pairs % RUN_ELEMENTS:
        return f"takes a rotary_dim that is a multiple of {2 * RUN_ELEMENTS}, not {2 * rotation.pairs}"
    if reason := past_limits(kernel, rotation, *(side.rows for side in append.sides)):
        return reason
    if append.sides[0].rows.size:
        tokens = append.slots.size
        fields = rotation_fields(rotation, plan) | append_fields(append, plan)
        plan.launch(kernel, tokens * len(append.sides), "RopeAppendParams", key_groups=tokens, **fields)
    return None


ROPE_APPEND_KV = Operation(
    "rope_append_kv",
    (*APPEND_KV.parameters, Parameter("positions", small="integer"), Parameter("inv_freq", small="real")),
    _validate,
    {"rope_append_kv": _match},
)
