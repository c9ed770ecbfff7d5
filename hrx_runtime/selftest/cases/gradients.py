"""The backward kernels."""

from functools import partial
from itertools import product

import numpy as np

from ...attn.kernels import MATRIX_TYPES
from ...attn.reference import attention_reference
from ...delta.reference import l2_norm_reference
from ...gradients import api, reference
from ...gradients.attention import MATRIX_HEADS
from ..problem import Case, Problem, Source
from . import attention, delta


def _attention(dtype: str, d: int, source: Source) -> Problem:
    q_len, capacity = source.size(17, 203), source.size(44, 450)
    grad_out, q = (source.normal(dtype, 2, q_len, source.size(2, 6), d) for _ in range(2))
    k, v = (source.normal(dtype, 2, capacity, source.size(1, 2), d) for _ in range(2))
    kv_lens = np.array([capacity - 5, capacity // 2], np.int32)
    out, lse = attention_reference(q, k, v, causal=True, kv_lens=kv_lens)
    arrays = {"grad_out": grad_out, "q": q, "k": k, "v": v, "kv_lens": kv_lens}
    results = {"out": out.astype(q.dtype), "lse": lse.astype(np.float32)}
    return Problem(
        api.attention_backward,
        {**arrays, **results, "causal": True},
        reference.attention_gradients(**arrays),
        attention.measure(dtype),
        batched=[*arrays, *results],
        hidden=dict.fromkeys("kv", np.arange(capacity) >= kv_lens[:, None]),
    )


def _rule(d: int, tokens: int | None, source: Source) -> Problem:
    """By default more tokens than one span holds."""
    shape = (2, tokens or source.size(131, 333), source.size(1, 3), d)
    arrays = delta.rule_inputs(source, "bfloat16", shape, shape[2])
    del arrays["l2norm"]
    arrays["k"] = l2_norm_reference(arrays["k"]).astype(arrays["k"].dtype)
    arrays = {"grad_out": source.normal("bfloat16", *shape), **arrays}
    expected = reference.delta_rule_gradients(*arrays.values())
    return Problem(api.gated_delta_rule_backward, arrays, expected, delta.measure("bfloat16"), list(arrays))


def _normalised_rule(source: Source) -> Problem:
    shape = (2, source.size(45, 333), source.size(1, 3), 128)
    options = delta.rule_inputs(source, "bfloat16", shape, shape[2])
    l2norm = options.pop("l2norm")
    arrays = {"grad_out": source.normal("bfloat16", *shape), **options}
    unit_rows = {name: l2_norm_reference(arrays[name]) for name in "qk"}
    grad_q, grad_k, *others = reference.delta_rule_gradients(*(arrays | unit_rows).values())
    expected = (
        reference.l2_norm_gradient(grad_q, arrays["q"]),
        reference.l2_norm_gradient(grad_k, arrays["k"]),
        *others,
    )
    return Problem(
        api.gated_delta_rule_backward,
        arrays | {"l2norm": l2norm},
        expected,
        delta.measure("bfloat16"),
        list(arrays),
    )


def _conv(source: Source) -> Problem:
    shape = (2, source.size(70, 333), source.size(24, 1000))
    arrays = {name: source.normal("float16", *shape) for name in ("grad_out", "x")}
    arrays["weight"] = source.normal("float16", shape[2], 4)
    return Problem(
        api.causal_conv1d_backward, arrays, reference.conv_gradients(**arrays), delta.measure("float16")
    )


def _norm(source: Source) -> Problem:
    arrays = {
        name: source.normal("float16", 2, source.size(5, 333), 128) for name in ("grad_out", "x", "gate")
    }
    expected = reference.gated_norm_gradients(**arrays)
    return Problem(api.gated_rms_norm_backward, arrays, expected, delta.measure("float16"), list(arrays))


CASES: dict[str, Case] = {
    **{
        f"attention backward d{d} {dtype}": partial(_attention, dtype, d)
        for d, dtype in (*product(MATRIX_HEADS, MATRIX_TYPES), (50, "float32"), (260, "float32"))
    },
    "delta backward": lambda source: _rule(source.size(32, 128), None, source),
    "delta backward on the matrix units": _normalised_rule,
    "delta backward with wide keys": partial(_rule, 130, 3),
    "causal_conv1d backward": _conv,
    "gated_rms_norm backward": _norm,
}
