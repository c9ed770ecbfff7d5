"""Each private name of torch's is there today, and calls go on without it."""

import importlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import needs_gpu

import hrx_runtime as hrx
from hrx_runtime.dispatch.frameworks import Torch
from hrx_runtime.dispatch.operand import Device, Platform
from hrx_runtime.dispatch.torch_shortcuts import shortcuts
from hrx_runtime.graph import torch_modes, torch_steps
from hrx_runtime.integrations import nested
from hrx_runtime.integrations.compiling import FUNCTIONS

GPU_FUNCTIONS = ("_cuda_getDevice", "_cuda_getCurrentRawStream")


@pytest.fixture
def without_shortcuts(monkeypatch):
    """torch's own public functions may call them, so they are hidden only while they are looked up."""
    shortcuts.cache_clear()

    def look_up():
        with monkeypatch.context() as hidden:
            hidden.setattr(torch, "_C", SimpleNamespace())
            shortcuts()

    yield look_up
    shortcuts.cache_clear()


def test_the_names_have_not_moved():
    assert shortcuts().empty_on_current_gpu is torch._C._dynamo.guards._empty_strided_cuda
    assert torch_steps._inference_mode is torch._C._InferenceMode
    assert len(torch_modes.switches(print, print)) == 3
    declared = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()  # a CPU build lacks these
    assert set(GPU_FUNCTIONS) <= set(re.findall(r"^def (\w+)", declared, re.MULTILINE))


def test_memory_and_streams_come_from_the_public_functions(without_shortcuts, monkeypatch):
    monkeypatch.setattr(torch, "empty_strided", lambda *args, **options: (*args, options))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda gpu: SimpleNamespace(cuda_stream=70 + gpu))
    without_shortcuts()
    gpu = Device(Platform.ROCM, 1)
    made = Torch().allocator((2, 3), "float16", gpu)()
    assert made == ((2, 3), (3, 1), {"dtype": torch.float16, "device": "cuda"})
    assert Torch().stream_reader(gpu)() == 71


@needs_gpu
def test_the_public_functions_agree_with_the_shortcuts(without_shortcuts):
    def observe():
        gpu = Device(Platform.ROCM if torch.version.hip else Platform.CUDA, 0)
        with torch.cuda.stream(stream):
            made = Torch().allocator((2, 3), "bfloat16", gpu)()
            return made.shape, made.stride(), made.dtype, made.device, Torch().stream_reader(gpu)()

    stream = torch.cuda.Stream()
    expected = observe()
    shortcuts.cache_clear()
    without_shortcuts()
    assert observe() == expected


def test_a_graph_follows_torch_through_the_public_modes(monkeypatch):
    monkeypatch.setattr(torch_modes, "torch", SimpleNamespace(compiler=torch.compiler))
    monkeypatch.setattr(torch_steps, "_inference_mode", torch.inference_mode)
    assert len(torch_modes.switches(print, print)) == 2
    x = torch.ones(2, 4)
    with hrx.Graph() as graph:
        out = hrx.l2_norm(x + 1)
    plan = graph.compile(outputs=[out])
    x.normal_()
    plan.run()
    assert torch.equal(out, hrx.l2_norm(x + 1))


@pytest.mark.parametrize("axis", [1, 2])
def test_the_jagged_axis_is_read_from_the_shape(axis):
    x = torch.nested.nested_tensor([torch.ones(3, 2, 4), torch.ones(5, 2, 4)], layout=torch.jagged)
    x = x.transpose(1, 2) if axis == 2 else x
    assert nested._jagged_axis(SimpleNamespace(shape=x.shape)) == x._ragged_idx == axis


def test_compiled_code_calls_the_kernels_if_dynamo_ignores_its_attributes(monkeypatch):
    """They then run between its graphs. The ops need no such attribute to stay inside one."""

    def step(x):
        return hrx.attention(x.sin(), x, hrx.l2_norm(x), causal=True) + 1

    importlib.import_module("hrx_runtime.integrations.ops")
    for function in FUNCTIONS:
        monkeypatch.setattr(function, "__dict__", dict(vars(function)))  # a copy leaves them out
    assert not hasattr(hrx.attention, "_torchdynamo_inline")
    x = torch.randn(1, 5, 2, 32).half()
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="Dynamo does not know how to trace"):
        assert torch.equal(torch.compile(step, backend="eager")(x), step(x))
    whole = torch.compile(lambda x: torch.ops.hrx.l2_norm(x), fullgraph=True, backend="eager")
    assert torch.equal(whole(x), hrx.l2_norm(x))
    torch.compiler.reset()
