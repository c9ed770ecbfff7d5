"""The indexer beside torch, and attention on its choice beside dense attention."""

from functools import partial

import torch

from ..attn.api import attention
from ..attn.reference import NMSE_BOUNDS
from ..dispatch.frameworks import Array
from ..sparse.api import top_keys
from .attention import nmse
from .caches import MLA_D, MLA_DV, MLA_HEADS, MLA_SELECTED, PAGE_SIZE
from .case import Case, Contender, Contest, normal

INDEXER_HEADS, INDEXER_D, INDEXER_KEYS = 64, 128, 131072
PEER_QUERIES = 64
"""At a time: every head's scores for 512 queries would not fit a 16 GB card."""
RANK_ERROR_BOUND = 1e-4


def _scores(q: Array, k: Array, weights: Array) -> Array:
    return ((q @ k.mT).relu() * weights[..., None]).sum(-2)


def _best(q: Array, k: Array, weights: Array) -> Array:
    return _scores(q, k, weights).topk(MLA_SELECTED).indices


def _indexer(queries: int) -> Contest:
    q, k = normal(queries, INDEXER_HEADS, INDEXER_D), normal(INDEXER_KEYS, INDEXER_D)
    weights = normal(queries, INDEXER_HEADS, dtype=torch.float32)
    keys = k.double()
    exact = torch.stack([_scores(row.double(), keys, own) for row, own in zip(q, weights, strict=True)])
    best = exact.topk(MLA_SELECTED).values

    def error(indices: Array) -> float:
        """By the scores of the chosen keys, as rounding may swap two that are nearly tied."""
        return nmse(best, exact.gather(1, indices.view(queries, -1).long()))

    compiled = torch.compile(_best, dynamic=False)

    def peer() -> Array:
        pieces = zip(q.split(PEER_QUERIES), weights.split(PEER_QUERIES), strict=True)
        return torch.cat([compiled(rows, k, own) for rows, own in pieces])

    return Contest(
        Contender(partial(top_keys, q[None], k[None], weights[None], MLA_SELECTED), error),
        {"compiled torch": Contender(peer, error)},
        RANK_ERROR_BOUND,
        flops=2 * q.numel() * INDEXER_KEYS,
        least_bytes=q.nbytes + k.nbytes + 4 * queries * MLA_SELECTED,
    )


def _latent_attention(q: Array, keys: Array) -> Array:
    keys = keys.double()
    return (q.double() @ keys.mT * MLA_D**-0.5).softmax(-1) @ keys[:, :MLA_DV]


def _beside_dense(sequences: int, q_len: int, kv_len: int) -> Contest:
    """Packed queries over pages."""
    tokens = sequences * q_len
    q, k = normal(tokens, MLA_HEADS, MLA_D), normal(sequences, kv_len, MLA_D)
    indices = torch.rand(tokens, kv_len, device="cuda").topk(MLA_SELECTED).indices.int()
    pages = k.view(-1, PAGE_SIZE, 1, MLA_D)
    attend = partial(
        attention,
        q,
        pages,
        pages[..., :MLA_DV],
        cu_seqlens_q=q_len * torch.arange(sequences + 1, device="cuda"),
        block_table=torch.arange(len(pages), device="cuda").view(sequences, -1),
        kv_lens=torch.full((sequences,), kv_len, device="cuda"),
    )
    chosen = torch.stack([_latent_attention(q[t], k[t // q_len, indices[t]]) for t in range(tokens)])
    whole = torch.stack([_latent_attention(q[t], k[t // q_len]) for t in range(tokens)])
    return Contest(
        Contender(partial(attend, indices=indices), partial(nmse, chosen)),
        {"ours, dense": Contender(attend, partial(nmse, whole))},
        NMSE_BOUNDS["bfloat16"],
        flops=2 * tokens * MLA_SELECTED * MLA_HEADS * (MLA_D + MLA_DV),
        least_bytes=2 * q.nbytes + min(k.nbytes, 2 * tokens * MLA_SELECTED * MLA_D),
    )


CASES = [
    Case(f"I{number}", words, target, prepare, shared=True)
    for number, (words, target, prepare) in enumerate(
        (
            *(
                (f"indexer, 64 heads of 128, {queries} on {INDEXER_KEYS}", 2.0, partial(_indexer, queries))
                for queries in (1, 512)
            ),
            *(
                (f"MLA {words}, 2048 of {kv_len} keys", None, partial(_beside_dense, *queries, kv_len))
                for words, queries in (("prefill of 512", (1, 512)), ("packed decode of 16", (16, 1)))
                for kv_len in (16384, 131072)
            ),
        ),
        start=1,
    )
]
