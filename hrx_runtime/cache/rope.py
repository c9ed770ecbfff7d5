"""Validation and matcher of `rope`."""

import math
import struct
from dataclasses import dataclass
from enum import IntEnum

from ..dispatch import validation as check
from ..dispatch.operand import Operand
from ..dispatch.plan import FieldValue, PerToken, Plan
from ..dispatch.registry import MAX_EXTENT, Operands, Operation, Parameter
from ..dispatch.targets import Instance
from ..dispatch.validation import FLOAT_TYPES, INTEGER_TYPES
from .tokens import token_axes

DEFAULT_THETA = 10000.0
MAX_SECTIONS = 4


class SectionMode(IntEnum):
    """As in hip/cache/params.h."""

    CONTIGUOUS = 0
    CYCLIC = 1
    AXIAL = 2


@dataclass(frozen=True)
class Rotation:
    positions: Operand
    inv_freq: Operand | None
    theta: float
    sections: tuple[int, ...]
    """The pairs that follow each position axis. A text rotation has one section."""
    section_mode: SectionMode
    interleaved: bool
    scale: float

    @property
    def pairs(self) -> int:
        return sum(self.sections)


@dataclass(frozen=True)
class RopeRequest:
    x: Operand
    out: Operand
    rotation: Rotation
    backwards: bool = False


def _pairs(rotary_dim: object, d: int) -> int:
    channels = d if rotary_dim is None else check.integer("rotary_dim", rotary_dim)
    if channels % 2 or not 2 <= channels <= d:
        was = f"None and x has d={d}" if rotary_dim is None else channels
        raise ValueError(f"rotary_dim is {was}; an even number from 2 to d={d} is wanted")
    return channels // 2


def _section_mode(name: object) -> SectionMode:
    modes = {mode.name.lower(): mode for mode in SectionMode}
    if not isinstance(name, str) or name not in modes:
        raise ValueError(f"section_mode is {name!r}; {' or '.join(map(repr, modes))} is wanted")
    return modes[name]


def _sections(sections: object, mode: SectionMode, pairs: int) -> tuple[int, ...]:
    if sections is None:
        if mode != SectionMode.CONTIGUOUS:
            raise ValueError(f"section_mode is {mode.name.lower()!r} and sections is None; both are wanted")
        return (pairs,)
    if not (isinstance(sections, tuple | list) and all(map(check.is_integer, sections))):
        raise TypeError(f"sections is {sections!r}; a list of integers is wanted")
    if sum(sections) != pairs or min(sections) < 1:
        raise ValueError(
            f"sections is {sections!r}; positive counts that add up to the {pairs} rotated pairs are wanted"
        )
    return tuple(map(int, sections))


def validate_rotation(
    x: Operand,
    operands: Operands,
    theta: object,
    rotary_dim: object,
    interleaved: object,
    sections: object,
    section_mode: object,
    scale: object,
) -> Rotation:
    positions, inv_freq = check.required(operands.get("positions"), "positions"), operands.get("inv_freq")
    tokens = token_axes(x)
    pairs, mode = _pairs(rotary_dim, x.shape[-1]), _section_mode(section_mode)
    section_pairs = _sections(sections, mode, pairs)

    axes = {} if sections is None else {"axes": len(section_pairs)}
    if positions.rank == len(axes) + 1:
        check.expect(positions, INTEGER_TYPES, **axes, tokens=tokens["tokens"])
    elif positions.rank == len(axes) + 2 and positions.shape[-2] == 1:
        check.expect(positions, INTEGER_TYPES, **axes, batch=1, tokens=tokens["tokens"])
    else:
        check.expect(positions, INTEGER_TYPES, **axes, **tokens)
    check.expect(inv_freq, FLOAT_TYPES, pairs=pairs)
    if inv_freq and theta is not None:
        raise ValueError(f"theta is {theta!r} and inv_freq is given; only one of them is wanted")
    return Rotation(
        positions=positions.with_new_axis(1) if axes and positions.rank == 2 else positions,
        inv_freq=inv_freq,
        theta=DEFAULT_THETA if theta is None else check.real("theta", theta, at_least=1),
        sections=section_pairs,
        section_mode=mode,
        interleaved=check.flag("interleaved", interleaved),
        scale=check.real("scale", scale),
    )


def _validate(
    plan: Plan,
    operands: Operands,
    theta: object,
    rotary_dim: object,
    interleaved: object,
    sections: object,
    section_mode: object,
    scale: object,
) -> RopeRequest:
    x, out = check.required(operands.get("x"), "x"), operands.get("out")
    rotation = validate_rotation(x, operands, theta, rotary_dim, interleaved, sections, section_mode, scale)
    check.expect(out, [x.dtype], **token_axes(x), heads=x.shape[-2], d=x.shape[-1])
    if out:
        plan.in_place.append((out, x))
    return RopeRequest(x, plan.result("out", x.dtype, x.shape, out), rotation)


def rotation_fields(rotation: Rotation, plan: Plan) -> dict[str, FieldValue]:
    fields: dict[str, FieldValue] = {
        "positions": plan.read(rotation.positions),
        "inv_freq": plan.read_optional(rotation.inv_freq),
        "pairs": rotation.pairs,
        "interleaved": rotation.interleaved,
        "scale": rotation.scale,
        "sections": len(rotation.sections),
        "section_mode": rotation.section_mode,
    }
    for axis, pairs in enumerate(rotation.sections):
        ratio = rotation.theta ** (
            -1 / (pairs if rotation.section_mode == SectionMode.AXIAL else rotation.pairs)
        )
        low, high = struct.unpack("<ii", struct.pack("<d", ratio))
        fields |= {f"section_pairs[{axis}]": pairs, f"ratio_low[{axis}]": low, f"ratio_high[{axis}]": high}
    return fields


def past_limits(kernel: Instance, rotation: Rotation, *rows: Operand) -> str | None:
    """Why a kernel that gives a workgroup to each token of `rows` cannot take them, if it cannot."""
    if 2 * rotation.pairs > (most := kernel.constants["max_rotary_dim"]):
        return f"rotary_dim is {2 * rotation.pairs}, and it takes at most {most}"
    if len(rotation.sections) > MAX_SECTIONS:
        return f"there are {len(rotation.sections)} sections, and it takes at most {MAX_SECTIONS}"
    token_elements = max(x.shape[-2] * x.shape[-1] for x in rows)
    if token_elements > MAX_EXTENT:
        return f"a token has {token_elements} elements, and it takes at most {MAX_EXTENT}"
    return None


def _match(request: RopeRequest, plan: Plan) -> str | None:
    kernel, x = plan.instance("rope"), request.x
    if reason := past_limits(kernel, request.rotation, x):
        return reason
    if x.size:
        plan.launch(
            kernel,
            PerToken(math.prod(x.shape[:-2])),
            "RopeParams",
            x=plan.read(x),
            out=plan.write(request.out),
            backwards=request.backwards,
            **rotation_fields(request.rotation, plan),
        )
    return None


ROPE = Operation(
    "rope",
    (
        Parameter("x"),
        Parameter("positions", small="integer"),
        Parameter("inv_freq", small="real"),
        Parameter("out"),
    ),
    _validate,
    {"rope": _match},
    token_axes={"x": -3, "positions": -1, "out": -3},
)
