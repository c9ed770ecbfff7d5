"""Recording and compiling take work in proportion to the nodes. Work is counted in calls, never timed."""

import itertools
import sys

import pytest
import torch

import hrx_runtime as hrx


def chain(graph, count):
    x = torch.ones(2, 8)
    for _ in range(count):
        x = hrx.l2_norm(x.view(2, 8))
    return x


def rows_of_one_buffer(graph, count):
    rows, x = torch.ones(count, 8), torch.ones(8)
    for index in range(count):
        rows[index] = x * index
    return hrx.l2_norm(rows)


def layers_on_one_cache(graph, count):
    x, cache, lengths = torch.ones(1, 1, 1, 8), torch.ones(1, 4, 1, 8), torch.tensor([1])
    for _ in range(count):
        hrx.append_kv(hrx.rope(x, lengths), None, cache, None, lengths)
        x = hrx.attention(x, cache, cache, kv_lens=lengths + 1)
        graph.foreign(torch.Tensor.neg_, reads=[x], writes=[x])
    return x


def calls_to_compile(step, count):
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        with hrx.Graph() as graph:
            out = step(graph, count)
        graph.compile(outputs=[out])
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize(
    ("step", "count"), [(chain, 30), (rows_of_one_buffer, 30), (layers_on_one_cache, 10)]
)
def test_ten_times_the_nodes_take_ten_times_the_work(step, count):
    calls_to_compile(step, 1)  # imports, and loads the kernels
    assert calls_to_compile(step, 10 * count) < 10.5 * calls_to_compile(step, count)
