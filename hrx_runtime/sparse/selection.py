"""Validation and matcher of `select_keys`."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..dispatch import validation as check
from ..dispatch.operand import Operand
from ..dispatch.plan import FieldValue, Plan
from ..dispatch.registry import Operands, Operation, Parameter
from ..dispatch.validation import ELEMENT_TYPES, INTEGER_TYPES
from .pools import HORIZON_PARAMETERS, Horizon, Round, count, query_axes, round_fields, validate_horizon


@dataclass(frozen=True)
class Selection:
    out: Operand
    horizon: Horizon
    top_k: int

    def fault(self, plan: Plan) -> str | None:
        most = plan.instance("select_keys").constants["max_top_k"]
        return f"top_k is {self.top_k}, and it takes at most {most}" if self.top_k > most else None

    def launch(self, plan: Plan, queries: Round, fields: Mapping[str, FieldValue]) -> None:
        """`fields` has the horizon's, `scores` and `out`."""
        kernel, groups = plan.instance("select_keys"), self.horizon.tile_slots(queries, 1)
        plan.launch(kernel, groups, "SelectParams", **fields, **round_fields(queries), top_k=self.top_k)


def validate_selection(
    plan: Plan, operands: Operands, horizon: Horizon, top_k: object, include_tail: object
) -> Selection:
    chosen_pools, out = count("top_k", top_k, at_least=0), operands.get("out")
    tail_slots = horizon.pool_size - 1 if check.flag("include_tail", include_tail) else 0
    n_sel = count("top_k * pool_size", chosen_pools * horizon.pool_size + tail_slots, at_least=0)
    check.expect(out, INTEGER_TYPES, **query_axes(operands, horizon.queries), n_sel=n_sel)
    return Selection(plan.result("out", "int32", (*horizon.queries, n_sel), out), horizon, chosen_pools)


def _validate(
    plan: Plan,
    operands: Operands,
    top_k: object,
    include_tail: object,
    pool_size: object,
    causal: object,
    kv_len: object,
) -> tuple[Operand, Selection]:
    scores = check.required(operands.get("scores"), "scores")
    check.expect(scores, ELEMENT_TYPES, **query_axes(operands), pools=None)
    horizon = validate_horizon(plan, operands, scores, scores.shape[-1], pool_size, causal, kv_len)
    return scores, validate_selection(plan, operands, horizon, top_k, include_tail)


def _match(request: tuple[Operand, Selection], plan: Plan) -> str | None:
    scores, selection = request
    if reason := selection.fault(plan):
        return reason
    if selection.out.size:
        horizon = selection.horizon
        arrays = {"scores": plan.read(scores), "out": plan.write(selection.out)}
        fields = horizon.fields(plan) | {name: horizon.batched(x) for name, x in arrays.items()}
        selection.launch(plan, horizon.whole, fields)
    return None


SELECT_KEYS = Operation(
    "select_keys",
    (Parameter("scores"), *HORIZON_PARAMETERS, Parameter("out")),
    _validate,
    {"select_keys": _match},
)
