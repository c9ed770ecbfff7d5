"""The fusions. Each rewrites a consumer and its producers as one call, and leaves the rest to its matchers.

A rule holds only what makes the rewritten call mean the same. Whether a kernel can run it is never restated
here: `fuse` asks the matchers, and keeps the very plan that they give.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..attn.api import ATTENTION
from ..attn.epilogue import QUANTIZE_Q8, SIGMOID_GATE
from ..attn.rescale import SINK_RESCALE
from ..cache.append import APPEND_KV
from ..cache.rope import ROPE
from ..cache.rope_append import ROPE_APPEND_KV
from ..delta.api import GATED_DELTA_RULE
from ..delta.conv import CAUSAL_CONV1D
from ..delta.norm import GATED_RMS_NORM, L2_NORM
from ..dispatch import switches
from ..dispatch.copying import COPY
from ..dispatch.errors import UnsupportedError
from ..dispatch.registry import USER_MATCHERS, Operation
from .nodes import Call
from .order import NotFusedError, Order
from .regions import Region


@dataclass
class Rewrite:
    operation: Operation[Any]
    producers: list[Call]
    arrays: dict[str, Region]
    options: Mapping[str, Any]
    swallowed: list[tuple[Call, str]] = field(default_factory=list)
    """The producers' results that are no longer stored."""
    passed: tuple[str, ...] = ()
    """The consumer's arguments through which it took them."""


def _producer(order: Order, consumer: Call, argument: str, *operations: Operation[Any]) -> Call | None:
    producer = order.producer(consumer, consumer.arrays[argument]) if argument in consumer.arrays else None
    return producer if isinstance(producer, Call) and producer.operation in operations else None


def _shaped(consumer: Call, argument: str, shape: tuple[int, ...]) -> Region:
    reshaped = consumer.arrays[argument].reshaped(shape)
    if reshaped is None:
        raise NotFusedError(f"{argument} of {consumer} has no view of shape {shape}")
    return reshaped


def _whole_result(
    producer: Call, result: str, consumer: Call, argument: str, *, by_rows: bool = False
) -> Region:
    """The result, which the argument must be, or a reshape of it; with `by_rows`, one that keeps its rows."""
    made, taken = producer.arrays.get(result), consumer.arrays[argument]
    reshaped = made and taken.reshaped(made.shape)
    if not (made and reshaped and reshaped.same_as(made)):
        raise NotFusedError(f"{argument} is not the whole {result} of {producer}, in its order")
    if by_rows and taken.shape[-1] != made.shape[-1]:
        raise NotFusedError(f"{argument} has rows of {taken.shape[-1]}, and {producer} of {made.shape[-1]}")
    return made


def _expect_without(producer: Call, *arguments: str) -> None:
    for name in arguments:
        if name in producer.arrays:
            raise NotFusedError(f"{producer} already has {name}")


def _l2_norm(order: Order, rule: Call) -> Rewrite | None:
    norms = {name: norm for name in "qk" if (norm := _producer(order, rule, name, L2_NORM))}
    if not norms:
        return None
    if rule.options["l2norm"]:
        raise NotFusedError("l2norm is already set")
    if len(norms) == 1:
        raise NotFusedError(
            f"only {next(iter(norms))} comes from l2_norm, and the kernels take both or neither"
        )
    q_eps, k_eps = (norm.options["eps"] for norm in norms.values())
    if q_eps != k_eps:
        raise NotFusedError(f"q and k are normalised with eps {q_eps} and {k_eps}, and the kernels take one")
    arrays = dict(rule.arrays)
    for name, norm in norms.items():
        _whole_result(norm, "out", rule, name, by_rows=True)
        arrays[name] = _shaped(norm, "x", rule.arrays[name].shape)
    producers = list(dict.fromkeys(norms.values()))
    options = {**rule.options, "l2norm": True, "eps": q_eps}
    return Rewrite(
        rule.operation, producers, arrays, options, [(norm, "out") for norm in producers], ("q", "k")
    )


def _state_copy(order: Order, copy: Call) -> Rewrite | None:
    producer = _producer(order, copy, "x", GATED_DELTA_RULE, CAUSAL_CONV1D)
    if not producer:
        return None
    for state in ("final_state", "snapshots"):
        if state in producer.arrays and producer.arrays[state].overlaps(copy.arrays["x"]):
            break
    else:
        return None
    made = _whole_result(producer, state, copy, "x")
    # A short or skipped sequence leaves snapshots as they were, and the copy would pass those on.
    if state == "snapshots" and (order.producer(producer, made) or not order.storages[made].temporary):
        raise NotFusedError(f"snapshots of {producer} is not a fresh temporary")
    arrays = {**producer.arrays, state: _shaped(copy, "out", made.shape)}
    return Rewrite(producer.operation, [producer], arrays, producer.options, [(producer, state)], ("x",))


def _gated_norm(order: Order, norm: Call) -> Rewrite | None:
    rule = _producer(order, norm, "x", GATED_DELTA_RULE)
    if not rule:
        return None
    _expect_without(rule, "norm_gate")
    shape = _whole_result(rule, "out", norm, "x", by_rows=True).shape
    arrays = {**rule.arrays, "out": _shaped(norm, "out", shape), "norm_gate": _shaped(norm, "gate", shape)}
    if "weight" in norm.arrays:
        arrays["norm_weight"] = norm.arrays["weight"]
    options = {**rule.options, "norm_eps": norm.options["eps"], "norm_activation": norm.options["activation"]}
    return Rewrite(rule.operation, [rule], arrays, options, [(rule, "out")], ("x",))


def _sink_rescale(order: Order, rescale: Call) -> Rewrite | None:
    attention = _producer(order, rescale, "out", ATTENTION)
    if not attention:
        return None
    _expect_without(attention, "sinks")
    made = _whole_result(attention, "out", rescale, "out", by_rows=True)
    if made.shape[-2] != rescale.arrays["out"].shape[-2]:
        raise NotFusedError(f"out has other heads than {attention}")
    if "lse" in rescale.arrays:
        if order.producer(rescale, rescale.arrays["lse"]) is not attention:
            raise NotFusedError(f"lse is not the one that {attention} gave")
        _whole_result(attention, "lse", rescale, "lse")
    else:
        _expect_same_scores(attention, rescale)
    arrays = {name: region for name, region in attention.arrays.items() if name != "lse"}
    arrays["sinks"] = rescale.arrays["sinks"]
    # With the sinks, the LSE would be another number.
    swallowed = [(attention, "lse")] if "lse" in attention.arrays else []
    return Rewrite(
        ATTENTION, [attention], arrays, {**attention.options, "return_lse": False}, swallowed, ("lse",)
    )


def _expect_same_scores(attention: Call, rescale: Call) -> None:
    """The LSE that `sink_rescale` recomputes knows only q, k, the mask and the scale."""
    unknown = attention.arrays.keys() - {"q", "k", "v", "mask", "gate", "out", "lse"}
    options = {**attention.options, "window_size": tuple(attention.options["window_size"])}
    plain = {"causal": False, "window_size": (-1, -1), "softcap": 0, "k_scale": 1, **rescale.options}
    unknown |= {name for name, value in plain.items() if options[name] != value}
    for name in ("q", "k", "mask"):
        ours, theirs = rescale.arrays.get(name), attention.arrays.get(name)
        if (ours or theirs) and not (ours and theirs and ours.same_as(theirs)):
            unknown.add(name)
    if unknown:
        raise NotFusedError(
            f"the recomputed LSE differs from that of {attention} by {', '.join(sorted(unknown))}"
        )


def _gate(order: Order, gate: Call) -> Rewrite | None:
    attention = _producer(order, gate, "x", ATTENTION)
    if not attention:
        return None
    _expect_without(attention, "gate", "out_q8")
    shape = _whole_result(attention, "out", gate, "x").shape
    arrays = {**attention.arrays, "out": _shaped(gate, "out", shape), "gate": _shaped(gate, "gate", shape)}
    return Rewrite(ATTENTION, [attention], arrays, attention.options, [(attention, "out")], ("x",))


def _q8_copy(order: Order, quantize: Call) -> Rewrite | None:
    attention = _producer(order, quantize, "x", ATTENTION)
    if not attention:
        return None
    _expect_without(attention, "out_q8")
    *rows, dv = _whole_result(attention, "out", quantize, "x").shape
    row_bytes = dv * quantize.arrays["out"].shape[-1] // quantize.arrays["x"].shape[-1]
    arrays = {**attention.arrays, "out_q8": _shaped(quantize, "out", (*rows, row_bytes))}
    return Rewrite(ATTENTION, [attention], arrays, attention.options)


def _rope(order: Order, append: Call) -> Rewrite | None:
    rope = _producer(order, append, "k", ROPE)
    if not rope:
        return None
    if _whole_result(rope, "out", append, "k").shape != append.arrays["k"].shape:
        raise NotFusedError(f"k has another shape than the out of {rope}")
    rotation = {name: region for name, region in rope.arrays.items() if name not in ("x", "out")}
    arrays = {**append.arrays, **rotation, "k": rope.arrays["x"]}
    return Rewrite(
        ROPE_APPEND_KV, [rope], arrays, {**append.options, **rope.options}, [(rope, "out")], ("k",)
    )


RULES: dict[Operation[Any], tuple[str, Callable[[Order, Call], Rewrite | None]]] = {
    GATED_DELTA_RULE: ("fuse_l2_norm", _l2_norm),
    COPY: ("fuse_state_copy", _state_copy),
    GATED_RMS_NORM: ("fuse_gated_norm", _gated_norm),
    SINK_RESCALE: ("fuse_sink_rescale", _sink_rescale),
    SIGMOID_GATE: ("fuse_gate", _gate),
    QUANTIZE_Q8: ("fuse_q8_copy", _q8_copy),
    APPEND_KV: ("fuse_rope", _rope),
}
"""By the consumer's operation."""
switches.KNOWN_NAMES.update(name for name, _ in RULES.values())


def fuse(order: Order) -> None:
    """Decides every fusion before any node is planned alone, so no producer is taken from its consumer."""
    for consumer in order.nodes:
        if not (isinstance(consumer, Call) and consumer.operation in RULES):
            continue
        name, rule = RULES[consumer.operation]
        try:
            if rewrite := rule(order, consumer):
                _claim(order, name, consumer, rewrite)
        except NotFusedError as reason:
            consumer.not_fused[name] = str(reason)


def _claim(order: Order, name: str, consumer: Call, rewrite: Rewrite) -> None:
    if reason := switches.turned_off(name):
        raise NotFusedError(reason)
    for producer, result in rewrite.swallowed:
        _expect_unread(order, producer, result, consumer, rewrite.passed)
    members = [*rewrite.producers, consumer]
    numbers = tuple(sorted(number for member in members for number in member.numbers))
    try:
        fused = Call(rewrite.operation, rewrite.arrays, rewrite.options, numbers, consumer.site)
        fused.check_aliases()
        matcher = fused.plan.matcher
    except ValueError as refusal:
        raise NotFusedError(str(refusal).replace("\n ", "")) from None
    for member in members:
        if (own := _users_kernel(member)) and own != matcher:
            raise NotFusedError(f"{own} takes {member}, and not the fused call")
    fused.fusions = (*(fusion for member in members for fusion in member.fusions), name)
    fused.not_fused = {key: why for member in members for key, why in member.not_fused.items()}
    order.merge(members, fused)


def _expect_unread(
    order: Order, producer: Call, result: str, consumer: Call, passed: tuple[str, ...]
) -> None:
    value = producer.arrays[result]
    readers, outlives = order.readers(producer, value)
    for reader in readers:
        if reader is not consumer:
            raise NotFusedError(f"{reader} also reads the {result} of {producer}")
    for name in consumer.arrays.keys() - (consumer.written - consumer.updated) - set(passed):
        if consumer.arrays[name].overlaps(value):
            raise NotFusedError(f"{name} also reads the {result} of {producer}")
    if outlives:
        raise NotFusedError(f"the {result} of {producer} is not a temporary")


def _users_kernel(call: Call) -> str | None:
    if not (users := USER_MATCHERS.get(call.name)):
        return None
    try:
        return call.plan.matcher if call.plan.matcher in users else None
    except UnsupportedError:
        return None
