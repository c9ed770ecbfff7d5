"""Unchecked offsets and lengths, as on a device, stay within the arrays, which lie between NaNs."""

import numpy as np
import pytest
from cache_layouts import WILD, fenced
from support import FLOAT16, FLOAT32, normal

import hrx_runtime as hrx
from hrx_runtime.dispatch.plan import Plan


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setattr(Plan, "check_contents", lambda *_: None)


def assert_fences_stand(*arrays):
    for x in arrays:
        assert np.isnan(x.base.view(x.dtype)[::2]).all()


@pytest.mark.parametrize(("dtype", "d"), [(FLOAT16, 64), (FLOAT16, 128), (FLOAT32, 20)], ids=str)
@pytest.mark.parametrize("keys", ["packed", "dense"])
def test_attention(backend, rng, dtype, d, keys):
    for _ in range(6):
        q, k = (
            fenced(normal(rng, (*shape, d), dtype))
            for shape in ((37, 2), (150, 1) if keys == "packed" else (3, 150, 1))
        )
        options = {"cu_seqlens_q": rng.choice(WILD, 4), "kv_lens": rng.choice(WILD, 3), "scale": 0.0123}
        options |= {"cu_seqlens_k": rng.choice(WILD, 4)} if keys == "packed" else {}
        into = {f"grad_{name}": fenced(np.zeros_like(x)) for name, x in zip("qkv", (q, k, k), strict=True)}
        lse, mask = np.full((37, 2), 5, FLOAT32), rng.random((20, 100 if keys == "packed" else 150)) < 0.5
        backend.run(hrx.attention_backward, q, q, k, k, q, lse, mask=mask, sinks=[0, 1], **options, **into)
        assert_fences_stand(*into.values())


@pytest.mark.parametrize("keys", ["packed", "dense"])
def test_attention_with_split_rows_and_a_gate(backend, rng, keys):
    q, k = (
        fenced(normal(rng, (300, 16, 8))),
        fenced(normal(rng, (70, 1, 8) if keys == "packed" else (3, 70, 1, 8))),
    )
    for _ in range(6):
        options = {
            "cu_seqlens_q": rng.choice([*WILD, 0, 0, 290], 4),
            "kv_lens": rng.choice(WILD, 3),
            "scale": 0.0123,
        }
        options |= {"cu_seqlens_k": rng.choice(WILD, 4)} if keys == "packed" else {}
        into = {f"grad_{name}": fenced(np.zeros_like(k)) for name in "kv"}
        call = q, q, k, k, q, np.full((300, 16), 5, FLOAT32)
        assert (
            "attention_backward_merge_rows"
            in backend.explain(hrx.attention_backward, *call, **options).kernels
        )
        backend.run(hrx.attention_backward, *call, gate=q, **options, **into)
        assert_fences_stand(*into.values())


def test_the_delta_rule_and_its_convolution(backend, rng):
    for _ in range(8):
        x, gates = fenced(normal(rng, (1, 140, 1, 12), FLOAT32)), fenced(-rng.random((1, 140, 1), FLOAT32))
        offsets, grad_v, grad_x = (
            rng.choice(WILD, 4),
            fenced(np.zeros_like(x)),
            fenced(np.zeros_like(x[:, :, 0])),
        )
        backend.run(
            hrx.gated_delta_rule_backward,
            x,
            x,
            x,
            x,
            gates,
            gates,
            scale=0.0123,
            cu_seqlens=offsets,
            grad_v=grad_v,
        )
        rows = x[:, :, 0]
        backend.run(
            hrx.causal_conv1d_backward, rows, rows, np.ones((12, 7)), cu_seqlens=offsets, grad_x=grad_x
        )
        assert np.isfinite(grad_x).all()
        assert_fences_stand(grad_v, grad_x)
