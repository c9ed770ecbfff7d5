"""The delta-net shapes, their peer and their float64 reference on the GPU."""

import importlib
from functools import partial

import torch

from ..delta.api import gated_delta_rule
from ..delta.reference import RMS_ERROR_BOUNDS
from ..dispatch.frameworks import Array
from .case import Case, Contender, Contest

K_HEADS, V_HEADS, WIDTH = 16, 48, 128
REFERENCE_TOKENS = 128
REFERENCE_PARTS = 4
"""Of the heads. Whole, the largest rows' reference would not fit a 16 GB card."""
MOST_RECURRENT_TOKENS = 64
"""Up to here, flash-linear-attention's own layers take its token-by-token kernel."""


def blocked_reference(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array
) -> tuple[Array, Array]:
    """Solves for a block of tokens at once: one by one, the longest row would take many seconds.

    It divides by a block's decay, which the rows' slow decays allow.
    """
    state, outputs, g = state.double(), [], g.view(*beta.shape, -1)
    for block in zip(*(x.split(REFERENCE_TOKENS, dim=1) for x in (q, k, v, g, beta[..., None])), strict=True):
        q, k, v, g, beta = (x.double().transpose(1, 2) for x in block)
        q, k = (
            (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(
                v.shape[1] // x.shape[1], dim=1
            )
            for x in (q, k)
        )
        decay = g.cumsum(2).exp()
        q, k, undecayed = q * decay, k * decay, (k / decay).mT
        writes = torch.linalg.solve_triangular(
            beta * (k @ undecayed), beta * (v - k @ state), upper=False, unitriangular=True
        )
        outputs.append(q @ state + (q @ undecayed).tril() @ writes)
        state = decay[:, :, -1:].mT * (state + undecayed @ writes)
    return torch.cat(outputs, dim=2).transpose(1, 2) * q.shape[-1] ** -0.5, state


def flash_linear_attention(q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array) -> Array:
    """Imported on use, so that without the package only this peer is missing."""
    name = "kda" if g.ndim == 4 else "gated_delta_rule"
    kind = "chunk" if q.shape[1] > MOST_RECURRENT_TOKENS else "fused_recurrent"
    rule = getattr(importlib.import_module(f"fla.ops.{name}"), f"{kind}_{name}")
    return rule(
        q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


def prepare(
    batch: int,
    tokens: int,
    heads: tuple[int, int],
    element: str,
    by_channel: bool = False,
    copies: bool = False,
) -> Contest:
    """With `copies`, the rival is given contiguous q, k and v, and we still read views."""
    k_heads, v_heads = heads

    def normal(*shape: int, dtype: str = element) -> Array:
        return torch.randn(batch, *shape, dtype=getattr(torch, dtype), device="cuda")

    views = normal(tokens, 2 * k_heads + v_heads, WIDTH).split([k_heads, k_heads, v_heads], dim=2)
    # Slow decay, so that an error in the carried state shows.
    g = torch.nn.functional.logsigmoid(normal(tokens, v_heads, *[WIDTH] * by_channel, dtype="float32")) / 16
    beta = normal(tokens, v_heads).sigmoid()
    state = normal(v_heads, WIDTH, WIDTH, dtype="float32")
    q, k, v = views
    expected = torch.empty_like(v, dtype=torch.float32), torch.empty_like(state)
    for part in range(REFERENCE_PARTS):
        keys, own = (
            slice(part * count // REFERENCE_PARTS, (part + 1) * count // REFERENCE_PARTS) for count in heads
        )
        expected[0][:, :, own], expected[1][:, own] = blocked_reference(
            q[:, :, keys], k[:, :, keys], v[:, :, own], g[:, :, own], beta[:, :, own], state[:, own]
        )

    def error(results: Array) -> float:
        pairs = zip(results, expected, strict=True)
        return float(torch.stack([(result - exact).norm() / exact.norm() for result, exact in pairs]).max())

    def peer(q: Array, k: Array, v: Array, rival: bool) -> Contender:
        return Contender(partial(flash_linear_attention, q, k, v, g, beta, state), error, rival)

    return Contest(
        ours=Contender(partial(gated_delta_rule, q, k, v, g, beta, initial_state=state, l2norm=True), error),
        peers={
            "FLA": peer(q, k, v, rival=not copies),
            "FLA on copies": peer(q.contiguous(), k.contiguous(), v.contiguous(), rival=copies),
        },
        error_bound=RMS_ERROR_BOUNDS[element],
        flops=6 * batch * tokens * v_heads * WIDTH**2,
        least_bytes=sum(x.nbytes for x in (q, k, v, v, g, beta, state, state)),
    )


def _case(
    name: str,
    target: float,
    batch: int,
    tokens: int,
    heads: tuple[int, int] = (K_HEADS, V_HEADS),
    dtype: str = "bfloat16",
) -> Case:
    words = [f"delta rule, {heads[0]}:{heads[1]}, d{WIDTH}", f"{tokens} tokens" if tokens > 1 else "decode"]
    words += [f"batch {batch}"] * (batch > 1) + [dtype] * (dtype != "bfloat16")
    return Case(name, ", ".join(words), target, partial(prepare, batch, tokens, heads, dtype))


CASES = [_case("G1", 2.0, 1, 512), _case("G2", 2.5, 1, 8192), _case("G3", 1.2, 1, 1), _case("G4", 1.2, 64, 1)]

SHARED = [
    Case(
        f"H{number}",
        f"{'KDA' if by_channel else 'delta rule'}, {heads[0]}:{heads[1]}, d{WIDTH}, {tokens} tokens",
        target,
        partial(prepare, 1, tokens, heads, "bfloat16", by_channel, copies=True),
        shared=True,
    )
    for number, (target, tokens, heads, by_channel) in enumerate(
        ((1.3, 4096, (32, 32), True), (1.3, 2000, (16, 32), False), (1.1, 16384, (16, 16), False)), start=1
    )
]

# Shapes beside the listed ones; GS1 and GS2 have ten times the work of G2 and G4. The peer compiles anew, and
# slowly, for each pair of heads and each type, so there are few of those.
SWEEP = [
    _case(f"GS{number}", 0.85, *shape)
    for number, shape in enumerate(
        (
            (1, 81920, (16, 48), "bfloat16"),
            (640, 1, (16, 48), "bfloat16"),
            (3, 3001, (16, 48), "bfloat16"),
            (37, 77, (16, 48), "bfloat16"),
            (1, 4, (16, 48), "bfloat16"),
            (9, 5, (16, 48), "bfloat16"),
            (1, 15, (16, 48), "bfloat16"),
            (1, 17, (16, 48), "bfloat16"),
            (24, 17, (16, 48), "bfloat16"),
            *(
                (batch, tokens, heads, dtype)
                for heads, dtype in (((16, 16), "float16"), ((8, 48), "bfloat16"), ((4, 32), "float16"))
                for batch, tokens in ((1, 5000), (7, 333), (1, 1), (21, 1))
            ),
        ),
        start=1,
    )
]
