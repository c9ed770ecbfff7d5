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


def _attention(dtype: str, d: int, source: Source, q_heads: tuple[int, int] = (2, 6)) -> Problem:
    q_len, capacity = source.size(17, 203), source.size(44, 450)
    grad_out, q = (source.normal(dtype, 2, q_len, source.size(*q_heads), d) for _ in range(2))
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


def _rule(d: int, tokens: tuple[int, int], l2norm: bool, source: Source) -> Problem:
    shape = (2, source.size(*tokens), source.size(1, 3), d)
    arrays = {
        "grad_out": source.normal("bfloat16", *shape),
        **delta.rule_inputs(source, "bfloat16", shape, shape[2]),
    }
    del arrays["l2norm"]
    if not l2norm:
        arrays["k"] = l2_norm_reference(arrays["k"]).astype(arrays["k"].dtype)
    unit_rows = {name: l2_norm_reference(arrays[name]) for name in ("qk" if l2norm else "")}
    expected = list(reference.delta_rule_gradients(*(arrays | unit_rows).values()))
    for index, name in enumerate(unit_rows):
        expected[index] = reference.l2_norm_gradient(expected[index], arrays[name])
    return Problem(
        api.gated_delta_rule_backward,
        arrays | {"l2norm": l2norm},
        tuple(expected),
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
    "attention backward with split rows": partial(_attention, "float16", 16, q_heads=(242, 42)),
    "delta backward": lambda source: _rule(source.size(32, 128), (131, 333), False, source),  # past one span
    "delta backward on the matrix units": partial(_rule, 128, (45, 333), True),
    "delta backward with wide keys": partial(_rule, 130, (3, 3), False),
    "causal_conv1d backward": _conv,
    "gated_rms_norm backward": _norm,
}
