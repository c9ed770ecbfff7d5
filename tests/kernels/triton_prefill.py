"""FlashAttention-2's forward as one would first write it in Triton: whole tiles, no mask, one head."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

ROWS, WAVES = 128, 8


@triton.jit
def prefill(q, k, v, out, kv_len, rate, D: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr):
    channels = tl.arange(0, D)[None, :]
    own = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * D + channels
    queries = tl.load(q + own)
    largest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    values = tl.zeros([ROWS, D], tl.float32)
    for first in range(0, kv_len, KEYS):
        tile = (first + tl.arange(0, KEYS))[:, None] * D + channels
        scores = tl.dot(queries, tl.trans(tl.load(k + tile)))
        grown = tl.maximum(largest, tl.max(scores, 1) * rate)
        weights = tl.exp2(scores * rate - grown[:, None])
        decay = tl.exp2(largest - grown)
        total = total * decay + tl.sum(weights, 1)
        values = tl.dot(weights.to(queries.dtype), tl.load(v + tile), values * decay[:, None])
        largest = grown
    tl.store(out + own, (values / total[:, None]).to(queries.dtype))


def compile_listing(architecture, element, d, keys):
    """With the alignment and the 32-bit offsets that Triton would find in real arguments."""
    pointer = {"float16": "*fp16", "bfloat16": "*bf16"}[element]
    constants = {"D": d, "ROWS": ROWS, "KEYS": keys}
    types = [pointer] * 4 + ["i32", "fp32"] + ["constexpr"] * len(constants)
    facts = {(index,): [["tt.divisibility", 16], ["tt.pointer_range", 32]] for index in range(4)}
    source = ASTSource(prefill, dict(zip(prefill.arg_names, types, strict=True)), constants, facts)
    options = {"num_warps": WAVES, "num_stages": 1, "enable_fp_fusion": True}
    return triton.compile(source, target=GPUTarget("hip", architecture, 32), options=options).asm["amdgcn"]
