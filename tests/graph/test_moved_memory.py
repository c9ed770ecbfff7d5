"""A plan holds addresses. An array that leaves its address is refused before anything is written."""

import numpy as np
import pytest
import torch
from graph_support import double
from support import needs_gpu

import hrx_runtime as hrx

HERE = r"at test_moved_memory\.py:\d+"
MOVES = {
    "data": lambda x: setattr(x, "data", x.data.clone()),
    "set_": lambda x: x.set_(x.clone()),
    "resize_": lambda x: x.resize_(1 << 20),
    "freed storage": lambda x: x.untyped_storage().resize_(0),
    "smaller storage": lambda x: x.untyped_storage().resize_(8),
}
RESHAPES = {
    "fewer rows": lambda x: x.resize_(1, 8),
    "transposed": lambda x: x.t_(),
    "another type": lambda x: setattr(x, "data", x.data.view(torch.int32)),
}
each_move = pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def arrays(request):
    return [torch.full((8, 8), value, device=request.param) for value in (1.0, 0.0, 0.0)]


def two_copies(x, marker, y):
    with hrx.Graph() as graph:
        hrx.copy(x, out=marker)
        hrx.copy(x, out=y)
    return graph


def test_the_memory_that_a_tensor_left_is_not_written():
    x, y = torch.ones(10_000_000), torch.zeros(10_000_000)
    with hrx.Graph() as graph:
        hrx.copy(x, out=y)
    plan = graph.compile()
    del graph
    y.data = y.data.clone()
    other = torch.zeros(10_000_000)
    with pytest.raises(ValueError, match=rf"out of node 0 \(copy\) {HERE} has been moved"):
        plan.run()
    assert not other.any()


@pytest.mark.parametrize("change", (MOVES | RESHAPES).values(), ids=MOVES | RESHAPES)
@pytest.mark.parametrize(("index", "name"), [(0, "x of node 0"), (2, "out of node 1")])
def test_a_change_between_runs(arrays, change, index, name):
    plan = two_copies(*arrays).compile()
    plan.run()
    assert arrays[2].all()
    arrays[1].zero_()
    change(arrays[index])
    with pytest.raises(ValueError, match=rf"{name} \(copy\) {HERE} has been moved, resized or reshaped"):
        plan.run()
    assert not arrays[1].any()


@each_move
def test_a_move_before_compiling(arrays, move):
    graph = two_copies(*arrays)
    move(arrays[2])
    with pytest.raises(ValueError, match=rf"out of node 1 \(copy\) {HERE} has been moved"):
        graph.compile()


def test_a_view_of_a_storage_that_was_already_too_small():
    whole = torch.zeros(16)
    tail = whole[8:]
    whole.untyped_storage().resize_(40)
    with hrx.Graph() as graph:
        hrx.copy(torch.ones(8), out=tail)
    with pytest.raises(ValueError, match=rf"out of node 0 \(copy\) {HERE} reaches past its storage"):
        graph.compile()


@each_move
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_source_of_a_view_that_the_block_took(arrays, move, mode):
    with mode():
        x, y = arrays[0].clone(), arrays[1].clone()
        with hrx.Graph() as graph:
            hrx.copy(x[0], out=y.T[1])
        plan = graph.compile()
        move(y)
        with pytest.raises(ValueError, match=rf"out of node 0 \(copy\) {HERE} has been moved"):
            plan.run()


def test_a_view_from_before_the_block_keeps_its_memory_as_in_eager_code(arrays):
    x, y, _ = arrays
    row = y[0]
    with hrx.Graph() as graph:
        hrx.copy(x[0], out=row)
    plan = graph.compile()
    MOVES["data"](y)
    plan.run()
    assert row.all()


@each_move
def test_an_input_that_has_moved_matters_only_to_runs_that_do_not_replace_it(arrays, move):
    x, _, y = arrays
    plan, new = two_copies(*arrays).compile(inputs={"y": y}), torch.zeros_like(y)
    move(y)
    plan.run(y=new)
    assert torch.equal(new, x)
    with pytest.raises(ValueError, match="has been moved"):
        plan.run()


def test_an_input_that_has_moved_can_be_passed_to_the_run(arrays):
    x, _, y = arrays
    plan = two_copies(*arrays).compile(inputs={"y": y})
    MOVES["data"](y)
    plan.run(y=y)
    assert torch.equal(y, x)


@each_move
@pytest.mark.parametrize("replaced", [False, True])
def test_a_foreign_node_that_moves_an_array_during_the_run(arrays, move, replaced):
    x, new, y = arrays
    with hrx.Graph() as graph:
        graph.foreign(lambda: move(new if replaced else y))
        hrx.copy(x, out=y)
    with pytest.raises(ValueError, match=rf"out of node 1 \(copy\) {HERE} has been moved"):
        graph.compile(inputs={"y": y}).run(**{"y": new} if replaced else {})


def test_a_foreign_node_that_swaps_a_temporary_instead_of_filling_it(arrays):
    x, _, y = arrays
    fill = [lambda source, target: setattr(target, "data", 2 * source), double]
    with hrx.Graph() as graph:
        doubled = graph.temporary(torch.empty_like(x))
        graph.foreign(lambda *given: fill.pop()(*given), reads=[x], writes=[doubled], name="fill")
        hrx.copy(doubled, out=y)
    plan = graph.compile()
    plan.run()
    with pytest.raises(ValueError, match=rf"writes\[0\] of node 0 \(fill\) {HERE} has been moved"):
        plan.run()
    assert (y == 2).all()


@pytest.mark.parametrize("size", [4, 1 << 20])
@pytest.mark.parametrize("view", [lambda y: y, lambda y: y[4:][2:]], ids=["itself", "a view"])
def test_a_numpy_array_that_is_resized(size, view):
    y = np.zeros(16)
    with hrx.Graph() as graph:
        hrx.copy(np.ones_like(view(y)), out=view(y))
    plan = graph.compile()
    plan.run()
    y.resize(size, refcheck=False)
    with pytest.raises(ValueError, match=rf"out of node 0 \(copy\) {HERE} has been moved"):
        plan.run()


def test_a_result_that_the_block_reshapes_in_place_and_a_parameter_pass():
    with torch.no_grad():
        weight = torch.nn.Parameter(torch.ones(1, 8))
        with hrx.Graph() as graph:
            out = hrx.copy(weight).squeeze_(0)
        plan = graph.compile(outputs=[out])
    plan.run()
    assert out.tolist() == [1] * 8
