"""A repeated plan goes to HIP as one graph, and only while that is safe."""

import pytest

DECODE = """
    import cupy, numpy as np, hrx_runtime as hrx
    k, v = np.random.default_rng(0).standard_normal((2, 1, 300, 1, 64)).astype(np.float16)
    queries = [k[:, i : i + 1] for i in range(2)]
    expected = [hrx.attention(q, k, v).tobytes() for q in queries]
    k, v, out, *queries = map(cupy.asarray, (k, v, queries[0], *queries))
    with hrx.Graph() as graph:
        hrx.attention(queries[0], k, v, out=out)
    plan = graph.compile(inputs={"q": queries[0]})

    def decode(which=0):
        out.data.memory[...] = np.nan
        plan.run(q=queries[which])
        assert out.get().tobytes() == expected[which]
"""
TWENTY = "for _ in range(20): decode()"


def test_a_repeated_plan_is_one_launch(card):
    card.python(DECODE, "cupy.current.stream = 0x1000", TWENTY)
    launches = card.calls("hipModuleLaunchKernel")
    assert len(launches) == 2 * 8
    assert [f"{node} stream=1000" for node in card.calls("hipGraphAddKernelNode")] == launches[:2]
    assert card.calls("hipGraphLaunch") == ["stream=1000"] * 12


@pytest.mark.parametrize("change", ["which = 1", "which, cupy.current.stream = 0, 0x1000"])
def test_other_arguments_or_another_stream_get_a_new_graph(card, change):
    card.python(DECODE, TWENTY, change, "for _ in range(9): decode(which)", "del plan")
    assert len(card.calls("hipGraphLaunch")) == 12 + 1
    for function in ("hipGraphCreate", "hipGraphDestroy", "hipGraphExecDestroy"):
        assert len(card.calls(function)) == 2


@pytest.mark.parametrize(
    ("script", "steering"),
    [
        ("for i in range(20): decode(i % 2)", {}),
        (TWENTY, {"capturing": "1"}),
        (TWENTY, {"fail": "hipStreamIsCapturing 906"}),
        (TWENTY, {"version": "60342134"}),
    ],
    ids=["changing arguments", "the caller's capture", "a capture on another stream", "ROCm 6.3"],
)
def test_when_launches_go_one_by_one(card, script, steering):
    cleared = "import ctypes, os; assert ctypes.CDLL(os.environ['HIP_DOUBLE_LIBRARY']).hipGetLastError() == 0"
    card.python(DECODE, script, cleared, **steering)
    assert (len(card.calls("hipModuleLaunchKernel")), card.calls("hipGraphCreate")) == (2 * 20, [])


def test_batching_can_be_turned_off(card):
    card.environment["HRX_NO_BATCHING"] = "1"
    card.python(DECODE, TWENTY)
    assert card.calls("hipGraphCreate") == []


def test_a_graph_that_cannot_be_made_is_named_and_freed(card):
    shown = card.python(DECODE, TWENTY, fail="hipGraphInstantiateWithFlags 2", status=1)
    assert "HIP could not instantiate a graph" in shown
    assert (card.calls("hipGraphDestroy"), card.calls("hipGraphExecDestroy")) == (["2"], [])
