"""The delta rule, its convolution and its norms."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...delta import api, reference
from ...delta.step import FEW_STEP_HEADS
from ..problem import Case, Measure, Problem, Source
from ..promises import as_tuple


def measure(dtype: str) -> Measure:
    return Measure("RMS error", reference.relative_rms_error, reference.RMS_ERROR_BOUNDS[dtype])


def rule_inputs(source: Source, dtype: str, shape: tuple[int, int, int, int], k_heads: int) -> dict[str, Any]:
    """`shape` is that of v. The decay is slow, so that an error in the state reaches later tokens."""
    batch, tokens, v_heads, d = shape
    return {
        "q": source.normal(dtype, batch, tokens, k_heads, d),
        "k": source.normal(dtype, batch, tokens, k_heads, d),
        "v": source.normal(dtype, *shape),
        "g": -0.05 * source.rng.random(shape[:3], np.float32),
        "beta": source.rng.random(shape[:3], np.float32),
        "initial_state": source.normal("float32", batch, v_heads, d, d),
        "l2norm": True,
    }


def _problem(
    function: Callable[..., Any], exact: Callable[..., Any], arguments: dict[str, Any], dtype: str
) -> Problem:
    arrays = [name for name, value in arguments.items() if isinstance(value, np.ndarray)]
    batched = [name for name in arrays if name not in ("weight", "bias")]
    return Problem(function, arguments, as_tuple(exact(**arguments)), measure(dtype), batched)


def _rule(dtype: str, d: int, tokens: int | None, source: Source) -> Problem:
    shape = (2, tokens or source.size(45, 333), source.size(2, 6), d)
    arguments = rule_inputs(source, dtype, shape, source.size(1, 2))
    return _problem(api.gated_delta_rule, reference.gated_delta_rule_reference, arguments, dtype)


def _wide_prefill(source: Source) -> Problem:
    """As `_wide_step`, for the scan."""
    arguments = rule_inputs(source, "bfloat16", (2, 45, source.size(7, 24), 128), 1)
    return _problem(api.gated_delta_rule, reference.gated_delta_rule_reference, arguments, "bfloat16")


def _rule_by_channel(source: Source) -> Problem:
    arguments = rule_inputs(source, "bfloat16", (2, source.size(45, 333), source.size(1, 4), 128), 1)
    arguments["g"] = -(source.rng.random(arguments["v"].shape, np.float32) ** 4)
    return _problem(api.gated_delta_rule, reference.gated_delta_rule_reference, arguments, "bfloat16")


def _packed_rule(dtype: str, d: int, lengths: list[int] | None, source: Source) -> Problem:
    """By default a prefill, an empty sequence and a decode."""
    lengths = lengths or [source.size(45, 333), 0, 3]
    arguments = rule_inputs(source, dtype, (1, sum(lengths), source.size(2, 6), d), source.size(1, 2))
    arguments["initial_state"] = source.normal("float32", len(lengths), *arguments["initial_state"].shape[1:])
    arguments["cu_seqlens"] = np.cumsum([0, *lengths], dtype=np.int32)
    return replace(
        _problem(api.gated_delta_rule, reference.gated_delta_rule_reference, arguments, dtype), batched=()
    )


def _wide_step(dtype: str, source: Source) -> Problem:
    """Enough heads that none is split over workgroups, though a sequence's are when it runs alone."""
    arguments = rule_inputs(source, dtype, (2, 1, FEW_STEP_HEADS // 2, 128), 2)
    return _problem(api.gated_delta_rule, reference.gated_delta_rule_reference, arguments, dtype)


def _normed_rule(source: Source) -> Problem:
    arguments = rule_inputs(source, "bfloat16", (2, 3, 2, 128), 1)
    out, state = reference.gated_delta_rule_reference(**arguments)
    gate = source.normal("bfloat16", *out.shape)
    expected = reference.gated_rms_norm_reference(out, gate), state
    batched = ("q", "k", "v", "g", "beta", "initial_state", "norm_gate")
    return Problem(
        api.gated_delta_rule, arguments | {"norm_gate": gate}, expected, measure("bfloat16"), batched
    )


def _conv(width: int, source: Source) -> Problem:
    tokens, channels = source.size(37, 333), source.size(72, 1000)
    arguments = {
        "x": source.normal("float16", 2, tokens, channels),
        "weight": source.normal("float16", channels, width),
        "bias": source.normal("float16", channels),
        "initial_state": source.normal("float16", 2, width - 1, channels),
    }
    return _problem(api.causal_conv1d, reference.causal_conv1d_reference, arguments, "float16")


def _norm(
    function: Callable[..., Any], exact: Callable[..., Any], names: list[str], source: Source
) -> Problem:
    arguments = {name: source.normal("float16", 2, source.size(5, 333), 128) for name in names}
    return _problem(function, exact, arguments, "float16")


CASES: dict[str, Case] = {
    "delta prefill d64 float16": partial(_rule, "float16", 64, None),
    "delta prefill d128 bfloat16": partial(_rule, "bfloat16", 128, None),
    "delta prefill with many heads": _wide_prefill,
    "delta decode d64 float16": partial(_rule, "float16", 64, 7),
    "delta decode d128 bfloat16": partial(_rule, "bfloat16", 128, 7),
    "delta decode with its norm": _normed_rule,
    "delta prefill with a decay for each channel": _rule_by_channel,
    "delta packed": partial(_packed_rule, "float16", 64, None),
    "delta packed step float16": partial(_packed_rule, "float16", 128, [1, 0, 2, 1]),
    "delta packed step bfloat16": partial(_packed_rule, "bfloat16", 128, [1, 0, 2, 1]),
    "delta step float16": partial(_rule, "float16", 128, 1),
    "delta step bfloat16": partial(_rule, "bfloat16", 128, 1),
    "delta step with many heads float16": partial(_wide_step, "float16"),
    "delta step with many heads bfloat16": partial(_wide_step, "bfloat16"),
    "delta general float32": partial(_rule, "float32", 130, 3),
    "causal_conv1d width 4": partial(_conv, 4),
    "causal_conv1d width 7": partial(_conv, 7),
    "l2_norm": partial(_norm, api.l2_norm, reference.l2_norm_reference, ["x"]),
    "gated_rms_norm": partial(_norm, api.gated_rms_norm, reference.gated_rms_norm_reference, ["x", "gate"]),
}
