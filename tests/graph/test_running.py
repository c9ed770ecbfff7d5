"""Recording, and replaying on new contents and new arrays."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import array_api_strict
import numpy as np
import pytest
import torch
from graph_support import assert_as_eager, compiled, double, plan_of
from support import FLOAT32, assert_same_bits, needs_gpu, normal, random_qkv

import hrx_runtime as hrx


@pytest.fixture
def copying(rng):
    """A plan with a read input, a written input and a fixed array."""
    x, y, gate = normal(rng, (3, 4, 16))
    with hrx.Graph() as graph:
        hrx.sigmoid_gate(hrx.l2_norm(x), gate, out=y)
    return graph.compile(inputs={"x": x, "y": y}), x, y, gate


def test_recording_and_compiling_launch_nothing(rng):
    x, y = normal(rng, (4, 16)), np.zeros((4, 16), np.float16)
    with hrx.Graph() as graph:
        normed = hrx.l2_norm(x)
        assert hrx.copy(normed, out=y) is y
        assert hrx.explain(hrx.l2_norm, x).kernels == ["row_norm"]
        elsewhere = ThreadPoolExecutor(1).submit(hrx.l2_norm, x).result()
    plan = graph.compile()
    assert not y.any()
    plan.run()
    assert_same_bits(y, elsewhere)
    assert np.isnan(normed).all()


def test_a_run_is_one_native_call(rng):
    x = torch.randn(3, 16)
    plan = plan_of(lambda graph: hrx.l2_norm(hrx.sigmoid_gate(hrx.copy(x), x)))
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_qualname))
    plan.run()
    sys.setprofile(None)
    assert (entered, plan.census.launches) == (["GraphPlan.run"], 3)


def test_every_operation_can_be_recorded(backend, rng):
    def step(graph, q, k, v):
        scores = hrx.indexer_scores(q, k[:, :, 0], q[..., 0])
        mask = hrx.indices_to_mask(hrx.select_keys(scores, 5), 20)
        parts = hrx.attention(q, k, v, mask=mask, return_lse=True), hrx.attention(q, v, k, return_lse=True)
        return hrx.merge_attention(*zip(*parts, strict=True), sinks=[1.0] * 8)

    assert assert_as_eager(step, *random_qkv(rng, 1, 20), backend=backend).census.nodes == 6


def test_options_and_lists_are_taken_as_they_were(rng):
    q, k, v = random_qkv(rng, 1, 20)
    window, lengths = [3, 0], [9]
    with hrx.Graph() as graph:
        out = hrx.attention(q, k, v, window_size=window, kv_lens=lengths)
    window[0] = lengths[0] = 1
    graph.compile(outputs=[out]).run()
    assert_same_bits(out, hrx.attention(q, k, v, window_size=(3, 0), kv_lens=[9]))


def test_new_contents_then_new_arrays_then_the_recorded_ones_again(rng, copying):
    plan, x, y, gate = copying
    new_x, new_y = normal(rng, (2, 4, 16))
    x[...] = normal(rng, x.shape)
    for replaced in ({}, {"x": new_x, "y": new_y}, {"x": y, "y": x}, {"x": gate}, {}):
        source, target = replaced.get("x", x), replaced.get("y", y)
        expected, target[...] = hrx.sigmoid_gate(hrx.l2_norm(source), gate), 0
        plan.run(**replaced)
        assert_same_bits(target, expected)


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy])
def test_foreign_nodes_get_views_of_the_new_arrays(backend, rng, library):
    def run(old, new):
        if not backend.on_gpu:
            old, new = library(old), library(new)
        with hrx.Graph() as graph:
            graph.foreign(double, reads=[old[1, ::2]], writes=[old[0, 1::2]])
            graph.foreign(double, reads=[old], writes=[old])
        graph.compile(inputs={"x": old}).run(x=new)

    old, new = normal(rng, (2, 2, 8))
    untouched, expected = old.copy(), new.copy()
    expected[0, 1::2] = 2 * new[1, ::2]
    backend.run(run, old, new)
    assert_same_bits((old, new), (untouched, 2 * expected))


def test_interleaved_inputs_move_apart(rng):
    old, new = normal(rng, (2, 3, 32))
    with hrx.Graph() as graph:
        out = hrx.sigmoid_gate(old[:, :16], old[:, 16:])
    graph.compile(outputs=[out], inputs={"x": old[:, :16], "gate": old[:, 16:]}).run(gate=new[:, :16])
    assert_same_bits(out, hrx.sigmoid_gate(old[:, :16], new[:, :16]))


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    ("replace", "error", "message"),
    [
        (lambda x, gate: {"x": x[:2]}, ValueError, r"x is float16 .* shape \(2, 16\).* made for .*\(4, 16\)"),
        (lambda x, gate: {"x": x.astype(np.float32)}, ValueError, "x is float32"),
        (lambda x, gate: {"x": np.asfortranarray(x)}, ValueError, r"byte strides \(2, 8\)"),
        (lambda x, gate: {"x": np.zeros(65, np.float16)[1:].reshape(4, 16)}, ValueError, "modulo 16"),
        (lambda x, gate: {"x": torch.from_numpy(x)}, TypeError, "x is an array of another library"),
        (lambda x, gate: {"x": [1.0]}, TypeError, "x is a list"),
        (lambda x, gate: {"x": None}, TypeError, "x is a NoneType"),
        (lambda x, gate: {"z": x}, TypeError, r"z is not among the inputs .*\(x, y\)"),
        (lambda x, gate: {"y": read_only(x.copy())}, ValueError, "y is read-only"),
        (lambda x, gate: {"y": x}, hrx.AliasError, "y .* shares memory with x .* y is written"),
        (lambda x, gate: {"y": gate}, hrx.AliasError, r"shares memory with gate of node 1 \(sigmoid_gate\)"),
    ],
)
def test_a_bad_replacement_is_refused_before_anything_is_written(copying, replace, error, message):
    plan, x, y, gate = copying
    before = x.copy(), y.copy(), gate.copy()
    with pytest.raises(error, match=message):
        plan.run(**replace(x, gate))
    assert_same_bits((x, y, gate), before)
    plan.run(x=read_only(x.copy()))


@pytest.mark.parametrize(
    ("named", "message"),
    [
        (lambda x: {"row": x[0]}, "x@0 shares memory with the input row and is not a view of it"),
        (lambda x: {"x": x, "row": x[0]}, "the inputs x and row share memory"),
        (lambda x: {"x": x.copy()}, "no node uses the input x"),
    ],
)
def test_inputs_that_could_not_be_replaced_are_refused(rng, named, message):
    x = normal(rng, (2, 8))
    with hrx.Graph() as graph:
        hrx.l2_norm(x, out=x)
    with pytest.raises(ValueError, match=message):
        graph.compile(inputs=named(x))


def test_bad_contents_are_refused_in_each_run_before_anything_is_written(rng):
    q, k, v = random_qkv(rng, 1, 20)
    lengths, marker = np.array([9]), np.zeros_like(q)
    with hrx.Graph() as graph:
        out = hrx.attention(hrx.copy(q, out=marker), k, v, kv_lens=lengths)
    plan = graph.compile(outputs=[out], inputs={"lengths": lengths})
    with pytest.raises(ValueError, match=r"(?s)kv_lens\[0\] is 21.*in node 1 \(attention\)"):
        plan.run(lengths=np.array([21]))
    assert not marker.any()
    plan.run()
    assert marker.any()
    with pytest.raises(ValueError, match=r"kv_lens\[0\] is 21"):
        plan_of(lambda graph: hrx.attention(q, k, v, kv_lens=[21]))


def test_contents_that_the_graph_computes_are_checked_once_they_exist(rng):
    q, k, v = random_qkv(rng, 1, 20)
    halves = np.array([7])

    def step(graph):
        lengths = graph.temporary(np.array([99]))
        graph.foreign(double, reads=[halves], writes=[lengths])
        return hrx.attention(q, k, v, kv_lens=lengths)

    plan, (out,) = compiled(step)
    plan.run()
    assert_same_bits(out, hrx.attention(q, k, v, kv_lens=[14]))
    halves[0] = 11
    with pytest.raises(ValueError, match=r"kv_lens\[0\] is 22"):
        plan.run()


@pytest.mark.parametrize("after_the_write", [False, True])
def test_what_computes_contents_runs_before_any_write_that_it_does_not_need(rng, after_the_write):
    q, k, v = random_qkv(rng, 1, 20)
    halves, marker = np.array([11]), np.array([0])

    def step(graph):
        hrx.copy(halves, out=marker)
        lengths = graph.temporary(np.array([0]))
        graph.foreign(double, reads=[hrx.copy(marker if after_the_write else halves)], writes=[lengths])
        return hrx.attention(q, k, v, kv_lens=lengths)

    plan = plan_of(step)
    assert [node.label for node in plan.nodes] == list("0123" if after_the_write else "1203")
    with pytest.raises(ValueError, match=r"kv_lens\[0\] is 22"):
        plan.run()
    assert marker.any() == after_the_write


def test_a_plan_keeps_the_callers_arrays_and_not_the_recordings(rng):
    with hrx.Graph() as graph:
        temporary = hrx.l2_norm(x := normal(rng, (2, 8)))
        out = hrx.copy(temporary)
    plan, expected = graph.compile(outputs=[out]), hrx.l2_norm(x)
    x, temporary = weakref.ref(x), weakref.ref(temporary)
    del graph
    gc.collect()
    assert (x() is not None, temporary() is None) == (True, True)
    plan.run()
    assert_same_bits(out, expected)


def test_a_plan_does_not_run_inside_itself_or_a_recording():
    again = [True]
    plan = plan_of(lambda graph: graph.foreign(lambda: again.pop() and plan.run()))
    with pytest.raises(RuntimeError, match="already running"):
        plan.run()
    with hrx.Graph(), pytest.raises(RuntimeError, match="while a graph is being recorded"):
        plan.run()
    again.append(False)
    plan.run()
    assert not again


def test_misuse_of_the_graph_itself(rng):
    x, graph = normal(rng, (2, 8)), hrx.Graph()
    with pytest.raises(RuntimeError, match="inside its `with` block"):
        graph.foreign(print)
    with pytest.raises(ValueError, match="out has shape"), graph:
        hrx.l2_norm(x, out=x[0])
    assert np.isfinite(hrx.l2_norm(x)).all()
    with graph:
        for call, error, message in [
            (graph.compile, RuntimeError, "still being recorded"),
            (graph.__enter__, RuntimeError, "already being recorded"),
            (lambda: graph.foreign(x), TypeError, "a callable is wanted"),
            (lambda: graph.foreign(print, reads=x), TypeError, "reads is a ndarray; a list"),
            (lambda: graph.foreign(print, reads=[x, 3]), TypeError, r"reads\[1\] is a int"),
            (lambda: graph.foreign(print, writes=[read_only(x)]), ValueError, r"writes\[0\] is read-only"),
        ]:
            with pytest.raises(error, match=message):
                call()
    with pytest.raises(TypeError, match="inputs is a list"):
        graph.compile(inputs=[x])
    assert graph.compile().census.nodes == 0


def test_a_library_that_is_known_only_through_dlpack(rng):
    old, new = normal(rng, (2, 3, 8), FLOAT32)
    x = array_api_strict.asarray(old)
    with hrx.Graph() as graph:
        out = hrx.copy(hrx.l2_norm(x)[1:, :])
    graph.compile(outputs=[out], inputs={"x": x}).run(x=array_api_strict.asarray(new))
    assert_same_bits(np.from_dlpack(out), hrx.l2_norm(new)[1:])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torchs_assignments_are_recorded_and_its_views_pass(mode):
    with mode():
        x, y = torch.randn(4, 8), torch.zeros(2, 8, 2)
        with hrx.Graph() as graph:
            normed = hrx.l2_norm(x * 2)
            y[1] = normed[::2].T
            y[0].copy_(normed.reshape(2, 16).contiguous()[1].view(8, 2))
            one_byte = hrx.copy(torch.zeros_like(normed, dtype=torch.uint8)[0, :1])
        assert not y.any()
        graph.compile(outputs=[one_byte]).run()
        expected = hrx.l2_norm(x * 2)
        assert torch.equal(y, torch.stack([expected[2:].view(8, 2), expected[::2].T]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x, out: out * 2, "reads what node 0"),
        (lambda x, out: out.T.reshape(-1), "reads what node 0"),
        (lambda x, out: torch.cat([x, out]), "reads what node 0"),
        (lambda x, out: out[0, 0].item(), "reads what node 0"),
        (lambda x, out: out.tolist(), "reads what node 0"),
        (lambda x, out: x.double().copy_(out), "reads what node 0"),
        (lambda x, out: x[1].zero_(), "changes an array that node 0"),
        (lambda x, out: torch.ones(8, out=out[0]), "changes an array that node 0"),
    ],
)
def test_other_torch_code_that_would_run_out_of_turn_is_refused(mode, use, message):
    with mode():
        x = torch.ones(4, 8)
        with hrx.Graph(), pytest.raises(RuntimeError, match=message + r".*graph\.foreign"):
            use(x, hrx.l2_norm(x))
    assert x.all()


@needs_gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_run_can_be_captured(rng, library):
    cupy = pytest.importorskip("cupy")
    q, k, v = (torch.from_numpy(x).cuda() for x in random_qkv(rng, 1, 700))
    lengths = torch.tensor([5], device="cuda")

    def step(graph, q, k, v, lengths):
        out, lse = hrx.attention(hrx.rope(q, lengths), k, v, kv_lens=lengths, return_lse=True)
        return hrx.l2_norm(hrx.sink_rescale(out, [1.0] * 8, lse=lse))

    plan, (out,) = compiled(
        step, *map(cupy.from_dlpack if library == "cupy" else torch.as_tensor, (q, k, v, lengths))
    )
    for _ in range(12):  # until its launches are a batch, which a capture cannot take
        plan.run()
    torch.cuda.synchronize()
    if library == "torch":
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            plan.run()
        replay = captured.replay
    else:
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            plan.run()
            replay = stream.end_capture().launch
    for length in (9, 650):
        lengths.fill_(length)
        replay()
        expected = hrx.l2_norm(hrx.attention(hrx.rope(q, lengths), k, v, kv_lens=lengths, sinks=[1.0] * 8))
        assert torch.equal(torch.from_dlpack(out), expected)


@needs_gpu
def test_a_host_node_feeds_a_device_node(rng, monkeypatch):
    q, k, v = (torch.from_numpy(x).cuda() for x in random_qkv(rng, 1, 50))
    sinks, lengths = normal(rng, 8, FLOAT32), torch.tensor([51], device="cuda")
    plan, (out,) = compiled(lambda graph: hrx.attention(q, k, v, sinks=hrx.l2_norm(sinks), kv_lens=lengths))
    plan.run()
    assert plan.census.off_device == 1
    assert torch.equal(out, hrx.attention(q, k, v, sinks=hrx.l2_norm(sinks)))
    monkeypatch.setenv("HRX_CHECK", "1")
    with pytest.raises(ValueError, match=r"kv_lens\[0\] is 51"):
        plan.run()


@needs_gpu
@pytest.mark.parametrize("way", ["graph", "eager"])
def test_runs_that_are_queued_keep_their_own_arrays_and_host_vectors(rng, way):
    """Enough of them on each stream that the driver comes to take the launches as one batch."""
    q, k, v = (torch.from_numpy(x).cuda() for x in random_qkv(rng, 1, 700))
    queries, lengths = torch.randn_like(q.repeat(20, 1, 1, 1)).split(1), np.array([1])
    expected = [hrx.attention(x, k[:, : 30 * i + 7], v[:, : 30 * i + 7]) for i, x in enumerate(queries)]

    def attend(q, out):
        return hrx.attention(q, k, v, kv_lens=lengths, out=out)

    with hrx.Graph() as graph:
        out = attend(q, None)
    run = graph.compile(inputs={"q": q, "out": out}).run if way == "graph" else attend
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        outs = [torch.zeros_like(q) for _ in queries]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for i, x in enumerate(queries):
                if i == 12:
                    torch.cuda._sleep(100_000_000)
                lengths[0] = 30 * i + 7
                run(q=x, out=outs[i])
            assert not stream.query()
        stream.synchronize()
        assert all(map(torch.equal, outs, expected))


@needs_gpu
def test_two_libraries_must_be_on_one_stream():
    x = torch.ones(8, device="cuda")
    gate = pytest.importorskip("cupy").zeros(8)
    plan, (out,) = compiled(lambda graph: hrx.sigmoid_gate(x, gate))
    plan.run()
    assert (out == 0.5).all()
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(ValueError, match="current streams differ"):
        plan.run()
