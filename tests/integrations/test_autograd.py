"""Autograd through the public functions, the drop-in calls and `hrx.enable`."""

import gradient_support as plain
import numpy as np
import pytest
import torch
from model_support import relative_error
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import hrx_runtime as hrx
from hrx_runtime.integrations import ops  # noqa: F401

HALF_BOUND = 2e-3
OFFSETS = torch.tensor([0, 7, 7, 20], dtype=torch.int32)


@pytest.fixture(autouse=True)
def _training(_seeded_inference):
    torch.compiler.reset()
    with torch.enable_grad():
        yield
    torch.compiler.reset()


def half(*shape):
    return torch.randn(shape).half()


def qkv():
    return [half(2, 20, 4, 32), half(2, 20, 2, 32), half(2, 20, 2, 32)]


def delta(*decay):
    return [*half(2, 1, 20, 1, 16), half(1, 20, 2, 8), -torch.rand(1, 20, 2, *decay), torch.rand(1, 20, 2)]


def gradients(function, inputs, device="cpu", dtype=None):
    leaves = [x.to(device, dtype).detach().requires_grad_() for x in inputs]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    weights = [torch.linspace(0, 99, x.numel()).sin().half().view(x.shape).to(x) for x in results]
    return [x.cpu() for x in torch.autograd.grad(results, leaves, weights)]


def assert_close(found, expected):
    for pair in zip(found, expected, strict=True):
        assert relative_error(*pair) < HALF_BOUND


def plain_rope(x):
    angles = torch.arange(20)[:, None, None] * 1e4 ** (-torch.arange(16).double() / 16)
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def plain_kda(q, k, v, g, beta, a_log, dt_bias, lower_bound=None):
    raw, rate = g + dt_bias.view(2, 16), a_log.exp()[:, None]
    g = (
        -rate * torch.nn.functional.softplus(raw)
        if lower_bound is None
        else lower_bound * (rate * raw).sigmoid()
    )
    return plain.gated_delta_rule(q, k, v, g, beta, l2norm=True)[0]


def kda(q, k, v, g, beta, a_log, dt_bias, **options):
    options |= {
        "use_gate_in_kernel": True,
        "use_qk_l2norm_in_kernel": True,
        "A_log": a_log,
        "dt_bias": dt_bias,
    }
    return hrx.chunk_kda(q, k, v, g, beta, **options)[0]


def both(call):
    return lambda *x: call(hrx, *x), lambda *x: call(plain, *x)


CALLS = {
    "attention": (
        lambda *x: hrx.attention(*x, causal=True, kv_lens=[20, 9], sinks=[0, 1, 2, 3]),
        lambda *x: plain.attention(*x, causal=True, kv_lens=[20, 9], sinks=torch.arange(4))[0],
        qkv,
    ),
    "attention with its LSE, sinks and gate": (
        *both(
            lambda lib, q, k, v, sinks, gate: lib.attention(q, k, v, sinks=sinks, gate=gate, return_lse=True)
        ),
        lambda: [*qkv(), torch.randn(4).double(), qkv()[0]],
    ),
    "the LSE alone": (
        *both(lambda lib, q, k: lib.attention(q, k, k, return_lse=True)[1]),
        lambda: qkv()[:2],
    ),
    "the op itself": (lambda *x: torch.ops.hrx.attention(*x)[0], lambda *x: plain.attention(*x)[0], qkv),
    "gated_delta_rule": (
        *both(
            lambda lib, state, gate, weight, *x: lib.gated_delta_rule(
                *x, l2norm=True, initial_state=state, norm_gate=gate, norm_weight=weight, cu_seqlens=OFFSETS
            )
        ),
        lambda: [torch.randn(3, 2, 16, 8), half(1, 20, 2, 8), half(8), *delta()],
    ),
    "the final state alone": (
        *both(lambda lib, k, *x: lib.gated_delta_rule(k, k, *x, l2norm=True)[1]),
        lambda: delta(16)[1:],
    ),
    "causal_conv1d": (
        *both(lambda lib, x, weight, state: lib.causal_conv1d(x, weight, initial_state=state)),
        lambda: [half(2, 5, 8), half(8, 4), half(2, 3, 8)],
    ),
    "l2_norm": (*both(lambda lib, x: lib.l2_norm(x)), lambda: [half(3, 8)]),
    "gated_rms_norm": (*both(lambda lib, *x: lib.gated_rms_norm(*x)), lambda: [*half(2, 3, 8), half(8)]),
    "rope": (lambda x: hrx.rope(x, list(range(20))), plain_rope, lambda: qkv()[:1]),
    "scaled_dot_product_attention": (
        lambda *x: hrx.scaled_dot_product_attention(*x, is_causal=True),
        lambda *x: sdpa(*x, is_causal=True),
        lambda: [half(2, 3, 9, 16), *half(2, 1, 1, 20, 16)],
    ),
    "flash_attn_qkvpacked_func": (
        lambda x: hrx.flash_attn_qkvpacked_func(x, window_size=(3, 2), softcap=4.0),
        lambda x: plain.attention(*x.unbind(2), window_size=(3, 2), softcap=4.0)[0],
        lambda: [half(2, 20, 3, 2, 16)],
    ),
    "flash_attn_varlen_func": (
        lambda *x: hrx.flash_attn_varlen_func(*x, OFFSETS, OFFSETS, 13, 13, causal=True),
        lambda *x: plain.attention(*x, cu_seqlens_q=OFFSETS, cu_seqlens_k=OFFSETS, causal=True)[0],
        lambda: [x[0] for x in qkv()],
    ),
    "chunk_gated_delta_rule": (
        lambda *x: hrx.chunk_gated_delta_rule(*x, use_qk_l2norm_in_kernel=True, output_final_state=True),
        lambda *x: plain.gated_delta_rule(*x, l2norm=True),
        delta,
    ),
    "chunk_kda": (kda, plain_kda, lambda: [*delta(16), torch.randn(2) - 2, torch.randn(32)]),
    "chunk_kda with a lower bound": (
        lambda *x: kda(*x, lower_bound=-0.5),
        lambda *x: plain_kda(*x, lower_bound=-0.5),
        lambda: [*delta(16), torch.randn(2), torch.randn(32)],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_gradients_are_right_and_the_same_when_checkpointed_or_compiled(device, name):
    ours, exact, make_inputs = CALLS[name]
    inputs = make_inputs()
    found = gradients(ours, inputs, device)
    assert [x.dtype for x in found] == [x.dtype for x in inputs]
    assert_close(found, gradients(exact, inputs, dtype=torch.float64))
    for other in (
        lambda *x: checkpoint(ours, *x, use_reentrant=False),
        torch.compile(ours, fullgraph=True, backend="aot_eager"),
    ):
        torch.testing.assert_close(gradients(other, inputs, device), found, rtol=0, atol=0)


def test_inductor_compiles_a_training_step_once_for_all_lengths(device):
    def step(q, k, v):
        return hrx.attention(hrx.l2_norm(q), k, v, causal=True)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for length in (19, 7, 13):
        inputs = [x[:, :length].contiguous() for x in qkv()]
        with torch.compiler.set_stance("default" if length == 19 else "fail_on_recompile"):
            found = gradients(compiled, inputs, device)
        torch.testing.assert_close(found, gradients(step, inputs, device), rtol=0, atol=0)


def test_needing_a_gradient_changes_no_bit_and_no_argument_type(device):
    q, k, v = (x.to(device) for x in qkv())
    options = {
        "causal": 1,
        "scale": np.float32(0.2),
        "window_size": np.int64([5, 0]).tolist(),
        "kv_lens": np.int32([20, 9]),
    }
    expected = hrx.attention(q, k, v, **options)
    assert torch.equal(hrx.attention(q.requires_grad_(), k, v, **options), expected)
    assert hrx.explain(hrx.attention, q, k, v).kernels
    with pytest.raises(TypeError, match="causal is 'yes'"):
        hrx.attention(q, k, v, causal="yes")


def test_autocast_reaches_float32_leaves(device):
    def cast(*x):
        with torch.autocast(device, torch.float16):
            return hrx.scaled_dot_product_attention(*x)

    inputs = list(half(3, 2, 2, 20, 32))
    found = gradients(cast, inputs, device, torch.float32)
    expected = gradients(hrx.scaled_dot_product_attention, inputs, device)
    torch.testing.assert_close(found, [x.float() for x in expected], rtol=0, atol=0)


def test_an_input_that_was_written_after_the_call_is_noticed():
    q, k, v = qkv()
    out = hrx.attention(q.requires_grad_(), k, v)
    k.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def needing(x):
    return x.requires_grad_()


REFUSED = {
    "out is for inference": lambda q, k, v: hrx.attention(needing(q), k, v, out=torch.zeros_like(q)),
    "block_table is for inference": lambda q, k, v: hrx.attention(
        needing(q), k, v, block_table=[[1], [0]], kv_lens=[3, 4]
    ),
    "indices is for inference": lambda q, k, v: hrx.attention(q, needing(k), v, indices=q[..., 0].long()),
    "a quantised k is for inference": lambda q, k, v: hrx.attention(needing(q), k.to(torch.float8_e4m3fn), v),
    "mask requires a gradient": lambda q, k, v: hrx.attention(q, k, v, mask=needing(torch.zeros(20))),
    "alibi_slopes requires a gradient": lambda q, k, v: hrx.attention(
        q, k, v, alibi_slopes=needing(torch.ones(4))
    ),
    "inv_freq requires a gradient": lambda q, k, v: hrx.rope(
        q, torch.arange(20), inv_freq=needing(torch.ones(16))
    ),
    "state_indices is for inference": lambda q, k, v: hrx.causal_conv1d(
        needing(q[:, :, 0]), k[0, :4, 0].T, initial_state=v[:, :3, 0], state_indices=[1, 0]
    ),
    "final_state is for inference": lambda q, k, v: hrx.causal_conv1d(
        needing(q[:, :, 0]), k[0, :4, 0].T, final_state=v[:, :3, 0]
    ),
    "sigmoid_gate has no derivative": lambda q, k, v: hrx.sigmoid_gate(k, needing(v)),
    "new_k is for inference": lambda q, k, v: hrx.flash_attn_with_kvcache(
        needing(q), k, v, k[:, :1] + 1, v[:, :1] + 1, cache_seqlens=3
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_for_inference_is_refused_in_the_forward_call(message):
    inputs = qkv()
    before = [x.clone() for x in inputs]
    with pytest.raises(hrx.UnsupportedError, match=message):
        REFUSED[message](*inputs)
    assert all(map(torch.equal, inputs, before))
    with torch.no_grad():
        REFUSED[message](*inputs)


@pytest.mark.parametrize("written", [False, True])
def test_compiled_code_refuses_too(written):
    q, k, v = qkv()
    options = {"out": torch.zeros_like(q)} if written else {"indices": q[..., 0].long()}
    compiled = torch.compile(lambda *x: hrx.attention(*x, **options), backend="aot_eager")
    with pytest.raises((hrx.UnsupportedError, RuntimeError), match="is for inference only"):
        compiled(needing(q), k, v)


def test_a_second_derivative_and_a_graph_are_refused():
    x = needing(half(3, 8))
    with pytest.raises(hrx.UnsupportedError, match="l2_norm has no second derivative"):
        torch.autograd.grad(hrx.l2_norm(x).sum(), x, create_graph=True)
    with pytest.raises(ValueError, match="graphs are for inference only"), hrx.Graph():
        hrx.l2_norm(x)


@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize("tokens_first", [False, True])
def test_the_switch_takes_training_until_it_is_undone(device, compiler, tokens_first):
    def layer(*x):
        out = sdpa(*(y.transpose(1, 2) if tokens_first else y for y in x), is_causal=True)
        return (out.transpose(1, 2) if tokens_first else out).view(2, -1)

    def by_hand(*x):
        return hrx.attention(*(y if tokens_first else y.transpose(1, 2) for y in x), causal=True)

    inputs, call = list(half(3, 2, 20, 20, 16)), torch.compile(layer, backend=compiler) if compiler else layer
    stock = gradients(call, inputs, device)
    with hrx.enable(simulator=device == "cpu") as switch:
        found = gradients(call, inputs, device)
    assert (switch.taken > 0, switch.left) == (True, {})
    expected = gradients(lambda *x: by_hand(*x).transpose(1, 1 if tokens_first else 2), inputs, device)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not torch.equal(found[0], stock[0])
    assert_close(found, stock)
    torch.testing.assert_close(gradients(call, inputs, device)[2], stock[2], rtol=0, atol=0)


def test_the_switch_leaves_a_second_derivative_to_torch(device):
    def slope(x):
        return torch.autograd.grad(sdpa(x, x, x).square().sum(), x, create_graph=True)

    inputs = [half(1, 2, 20, 16)]
    with sdpa_kernel(SDPBackend.MATH):
        expected = gradients(slope, inputs, dtype=torch.float64)
    with hrx.enable(simulator=device == "cpu") as switch:
        assert_close(gradients(slope, inputs, device), expected)
    assert switch.taken == 1


@pytest.mark.parametrize(
    ("reason", "dtype", "d", "biased"),
    [
        ("float32", torch.float32, 16, False),
        ("head size", torch.half, 20, False),
        ("mask", torch.half, 16, True),
    ],
)
def test_the_switch_leaves_a_gradient_that_has_no_matrix_kernel(device, reason, dtype, d, biased):
    inputs = [*torch.randn(3, 1, 2, 8, d), *[torch.randn(8, 8)] * biased]
    expected = gradients(sdpa, inputs, device, dtype)
    with hrx.enable(simulator=device == "cpu") as switch:
        torch.testing.assert_close(gradients(sdpa, inputs, device, dtype), expected)
        with torch.no_grad():
            sdpa(*(x.to(device, dtype).requires_grad_() for x in inputs))
    assert (switch.taken, switch.left.total()) == (1, 1)
    assert reason in str(switch)
