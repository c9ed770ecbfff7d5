"""`torch.compile` and graph capture give the bits of eager calls."""

import functools
import subprocess
import sys

import pytest
import torch
from support import needs_gpu
from torch.utils._pytree import tree_map_only

import hrx_runtime as hrx
from hrx_runtime.dispatch.registry import _PUBLIC_FUNCTIONS
from hrx_runtime.integrations.compiling import FUNCTIONS
from hrx_runtime.integrations.flash_attn.appending import append_and_attend


def half(*shape):
    return torch.randn(shape).half()


def qkv(q_len=3, kv_len=20):
    return [half(2, q_len, 4, 32), half(2, kv_len, 2, 32), half(2, kv_len, 2, 16)]


def delta(batch=2):
    return [
        *half(2, batch, 5, 1, 16),
        half(batch, 5, 2, 8),
        -torch.rand(batch, 5, 2),
        torch.rand(batch, 5, 2),
    ]


def quantised_round_trip(q, k, v, k_cache, v_cache, slots):
    caches = hrx.append_kv(k, v, k_cache, v_cache, slots)
    return hrx.attention(q, *caches)


def blocks(row_bytes):
    return torch.zeros(1, 4, 1, row_bytes, dtype=torch.uint8)


CALLS = {
    "attention": (lambda q, k, v: hrx.attention(q, k, v, causal=True, window_size=(5, 0), scale=0.3), qkv),
    "attention with lists": (
        lambda q, k, v: hrx.attention(q, k, v, kv_lens=[4, 20], sinks=[0, 1, 2, 3], return_lse=True),
        qkv,
    ),
    "attention into arguments": (
        lambda q, k, out, q8: hrx.attention(q, k, k, out=out[:, 1:], out_q8=q8),
        lambda: [*qkv()[:2], half(2, 4, 4, 32), torch.zeros(2, 3, 4, 36, dtype=torch.uint8)],
    ),
    "attention over blocks": (
        quantised_round_trip,
        lambda: [*half(2, 1, 4, 1, 32), half(1, 4, 1, 64), blocks(34), blocks(36), torch.arange(4)[None]],
    ),
    "append_and_attend": (
        lambda q, k, v, *new: hrx.flash_attn_with_kvcache(q, k, v, *new, cache_seqlens=5, causal=True),
        lambda: [*qkv(), *qkv(kv_len=3)[1:]],
    ),
    "append_kv with one cache": (
        lambda k, cache: hrx.append_kv(k, None, cache, None, [3, 0]),
        lambda: [half(2, 1, 8), half(1, 4, 1, 8)],
    ),
    "sink_rescale": (
        lambda out, lse: hrx.sink_rescale(out, [0.5, 1.0], lse=lse),
        lambda: [half(1, 3, 2, 8), torch.randn(1, 3, 2)],
    ),
    "merge_attention": (
        lambda outs, lses: hrx.merge_attention([outs[0], outs[1]], lses),
        lambda: [half(2, 1, 3, 2, 8), torch.randn(2, 1, 3, 2)],
    ),
    "gated_delta_rule": (
        lambda *x: hrx.gated_delta_rule(*x, l2norm=True, cu_seqlens=[0, 1, 1, 5], head_map="tiled"),
        lambda: delta(batch=1),
    ),
    "gated_delta_rule in place": (
        lambda state, kept, *x: hrx.gated_delta_rule(
            *x, l2norm=True, initial_state=state, final_state=state, snapshots=kept
        ),
        lambda: [torch.randn(2, 2, 16, 8), torch.zeros(2, 3, 2, 16, 8), *delta()],
    ),
    "gated_delta_rule on a pool": (
        lambda pool, *x: hrx.gated_delta_rule(*x, l2norm=True, initial_state=pool, state_indices=[3, -1]),
        lambda: [torch.randn(4, 2, 16, 8), *delta()],
    ),
    "causal_conv1d": (
        lambda x, taps, state: hrx.causal_conv1d(x, taps, activation=None, initial_state=state),
        lambda: [half(2, 5, 8), half(8, 4), torch.randn(2, 3, 8)],
    ),
    "copy": (lambda x, out: hrx.copy(hrx.copy(x.mT), out=out[1]), lambda: [half(8, 3), half(2, 3, 8)]),
    "sigmoid_gate": (lambda x, gate: hrx.sigmoid_gate(x, gate), lambda: [half(3, 8), half(3, 8)]),
    "quantize_q8": (lambda x: hrx.quantize_q8(x), lambda: [half(3, 64)]),
    "l2_norm in place": (lambda x: hrx.l2_norm(x, out=x), lambda: [half(3, 8)]),
    "gated_rms_norm": (lambda x, gate: hrx.gated_rms_norm(x.mT, gate), lambda: [half(8, 3), half(3, 8)]),
    "rope": (lambda x: hrx.rope(x, [4, 5, 9], inv_freq=[1, 0.1, 0.01, 0]), lambda: [half(3, 2, 8)]),
    "indexer_scores": (
        lambda q, k, weights, table: hrx.indexer_scores(q, k, weights, block_table=table, kv_lens=[7]),
        lambda: [half(1, 2, 4, 16), half(3, 4, 16), half(1, 2, 4), torch.tensor([[2, 0]])],
    ),
    "select_keys": (
        lambda scores: hrx.select_keys(scores, 3, pool_size=2, include_tail=True),
        lambda: [torch.randn(1, 2, 9)],
    ),
    "top_keys": (
        lambda q, k, weights, offsets: hrx.top_keys(q, k, weights, 3, causal=True, cu_seqlens_q=offsets),
        lambda: [half(5, 4, 16), half(2, 9, 16), half(5, 4), torch.tensor([0, 1, 5])],
    ),
    "indices_to_mask": (lambda indices: hrx.indices_to_mask(indices, 9), lambda: [torch.tensor([[[1, 7]]])]),
    "attention_backward": (
        lambda q, k, v, out, lse: hrx.attention_backward(
            out, q, k, v, out, lse, sinks=[0, 1, 2, 3], grad_v=v * 0
        ),
        lambda: [*qkv(), half(2, 3, 4, 16), torch.full((2, 3, 4), 4.0)],
    ),
    "gated_delta_rule_backward": (
        lambda weight, *x: hrx.gated_delta_rule_backward(
            x[2], *x, l2norm=True, norm_gate=x[2], norm_weight=weight
        ),
        lambda: [half(8), *delta()],
    ),
    "causal_conv1d_backward": (
        lambda x, taps, state: hrx.causal_conv1d_backward(x, x, taps, initial_state=state),
        lambda: [half(2, 5, 8), half(8, 4), torch.randn(2, 3, 8)],
    ),
    "l2_norm_backward in place": (
        lambda grad, x: hrx.l2_norm_backward(grad, x, grad_x=grad),
        lambda: [half(3, 8), half(3, 8)],
    ),
    "gated_rms_norm_backward": (lambda *x: hrx.gated_rms_norm_backward(*x), lambda: list(half(3, 3, 8))),
    "rope_backward": (lambda x: hrx.rope_backward(x, [4, 5, 9]), lambda: [half(3, 2, 8)]),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def copies(tensors, device):
    return [tensor.to(device, copy=True) for tensor in tensors]


def assert_same_effects(function, compiled, inputs, device):
    ours, eager = copies(inputs, device), copies(inputs, device)
    torch.testing.assert_close((compiled(*ours), ours), (function(*eager), eager), rtol=0, atol=0)


def test_every_kernel_function_has_an_op_and_a_case():
    assert {*_PUBLIC_FUNCTIONS, append_and_attend} == set(FUNCTIONS)
    assert {name.split()[0] for name in CALLS} == {function.__name__ for function in FUNCTIONS}


@pytest.mark.parametrize("name", CALLS)
def test_compiled_calls_return_and_write_the_same_bits(device, name):
    function, make_inputs = CALLS[name]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same_effects(function, compiled, make_inputs(), device)


@pytest.mark.parametrize("name", CALLS)
def test_schemas_and_fakes_tell_the_truth(device, name):
    class Checked(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, op, types, args=(), kwargs=None):
            if str(op).startswith("hrx."):
                fresh = tree_map_only(torch.Tensor, torch.clone, args)
                torch.library.opcheck(op, fresh, test_utils=("test_schema", "test_faketensor"))
                self.calls += 1
            return op(*args, **kwargs or {})

    function, make_inputs = CALLS[name]
    checked = Checked()

    def run_checked(graph, _):
        def run(*inputs):
            with checked:
                return graph(*inputs)

        return run

    torch.compile(function, fullgraph=True, backend=run_checked)(*copies(make_inputs(), device))
    assert checked.calls


def test_inductor_compiles_a_decode_step_once_for_all_lengths(device):
    def step(q, new, cache, slots, state, *delta_inputs):
        hrx.append_kv(new, None, cache, None, slots)
        mixed, _ = hrx.gated_delta_rule(*delta_inputs, l2norm=True, initial_state=state, final_state=state)
        return hrx.attention(q, cache, cache[..., :16], causal=True), hrx.l2_norm(mixed)

    compiled = torch.compile(step, fullgraph=True)
    for index, length in enumerate([20, 21, 33, 70]):
        q, cache, _ = qkv(1, length)
        inputs = [
            q,
            half(2, 1, 2, 32),
            cache,
            torch.tensor([[5], [length]]),
            torch.randn(2, 2, 16, 8),
            *delta(),
        ]
        with torch.compiler.set_stance("default" if index < 2 else "fail_on_recompile"):
            assert_same_effects(step, compiled, inputs, device)


def test_a_misspelt_argument_is_refused_when_compiled():
    compiled = torch.compile(lambda *x: hrx.attention(*x, casual=True), fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match="casual"):
        compiled(*qkv())


def test_a_callers_wrapper_is_not_skipped():
    @functools.wraps(hrx.attention)
    def causal(*x):
        return hrx.attention(*x, causal=True)

    for function in (causal, lambda *x: causal(*x)):
        assert_same_effects(causal, torch.compile(function, fullgraph=True, backend="eager"), qkv(), "cpu")


def test_a_public_function_itself_compiles(device):
    compiled = torch.compile(hrx.attention, fullgraph=True, backend="aot_eager")
    assert_same_effects(hrx.attention, compiled, qkv(), device)


def test_compiling_needs_no_other_import_and_importing_needs_no_torch():
    program = """
import sys
import hrx_runtime as hrx
assert not {"torch", "transformers"} & set(sys.modules)
import torch
print(torch.compile(lambda x: hrx.l2_norm(x), fullgraph=True, backend="eager")(torch.tensor([[3.0, 4.0]])))
"""
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "[[0.6000, 0.8000]]" in shown.stdout, shown.stderr


def test_an_op_never_writes_a_pool_that_its_schema_calls_read_only():
    from hrx_runtime.integrations import ops  # noqa: F401

    with pytest.raises(ValueError, match="takes the pool as final_state"):
        torch.ops.hrx.gated_delta_rule(
            *delta(), initial_state=torch.zeros(2, 2, 16, 8), state_indices=torch.arange(2)
        )


@needs_gpu
@pytest.mark.parametrize("capture", ["torch.cuda.graph", "reduce-overhead"])
def test_a_captured_step_follows_its_inputs(capture):
    q, k_cache, v_cache = copies(qkv(1, 500), "cuda")
    k, v = k_cache[:, :1].clone(), v_cache[:, :1].clone()
    eager_caches = copies([k_cache, v_cache], "cuda")
    lengths = torch.zeros(2, dtype=torch.int32, device="cuda")

    def step(k_cache=k_cache, v_cache=v_cache):
        return hrx.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths)

    if capture == "reduce-overhead":
        for cache in (k_cache, v_cache):
            torch._dynamo.mark_static_address(cache)
        replay = torch.compile(step, fullgraph=True, mode=capture)
    else:
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = step()

        def replay():
            graph.replay()
            return out

    with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
        for length in (3, 100, 499, 17):
            lengths.fill_(length)
            k.normal_()
            assert torch.equal(replay(), step(*eager_caches))
    assert torch.equal(k_cache, eager_caches[0])
