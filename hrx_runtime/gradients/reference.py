"""Gradients in plain NumPy and float64, for the self-test, which cannot count on torch's autograd."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..delta.reference import ACTIVATIONS, Floats


def attention_gradients(
    grad_out: NDArray[Any], q: NDArray[Any], k: NDArray[Any], v: NDArray[Any], kv_lens: NDArray[Any]
) -> tuple[Floats, Floats, Floats]:
    """Of causal attention in which every query sees a key."""
    (_, q_len, q_heads, d), kv_heads = q.shape, k.shape[2]
    grad_out, q = (x.astype(np.float64).transpose(0, 2, 1, 3) for x in (grad_out, q))
    k, v = (np.repeat(x.astype(np.float64).transpose(0, 2, 1, 3), q_heads // kv_heads, 1) for x in (k, v))
    positions = np.arange(q_len)[:, None] + kv_lens[:, None, None, None] - q_len
    weights = np.exp(q @ k.mT * d**-0.5) * (np.arange(k.shape[2]) <= positions)
    weights /= weights.sum(-1, keepdims=True)
    slopes = grad_out @ v.mT
    grad_dots = weights * (slopes - (weights * slopes).sum(-1, keepdims=True)) * d**-0.5
    grad_k, grad_v = (
        x.reshape(len(x), kv_heads, -1, *x.shape[2:]).sum(2).transpose(0, 2, 1, 3)
        for x in (grad_dots.mT @ q, weights.mT @ grad_out)
    )
    return (grad_dots @ k).transpose(0, 2, 1, 3), grad_k, grad_v


def l2_norm_gradient(grad_out: Floats, x: NDArray[Any], eps: float = 1e-6) -> Floats:
    length = np.sqrt(np.square(x.astype(np.float64)).sum(-1, keepdims=True) + eps)
    unit = x.astype(np.float64) / length
    gradient: Floats = (grad_out - unit * (grad_out * unit).sum(-1, keepdims=True)) / length
    return gradient


def delta_rule_gradients(grad_out: NDArray[Any], *inputs: NDArray[Any]) -> tuple[Floats, ...]:
    """Of q, k, v, g, beta and the initial state, with a key head and one decay for each value head."""
    q, k, v, g, beta, state = (x.astype(np.float64) for x in inputs)
    grad_out = grad_out.astype(np.float64) * q.shape[-1] ** -0.5
    q, k, v, grad_out = (x[..., None] for x in (q, k, v, grad_out))
    decay, beta = np.exp(g)[..., None, None], beta[..., None, None]
    before = []
    for t in range(q.shape[1]):
        before.append(decayed := decay[:, t] * state)
        state = decayed + k[:, t] * beta[:, t] * (v[:, t] - decayed.mT @ k[:, t]).mT

    grads = [np.zeros(x.shape) for x in inputs[:5]]
    grad_state = np.zeros(state.shape)
    for t, decayed in reversed(list(enumerate(before))):
        residual = v[:, t] - decayed.mT @ k[:, t]
        write = beta[:, t] * residual
        grad_state = grad_state + q[:, t] * grad_out[:, t].mT
        grad_write = grad_state.mT @ k[:, t]
        grad_v = beta[:, t] * grad_write
        grad_q, grad_k = (
            (decayed + k[:, t] * write.mT) @ grad_out[:, t],
            grad_state @ write - decayed @ grad_v,
        )
        grad_state = grad_state - k[:, t] * grad_v.mT
        of_heads = ((grad_state * decayed).sum((-2, -1)), (grad_write * residual).sum((-2, -1)))
        for grad, found in zip(
            grads, (grad_q[..., 0], grad_k[..., 0], grad_v[..., 0], *of_heads), strict=True
        ):
            grad[:, t] = found
        grad_state = decay[:, t] * grad_state
    return *grads, grad_state


def _silu_slope(x: Floats) -> Floats:
    return ACTIVATIONS["sigmoid"](x) * (1 + x * ACTIVATIONS["sigmoid"](-x))


def conv_gradients(grad_out: NDArray[Any], x: NDArray[Any], weight: NDArray[Any]) -> tuple[Floats, Floats]:
    """With SiLU, and neither a bias nor a state."""
    weight, tokens, width = weight.astype(np.float64), x.shape[1], weight.shape[1]
    padded = np.pad(x.astype(np.float64), ((0, 0), (width - 1, 0), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, width, axis=1)
    grad_sums = grad_out.astype(np.float64) * _silu_slope((windows * weight).sum(-1))
    grad_padded = np.zeros(padded.shape)
    for tap in range(width):
        grad_padded[:, tap : tap + tokens] += grad_sums * weight[:, tap]
    return grad_padded[:, width - 1 :], (windows * grad_sums[..., None]).sum((0, 1))


def gated_norm_gradients(
    grad_out: NDArray[Any], x: NDArray[Any], gate: NDArray[Any]
) -> tuple[Floats, Floats]:
    """With SiLU, the default `eps` and no weight."""
    grad_out, x, gate = (array.astype(np.float64) for array in (grad_out, x, gate))
    rms = np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6)
    normal, grad_normal = x / rms, grad_out * ACTIVATIONS["silu"](gate)
    grad_x = (grad_normal - normal * (normal * grad_normal).mean(-1, keepdims=True)) / rms
    return grad_x, grad_out * normal * _silu_slope(gate)
