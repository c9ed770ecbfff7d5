"""Bad input gets an error that names the cause, and nothing is written."""

import numpy as np
import pytest
import torch
from support import FLOAT16

import hrx_runtime as hrx


def ones(*shape, dtype=FLOAT16):
    return np.ones(shape, dtype)


def good_call():
    return {
        "q": ones(2, 3, 4, 16),
        "k": ones(2, 5, 2, 16),
        "v": ones(2, 5, 2, 8),
        "out": ones(2, 3, 4, 8) * 7,
    }


# argument, a value that is accepted, one that is refused, and how
GUARDS = [
    ("q", ones(2, 3, 4, 16), None, TypeError, "q is None"),
    ("q", ones(2, 3, 4, 16), [[1.0]], TypeError, "q is a list; a NumPy, torch, CuPy or DLPack array"),
    (
        "q",
        ones(2, 3, 4, 16),
        ones(3, 4, 16),
        ValueError,
        r"q has shape \(3, 4, 16\); \[batch, q_len, q_heads, d\]",
    ),
    ("q", ones(2, 3, 4, 16), ones(*[1] * 7), ValueError, "q has 7 axes"),
    (
        "q",
        ones(2, 3, 4, 16),
        ones(2, 3, 4, 16, dtype="f8"),
        TypeError,
        "q has dtype float64; float16 or bfloat16",
    ),
    ("q", ones(2, 3, 4, 16), ones(2, 3, 4, 16, dtype=">f2"), TypeError, "q has dtype >f2"),
    ("q", ones(2, 3, 4, 16), ones(2, 3, 3, 16), ValueError, "q has 3 heads and k has 2"),
    ("k", ones(2, 5, 2, 16), ones(2, 5, 2, 8), ValueError, r"k has shape .*d=16"),
    ("k", ones(2, 5, 2, 16), ones(1, 5, 2, 16), ValueError, r"k has shape .*batch=2"),
    ("k", ones(2, 5, 2, 16), ones(2, 5, 2, 16, dtype="i1"), TypeError, "k has dtype int8"),
    ("k", torch.ones(2, 5, 2, 16), torch.ones(2, 5, 2, 16, device="meta"), ValueError, "k is on meta"),
    ("k", torch.ones(2, 5, 2, 16), torch.ones(2, 5, 2, 16).to_sparse(), ValueError, "k is sparse"),
    ("v", ones(2, 5, 2, 8), ones(2, 6, 2, 8), ValueError, r"v has shape .*kv_len=5"),
    ("v", ones(2, 5, 2, 8), ones(2, 5, 2, 0), ValueError, "v has shape .*at least 1"),
    ("out", ones(2, 3, 4, 8), ones(2, 3, 4, 16), ValueError, r"out has shape .*dv=8"),
    ("out", ones(2, 3, 4, 8), ones(2, 3, 4, 8, dtype="f4"), TypeError, "out has dtype float32; float16"),
    (
        "out",
        ones(2, 3, 4, 8),
        np.broadcast_to(ones(2, 3, 4, 8), (2, 3, 4, 8)),
        ValueError,
        "out is read-only",
    ),
    (
        "mask",
        ones(4, 1, 5),
        ones(2, 3, 5),
        ValueError,
        r"mask has shape .*broadcasts to \[batch=2, q_heads=4",
    ),
    ("mask", ones(5), ones(6), ValueError, r"mask has shape \(6,\)"),
    ("mask", ones(1, 1, 1, 5), ones(1, 1, 1, 1, 5), ValueError, "mask has shape"),
    ("mask", ones(5, dtype=bool), ones(5, dtype="i8"), TypeError, "mask has dtype int64; bool or"),
    ("sinks", [0, 1, 2, 3], [0, 1], ValueError, r"sinks has shape \(2,\); \[q_heads=4\]"),
    ("sinks", ones(4), ones(4, dtype="i4"), TypeError, "sinks has dtype int32"),
    ("sinks", [0.0] * 4, ["a"] * 4, TypeError, "sinks is a list of <U1"),
    ("sinks", [0.0] * 4, [0, [1, 2], 3, 4], TypeError, "sinks is not a list of real numbers"),
    ("sinks", [0.0] * 4, 0.0, TypeError, "sinks is a float"),
    ("alibi_slopes", ones(1, 4), ones(7, 4), ValueError, "alibi_slopes has shape"),
    ("alibi_slopes", ones(4), ones(2), ValueError, "alibi_slopes has shape"),
    ("kv_lens", [0, 5], [5], ValueError, r"kv_lens has shape \(1,\); \[batch=2\]"),
    ("kv_lens", [0, 5], [0, 5.0], TypeError, "kv_lens is a list of float64"),
    ("kv_lens", [0, 5], [0, 6], ValueError, r"kv_lens\[1\] is 6; 0 to 5"),
    ("kv_lens", torch.tensor([0, 5]), torch.tensor([-1, 5]), ValueError, r"kv_lens\[0\] is -1"),
    ("scale", np.float32(0.5), "0.5", TypeError, "scale is '0.5'; a number"),
    ("scale", 1, True, TypeError, "scale is True"),
    ("scale", 1e38, 1e39, ValueError, r"scale is 1e\+39; a finite float32"),
    ("scale", 10**30, 10**400, ValueError, "scale is 1000"),
    ("scale", -1.0, np.nan, ValueError, "scale is nan"),
    ("softcap", 0, -1.0, ValueError, "softcap is -1.0; .*at least 0"),
    ("causal", np.True_, "yes", TypeError, "causal is 'yes'"),
    ("return_lse", 1, None, TypeError, "return_lse is None"),
    ("window_size", [3, np.int64(0)], 3, TypeError, "window_size is 3; two integers"),
    ("window_size", (3, 0), (3.0, 0), TypeError, "two integers"),
    ("window_size", (-1, 0), (-2, 0), ValueError, r"window_size is \(-2, 0\)"),
]


@pytest.mark.parametrize(
    ("argument", "good", "bad", "error", "message"), GUARDS, ids=[guard[4] for guard in GUARDS]
)
def test_guard(argument, good, bad, error, message):
    accepted = good_call() | {argument: good}
    hrx.attention(**accepted)
    assert (accepted["out"] != 7).all()

    call = good_call()
    with pytest.raises(error, match=message):
        hrx.attention(**call | {argument: bad})
    assert (call["out"] == 7).all()


def test_unsupported_lists_every_kernel():
    hrx.attention(*[ones(1, 2, 1, 1024)] * 3)
    with pytest.raises(hrx.UnsupportedError) as refusal:
        hrx.attention(*[ones(1, 2, 1, 1032)] * 3)
    assert str(refusal.value).splitlines()[1:] == [
        "  attention_prefill: takes 16 or more query rows, not 2",
        "  attention_decode: takes head sizes up to d=256, dv=256, not d=1032, dv=1032",
        "  attention_mla: takes head sizes up to d=576, dv=512, not d=1032, dv=1032",
        "  attention_wide: takes head sizes up to d=1024, dv=1024, not d=1032, dv=1032",
        "  attention_general: takes head sizes up to 1024, not d=1032, dv=1032",
    ]


def test_limits_are_refused_at_once():
    def broadcast(batch, tokens):
        return np.broadcast_to(ones(64), (batch, tokens, 1, 64))

    q = broadcast(1, 1)
    assert hrx.explain(hrx.attention, q, broadcast(1, 2**29), broadcast(1, 2**29)).kernels
    with pytest.raises(hrx.UnsupportedError, match="an axis is limited to 536870912"):
        hrx.attention(q, broadcast(1, 2**29 + 1), broadcast(1, 2**29 + 1))
    assert hrx.explain(hrx.attention, *[broadcast(2**25 - 1, 1)] * 3).kernels
    with pytest.raises(hrx.UnsupportedError, match="split the batch"):
        hrx.attention(*[broadcast(2**25, 1)] * 3)


def test_both_refusals_are_value_errors():
    assert issubclass(hrx.AliasError, ValueError)
    assert issubclass(hrx.UnsupportedError, ValueError)
