"""The attention shapes, their peers and their float64 reference on the GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ..attn.api import attention
from ..attn.reference import NMSE_BOUNDS
from ..dispatch.frameworks import Array
from . import card
from .case import Case, Contender, Contest, normal

REFERENCE_ROWS = 1024


@dataclass(frozen=True)
class Shape:
    q_heads: int
    kv_heads: int
    d: int
    q_len: int
    kv_len: int
    batch: int = 1
    sinks: bool = False
    window: int | None = None
    """Keys that a query sees, itself included."""
    dense_mask: bool = False
    dtype: str = "bfloat16"
    causal: bool = True
    dv: int | None = None

    @property
    def value_dim(self) -> int:
        return self.dv or self.d

    def sees(self, query: Array, key: Array) -> Array:
        behind = query + (self.kv_len - self.q_len) - key
        return behind >= 0 if self.window is None else (behind >= 0) & (behind < self.window)


def visible_keys(shape: Shape) -> Array:
    """Built in place: a difference of positions for each pair would take eight times the memory."""
    diagonal = shape.kv_len - shape.q_len
    visible = torch.ones(shape.q_len, shape.kv_len, dtype=torch.bool, device="cuda")
    if shape.causal:
        visible.tril_(diagonal)
    return visible.triu_(diagonal - shape.window + 1) if shape.window else visible


def reference(shape: Shape, q: Array, k: Array, v: Array, visible: Array, sinks: Array | None) -> Array:
    """In slices, so that the scores fit beside the inputs."""
    out = torch.empty(*q.shape[:-1], v.shape[-1], dtype=torch.float32, device=q.device)
    for head in range(shape.q_heads):
        keys, values = (x[:, :, head * shape.kv_heads // shape.q_heads].double() for x in (k, v))
        for first in range(0, shape.q_len, REFERENCE_ROWS):
            rows = slice(first, first + REFERENCE_ROWS)
            scores = (q[:, rows, head].double() @ keys.mT * shape.d**-0.5).masked_fill(
                ~visible[rows], -torch.inf
            )
            lse = scores.logsumexp(-1, keepdim=True)
            out[:, rows, head] = (
                scores - (lse if sinks is None else lse.logaddexp(sinks[head].double()))
            ).exp() @ values
    return out


def nmse(expected: Array, out: Array) -> float:
    return float((out - expected).square().sum() / expected.square().sum())


def sdpa(backend: SDPBackend, q: Array, k: Array, v: Array, mask: Array | None, causal: bool) -> Array:
    if backend == SDPBackend.EFFICIENT_ATTENTION and k.shape[2] != q.shape[2]:
        # It may refuse grouped heads, so transformers repeats them in each call.
        k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)),
            attn_mask=mask,
            is_causal=causal,
            enable_gqa=True,
        ).transpose(1, 2)


def _flash(q: Array, k: Array, v: Array, window: int | None) -> Array:
    """SDPA has no window, and its causal mask starts at the first key. The kernel behind it does as we do."""
    return torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        None,
        None,
        q.shape[1],
        k.shape[1],
        0.0,
        True,
        False,
        window_size_left=window and window - 1,
        window_size_right=window and 0,
    )[0]


def _flex_with_sinks(shape: Shape, q: Array, k: Array, v: Array, sinks: Array) -> Callable[[], Array]:
    blocks = create_block_mask(
        lambda b, h, i, j: shape.sees(i, j), None, None, shape.q_len, shape.kv_len, q.device
    )

    def attend(q: Array, k: Array, v: Array) -> Array:
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out, lse = flex_attention(*heads_first, block_mask=blocks, enable_gqa=True, return_lse=True)
        return (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(q.dtype).transpose(1, 2)

    return partial(torch.compile(attend, dynamic=False), q, k, v)


def inputs(shape: Shape) -> tuple[Array, Array, Array]:
    draw = partial(normal, shape.batch, dtype=getattr(torch, shape.dtype))
    return (
        draw(shape.q_len, shape.q_heads, shape.d),
        draw(shape.kv_len, shape.kv_heads, shape.d),
        draw(shape.kv_len, shape.kv_heads, shape.value_dim),
    )


def useful_flops(shape: Shape, visible: Array) -> int:
    scores = sum(int(rows.sum()) for rows in visible.split(REFERENCE_ROWS))
    return 2 * shape.batch * shape.q_heads * (shape.d + shape.value_dim) * scores


def prepare(shape: Shape) -> Contest:
    q, k, v = inputs(shape)
    sinks = torch.randn(shape.q_heads, device="cuda") if shape.sinks else None
    visible = visible_keys(shape)
    mask = torch.where(visible, 0, -torch.inf).to(q.dtype)[None, None] if shape.dense_mask else None

    @cache
    def expected(with_sinks: bool) -> Array:
        return reference(shape, q, k, v, visible, sinks if with_sinks else None)

    def error(with_sinks: bool, out: Array) -> float:
        return nmse(expected(with_sinks), out)

    causal = shape.causal and mask is None
    plain = {}
    for name, backend in card.sdpa_backends(shape.dtype).items():
        if not shape.window and not (causal and 1 < shape.q_len < shape.kv_len):
            plain[name] = partial(sdpa, backend, q, k, v, mask, causal and shape.q_len > 1)
        elif backend == SDPBackend.FLASH_ATTENTION:
            plain[name] = partial(_flash, q, k, v, shape.window)
    peers = {
        name + ", no sinks" * shape.sinks: Contender(call, partial(error, False), rival=not shape.sinks)
        for name, call in plain.items()
    }
    if shape.sinks:
        peers["flex"] = Contender(_flex_with_sinks(shape, q, k, v, sinks), partial(error, True))

    window_size = (shape.window - 1 if shape.window else -1, -1)
    ours = partial(attention, q, k, v, causal=causal, window_size=window_size, mask=mask, sinks=sinks)
    return Contest(
        ours=Contender(ours, partial(error, shape.sinks)),
        peers=peers,
        error_bound=NMSE_BOUNDS[shape.dtype],
        flops=useful_flops(shape, visible),
        least_bytes=sum(x.nbytes for x in (q, k, v, q, mask) if x is not None),
    )


CASES = [
    Case(name, description, target, partial(prepare, shape))
    for name, description, target, shape in (
        ("P1", "32:8, d128, 4096 causal", 1.05, Shape(32, 8, 128, 4096, 4096)),
        ("P2", "32:8, d128, 16384 causal", 1.0, Shape(32, 8, 128, 16384, 16384)),
        ("P3", "64:8, d64, 4096 causal, sinks", 1.4, Shape(64, 8, 64, 4096, 4096, sinks=True)),
        ("P4", "P3 with a window of 128", 2.0, Shape(64, 8, 64, 4096, 4096, sinks=True, window=128)),
        ("P5", "16:2, d256, 4096 causal", 1.05, Shape(16, 2, 256, 4096, 4096)),
        ("P6", "32:8, d128, 512 on 8192, dense mask", 1.3, Shape(32, 8, 128, 512, 8192, dense_mask=True)),
        ("D1", "decode, 32:8, d128, 32768 keys", 1.1, Shape(32, 8, 128, 1, 32768)),
        ("D2", "decode, batch 64, 32:8, d128, 4096 keys", 1.0, Shape(32, 8, 128, 1, 4096, batch=64)),
        ("D3", "decode, 64:8, d64, 8192 keys", 1.2, Shape(64, 8, 64, 1, 8192)),
        ("D4", "decode, 16:8, d128, 1024 keys", 1.2, Shape(16, 8, 128, 1, 1024)),
    )
]
