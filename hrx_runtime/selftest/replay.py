"""A plan that repeats goes to the driver as one HIP or CUDA graph, which must do what its launches would."""

from itertools import cycle

from ..delta.api import gated_delta_rule, l2_norm
from ..graph.recording import Graph
from .cases.delta import rule_inputs
from .libraries import Library
from .problem import Results, Source
from .promises import Verdict, expect_same_bits, judge

RUNS = 12
"""With each of two inputs: more than a plan needs to become a graph."""


def _run_in_turn(library: Library, streams: int) -> tuple[Results, list[str]]:
    """Each run feeds the next, so one that is lost, early or given old arguments changes the end."""
    inputs = rule_inputs(Source(quick=True), "float16", (1, 2, 2, 64), 1)
    q, k, v, g, beta, state = (
        library.put(inputs[name]) for name in ("q", "k", "v", "g", "beta", "initial_state")
    )
    other_k = library.put(-inputs["q"])
    with Graph() as graph:
        out, _ = gated_delta_rule(q, k, v, g, beta, initial_state=state, final_state=state, l2norm=True)
        l2_norm(out, out=v)
    plan = graph.compile(inputs={"k": k})
    turns = cycle([library.new_stream() for _ in range(streams)])
    library.synchronize()
    for keys in [k] * RUNS + [other_k] * RUNS:
        with next(turns)():
            plan.run(k=keys)
        if streams > 1:
            library.synchronize()
    library.synchronize()
    return (library.get(v), library.get(state)), plan.kernels


def check_replay(library: Library) -> Verdict:
    one_by_one, kernels = _run_in_turn(library, streams=2)  # a plan that changes streams is never batched
    batched, _ = _run_in_turn(library, streams=1)
    return judge({"invariant": lambda: expect_same_bits(batched, one_by_one, "as one graph")}, set(kernels))
