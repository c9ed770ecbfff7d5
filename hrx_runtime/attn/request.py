"""A valid attention call, in the kernels' terms."""

from dataclasses import dataclass

from ..dispatch.cache_formats import CacheFormat
from ..dispatch.operand import Operand

UNBOUNDED = 2**30
"""A window side that reaches past any key."""


@dataclass(frozen=True)
class AttentionRequest:
    q: Operand
    k: Operand
    k_format: CacheFormat
    sequences: int
    scale: float
    """`k_scale` included."""
    v: Operand | None = None
    """None, like `out`, when only the LSE is wanted."""
    v_format: CacheFormat = CacheFormat.PLAIN
    v_scale: float = 1.0
    out: Operand | None = None
    out_q8: Operand | None = None
    lse: Operand | None = None
    gate: Operand | None = None
    mask: Operand | None = None
    sinks: Operand | None = None
    alibi_slopes: Operand | None = None
    kv_lens: Operand | None = None
    block_table: Operand | None = None
    cu_seqlens_q: Operand | None = None
    cu_seqlens_k: Operand | None = None
    indices: Operand | None = None
    max_visible: int | None = None
    softcap: float = 0.0
    window_left: int = UNBOUNDED
    window_right: int = UNBOUNDED

    @property
    def packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def row_axes(self) -> dict[str, int]:
        """The axes of q before its channels."""
        names = ("tokens", "q_heads") if self.packed else ("batch", "q_len", "q_heads")
        return dict(zip(names, self.q.shape, strict=False))

    @property
    def q_len(self) -> int:
        """Of each sequence; when packed, a bound on all of them together, as the plan serves fewer too."""
        return self.q.shape[-3]

    @property
    def q_heads(self) -> int:
        return self.q.shape[-2]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[-2]

    @property
    def head_ratio(self) -> int:
        return self.q_heads // max(self.kv_heads, 1)

    @property
    def d(self) -> int:
        return self.q.shape[-1]

    @property
    def dv(self) -> int:
        return self.out.shape[-1] if self.out else 0

    @property
    def capacity(self) -> int:
        return self.k.shape[-3] * (self.block_table.shape[1] if self.block_table else 1)

    @property
    def listed(self) -> bool:
        """Whether each query walks a list of keys of its own."""
        return self.indices is not None or self.max_visible is not None

    @property
    def key_bound(self) -> int:
        """The capacity, for any cache length that shares this plan."""
        return max(self.capacity, 1) if self.block_table else 1 << max(self.capacity - 1, 0).bit_length()

    @property
    def slot_bound(self) -> int:
        return self.slot_bound_for(self.q_len)

    def slot_bound_for(self, q_len: int) -> int:
        """The most keys or list slots that a row tile walks, in a sequence of up to so many queries."""
        if self.indices:
            return self.indices.shape[-1]
        return min(self.key_bound, self.window_left + q_len if self.max_visible is None else self.max_visible)
