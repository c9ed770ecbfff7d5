"""The flash-linear-attention calls against the recurrence written out, and against that library."""

import runpy
from contextlib import nullcontext
from importlib.metadata import distribution
from itertools import pairwise

import pytest
import torch
from model_support import relative_error
from support import needs_gpu
from torch.nn.functional import normalize, softplus

import hrx_runtime as hrx

NAMES = ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]
each_function = pytest.mark.parametrize("function", [getattr(hrx, name) for name in NAMES], ids=NAMES)
BOUND = 2e-3


def inputs(device, batch=2, tokens=20):
    q, k = normalize(torch.randn(2, batch, tokens, 2, 32, device=device), dim=-1).half()
    v = torch.randn(batch, tokens, 4, 16, device=device).half()
    g, beta = torch.rand(2, batch, tokens, 4, device=device)
    return {"q": q, "k": k, "v": v, "g": -g, "beta": beta}


def recurrence(q, k, v, g, beta, state=0, scale=32**-0.5, gv=None):
    """`g` may have an axis for the rows of the state; `gv` has one for its columns, and so may `beta`."""
    q, k = (x.float().repeat_interleave(2, dim=2) for x in (q, k))
    state, decay, outs = state + q.new_zeros(len(q), 4, 32, 16), g.exp().view(*v.shape[:3], -1, 1), []
    decay = decay if gv is None else decay * gv.exp()[..., None, :]
    for t in range(q.shape[1]):
        state = state * decay[:, t]
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], beta[:, t].view(len(q), 4, -1) * error)
        outs.append(scale * torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outs, 1), state


def assert_near(results, expected, bound=BOUND):
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.shape == theirs.shape
        assert relative_error(ours.float(), theirs.float()) < bound


@each_function
def test_defaults(device, function):
    x = inputs(device)
    out, state = function(**x)
    assert (out.dtype, state) == (torch.float16, None)
    assert_near([out], recurrence(**x)[:1])


@each_function
@pytest.mark.parametrize("v_first", [None, "state_v_first", "transpose_state_layout"])
def test_state_in_either_layout(device, function, v_first):
    x, state = inputs(device), torch.randn(2, 4, 32, 16, device=device).half()
    given = state.mT.contiguous() if v_first else state.clone()
    options = {v_first: True} if v_first else {}
    with pytest.deprecated_call() if v_first == "transpose_state_layout" else nullcontext():
        out, final = function(**x, scale=0.5, initial_state=given, output_final_state=True, **options)
    assert final.is_contiguous()
    assert torch.equal(given.mT if v_first else given, state)
    assert_near([out, final.mT if v_first else final], recurrence(**x, state=state, scale=0.5))


def fused_activations(device):
    rate, bias = torch.randn(2, 4, device=device)
    flags = [
        "use_qk_l2norm_in_kernel",
        "use_gate_in_kernel",
        "use_beta_sigmoid_in_kernel",
        "allow_neg_eigval",
    ]
    return dict.fromkeys([*flags, "output_final_state"], True) | {"A_log": rate, "dt_bias": bias}


@each_function
def test_activations_in_the_kernel(device, function):
    x, options = inputs(device), fused_activations(device)
    results = function(**x | {"q": 3 * x["q"], "k": 2 * x["k"]}, **options)
    g = -options["A_log"].exp() * softplus(x["g"] + options["dt_bias"])
    assert_near(results, recurrence(**x | {"g": g, "beta": 2 * x["beta"].sigmoid()}))


@each_function
def test_packed(device, function):
    x = inputs(device)
    packed = {name: tensor.flatten(0, 1)[None] for name, tensor in x.items()}
    out, state = function(
        **packed, cu_seqlens=torch.tensor([0, 20, 40], device=device), output_final_state=True
    )
    assert_near([out.view(2, 20, 4, 16), state], recurrence(**x))


def test_recurrent_gates_are_optional_and_may_be_by_row(device):
    x, by_row = inputs(device, tokens=5), -torch.rand(2, 5, 4, 32, device=device)
    q, k, v, g, _ = x.values()
    for gates, decay in [
        ({}, 0 * g),
        ({"gk": by_row}, by_row),
        ({"g": g, "gk": by_row}, g[..., None] + by_row),
    ]:
        results = hrx.fused_recurrent_gated_delta_rule(q, k, v, **gates, output_final_state=True)
        assert_near(results, recurrence(q, k, v, decay, torch.ones_like(g)))


def by_channel(device, tokens):
    gv, beta = torch.rand(2, 2, tokens, 4, 16, device=device)
    return {"gk": -torch.rand(2, tokens, 4, 32, device=device), "gv": -gv, "beta": beta}


@pytest.mark.parametrize("names", [["gv"], ["beta"], ["gk", "gv", "beta"]], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_gates_by_value_channel(device, names, packed):
    gates, state = by_channel(device, tokens=3), torch.randn(2, 4, 32, 16, device=device)
    given = inputs(device, tokens=3) | {name: gates[name] for name in names}
    x = dict(given)
    x["g"] = x["g"][..., None] + x.pop("gk", 0)
    if packed:
        given = {name: tensor.flatten(0, 1)[None] for name, tensor in given.items()}
        given["cu_seqlens"] = torch.tensor([0, 3, 6], device=device)
    out, final = hrx.fused_recurrent_gated_delta_rule(**given, initial_state=state, output_final_state=True)
    assert final.is_contiguous()
    assert_near([out.view(2, 3, 4, 16), final], recurrence(**x, state=state))


@each_function
def test_gate_parameters_count_only_when_asked_for(device, function):
    x, ones = inputs(device, tokens=3), torch.ones(4, device=device)
    assert torch.equal(function(**x, A_log=ones, dt_bias=ones)[0], function(**x)[0])


def test_what_only_schedules_or_is_unknown_changes_nothing(device):
    x, options = inputs(device, tokens=3), {"disable_recompute": True, "use_graph": True, "max_num_seqs": 2}
    with pytest.warns(UserWarning, match="ignores use_cache"):
        out, _ = hrx.chunk_gated_delta_rule(**x, **options, cu_seqlens_cpu=torch.arange(2), use_cache=True)
    assert torch.equal(out, hrx.chunk_gated_delta_rule(**x)[0])


@pytest.mark.parametrize("v_dtype", [torch.float32, torch.float64], ids=str)
def test_the_recurrent_result_has_the_range_of_v(device, v_dtype):
    x = inputs(device, tokens=3)
    x["v"] = 1e7 * x["v"].float()
    scale = torch.tensor(0.5, device=device)
    out, _ = hrx.fused_recurrent_gated_delta_rule(**x | {"v": x["v"].to(v_dtype)}, scale=scale)
    assert out.dtype == v_dtype
    assert_near([out], recurrence(**x, scale=0.5)[:1])


def span(x, start, end):
    return {name: tensor[:, start:end] for name, tensor in x.items()}


@pytest.mark.parametrize("v_first", [False, True])
def test_the_states_before_each_chunk(device, v_first):
    x, options = inputs(device, tokens=33), {"chunk_size": 16, "state_v_first": v_first}
    _, final, states = hrx.chunk_gated_delta_rule(**x, **options, return_intermediate_states=True)
    assert (final, states.dtype, states.shape[1]) == (None, torch.float16, 3)
    first, *later = (states.mT if v_first else states).unbind(1)
    assert not first.any()
    assert_near(later, [recurrence(**span(x, 0, end))[1] for end in (16, 32)])


@pytest.mark.parametrize("use_graph", [False, True])
def test_packed_states_and_the_padding_of_a_graph(device, use_graph):
    boundaries, initial = [0, 19, 19, 22], torch.randn(3, 4, 32, 16, device=device)
    x = inputs(device, batch=1, tokens=50 if use_graph else 22)
    for tensor in x.values():
        tensor[:, 22:] = torch.nan
    out, final, states = hrx.chunk_gated_delta_rule(
        **x,
        initial_state=initial,
        output_final_state=True,
        cu_seqlens=torch.tensor(boundaries, device=device),
        return_intermediate_states=True,
        use_graph=use_graph,
        chunk_size=16,
    )
    assert (len(final), states.shape[1]) == (3, 6 if use_graph else 3)
    for sequence, (start, end) in enumerate(pairwise(boundaries)):
        if start < end:
            expected = recurrence(**span(x, start, end), state=initial[sequence])
            assert_near([out[:, start:end], final[sequence, None]], expected)
    assert torch.equal(final[1], initial[1])
    second = recurrence(**span(x, 0, 16), state=initial[0])[1][0]
    assert_near(states[0, :3], [initial[0], second, initial[2]])


@pytest.mark.parametrize("name", NAMES)
def test_it_compiles_whole(device, name):
    function, arguments = getattr(hrx, name), inputs(device) | fused_activations(device)
    if name == NAMES[0]:
        arguments |= {"return_intermediate_states": True, "chunk_size": 16, "use_cache": True}
    else:
        arguments |= span(inputs(device), 0, 2) | by_channel(device, tokens=2)
    results = torch.compile(function, fullgraph=True, backend="aot_eager")(**arguments)
    arguments.pop("use_cache", None)
    assert_near(results, function(**arguments))


@each_function
def test_against_flash_linear_attentions_reference(device, function):
    """Run by its path, since importing the package takes Triton."""
    reference = runpy.run_path(distribution("fla-core").locate_file("fla/ops/gated_delta_rule/naive.py"))
    x = inputs(device) | {"initial_state": torch.randn(2, 4, 32, 16, device=device)}
    ungrouped = {name: x[name].repeat_interleave(2, dim=2) for name in "qk"}
    expected = reference["naive_recurrent_gated_delta_rule"](**x | ungrouped, output_final_state=True)
    assert_near(function(**x, output_final_state=True), expected)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        (NAMES[0], {"cp_context": object()}, hrx.UnsupportedError, "cp_context"),
        (NAMES[0], {"return_intermediate_states": True, "chunk_size": 0}, ValueError, "chunk_size is 0"),
        (NAMES[0], {"head_first": True}, TypeError, "head_first"),
        (NAMES[0], {"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid_in_kernel"),
        (NAMES[0], {"use_gate_in_kernel": True}, ValueError, "needs g and A_log"),
        (NAMES[1], {"state_v_first": True, "transpose_state_layout": True}, ValueError, "one is wanted"),
        (NAMES[1], {"gv": torch.zeros(2, 20, 4, 32)}, ValueError, "gv has shape"),
        (NAMES[1], {"beta": torch.ones(2, 20, 4, 32)}, ValueError, "beta has shape"),
        (NAMES[1], {"use_cache": True}, TypeError, "use_cache"),
    ],
)
def test_refusals(name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(hrx, name)(**inputs("cpu") | options)


@needs_gpu
@pytest.mark.parametrize("name", NAMES)
def test_against_flash_linear_attention(name):
    ours, theirs = getattr(hrx, name), getattr(pytest.importorskip("fla.ops.gated_delta_rule"), name)
    arguments = inputs("cuda") | fused_activations("cuda")
    arguments |= {"state_v_first": True, "initial_state": torch.randn(2, 4, 16, 32, device="cuda")}
    if name == NAMES[0]:
        arguments |= {"return_intermediate_states": True, "chunk_size": 16}
    else:
        arguments |= by_channel("cuda", tokens=20)
    assert_near(ours(**arguments), theirs(**arguments), bound=2 * BOUND)  # each has an error of its own


each_kda = pytest.mark.parametrize("name", ["chunk_kda", "fused_recurrent_kda"])


def kda_arguments(device, lower_bound):
    gates = {"g": torch.randn(2, 20, 4, 32, device=device), "dt_bias": torch.randn(4 * 32, device=device)}
    return inputs(device) | fused_activations(device) | gates | {"lower_bound": lower_bound}


@each_kda
def test_kda_against_flash_linear_attentions_reference(device, name):
    reference = runpy.run_path(distribution("fla-core").locate_file("fla/ops/kda/naive.py"))
    x = inputs(device) | {"g": -torch.rand(2, 20, 4, 32, device=device)}
    x |= {"initial_state": torch.randn(2, 4, 32, 16, device=device), "output_final_state": True}
    ungrouped = {name: x[name].repeat_interleave(2, dim=2) for name in "qk"}
    assert_near(getattr(hrx, name)(**x), reference["naive_recurrent_kda"](**x | ungrouped))


@each_kda
@pytest.mark.parametrize("lower_bound", [None, -5.0])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_gate_of_kda(device, name, lower_bound, compiled):
    x, function = kda_arguments(device, lower_bound), getattr(hrx, name)
    raw, rate = x["g"] + x["dt_bias"].view(4, 32), x["A_log"].exp()[:, None]
    g = -rate * softplus(raw) if lower_bound is None else lower_bound * (rate * raw).sigmoid()
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    assert_near(function(**x), recurrence(x["q"], x["k"], x["v"], g, 2 * x["beta"].sigmoid()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"g": torch.zeros(2, 20, 4)}, "g has shape"),
        ({"dt_bias": torch.zeros(4)}, "dt_bias has shape"),
        ({"safe_gate": True}, "needs lower_bound"),
    ],
)
def test_refusals_of_kda(changes, message):
    with pytest.raises(ValueError, match=message):
        hrx.chunk_kda(**kda_arguments("cpu", None) | changes)


@needs_gpu
@each_kda
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_kda_against_flash_linear_attention(name, lower_bound):
    theirs, arguments = getattr(pytest.importorskip("fla.ops.kda"), name), kda_arguments("cuda", lower_bound)
    assert_near(getattr(hrx, name)(**arguments), theirs(**arguments), bound=2 * BOUND)
