"""What torch computes in a recording is computed again in each run, or refused. It is never stale."""

import pytest
import torch
from graph_support import compiled, plan_of
from support import needs_gpu

import hrx_runtime as hrx

HERE = r"at test_torch_code\.py:\d+"
each_mode = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    with torch.device(request.param):
        torch.manual_seed(0)
        yield request.param


def decode(q, k, v, k_cache, v_cache, lengths):
    hrx.append_kv(k, v, k_cache, v_cache, lengths[:, None])
    return hrx.attention(q, k_cache, v_cache, kv_lens=lengths + 1)


def decode_arrays():
    return [*torch.randn(3, 1, 1, 2, 64).half(), *torch.zeros(2, 1, 4, 2, 64).half(), torch.tensor([0])]


@each_mode
@pytest.mark.parametrize("replaced", [False, True])
def test_a_decode_follows_its_lengths(device, mode, replaced):
    with mode():
        q, k, v, k_cache, v_cache, lengths = arrays = decode_arrays()
        with hrx.Graph() as graph:
            out = decode(*arrays)
        plan = graph.compile(outputs=[out], inputs={"lengths": lengths})
        eager_caches = k_cache.clone(), v_cache.clone()
    assert [(node.label, node.operation) for node in plan.nodes][:2] == [("torch", "add"), ("0", "append_kv")]
    assert (plan.census.nodes, plan.census.splits) == (2, 0)
    for length in range(3):
        with mode():
            k.normal_(), v.normal_()
            now = torch.tensor([length]) if replaced else lengths.fill_(length)
            expected = decode(q, k, v, *eager_caches, now)
        plan.run(**{"lengths": now} if replaced else {})
        assert torch.equal(out, expected)


def in_place_on_a_copy(x):
    y = x.clone()
    y[0] = 0
    z = y * 2
    y += z
    return y


COMPUTATIONS = {
    "a chain": lambda x: (x + 1).cumsum(0).half().float(),
    "a view of a result": lambda x: (x * 2).T[1:],
    "a reshape that copies": lambda x: x.T.reshape(-1),
    "several results": lambda x: x.sort().values,
    "a list of tensors": lambda x: torch.cat([x, torch.ones_like(x)]),
    "with constants": lambda x: torch.where(x > torch.tensor(0.1), torch.arange(8.0), 3),
    "indexed by contents": lambda x: x[x[:, 0].argsort()],
    "through a type without kernels": lambda x: (x * 9).to(torch.int8).float(),
    "in place on a copy": in_place_on_a_copy,
    "a module": lambda x: torch.nn.LayerNorm(8)(x).detach(),
    "its data": lambda x: x.data * 2,
}


@each_mode
@pytest.mark.parametrize("compute", COMPUTATIONS.values(), ids=COMPUTATIONS)
def test_a_value_is_followed_even_if_no_node_has_its_source(device, mode, compute):
    with mode():
        x = torch.randn(4, 8)
        plan, (out,) = compiled(lambda _: hrx.copy(compute(x)))
        for _ in range(2):
            x.normal_()
            plan.run()
            assert torch.equal(out, compute(x))


def test_a_value_follows_what_the_last_run_wrote(device):
    x = torch.ones(8)
    plan = plan_of(lambda _: hrx.copy(x * 2, out=x))
    for _ in range(3):
        plan.run()
    assert (x == 8).all()


def test_an_output_of_torchs_alone_is_followed_and_unused_values_are_not(device):
    x = torch.ones(8)
    with hrx.Graph() as graph:
        out, unused = x + 1, x + 2
    plan = graph.compile(outputs=[out], inputs={"x": x})
    plan.run(x=x * 5)
    assert (out.tolist(), unused.tolist()) == ([6] * 8, [3] * 8)


def test_tensors_that_the_block_makes_from_nothing_are_the_callers_own(device):
    given, unrelated = torch.ones(8), torch.zeros(1)
    with hrx.Graph() as graph:
        x, y = torch.randn(8).half().mul_(2), torch.tensor([1.0] * 8).half()
        unrelated += int(unrelated) + 1
        out = hrx.sigmoid_gate(x, y), hrx.copy(given.zero_())
    plan = graph.compile(outputs=out)
    x.fill_(4), y.zero_(), given.fill_(7)
    plan.run()
    assert [result.tolist() for result in (*out, unrelated)] == [[2] * 8, [7] * 8, [1]]
    assert "torch" not in str(plan)


NUMBERS = {
    "int": lambda n: [int(n + 1)],
    "item": lambda n: [n.max().item() + 1],
    "tolist": lambda n: (n + 1).tolist(),
    "a list of tensors": lambda n: [n[0] + 1],
    "a tensor from a list": lambda n: torch.tensor([n[0] + 1]),
    "an old constructor": lambda n: torch.LongTensor([n[0] + 1]),
    "where": lambda n: [len(torch.where(torch.arange(9) <= n)[0])],
    "repeats": lambda n: [len(torch.ones(1).repeat_interleave(n + 1))],
    "a branch": lambda n: [2] if n > 0 else [1],
    "a slice": lambda n: [len(torch.ones(9)[: n[0] + 1])],
    "narrow": lambda n: [len(torch.ones(9).narrow(0, n[0], 1))],
    "a shape": lambda n: [len((torch.arange(9) <= n).nonzero())],
}


@each_mode
@pytest.mark.parametrize("number", NUMBERS.values(), ids=NUMBERS)
def test_a_number_that_python_took_must_stay_the_same(mode, number):
    with mode():
        q, k, v, k_cache, v_cache, lengths = decode_arrays()
        with hrx.Graph() as graph:
            hrx.append_kv(k, v, k_cache, v_cache, lengths)
            out = hrx.attention(q, k_cache, v_cache, kv_lens=number(lengths))
        plan = graph.compile(outputs=[out])
        plan.run()
        assert torch.equal(out, v)
        lengths += 1
    with pytest.raises(ValueError, match=rf"torch's \w+, recorded {HERE}, gave .* from slots of node 0"):
        plan.run()
    assert not k_cache[:, 1].any()


def scratch_that_is_reused(x):
    offset = torch.zeros(8)
    y = x + offset
    offset += 1
    return y


@each_mode
@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda x: x.add_(1), rf"add_, recorded {HERE}, changed x of node 0 \(copy\)"),
        (lambda x: torch.add(x, 1, out=torch.empty(8)), rf"add, recorded {HERE}, changed x of node 0"),
        (lambda x: torch.zeros(8).masked_fill_(x > 0, 1), "masked_fill_, .* changed x of node 0"),
        (lambda x: torch.empty(8).double().copy_(x), "copy_, .* changed x of node 0"),
        (lambda x: (x + 1).resize_(99), rf"add {HERE} computed from x of node 1 .* resized"),
        (scratch_that_is_reused, r"add_, .* changed args\[1\] of torch's add"),
        (lambda x: x.to_sparse().to_dense(), "to_dense, .* took a sparse .* x of node 0"),
    ],
)
def test_what_cannot_be_repeated_is_refused(mode, compute, message):
    with mode():
        x = torch.ones(8)
        with pytest.raises(ValueError, match=message):
            plan_of(lambda _: (hrx.copy(compute(x)), hrx.copy(x)))


def test_a_computed_input_is_the_callers_unless_it_comes_from_a_recorded_array():
    x = torch.ones(8)
    with hrx.Graph() as graph:
        y = x * 2
        out = hrx.copy(y)
    new = torch.zeros(8)
    graph.compile(outputs=[out], inputs={"y": y}).run(y=new)
    assert not torch.cat([out, new]).any()
    with pytest.raises(ValueError, match=rf"mul, recorded {HERE}, computes the input y from the input x"):
        graph.compile(outputs=[out], inputs={"x": x, "y": y})


def test_the_source_of_a_value_must_not_move(device):
    x = torch.ones(8)
    plan = plan_of(lambda _: hrx.copy(x + 1))
    x.data = torch.zeros(8)
    with pytest.raises(ValueError, match=rf"args\[0\] of torch's add {HERE} has been moved"):
        plan.run()


def test_a_bad_length_that_torch_computes_is_refused_before_the_cache_is_written():
    q, k, v, k_cache, v_cache, lengths = decode_arrays()

    def step(_):
        hrx.append_kv(k, v, k_cache, v_cache, lengths)
        return hrx.attention(q, k_cache, v_cache, kv_lens=lengths + 2)

    plan = plan_of(step)
    lengths += 3
    with pytest.raises(ValueError, match=r"kv_lens\[0\] is 5"):
        plan.run()
    assert not k_cache.any()


@pytest.mark.parametrize("warm", [False, True])
def test_a_compiled_function_is_recorded_as_its_eager_code(warm):
    graphs = []

    def backend(module, _):
        graphs.append(module)
        return module

    torch.compiler.reset()
    step = torch.compile(decode, backend=backend)
    if warm:
        step(*decode_arrays())
    arrays = decode_arrays()
    plan, (out,) = compiled(lambda _: step(*arrays))
    assert len(graphs) == warm
    arrays[-1] += 1
    plan.run()
    assert torch.equal(out, decode(*arrays))
