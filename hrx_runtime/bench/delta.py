"""The delta-net shapes, their peer and their float64 reference on the GPU."""

import importlib
from functools import partial

import torch

from ..delta.api import gated_delta_rule
from ..delta.reference import RMS_ERROR_BOUNDS
from ..dispatch.frameworks import Array
from .case import Case, Contender, Contest

K_HEADS, V_HEADS, WIDTH = 16, 48, 128


def _reference(q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array) -> tuple[Array, Array]:
    q, k, v, g, beta, state = (x.double() for x in (q, k, v, g, beta, state))
    q, k = (
        (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(V_HEADS // K_HEADS, dim=2)
        for x in (q, k)
    )
    decay, out = g.exp(), torch.empty_like(v)
    for t in range(q.shape[1]):
        key = k[:, t, :, None]
        state *= decay[:, t, :, None, None]
        state += key.mT * (beta[:, t, :, None, None] * (v[:, t, :, None] - key @ state))
        out[:, t] = (q[:, t, :, None] @ state)[:, :, 0]
    return out * WIDTH**-0.5, state


def flash_linear_attention(q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array) -> Array:
    """Imported on use, so that without the package only this peer is missing."""
    rules = importlib.import_module("fla.ops.gated_delta_rule")
    rule = rules.chunk_gated_delta_rule if q.shape[1] > 1 else rules.fused_recurrent_gated_delta_rule
    return rule(
        q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


def prepare(batch: int, tokens: int) -> Contest:
    def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Array:
        return torch.randn(batch, *shape, dtype=dtype, device="cuda")

    views = normal(tokens, 2 * K_HEADS + V_HEADS, WIDTH).split([K_HEADS, K_HEADS, V_HEADS], dim=2)
    # Slow decay, so that an error in the carried state shows.
    g = torch.nn.functional.logsigmoid(normal(tokens, V_HEADS, dtype=torch.float32)) / 16
    beta = normal(tokens, V_HEADS).sigmoid()
    state = normal(V_HEADS, WIDTH, WIDTH, dtype=torch.float32)
    q, k, v = views
    expected = _reference(q, k, v, g, beta, state)

    def error(results: Array) -> float:
        pairs = zip(results, expected, strict=True)
        return float(torch.stack([(result - exact).norm() / exact.norm() for result, exact in pairs]).max())

    def peer(q: Array, k: Array, v: Array, rival: bool) -> Contender:
        return Contender(partial(flash_linear_attention, q, k, v, g, beta, state), error, rival)

    return Contest(
        ours=Contender(partial(gated_delta_rule, q, k, v, g, beta, initial_state=state, l2norm=True), error),
        peers={
            "FLA": peer(q, k, v, rival=True),
            "FLA on copies": peer(q.contiguous(), k.contiguous(), v.contiguous(), rival=False),
        },
        error_bound=RMS_ERROR_BOUNDS["bfloat16"],
        flops=6 * batch * tokens * V_HEADS * WIDTH**2,
        least_bytes=sum(x.nbytes for x in (q, k, v, v, g, beta, state, state)),
    )


CASES = [
    Case(name, f"delta rule, 16:48, d128, {description}", target, partial(prepare, batch, tokens))
    for name, description, target, batch, tokens in (
        ("G1", "512 tokens", 2.0, 1, 512),
        ("G2", "8192 tokens", 2.5, 1, 8192),
        ("G3", "decode", 1.2, 1, 1),
        ("G4", "decode, batch 64", 1.2, 64, 1),
    )
]
