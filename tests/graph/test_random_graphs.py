"""Random graphs over overlapping views give the results of their calls run one by one."""

import re
from collections import Counter

import numpy as np
from graph_support import Eager, double, fusions
from support import assert_same_bits, picker

import hrx_runtime as hrx
from hrx_runtime.graph.fusions import RULES

HEADS, D = 2, 32
ROWS, STATE, CACHE = (1, 2, HEADS, D), (1, HEADS, D, D), (1, 4, HEADS, D)
GATES = np.float32([-0.3, 0.6]).reshape(2, 1, 1, 1) * np.ones(ROWS[:-1], np.float32)
GRAPHS, MEMORY_ELEMENTS = 120, 6400


class Program:
    """Makes the same calls for the same seed. It is float32, where only the sinks' fusion changes bits."""

    def __init__(self, seed, graph, memory):
        self.rng, self.graph, self.memory = np.random.default_rng(seed), graph, memory
        self.pick = picker(self.rng)
        self.values, self.results, self.quantized = [], [], []
        self.scratch = graph.temporary(np.empty(640, np.float32))
        self.refill()
        for _ in range(5):
            self.pick(self.delta_net, self.attention, self.append, self.disturb)()

    def view(self, shape=ROWS):
        size = np.prod(shape)
        if size > 256:
            buffer = self.memory[512:]
        else:
            buffer = self.pick(self.memory[:1024], self.scratch) if shape == ROWS else self.memory[:1024]
        step = self.pick(1, 1, 2, -1)
        line = buffer[::step]
        start = self.rng.integers((len(line) - size) // 32 + 1) * 32
        view = line[start : start + size].reshape(shape)
        return view.swapaxes(1, 2) if shape == ROWS and self.rng.random() < 0.2 else view

    def rows(self):
        if self.values and self.rng.random() < 0.35:
            return self.pick(*self.values[-3:])[:, :: self.pick(1, 1, -1)]
        return self.view()

    def out(self, x=None):
        return self.pick(None, None, None, x, self.rows())

    def call(self, function, *args, **options):
        """Skips a call that may not be made even alone. Now and then, another node comes first."""
        if self.rng.random() < 0.2:
            self.disturb()
        try:
            hrx.explain(function, *args, **options)
        except hrx.AliasError:
            return None
        results = function(*args, **options)
        self.results.append(results if isinstance(results, tuple) else (results,))
        self.values += [result for result in self.results[-1] if result.shape == ROWS]
        return results

    def foreign(self, source, destination):
        self.graph.foreign(double, reads=[source], writes=[destination])
        self.results.append(())

    def refill(self):
        self.foreign(self.memory[-640:], self.scratch)

    def disturb(self):
        self.pick(
            self.refill,
            lambda: self.foreign(self.rows(), self.rows()),
            lambda: self.call(hrx.copy, self.rows(), out=self.rows()),
            lambda: self.call(hrx.copy, self.rows(), out=self.rows()),
        )()

    def then(self, function, x, *args):
        result = self.call(function, x, *args, out=self.out(x))
        return x if result is None else result

    def delta_net(self):
        q, k = (self.then(hrx.l2_norm, self.rows()) for _ in "qk")
        state = self.view(STATE)
        if results := self.call(
            hrx.gated_delta_rule, q, k, self.rows(), *GATES, initial_state=state, out=self.out()
        ):
            self.call(hrx.copy, results[1], out=self.pick(state, self.view(STATE)))
            self.then(hrx.gated_rms_norm, results[0], self.rows())

    def attention(self):
        results = self.call(
            hrx.attention, self.rows(), self.view(CACHE), self.view(CACHE), return_lse=True, out=self.out()
        )
        if results:
            out, lse = results
            if self.rng.random() < 0.4 and not any(np.shares_memory(out, x) for x in self.quantized):
                self.call(hrx.sink_rescale, out, [0.5, 2.0], lse=lse)
            out = self.then(hrx.sigmoid_gate, out, self.rows())
            self.call(hrx.quantize_q8, self.pick(out, out, out[:, 1:]))
            self.quantized.append(out)

    def append(self):
        k = self.then(hrx.rope, self.rows(), [3, 900])
        self.call(hrx.append_kv, k, self.rows(), self.view(CACHE), self.view(CACHE), np.array([[2, 0]]))


def compile_with_outputs(graph, program, memory):
    """A few results are outputs, and so are those of any node that would otherwise be dead."""
    kept = {number for number in range(len(program.results)) if program.rng.random() < 0.1}
    while True:
        outputs = [result for number in kept for result in program.results[number]]
        try:
            return graph.compile(outputs=outputs, inputs={"memory": memory}), kept
        except ValueError as refusal:
            dead = re.match(r"node (\d+) .* no node reads its results", str(refusal))
            if not dead:
                raise
            kept.add(int(dead[1]))


def assert_near(actual, expected):
    if actual.dtype == np.uint8:
        actual, expected = (blocks[..., 4:].view(np.int8).astype(int) for blocks in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1 if actual.dtype == int else 1e-4)


def test_random_graphs():
    fused, declined, reordered = Counter(), Counter(), 0
    for seed in range(GRAPHS):
        recorded, replaced = np.random.default_rng(seed).standard_normal((2, MEMORY_ELEMENTS), np.float32) / 4
        eager = Program(seed, Eager(), replaced.copy())
        with hrx.Graph() as graph:
            program = Program(seed, graph, recorded)
        plan, kept = compile_with_outputs(graph, program, recorded)
        plan.run(memory=replaced)

        compare = assert_near if "fuse_sink_rescale" in fusions(plan) else assert_same_bits
        compare(replaced, eager.memory)
        for number in kept:
            for actual, expected in zip(program.results[number], eager.results[number], strict=True):
                if not np.shares_memory(actual, recorded):
                    compare(actual, expected)

        fused.update(fusions(plan))
        declined.update(name for node in plan.nodes for name in node.not_fused)
        numbers = [number for node in plan.nodes for number in node.numbers]
        reordered += numbers != sorted(numbers)
    for name, _ in RULES.values():
        assert min(fused[name], declined[name]) > 0, name
    assert reordered > GRAPHS / 10
