"""Validates a `gated_delta_rule` call and states it in the kernels' terms."""

from dataclasses import dataclass

from ..dispatch import validation as check
from ..dispatch.operand import Operand
from ..dispatch.plan import Plan
from ..dispatch.registry import Operands, Parameter
from ..dispatch.validation import ELEMENT_TYPES, FLOAT_TYPES
from .norm import Formula, gated_formula, root_of_eps
from .options import choice
from .sequences import STATE_PARAMETERS, Sequences, validate_sequences

PARAMETERS = (
    *(Parameter(name) for name in ("q", "k", "v", "g", "beta", "out", "norm_gate", "norm_weight")),
    *STATE_PARAMETERS,
)
TOKEN_AXES = dict.fromkeys(("q", "k", "v", "g", "beta", "out", "norm_gate", "unnormalised"), 1)


@dataclass(frozen=True)
class DeltaRequest:
    q: Operand
    k: Operand
    v: Operand
    g: Operand
    beta: Operand
    out: Operand
    sequences: Sequences
    scale: float
    l2norm: bool
    root_eps: float
    tiled_heads: bool
    output_norm: Formula | None

    @property
    def k_heads(self) -> int:
        return self.k.shape[2]

    @property
    def v_heads(self) -> int:
        return self.v.shape[2]

    @property
    def dk(self) -> int:
        return self.k.shape[3]

    @property
    def dv(self) -> int:
        return self.v.shape[3]

    @property
    def per_channel_decay(self) -> bool:
        return self.g.rank == 4


def validate_delta(
    plan: Plan,
    operands: Operands,
    scale: object,
    l2norm: object,
    eps: object,
    head_map: object,
    norm_eps: object,
    norm_activation: object,
) -> DeltaRequest:
    q, k, v, g, beta = (check.required(operands.get(name), name) for name in ("q", "k", "v", "g", "beta"))
    out, norm_gate, norm_weight = (operands.get(name) for name in ("out", "norm_gate", "norm_weight"))
    check.expect(q, ELEMENT_TYPES, batch=None, T=None, k_heads=None, dk=None)
    batch, tokens, k_heads, dk = q.shape
    check.expect(k, ELEMENT_TYPES, batch=batch, T=tokens, k_heads=k_heads, dk=dk)
    check.expect(v, ELEMENT_TYPES, batch=batch, T=tokens, v_heads=None, dv=None)
    v_heads, dv = v.shape[2:]
    for operand in (q, v):
        if operand.shape[3] == 0:
            raise ValueError(f"{operand.name} has shape {operand.shape}; a head size of at least 1 is wanted")
    if v_heads % k_heads if k_heads else v_heads:
        raise ValueError(
            f"v has {v_heads} heads and k has {k_heads}; a whole number of value heads for each key head is "
            "wanted (the layout is [batch, T, heads, d])"
        )
    each_head = {"batch": batch, "T": tokens, "v_heads": v_heads}
    check.expect(g, FLOAT_TYPES, **each_head, **({"dk": dk} if g.rank > 3 else {}))
    check.expect(beta, FLOAT_TYPES, **each_head)
    check.expect(out, [q.dtype], **each_head, dv=dv)
    if norm_weight and not norm_gate:
        raise ValueError("norm_gate is None; with norm_weight, an array is wanted")

    output_norm = None
    if norm_gate:
        output_norm = gated_formula(v.shape, norm_gate, norm_weight, norm_eps, norm_activation, "norm_")

    return DeltaRequest(
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        out=plan.result("out", q.dtype, v.shape, out),
        sequences=validate_sequences(plan, operands, q, "float32", v_heads=v_heads, dk=dk, dv=dv),
        scale=float(dk**-0.5) if scale is None else check.real("scale", scale),
        l2norm=check.flag("l2norm", l2norm),
        root_eps=root_of_eps("eps", eps),
        tiled_heads=bool(choice("head_map", head_map, ("grouped", "tiled"))),
        output_norm=output_norm,
    )
