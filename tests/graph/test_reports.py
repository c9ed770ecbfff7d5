"""The census, refusals, the table and the picture."""

from dataclasses import astuple, replace
from xml.etree import ElementTree

import numpy as np
import pytest
from graph_support import double, plan_of
from support import normal

import hrx_runtime as hrx
from hrx_runtime.delta.norm import L2_NORM
from hrx_runtime.dispatch import registry
from hrx_runtime.dispatch.operand import Device, Platform
from hrx_runtime.dispatch.targets import target_for
from hrx_runtime.graph import report
from hrx_runtime.graph.lowering import device_and_libraries
from hrx_runtime.graph.nodes import Call
from hrx_runtime.graph.order import Order
from hrx_runtime.graph.regions import region_of
from hrx_runtime.graph.storages import Storages

GPU = Device(Platform.ROCM, 0)


@pytest.fixture
def plan(rng):
    def step(graph, q, k, cache):
        hrx.append_kv(hrx.rope(k, [3]), None, cache, None, [1])
        projected = graph.temporary(np.empty_like(q))
        graph.foreign(double, reads=[q], writes=[projected], name="project <q>")
        out = hrx.attention(projected[..., ::2], cache, cache)
        return out, hrx.sigmoid_gate(out, q[..., :64])

    return plan_of(step, normal(rng, (1, 1, 2, 128)), normal(rng, (1, 2, 64)), normal(rng, (1, 4, 2, 64)))


def test_census(plan):
    assert vars(plan.census) == {
        "nodes": 5,
        "launches": 4,
        "fusions": 1,
        "densified": 1,
        "off_device": 0,
        "splits": 1,
    }


def test_table(plan):
    assert str(plan).splitlines() == [
        "graph on simulator: nodes 5, launches 4, fusions 1, densified 1, off device 0, splits 1, "
        "workspace 768 bytes",
        "node  operation       runs as",
        "0+1   rope_append_kv  rope_append_kv",
        "                        with fuse_rope",
        "2     project <q>     foreign",
        "3     attention       copy, attention_decode_d64_float16",
        "                        densified q: axis 3 has a stride of 4 bytes, not 2",
        "4     sigmoid_gate    gate_and_q8",
        "                        no fuse_gate: the out of node 3 (attention) is not a temporary",
    ]
    assert plan.nodes[2].declined["attention_prefill"] == "takes 16 or more query rows, not 1"


def test_picture(plan, tmp_path):
    plan.save_picture(tmp_path / "step.svg")
    svg = ElementTree.parse(tmp_path / "step.svg")
    titles = [box.find("{*}text").text for box in svg.findall("{*}g")]
    assert titles == ["0+1  rope_append_kv + rope", "2  project <q>", "3  attention", "4  sigmoid_gate"]
    assert [node.sources for node in plan.nodes] == [(), (), (0, 1), (2,)]
    assert len(svg.findall("{*}path")) == 3
    with pytest.raises(ValueError, match=r"ends in \.svg"):
        plan.save_picture(tmp_path / "step.png")
    assert not (tmp_path / "step.png").exists()


def norms_in_place(*places):
    """Descriptions are all that planning needs, so these need not be true."""
    row = region_of("x", np.zeros(8, np.float16))
    regions = [replace(row, device=device, framework=framework) for device, framework in places]
    return [Call(L2_NORM, {"x": x, "out": x}, {"eps": 0}, (number,), "") for number, x in enumerate(regions)]


def test_host_nodes_in_a_gpus_graph_are_off_the_device_and_split_it(monkeypatch):
    monkeypatch.setattr(registry, "target_of", lambda device: target_for("gfx1100"))
    nodes = norms_in_place((GPU, "cupy"), (Device(Platform.CPU, 0), "numpy"), (GPU, "cupy"))
    assert device_and_libraries(nodes) == (GPU, ["cupy"])
    rows = report.rows_of(Order(nodes, Storages(nodes, [], [], {})), GPU)
    assert astuple(report.census_of(rows)) == (3, 3, 0, 0, 1, 1)
    assert "1     l2_norm    row_norm (off the device)" in report.table(rows)

    with pytest.raises(ValueError, match="rocm:0 and rocm:1; one GPU"):
        device_and_libraries(norms_in_place((GPU, "cupy"), (Device(Platform.ROCM, 1), "cupy")))


def test_a_refusal_says_all_that_is_known_of_the_node(rng):
    def step(graph, q, cache):
        out = hrx.attention(hrx.l2_norm(q), cache[:, 1:, :, :1100], cache[:, 1:, :, 8:72])
        return hrx.l2_norm(out), hrx.copy(out)

    with pytest.raises(hrx.UnsupportedError) as refusal:
        plan_of(step, normal(rng, (1, 1, 2, 1100)), normal(rng, (1, 5, 1, 1140)))
    for part in (
        "node 1 (attention), recorded at test_reports.py:",
        "attention_prefill: takes 16 or more query rows, not 1",
        "attention_general: takes head sizes up to 1024",
        "consumers: node 2 (l2_norm), node 3 (copy)",
        "at offset 0 of temporary out@0 (4400 bytes on the host); written by node 0 (l2_norm)",
        "v: read, float16 (1, 4, 1, 64), byte strides (11400, 2280, 2280, 2), at offset 16 of storage k@1",
        "(9040 bytes on the host); overlaps k",
    ):
        assert part in str(refusal.value)


def test_an_alias_is_refused_with_its_relation(rng):
    with pytest.raises(hrx.AliasError, match=r"(?s)node 0 \(copy\).*out: written.*offset 2 .*overlaps x"):
        plan_of(lambda graph, x: hrx.copy(x[:-1], out=x[1:]), normal(rng, 8))


def test_a_result_that_went_to_unrecorded_code_is_refused(rng):
    with pytest.raises(ValueError, match=r"node 0 \(l2_norm\).*no node reads its results.*graph.foreign"):
        plan_of(lambda graph, x: hrx.copy(hrx.l2_norm(x).T.reshape(-1)), normal(rng, (2, 8)))


def test_a_temporary_that_is_read_before_it_is_written_is_refused(rng):
    with pytest.raises(ValueError, match="x is a temporary, which has no contents of its own"):
        plan_of(lambda graph, x: hrx.l2_norm(graph.temporary(x)), normal(rng, (2, 8)))


def test_compiling_logs_its_decisions(rng, monkeypatch, capsys):
    monkeypatch.setenv("HRX_LOG", "1")
    plan = plan_of(lambda graph, x: hrx.l2_norm(x), normal(rng, 8))
    plan.run()
    assert capsys.readouterr().err == f"hrx: {plan}\n"


def test_each_compile_plans_afresh(rng, monkeypatch):
    q = normal(rng, (1, 1, 2, 64))
    with hrx.Graph() as graph:
        out = hrx.attention(q, q, q)
    assert graph.compile(outputs=[out]).kernels == ["attention_decode_d64_float16"]
    monkeypatch.setenv("HRX_DISABLE", "attention_decode")
    assert graph.compile(outputs=[out]).kernels == ["attention_general"]
