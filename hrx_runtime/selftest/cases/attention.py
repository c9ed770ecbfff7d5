"""Attention: each kernel, then each way to lay out or hide keys. No length fills a whole number of tiles."""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ...attn.api import attention, merge_attention, sigmoid_gate, sink_rescale
from ...attn.kernels import MATRIX_TYPES
from ...attn.reference import NMSE_BOUNDS, attention_reference, nmse
from ...attn.validation import Q8_1_BLOCK_BYTES
from ...cache.reference import quantise_blocks
from ...delta.reference import ACTIVATIONS
from ...dispatch.cache_formats import BLOCK_BYTES, BLOCK_CHANNELS, CacheFormat
from ..problem import Case, Measure, Problem, Source

PAGE_KEYS = 16


def measure(dtype: str) -> Measure:
    return Measure("NMSE", nmse, NMSE_BOUNDS[dtype])


def _inputs(
    source: Source,
    phase: str,
    dtype: str,
    d: int,
    dv: int | None = None,
    heads: tuple[int, int] | None = None,
    capacity: int = 0,
) -> dict[str, Any]:
    """Two causal sequences with sinks. A decode is long enough to be split."""
    prefill = phase == "prefill"
    q_len = source.size(17, 203) if prefill else 2
    capacity = capacity or (source.size(80, 624) if prefill else source.size(304 if d > 256 else 144, 2320))
    q_heads, kv_heads = heads or (source.size(2, 8), source.size(1, 1 if d > 256 else 2))
    return {
        "q": source.normal(dtype, 2, q_len, q_heads, d),
        "k": source.normal(dtype, 2, capacity, kv_heads, d),
        "v": source.normal(dtype, 2, capacity, kv_heads, dv or d),
        "kv_lens": np.array([capacity - 5, capacity // 3], np.int32),
        "sinks": source.normal("float32", q_heads).tolist(),
        "causal": True,
    }


def _problem(arguments: dict[str, Any], unseen: NDArray[np.bool_] | bool = False) -> Problem:
    """`unseen` marks, by sequence, further keys that no query sees."""
    keys, lengths = np.arange(arguments["k"].shape[1]), arguments["kv_lens"][:, None]
    expected, dtype = attention_reference(**arguments), arguments["q"].dtype
    accuracy = measure(dtype.name)
    if arguments["k"].dtype.name in MATRIX_TYPES:  # then at most twice plain attention's error, too
        plain, _ = attention_reference(**arguments, precision=dtype)
        accuracy = replace(accuracy, bound=min(accuracy.bound, 2**2 * nmse(plain, expected[0])))
    return Problem(
        attention,
        arguments | {"return_lse": True},
        expected,
        accuracy,
        batched=[name for name, value in arguments.items() if isinstance(value, np.ndarray)],
        hidden=dict.fromkeys("kv", (keys >= lengths) | unseen),
        last_query_only=dict.fromkeys("kv", keys == lengths - 1),
    )


def _dense(phase: str, dtype: str, d: int, dv: int | None, source: Source) -> Problem:
    return _problem(_inputs(source, phase, dtype, d, dv))


def _split_prefill(source: Source) -> Problem:
    """Many rows in few splits, which have a merge of their own."""
    return _problem(
        _inputs(source, "prefill", "float16", 128, heads=(16, 4), capacity=source.size(528, 2320))
    )


def _dequantised(stored: NDArray[np.uint8], stored_as: CacheFormat) -> NDArray[np.float32]:
    blocks = stored.reshape(-1, BLOCK_BYTES[stored_as])
    scales, codes = blocks[:, :2].copy().view(np.float16).astype(np.float32), blocks[:, 2:]
    if stored_as == CacheFormat.Q4_0:
        codes = np.hstack([codes % 16, codes // 16]) - 8
    return np.asarray(scales * codes.view(np.int8)).reshape(*stored.shape[:-1], -1)


def _quantised(phase: str, dtype: str, d: int, source: Source, *, repacked: bool = False) -> Problem:
    prefill_heads = (source.size(61, 12), source.size(1, 2)) if repacked else (2, 1)
    heads = {"prefill": prefill_heads, "drafts": (source.size(9, 26), source.size(1, 2))}
    arguments = _inputs(source, phase, dtype, d, heads=heads.get(phase))
    formats = {"k": CacheFormat.Q8_0, "v": CacheFormat.Q4_0}
    stored = {name: quantise_blocks(arguments[name], formats[name]) for name in formats}
    problem = _problem(arguments | {name: _dequantised(stored[name], formats[name]) for name in formats})
    return replace(problem, arguments={**problem.arguments, **stored}, last_query_only={})


def _fp8(phase: str, source: Source) -> Problem:
    arguments = _inputs(source, phase, "bfloat16", 128)
    arguments.update(k_scale=0.75, v_scale=3.0)
    stored = {name: arguments[name].astype(ml_dtypes.float8_e4m3fn) for name in "kv"}
    problem = _problem(arguments | {name: x.astype(arguments["q"].dtype) for name, x in stored.items()})
    return replace(problem, arguments={**problem.arguments, **stored})


def _packed(source: Source) -> Problem:
    """A prefill, an empty sequence, a decode that is split, and keys that belong to none."""
    q_lens, kv_lens = [source.size(19, 203), 0, 2], [source.size(30, 333), 7, source.size(140, 2300)]
    q = source.normal("float16", sum(q_lens), source.size(2, 8), 64)
    k, v = source.normal("float16", 2, sum(kv_lens) + 9, source.size(1, 2), 64)
    q_starts, k_starts = (np.cumsum([0, *lengths], dtype=np.int32) for lengths in (q_lens, kv_lens))
    sequences = zip(
        *(np.split(x[None], starts[1:], 1) for x, starts in ((q, q_starts), (k, k_starts), (v, k_starts))),
        strict=True,
    )
    outs = [attention_reference(*sequence, causal=True)[0][0] for sequence in sequences]
    return Problem(
        attention,
        {"q": q, "k": k, "v": v, "causal": True, "cu_seqlens_q": q_starts, "cu_seqlens_k": k_starts},
        (np.concatenate(outs),),
        measure("float16"),
        hidden=dict.fromkeys("kv", np.arange(len(k)) >= k_starts[-1]),
    )


def _error_of_q8_too(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    if actual.dtype != np.uint8:
        return nmse(actual, expected)
    blocks, values = actual.reshape(-1, Q8_1_BLOCK_BYTES), expected.reshape(-1, BLOCK_CHANNELS)
    scales, sums = blocks[:, :4].copy().view(np.float16).astype(np.float32).T
    return float(
        np.max([nmse(scales[:, None] * blocks[:, 4:].view(np.int8), values), nmse(sums, values.sum(1))])
    )


def _q8_copy(phase: str, source: Source) -> Problem:
    """Rounding to 8 bits alone gives an NMSE of 3e-5, which bfloat16's bound has room for."""
    problem = _problem(_inputs(source, phase, "bfloat16", 128))
    out = problem.expected[0]
    blocks = np.zeros((*out.shape[:-1], out.shape[-1] // BLOCK_CHANNELS * Q8_1_BLOCK_BYTES), np.uint8)
    return replace(
        problem,
        arguments={**problem.arguments, "out_q8": blocks},
        expected=(*problem.expected, out),
        measure=replace(measure("bfloat16"), error=_error_of_q8_too),
        batched=(*problem.batched, "out_q8"),
        also_written=["out_q8"],
    )


def _mla(dtype: str, source: Source) -> Problem:
    arguments = _inputs(source, "decode", dtype, 576)
    problem = _problem(arguments | {"v": arguments["k"][..., :512]})
    return replace(
        problem,
        arguments={name: value for name, value in problem.arguments.items() if name != "v"},
        views={"v": ("k", 512)},
        batched=("q", "k", "kv_lens"),
        hidden={"k": problem.hidden["k"]},
        last_query_only={"k": problem.last_query_only["k"]},
    )


def _paged(phase: str, source: Source) -> Problem:
    problem = _problem(_inputs(source, phase, "float16", 128))
    batch, capacity = problem.arguments["k"].shape[:2]
    table = source.rng.permutation(batch * capacity // PAGE_KEYS).astype(np.int32)

    def in_pages(by_sequence: NDArray[Any]) -> NDArray[Any]:
        return by_sequence.reshape(-1, PAGE_KEYS, *by_sequence.shape[2:])[np.argsort(table)]

    pools = {name: in_pages(problem.arguments[name]) for name in "kv"}
    return replace(
        problem,
        arguments={**problem.arguments, **pools, "block_table": table.reshape(batch, -1)},
        batched=("q", "kv_lens", "block_table"),
        hidden={name: in_pages(rows) for name, rows in problem.hidden.items()},
        last_query_only={name: in_pages(rows) for name, rows in problem.last_query_only.items()},
    )


def _masked(phase: str, source: Source, *, listed: bool = False) -> Problem:
    """With every change to the scores and to the result."""
    arguments = _inputs(source, phase, "bfloat16", 64, heads=(source.size(2, 8), 2))
    q, (batch, capacity) = arguments["q"], arguments["k"].shape[:2]
    unseen = source.rng.random((batch, capacity)) < 0.3
    visible = ~unseen[:, None, None] & (source.rng.random((batch, 1, q.shape[1], capacity)) < 0.8)
    arguments |= {
        "mask": np.where(visible, source.normal("float32", *visible.shape), np.float32(-np.inf)),
        "window_size": (capacity // 2, 0),
        "softcap": 5.0,
        "alibi_slopes": [0.01] * q.shape[2],
        "gate": source.normal("bfloat16", *q.shape),
    }
    problem = _problem(arguments, unseen)
    if listed:
        return replace(problem, arguments={**problem.arguments, "max_visible": int(visible.sum(-1).max())})
    return problem


def _indexed(source: Source) -> Problem:
    arguments = _inputs(source, "decode", "float16", 128)
    (batch, q_len), capacity = arguments["q"].shape[:2], arguments["k"].shape[1]
    indices = source.rng.integers(-1, capacity + 1, (batch, q_len, capacity // 4), np.int32)
    unlisted = np.array([~np.isin(np.arange(capacity), listed) for listed in indices])
    return _problem(arguments | {"indices": indices}, unlisted)


def _merge(source: Source) -> Problem:
    arguments = _inputs(source, "prefill", "float16", 64)
    q, k, v, sinks = (arguments[name] for name in ("q", "k", "v", "sinks"))
    outs, lses = zip(*(attention_reference(q, k[:, i::3], v[:, i::3]) for i in range(3)), strict=True)
    parts = {"outs": np.array(outs, np.float16), "lses": np.array(lses, np.float32), "sinks": sinks}
    return Problem(merge_attention, parts, attention_reference(q, k, v, sinks=sinks), measure("float16"))


def _rescale(source: Source) -> Problem:
    arguments = _inputs(source, "prefill", "float16", 64)
    q, k, v, sinks = (arguments[name] for name in ("q", "k", "v", "sinks"))
    sinks = np.add(sinks, 5).tolist()  # large enough to outweigh the keys
    unseen = source.rng.random(k.shape[:2]) < 0.3
    mask = ~unseen[:, None, None]
    out = attention_reference(q, k, v, mask=mask)[0].astype(np.float16)
    return Problem(
        sink_rescale,
        {"out": out, "sinks": sinks, "q": q, "k": k, "mask": mask},
        attention_reference(q, k, v, mask=mask, sinks=sinks)[:1],
        measure("float16"),
        batched=("out", "q", "k", "mask"),
        hidden={"k": unseen},
    )


def _gate(source: Source) -> Problem:
    x, gate = source.normal("float16", 2, 2, source.size(5, 333), 128)
    expected = x * ACTIVATIONS["sigmoid"](gate.astype(np.float64))
    return Problem(sigmoid_gate, {"x": x, "gate": gate}, (expected,), measure("float16"), ("x", "gate"))


PHASES = ("prefill", "decode")
_SHAPES = list(product(PHASES, MATRIX_TYPES, (64, 128, 256)))
CASES: dict[str, Case] = {
    **{f"attention {p} d{d} {t}": partial(_dense, p, t, d, None) for p, t, d in _SHAPES},
    **{f"attention {p} d{d} {t} quantised": partial(_quantised, p, t, d) for p, t, d in _SHAPES},
    **{
        f"attention drafts d{d} {t} quantised": partial(_quantised, "drafts", t, d)
        for t, d in product(MATRIX_TYPES, (64, 128, 256))
    },
    **{
        f"attention prefill d{d} {t}": partial(_dense, "prefill", t, d, dv)
        for t in MATRIX_TYPES
        for d, dv in ((32, 32), (80, 72), (96, 96), (192, 128))
    },
    **{f"attention repacked {t}": partial(_quantised, "prefill", t, 64, repacked=True) for t in MATRIX_TYPES},
    **{f"attention decode d512 {t} quantised": partial(_quantised, "decode", t, 512) for t in MATRIX_TYPES},
    **{f"attention wide {t} quantised": partial(_quantised, "prefill", t, 512) for t in MATRIX_TYPES},
    **{f"attention wide d640 {t}": partial(_dense, "prefill", t, 640, None) for t in MATRIX_TYPES},
    **{f"attention wide {t}": partial(_dense, "prefill", t, 576, 512) for t in MATRIX_TYPES},
    **{f"attention mla {t}": partial(_mla, t) for t in MATRIX_TYPES},
    "attention general float32": partial(_dense, "decode", "float32", 50, 27),
    **{
        f"attention general prefill d{d} float32": partial(_dense, "prefill", "float32", d, dv)
        for d, dv in ((64, 64), (111, 59), (136, 200))
    },
    **{f"attention {p} paged": partial(_paged, p) for p in PHASES},
    **{f"attention {p} masked": partial(_masked, p) for p in PHASES},
    **{f"attention {p} fp8": partial(_fp8, p) for p in PHASES},
    **{f"attention {p} out_q8": partial(_q8_copy, p) for p in PHASES},
    "attention prefill split": _split_prefill,
    "attention packed": _packed,
    "attention max_visible": partial(_masked, "decode", listed=True),
    "attention indices": _indexed,
    "merge_attention": _merge,
    "sink_rescale": _rescale,
    "sigmoid_gate": _gate,
}
