"""Holds one problem to the four promises."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dispatch.registry import explain
from ..graph.recording import Graph
from .busy import Load
from .libraries import Library, as_bytes
from .problem import Problem, Results

ALL_BITS = 0xFF
"""NaN in every float format, the scales of quantised blocks included."""
INSIDE = np.s_[..., 1:-2]
"""Where a padded array holds its values: rows start at odd offsets, and have odd strides."""

Check = Callable[[], str | None]
"""Raises BrokenPromiseError, or may return a figure."""


class BrokenPromiseError(Exception):
    pass


@dataclass(frozen=True)
class Verdict:
    kept: dict[str, str]
    """Each promise that was checked and held, with its figure if it has one."""
    broken: dict[str, str]
    kernels: set[str]


def judge(checks: Mapping[str, Check], kernels: set[str]) -> Verdict:
    kept, broken = {}, {}
    for promise, check in checks.items():
        try:
            kept[promise] = check() or ""
        except BrokenPromiseError as error:
            broken[promise] = str(error)
    return Verdict(kept, broken, kernels)


def on_device(problem: Problem, library: Library, arguments: Mapping[str, Any]) -> dict[str, Any]:
    placed = {name: library.put(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}
    return _with_views(problem, placed)


def _with_views(problem: Problem, placed: dict[str, Any]) -> dict[str, Any]:
    return placed | {name: placed[base][..., :width] for name, (base, width) in problem.views.items()}


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def accuracy(problem: Problem, results: Results) -> str:
    name, bound = problem.measure.name, problem.measure.bound
    errors = [problem.measure.error(*pair) for pair in zip(results, problem.expected, strict=True)]
    figure = f"{name} {np.max(errors):.2g}"
    if not np.max(errors) <= bound:  # which a NaN fails too
        raise BrokenPromiseError(f"{figure}, and the bound is {bound:.2g}")
    return figure


def expect_same_bits(actual: Results, expected: Results, change: str) -> None:
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        got, wanted = (as_bytes(x).reshape(x.size, -1) for x in pair)
        if changed := np.count_nonzero((got != wanted).any(axis=1)):
            raise BrokenPromiseError(f"{changed} of {len(got)} elements of result {index} changed {change}")


def _padded(array: NDArray[Any]) -> NDArray[Any]:
    padded = np.empty((*array.shape[:-1], array.shape[-1] + 3), array.dtype)
    as_bytes(padded)[:] = ALL_BITS
    padded[INSIDE] = array
    return padded


class Trial:
    def __init__(self, problem: Problem, library: Library) -> None:
        self.problem, self.library = problem, library
        self.kernels: set[str] = set()
        self.baseline = self._run()

    def verdict(self, load: Load | None = None) -> Verdict:
        checks: dict[str, Check] = {"accurate": self._accurate}
        if self.problem.hidden:
            checks["inert"] = self._inert
        checks |= {"invariant": self._invariant, "safe on views": self._views}
        if load:
            checks["steady"] = partial(self._steady, load)
        return judge(checks, self.kernels)

    def _results(self, placed: Mapping[str, Any]) -> tuple[Any, ...]:
        return *as_tuple(self.problem.function(**placed)), *(
            placed[name] for name in self.problem.also_written
        )

    def _call(self, placed: Mapping[str, Any]) -> tuple[Any, ...]:
        if not self.problem.recorded:
            self.kernels.update(explain(self.problem.function, **placed).kernels)
            return self._results(placed)
        with Graph() as graph:
            results = self._results(placed)
        plan = graph.compile(outputs=results)
        self.kernels.update(plan.kernels)
        plan.run()
        return results

    def _run(self, **changes: Any) -> Results:
        placed = on_device(self.problem, self.library, {**self.problem.arguments, **changes})
        return tuple(map(self.library.get, self._call(placed)))

    def _accurate(self) -> str:
        return accuracy(self.problem, self.baseline)

    def _inert(self) -> None:
        problem = self.problem
        for junk in (np.nan, np.inf, -0.0):
            changes = {name: problem.arguments[name].copy() for name in problem.hidden}
            for name, array in changes.items():
                is_blocks = array.dtype == np.uint8
                array[problem.hidden[name]] = ALL_BITS * bool(junk) if is_blocks else junk
            expect_same_bits(self._run(**changes), self.baseline, f"with {junk} in hidden rows")
        if problem.last_query_only:
            changes = {name: problem.arguments[name].copy() for name in problem.last_query_only}
            for name, array in changes.items():
                array[problem.last_query_only[name]] *= -2
            earlier, expected = (
                tuple(x[:, :-1] for x in run) for run in (self._run(**changes), self.baseline)
            )
            expect_same_bits(earlier, expected, "with a later token")

    def _invariant(self) -> None:
        expect_same_bits(self._run(), self.baseline, "in a second call")
        if self.problem.batched:
            alone = self._run(**{name: self.problem.arguments[name][-1:] for name in self.problem.batched})
            expect_same_bits(alone, tuple(x[-1:] for x in self.baseline), "without the rest of the batch")

    def _steady(self, load: Load) -> None:
        """Nothing waits between the calls, so they run back to back and beside the load."""
        problem, library = self.problem, self.library
        placed = on_device(problem, library, problem.arguments)
        written = {id(result) for result in self._call(placed)}
        fresh = {name: problem.arguments[name] for name in problem.arguments if id(placed[name]) in written}
        repeats = [placed | {name: library.put(x) for name, x in fresh.items()} for _ in range(load.repeats)]
        call = self._call if problem.recorded else self._results
        runs = []
        for arguments in repeats:
            load.add()
            runs.append(call(arguments))
        library.synchronize()
        for number, results in enumerate(runs, start=1):
            fetched = tuple(map(library.get, results))
            expect_same_bits(fetched, self.baseline, f"in call {number} of {len(runs)} on a busy card")

    def _views(self) -> None:
        """Each array, the result included, lies among NaNs, which must be neither read nor written."""
        arguments = dict(self.problem.arguments)
        if "out" in inspect.signature(self.problem.function).parameters:
            arguments.setdefault("out", np.zeros_like(self.baseline[0]))
        arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}
        buffers = {name: self.library.put(_padded(x)) for name, x in arrays.items()}
        views = {name: buffer[INSIDE] for name, buffer in buffers.items()}
        results = self._call(_with_views(self.problem, arguments | views))

        written = {}
        for name, buffer in buffers.items():
            after = self.library.get(buffer)
            if as_bytes(after).tobytes() != as_bytes(_padded(after[INSIDE])).tobytes():
                raise BrokenPromiseError(f"bytes beside {name} were written")
            written[id(views[name])] = after[INSIDE]
        fetched = tuple(written[id(x)] if id(x) in written else self.library.get(x) for x in results)
        expect_same_bits(fetched, self.baseline, "with padded, unaligned arrays")
