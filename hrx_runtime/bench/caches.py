"""Attention over the caches and masks that programs hold: paged, quantised, block-sparse, and sparse MLA."""

from functools import partial

import torch

from ..attn.api import attention
from ..attn.reference import NMSE_BOUNDS
from ..cache.api import append_kv
from ..dispatch.frameworks import Array
from .attention import Shape, inputs, nmse, reference, useful_flops, visible_keys
from .case import Case, Contender, Contest, normal

D2 = Shape(32, 8, 128, 1, 4096, batch=64)
PAGE_SIZE = 16
BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}
MASK_BLOCK, MASK_DENSITY = 128, 0.1
MLA_BATCH, MLA_HEADS, MLA_D, MLA_DV, MLA_SELECTED = 16, 64, 576, 512, 2048


def against_dense(shape: Shape, kind: str) -> Contest:
    """`kind` is "paged", "q8_0", "q4_0", "fp8", "ggml" or "block mask"."""
    q, k, v = inputs(shape)
    visible = visible_keys(shape)
    attend = partial(attention, causal=shape.causal)
    dense = Contender(partial(attend, q, k, v), partial(nmse, reference(shape, q, k, v, visible, None)))
    caches, error = [k, v], dense.error
    if kind == "paged":
        order = torch.randperm(shape.batch * shape.kv_len // PAGE_SIZE, device="cuda")
        caches = [x.view(-1, PAGE_SIZE, shape.kv_heads, shape.d)[order] for x in (k, v)]
        table = order.argsort().int().view(shape.batch, -1)
        kv_lens = torch.full((shape.batch,), shape.kv_len, device="cuda")
        ours = partial(attend, q, *caches, block_table=table, kv_lens=kv_lens)
    elif kind == "ggml":
        ours = partial(attention, q.float(), k, v, mask=torch.where(visible, 0, -torch.inf).half())
    elif kind == "block mask":
        blocks = (
            torch.rand(shape.q_len // MASK_BLOCK, shape.kv_len // MASK_BLOCK, device="cuda") < MASK_DENSITY
        )
        visible = (
            blocks.fill_diagonal_(True).repeat_interleave(MASK_BLOCK, 0).repeat_interleave(MASK_BLOCK, 1)
        )
        ours, error = (
            partial(attend, q, k, v, mask=visible),
            partial(nmse, reference(shape, q, k, v, visible, None)),
        )
    else:
        caches, values = _quantized(k, v, kind)
        ours, error = (
            partial(attend, q, *caches),
            partial(nmse, reference(shape, q, values[0], values[1], visible, None)),
        )
    return Contest(
        Contender(ours, error),
        {"ours, dense": dense},
        NMSE_BOUNDS[shape.dtype],
        useful_flops(shape, visible),
        sum(x.nbytes for x in (q, q, *caches)),
    )


def _quantized(k: Array, v: Array, kind: str) -> tuple[list[Array], list[Array]]:
    """The caches, and the numbers that they hold."""
    if kind == "fp8":
        caches = [x.to(torch.float8_e4m3fn) for x in (k, v)]
        return caches, [cache.float() for cache in caches]
    block_bytes = BLOCK_BYTES[kind]
    caches = [x.new_empty(*x.shape[:-1], x.shape[-1] // 32 * block_bytes, dtype=torch.uint8) for x in (k, v)]
    append_kv(
        k, v, caches[0], caches[1], torch.arange(k.shape[0] * k.shape[1], device="cuda").view(k.shape[:2])
    )
    values = []
    for cache in caches:
        blocks = cache.unflatten(-1, (-1, block_bytes))
        scales, codes = blocks[..., :2].contiguous().view(torch.float16).float(), blocks[..., 2:]
        integers = (
            codes.view(torch.int8) if kind == "q8_0" else torch.cat([codes & 15, codes >> 4], -1).float() - 8
        )
        values.append((integers * scales).flatten(-2))
    return caches, values


def _gathered(q: Array, k: Array, indices: Array) -> Array:
    """Sparse MLA decode in plain torch, in the type of `q`."""
    keys = k[torch.arange(len(k), device=k.device)[:, None], indices[:, 0], 0].to(q.dtype)
    weights = (q[:, 0] @ keys.mT * MLA_D**-0.5).softmax(-1)
    return (weights @ keys[..., :MLA_DV])[:, None]


def _sparse_mla(kv_len: int, beside_mask: bool) -> Contest:
    q, k = normal(MLA_BATCH, 1, MLA_HEADS, MLA_D), normal(MLA_BATCH, kv_len, 1, MLA_D)
    indices = torch.rand(MLA_BATCH, 1, kv_len, device="cuda").topk(MLA_SELECTED).indices
    error = partial(nmse, _gathered(q.double(), k, indices))
    ours = partial(attention, q, k, k[..., :MLA_DV], indices=indices)
    if beside_mask:
        mask = torch.zeros(MLA_BATCH, 1, 1, kv_len, dtype=torch.bool, device="cuda").scatter(
            3, indices[:, None], True
        )
        by_mask = partial(attention, q, k, k[..., :MLA_DV], mask=mask, max_visible=MLA_SELECTED)
        peers = {"ours by mask": Contender(by_mask, error, rival=False)}
    else:
        peers = {
            "compiled torch": Contender(
                partial(torch.compile(_gathered, dynamic=False), q, k, indices), error
            )
        }
    keys = MLA_BATCH * MLA_SELECTED
    return Contest(
        Contender(ours, error),
        peers,
        NMSE_BOUNDS["bfloat16"],
        flops=2 * keys * MLA_HEADS * (MLA_D + MLA_DV),
        least_bytes=2 * (keys * MLA_D + MLA_BATCH * MLA_HEADS * (MLA_D + MLA_DV)),
    )


CASES = [
    Case("D5", "D2 in shuffled pages of 16", 0.95, partial(against_dense, D2, "paged")),
    Case("D6", "D2 with a q8_0 cache", 1.6, partial(against_dense, D2, "q8_0")),
    Case(
        "S1",
        "MLA decode, batch 16, 64:1, 2048 of 131072 keys",
        2.0,
        partial(_sparse_mla, 131072, beside_mask=False),
    ),
    *(
        Case(
            f"S{size}K",
            f"S1 with {size << 10} cached keys",
            1.0,
            partial(_sparse_mla, size << 10, beside_mask=True),
        )
        for size in (16, 32, 64, 128)
    ),
]
