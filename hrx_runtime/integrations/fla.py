"""flash-linear-attention's two gated delta rules, on these kernels.

Both reach `gated_delta_rule`, which picks the chunked or the recurrent kernel by each sequence's length.
"""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

from ..delta.api import gated_delta_rule
from ..dispatch.errors import UnsupportedError
from ..dispatch.frameworks import Array
from ..dispatch.operand import ceil_div
from .explaining import drop_in
from .sdpa import plain


@drop_in
def chunk_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    chunk_indices: Array | None = None,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool = False,
    **unknown: object,
) -> Any:
    """As flash-linear-attention's: `(out, final_state or None)` from tensors `[batch, T, heads, d]`.

    `return_intermediate_states` adds the state before each chunk of `chunk_size` tokens.
    """
    import torch

    if cp_context is not None:
        raise UnsupportedError("cp_context is given; context parallelism is not supported")
    if "head_first" in unknown:
        raise TypeError("head_first is given, which FLA has removed; the layout is [batch, T, heads, d]")
    if unknown and not torch.compiler.is_compiling():
        warnings.warn(f"the chunked delta rule ignores {', '.join(unknown)}, as FLA does", stacklevel=2)
    if return_intermediate_states and chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}; at least 1 is wanted")
    rule: Callable[..., Any] = partial(
        fused_recurrent_gated_delta_rule,
        scale=scale,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=_is_v_first(state_v_first, transpose_state_layout),
        output_final_state=True,
    )
    tokens = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    padded = use_graph and cu_seqlens is not None
    if padded:  # the sequences may end before the tokens do, so the rest is one more
        pad = torch.nn.functional.pad
        one_more = None if initial_state is None else pad(initial_state, (0,) * 7 + (1,))
        boundaries = pad(cu_seqlens, (0, 1), value=q.shape[1])
        out, state = rule(**tokens, initial_state=one_more, cu_seqlens=boundaries)
        state = state[:-1]
    else:
        out, state = rule(**tokens, initial_state=initial_state, cu_seqlens=cu_seqlens)
    results = out.to(q.dtype), state if output_final_state else None
    if not return_intermediate_states:
        return results

    first = torch.zeros_like(state) if initial_state is None else initial_state
    return *results, _states_before_chunks(rule, tokens, first, cu_seqlens, chunk_size, padded)


def _states_before_chunks(
    rule: Callable[..., Any],
    tokens: Mapping[str, Array],
    initial_state: Array,
    cu_seqlens: Array | None,
    chunk_size: int,
    padded: bool,
) -> Array:
    """The kernels keep no such states, so the rule runs once more, a chunk at a time."""
    k = tokens["k"]
    spans = list(pairwise([0, k.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()))
    chunks = sum(ceil_div(end - start, chunk_size) for start, end in spans)
    capacity = ceil_div(k.shape[1], chunk_size) + len(spans) - 1 if padded else chunks
    states, chunk = k.new_zeros(len(k), capacity, *initial_state.shape[1:]), 0
    for sequence, (start, end) in enumerate(spans):
        state = initial_state if cu_seqlens is None else initial_state[sequence, None]
        for first in range(start, end, chunk_size):
            if first > start:
                previous = {n: x[:, first - chunk_size : first] for n, x in tokens.items() if x is not None}
                _, state = rule(**previous, initial_state=state)
            states[:, chunk] = state
            chunk += 1
    return states


@drop_in
def fused_recurrent_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    gk: Array | None = None,
    gv: Array | None = None,
    beta: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    *,
    transpose_state_layout: bool = False,
) -> tuple[Array, Array | None]:
    """As flash-linear-attention's: `(out, final_state or None)` from tensors `[batch, T, heads, d]`."""
    import torch

    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval doubles beta's sigmoid, so it needs use_beta_sigmoid_in_kernel")
    if use_gate_in_kernel:
        if g is None or A_log is None:
            raise ValueError("use_gate_in_kernel needs g and A_log")
        g = g.float() if dt_bias is None else g.float() + dt_bias
        g = -A_log.float().exp() * torch.nn.functional.softplus(g)

    if gk is not None:
        g = gk if g is None else gk + g[..., None].float()
    elif g is None:
        g = v.new_zeros(v.shape[:-1])
    if beta is None:
        beta = v.new_ones(v.shape[:-1])
    if use_beta_sigmoid_in_kernel:
        beta = beta.float().sigmoid() * (2 if allow_neg_eigval else 1)

    v_first = _is_v_first(state_v_first, transpose_state_layout)
    if initial_state is not None:
        initial_state = (initial_state.mT if v_first else initial_state).float()
    dtype = v.dtype
    q, k, v = (x.float() if x.dtype == torch.float64 else x for x in (q, k, v))  # as FLA's kernel loads them
    q = q.to(torch.promote_types(q.dtype, v.dtype))  # the result has v's type here, and q's in the kernels
    options = {"scale": plain(scale), "l2norm": use_qk_l2norm_in_kernel, "cu_seqlens": cu_seqlens}
    if gv is None and beta.ndim < 4:
        out, state = gated_delta_rule(q, k, v, g, beta, initial_state=initial_state, **options)
    else:
        out, state = _by_value_channel(q, k, v, g, gv, beta, initial_state, options)
    if not output_final_state:
        return out.to(dtype), None
    return out.to(dtype), (state.mT if v_first else state).contiguous()


def _is_v_first(state_v_first: bool, transpose_state_layout: bool) -> bool:
    import torch

    if transpose_state_layout and state_v_first:
        raise ValueError(
            "state_v_first and its former name, transpose_state_layout, are given; one is wanted"
        )
    if transpose_state_layout and not torch.compiler.is_compiling():
        warnings.warn("transpose_state_layout is now state_v_first", DeprecationWarning, stacklevel=3)
    return state_v_first or transpose_state_layout


def _by_value_channel(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    gv: Array | None,
    beta: Array,
    initial_state: Array | None,
    options: Mapping[str, Any],
) -> tuple[Array, Array]:
    """A state's columns never mix, so one with a decay or a beta of its own is a head of one channel."""
    for name, x in (("gv", gv), ("beta", beta if beta.ndim > 3 else None)):
        if x is not None and x.shape != v.shape:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; v's, {tuple(v.shape)}, is wanted")
    g = g[..., None, :] if g.ndim == 4 else g[..., None, None]
    g = g.expand(*v.shape, -1) if gv is None else g.float() + gv[..., None]
    beta = beta if beta.ndim == 4 else beta[..., None].expand(v.shape)
    out, state = gated_delta_rule(
        q,
        k,
        v.flatten(2)[..., None],
        # With a decay for each row, so narrow a head stays off the chunked kernels and their workspace.
        g.flatten(2, 3).expand(-1, -1, -1, k.shape[-1]),
        beta.flatten(2),
        initial_state=None if initial_state is None else initial_state.mT.flatten(1, 2)[..., None],
        **options,
    )
    return out.view(v.shape), state[..., 0].unflatten(1, v.shape[2:]).mT
