"""`hrx.enable`: what it takes, what it leaves, and that torch's own features hold under it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from model_support import relative_error
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as sdpa  # bound before any switch is on

import hrx_runtime as hrx

HALF_BOUND = 2e-3


@pytest.fixture
def switch(device):
    with hrx.enable(simulator=device == "cpu") as switch:
        yield switch


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def tensors(device, *shapes, dtype=torch.float16):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes or [(2, 2, 20, 32)] * 3]


def in_float64(*args, **options):
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(
        *(x.double() if x.is_floating_point() else x for x in args), **options
    )


TAKEN = {
    "plain": ([(2, 2, 20, 32)] * 3, {}),
    "causal, with more keys": ([(1, 2, 5, 32), (1, 2, 20, 32), (1, 2, 20, 16)], {"is_causal": True}),
    "grouped": ([(1, 4, 20, 32), (1, 2, 9, 32), (1, 2, 9, 32)], {"enable_gqa": True, "scale": 0.3}),
    "no batch": ([(3, 20, 32)] * 3, {}),
    "no heads": ([(20, 32)] * 3, {}),
    "five axes": ([(2, 3, 2, 6, 32)] * 3, {}),
    "broadcast keys": ([(2, 2, 6, 32), (1, 1, 9, 32), (1, 1, 9, 32)], {}),
    "broadcast queries": ([(1, 1, 6, 32), (2, 2, 9, 32), (2, 2, 9, 32)], {}),
    "an additive mask": ([(2, 2, 20, 32)] * 3 + [(2, 1, 20, 20)], {}),
    "a video VAE's head": ([(1, 1, 20, 1024)] * 3, {}),
}


@pytest.mark.parametrize("name", TAKEN)
def test_a_call_is_taken(switch, device, name):
    shapes, options = TAKEN[name]
    args = tensors(device, *shapes)
    out, expected = sdpa(*args, **options), in_float64(*args, **options)
    assert (switch.taken, switch.left) == (1, {})
    assert (out.shape, out.dtype) == (expected.shape, torch.float16)
    assert relative_error(out, expected) < HALF_BOUND


def test_the_result_has_the_kernels_bits_and_the_layout_of_the_query(switch, device):
    q, k, v = tensors(device)
    assert sdpa(q, k, v).is_contiguous()
    out = sdpa(q.transpose(1, 2).contiguous().transpose(1, 2), k, v).transpose(1, 2)
    assert out.is_contiguous()
    assert torch.equal(out, hrx.attention(*(x.transpose(1, 2) for x in (q, k, v))))


LEFT = {
    "dropout": lambda q, k, v: sdpa(q, k, v, dropout_p=0.5),
    "float64": lambda q, k, v: sdpa(q.double(), k.double(), v.double()),
    "more than 1024 channels": lambda *qkv: sdpa(*(x.repeat(1, 1, 1, 33) for x in qkv)),
    "empty": lambda q, k, v: sdpa(q[:, :, :0], k, v),
    "torch.func": lambda q, k, v: torch.func.grad(lambda x: sdpa(x, k, v).sum())(q),
}


@pytest.mark.parametrize("reason", LEFT)
def test_a_call_is_left_with_torchs_bits_and_counted(device, reason):
    args = tensors(device)
    torch.manual_seed(1)
    expected = LEFT[reason](*args)
    torch.manual_seed(1)
    with hrx.enable(simulator=device == "cpu") as switch:
        torch.testing.assert_close(LEFT[reason](*args), expected, rtol=0, atol=0)
    assert (switch.taken, switch.left.total()) == (0, 1)
    assert reason in str(switch)


def test_a_bad_call_gets_torchs_error(switch, device):
    with pytest.raises(RuntimeError):
        sdpa(*tensors(device, (1, 2, 4, 32), (1, 2, 4, 16), (1, 2, 4, 32)))
    assert (switch.taken, switch.left.total()) == (0, 1)


def test_cpu_tensors_are_left_unless_the_simulator_is_asked_for():
    args = tensors("cpu")
    expected = sdpa(*args)
    with hrx.enable() as switch:
        assert torch.equal(sdpa(*args), expected)
    assert (switch.taken, switch.left) == (0, {"the tensors are on the CPU": 1})
    with pytest.raises(TypeError, match="simulator is 'yes'"):
        hrx.enable("yes")


def test_switches_count_and_end_apart():
    args = tensors("cpu")
    first, second = hrx.enable(simulator=True), hrx.enable(simulator=True)
    sdpa(*args)
    first.undo()
    first.undo()
    sdpa(*args)
    second.undo()
    sdpa(*args)
    assert (first.taken, second.taken, second.left) == (1, 2, {})


def test_autocast_and_inference_mode(switch, device):
    args = tensors(device, dtype=torch.float32)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        out = sdpa(*args)
    assert switch.taken == 1
    assert torch.equal(out, hrx.scaled_dot_product_attention(*(x.bfloat16() for x in args)))


def test_torchs_own_module_is_reached(switch, device):
    layer = torch.nn.MultiheadAttention(64, 2, device=device)
    x = torch.randn(20, 1, 64, device=device)
    assert relative_error(layer(x, x, x, need_weights=False)[0], layer(x, x, x)[0]) < 1e-5
    assert switch.taken == 1


def test_threads(switch, device, threads):
    problems = [tensors(device) for _ in range(4 * threads)]
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(lambda args: sdpa(*args), problems))
    assert switch.taken == len(problems)
    assert all(map(torch.equal, results, (hrx.scaled_dot_product_attention(*args) for args in problems)))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
def test_compiled_code_follows_the_switch(device, compiler):
    compiled = torch.compile(lambda q, k, v: sdpa(q, k, v, is_causal=True), fullgraph=True, backend=compiler)
    args = tensors(device)
    stock, ours = compiled(*args), hrx.scaled_dot_product_attention(*args, is_causal=True)
    assert not torch.equal(stock, ours)
    with hrx.enable(simulator=device == "cpu") as switch:
        assert torch.equal(compiled(*args), ours)
        assert torch.equal(compiled(*args), ours)
        compiled(*(x[:, :, :9] for x in args))
    assert torch.equal(compiled(*args), stock)
    assert (switch.taken, switch.left) == (3, {})


def test_code_that_was_compiled_before_the_first_switch_follows_it():
    program = """
import torch
import hrx_runtime as hrx
from torch.nn.functional import scaled_dot_product_attention as sdpa
compiled = torch.compile(lambda x: sdpa(x, x, x), backend="aot_eager")
compiled(x := torch.randn(1, 2, 20, 16).half())
with hrx.enable(simulator=True) as switch:
    compiled(x)
print(switch.taken)
"""
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert shown.stdout == "1\n", shown.stderr


def test_a_tracer_sees_the_call(switch, device):
    graph = make_fx(lambda *args: sdpa(*args))(*tensors(device))
    args = tensors(device)
    assert torch.equal(graph(*args), hrx.scaled_dot_product_attention(*args))


def test_an_exported_program_does_not_need_this_library(switch, device):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return sdpa(q, k, v)

    assert "hrx" not in torch.export.export(Layer(), tuple(tensors(device))).graph_module.code
