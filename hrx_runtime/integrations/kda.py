"""flash-linear-attention's two calls with a decay for each channel (KDA), on these kernels."""

from typing import Any

from ..dispatch.frameworks import Array
from .explaining import drop_in
from .fla import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule


@drop_in
def chunk_kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    cp_context: None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool = False,
    **others: Any,
) -> Any:
    """As flash-linear-attention's. Any decay is safe here, so `safe_gate` only asks for `lower_bound`."""
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("safe_gate with use_gate_in_kernel needs lower_bound")
    return chunk_gated_delta_rule(
        q,
        k,
        v,
        _log_decay(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
        beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        cp_context=cp_context,
        return_intermediate_states=return_intermediate_states,
        use_graph=use_graph,
        chunk_size=chunk_size,
        transpose_state_layout=transpose_state_layout,
        **others,
    )


@drop_in
def fused_recurrent_kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    *,
    transpose_state_layout: bool = False,
    **ignored: object,
) -> tuple[Array, Array | None]:
    """As flash-linear-attention's: `(out, final_state or None)` from tensors `[batch, T, heads, d]`."""
    return fused_recurrent_gated_delta_rule(
        q,
        k,
        v,
        gk=_log_decay(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        transpose_state_layout=transpose_state_layout,
    )


def _log_decay(
    g: Array, is_raw: bool, A_log: Array | None, dt_bias: Array | None, lower_bound: float | None
) -> Array:
    if g.ndim != 4:
        raise ValueError(f"g has shape {tuple(g.shape)}; [batch, T, v_heads, dk] is wanted")
    if not is_raw:
        return g
    for name, x, size in (("A_log", A_log, g.shape[2]), ("dt_bias", dt_bias, g.shape[2] * g.shape[3])):
        if x is not None and x.numel() != size:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; {size} elements are wanted")
    return gate_to_log_decay(g, A_log, dt_bias, lower_bound)


def gate_to_log_decay(
    g: Array, A_log: Array | None, dt_bias: Array | None, lower_bound: float | None
) -> Array:
    import torch

    raw = g.float() if dt_bias is None else g + dt_bias.float().reshape(g.shape[2:])
    rate = 1.0 if A_log is None else A_log.float().exp().reshape(-1, 1)
    if lower_bound is None:
        return torch.nn.functional.softplus(raw) * -rate
    return (rate * raw).sigmoid_() * lower_bound
