"""SDPA of nested tensors, whose sequences have lengths of their own."""

from collections.abc import Callable

from ..attn.api import attention
from ..dispatch.frameworks import Array


def _jagged_axis(x: Array) -> int:
    if hasattr(x, "_ragged_idx"):  # private, but torch.compile cannot trace the public way
        return int(x._ragged_idx)
    from torch.fx.experimental.symbolic_shapes import is_nested_int

    return [is_nested_int(extent) for extent in x.shape].index(True)


def is_packed(query: Array, key: Array, value: Array, is_causal: bool, enable_gqa: bool) -> bool:
    """Whether one packed call serves, told without reading a length.

    Jagged extents are equal when they come from the same offsets. Only then is top-left bottom-right too.
    """
    import torch

    return bool(
        all(
            x.layout == torch.jagged and x.ndim == 4 and _jagged_axis(x) == 2 and x.lengths() is None
            for x in (query, key, value)
        )
        and query.dtype != torch.float64
        and key.shape[:3] == value.shape[:3]
        and query.shape[0] == key.shape[0]
        and (query.shape[1] == key.shape[1] or enable_gqa)
        and (query.shape[2] == key.shape[2] or not is_causal)
    )


def attend_packed(query: Array, key: Array, value: Array, is_causal: bool, scale: float | None) -> Array:
    import torch

    q, k, v = (x.values().transpose(0, 1) for x in (query, key, value))
    offsets = query.offsets()
    out = attention(q, k, v, scale=scale, causal=is_causal, cu_seqlens_q=offsets, cu_seqlens_k=key.offsets())
    return torch.nested.nested_tensor_from_jagged(out, offsets).transpose(1, 2)


def attend_one_by_one(attend: Callable[..., Array], query: Array, key: Array, value: Array) -> Array:
    """A jagged result shares the query's offsets, without which torch would not add the two."""
    import torch

    sizes = [x.size(0) for x in (query, key, value)]
    batch = max(sizes)
    if any(size not in (1, batch) for size in sizes):
        raise ValueError(f"query, key and value have {sizes} sequences; equal counts, or 1, are wanted")
    sequences = (list(x.unbind()) * (batch if x.size(0) == 1 else 1) for x in (query, key, value))
    outs = [attend(q, k, v) for q, k, v in zip(*sequences, strict=True)]
    if query.layout != torch.jagged or sizes[0] != batch:
        return torch.nested.as_nested_tensor(outs)

    axis = _jagged_axis(query) - 1
    rows = outs[0].new_zeros(query.values().shape[axis], *outs[0].movedim(axis, 0).shape[1:])
    for first, out in zip(query.offsets().tolist(), outs, strict=False):
        rows[first : first + out.shape[axis]] = out.movedim(axis, 0)
    return torch.nested.nested_tensor_from_jagged(
        rows.movedim(0, axis), query.offsets(), query.lengths(), jagged_dim=axis + 1
    )
