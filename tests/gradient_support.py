"""Each differentiable function in plain torch, for autograd, and the promise for gradients."""

from itertools import pairwise

import numpy as np
import torch
from support import BFLOAT16, FLOAT32
from torch.nn import functional

import hrx_runtime as hrx

ACTIVATIONS = {None: lambda x: x, "silu": functional.silu, "sigmoid": torch.sigmoid}
FLOAT32_ERROR = 2e-5
"""Where both sums are float32, their errors are chance, and one is no measure of the other."""


def tensor(array):
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.astype(FLOAT32)).bfloat16()
    return torch.from_numpy(np.array(array))


def _attention_of_one(q, k, v, mask, slopes, gate, sinks, scale, left, right, softcap, v_scale):
    """`q` is [tokens, heads, d]."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    if slopes is not None:
        scores = scores - (slopes[:, None, None] * ahead.abs()).to(q.dtype)
    visible = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    if mask is not None:
        mask = mask[:, : len(q), : len(k)]
        if mask.dtype != torch.bool:
            scores, mask = scores + mask.nan_to_num(neginf=0).to(q.dtype), mask > -torch.inf
        visible = visible & mask
    sink = torch.full((q.shape[1],), -torch.inf) if sinks is None else sinks
    sink = sink.to(q.dtype)[:, None, None].expand(-1, len(q), 1)
    logits = torch.cat([scores.masked_fill(~visible, -torch.inf), sink], -1)
    blind = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(blind, 0)
    out = torch.einsum("hij,jhd->ihd", logits.softmax(-1).masked_fill(blind, 0)[..., :-1], v) * v_scale
    lse = logits.logsumexp(-1).masked_fill(blind[..., 0], 0).T
    return out if gate is None else out * gate.to(q.dtype).sigmoid(), lse


def attention(q, k, v, *, mask=None, alibi_slopes=None, gate=None, sinks=None, kv_lens=None, **options):
    left, right = options.get("window_size", (-1, -1))
    scale = options.get("scale", q.shape[-1] ** -0.5) * options.get("k_scale", 1)
    rule = (
        scale,
        left,
        0 if options.get("causal") else right,
        options.get("softcap"),
        options.get("v_scale", 1),
    )

    def sequences(x, offsets):
        return list(x) if offsets is None else [x[first:end] for first, end in pairwise(offsets.tolist())]

    queries, gates = (x if x is None else sequences(x, options.get("cu_seqlens_q")) for x in (q, gate))
    keys, values = (sequences(x, options.get("cu_seqlens_k")) for x in (k, v))
    results = []
    for index, query in enumerate(queries):
        length = None if kv_lens is None else kv_lens[index]
        own = None if mask is None else mask[index % len(mask)], alibi_slopes, gates and gates[index], sinks
        results.append(_attention_of_one(query, keys[index][:length], values[index][:length], *own, *rule))
    return tuple(map(torch.cat if "cu_seqlens_q" in options else torch.stack, zip(*results, strict=True)))


def _at_least_float32(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def l2_norm(x, eps=1e-6):
    return (x * (_at_least_float32(x).square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def gated_rms_norm(x, gate, weight=None, eps=1e-6, activation="silu"):
    normal = (x * (_at_least_float32(x).square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)
    return normal * (1 if weight is None else weight.to(x.dtype)) * ACTIVATIONS[activation](gate.to(x.dtype))


def _each_sequence(function, tokens, states, cu_seqlens):
    """`function(*tokens of one sequence, its state)` gives its output and its last state."""
    if cu_seqlens is None:
        parts = zip(*tokens, strict=True)
    else:
        parts = ([x[0, first:end] for x in tokens] for first, end in pairwise(cu_seqlens.tolist()))
    outs, finals = zip(*(function(*part, states(index)) for index, part in enumerate(parts)), strict=True)
    return torch.stack(outs) if cu_seqlens is None else torch.cat(outs)[None], torch.stack(finals)


def gated_delta_rule(q, k, v, g, beta, *, initial_state=None, cu_seqlens=None, norm_gate=None, **options):
    """The state is at least float32, as it is in every library."""
    dtype, wide = v.dtype, torch.promote_types(v.dtype, torch.float32)
    if options.get("l2norm"):
        q, k = (l2_norm(x, options.get("eps", 1e-6)) for x in (q, k))
    heads, k_heads = torch.arange(v.shape[2]), k.shape[2]
    key_head = heads % k_heads if options.get("head_map") == "tiled" else heads * k_heads // len(heads)
    tokens = q[:, :, key_head], k[:, :, key_head], v, g if g.ndim == 4 else g[..., None], beta[..., None]

    def scan(q, k, v, g, beta, state):
        outs = [v[:0]]
        for t in range(len(v)):
            state = state * g[t, :, :, None].exp()
            write = beta[t] * (v[t] - (k[t, :, :, None] * state).sum(1))
            state = state + k[t, :, :, None] * write[:, None]
            outs.append((q[t, :, :, None] * state).sum(1)[None])
        return torch.cat(outs) * options.get("scale", k.shape[-1] ** -0.5), state

    def state(index):
        zeros = torch.zeros(len(heads), k.shape[3], v.shape[3], dtype=wide)
        return zeros if initial_state is None else initial_state[index]

    out, final = _each_sequence(scan, [x.to(wide) for x in tokens], state, cu_seqlens)
    out = out.to(dtype)
    if norm_gate is not None:
        out = gated_rms_norm(
            out, norm_gate, options.get("norm_weight"), 1e-6, options.get("norm_activation", "silu")
        )
    return out, final


def causal_conv1d(x, weight, bias=None, *, activation="silu", initial_state=None, cu_seqlens=None):
    channels, width = weight.shape

    def slide(x, state):
        inputs = torch.cat([state.to(x.dtype), x])
        sums = sum(inputs[tap : tap + len(x)] * weight[:, tap].to(x.dtype) for tap in range(width))
        return ACTIVATIONS[activation](sums if bias is None else sums + bias.to(x.dtype)), inputs[len(x) :]

    def state(index):
        return torch.zeros(width - 1, channels) if initial_state is None else initial_state[index]

    return _each_sequence(slide, [x], state, cu_seqlens)


DIFFERENTIABLE = "q k v x g beta sinks gate weight bias initial_state norm_gate norm_weight".split()  # noqa: SIM905


def autograd(function, arguments, incoming, exact):
    """By name, in the order in which the backward returns them. Without `exact`, in the inputs' own types."""
    given = {name: tensor(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}
    names = [name for name in DIFFERENTIABLE if name in given]
    for name in names:
        given[name] = (given[name].double() if exact else given[name]).requires_grad_()
    results = function(**given)
    pairs = zip(results if isinstance(results, tuple) else (results,), incoming, strict=True)
    loss = sum((result.double() * tensor(grad).double()).sum() for result, grad in pairs if grad is not None)
    found = torch.autograd.grad(loss, [given[name] for name in names], materialize_grads=True)
    return {name: grad.double().numpy() for name, grad in zip(names, found, strict=True)}


def assert_accurate_gradients(found, function, arguments, incoming):
    """At most twice the error of plain autograd in the same precision."""
    exact, plain = (autograd(function, arguments, incoming, flag) for flag in (True, False))
    found = found if isinstance(found, tuple) else (found,)
    for (name, expected), actual in zip(exact.items(), found, strict=True):
        dtype = FLOAT32 if arguments[name].dtype == np.float64 else arguments[name].dtype
        assert (actual.shape, actual.dtype) == (expected.shape, dtype), name
        error, plain_error = (np.linalg.norm(x.astype(np.float64) - expected) for x in (actual, plain[name]))
        assert error <= max(2 * plain_error, FLOAT32_ERROR * np.linalg.norm(expected)), (
            name,
            error,
            plain_error,
        )


def attention_gradients(backend, grad_out, *, grad_lse=None, **arguments):
    out, lse = backend.attention(**arguments, return_lse=True)
    return backend.run(hrx.attention_backward, grad_out, out=out, lse=lse, grad_lse=grad_lse, **arguments)
