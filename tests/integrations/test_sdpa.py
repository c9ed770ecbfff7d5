"""`hrx.scaled_dot_product_attention` against torch's own, in float64."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import hrx_runtime as hrx


def tensors(device, q_shape=(2, 4, 5), kv_shape=(2, 4, 9), dtype=torch.float32):
    shapes = [(*q_shape, 16), (*kv_shape, 16), (*kv_shape, 8)]
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def assert_as_torch(q, k, v, mask=None, **options):
    ours = hrx.scaled_dot_product_attention(q, k, v, mask, **options)
    if mask is not None and mask.is_floating_point():
        mask = mask.double()
    expected = torch_sdpa(q.double(), k.double(), v.double(), mask, **options)
    tolerance = {"rtol": 0, "atol": 3e-3} if q.dtype == torch.float16 else {}
    torch.testing.assert_close(ours, expected.to(q.dtype), **tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("q_len", "kv_len"), [(20, 20), (5, 9), (20, 7), (1, 9), (0, 9)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_causal_is_top_left(device, dtype, q_len, kv_len, is_causal):
    assert_as_torch(*tensors(device, (1, 2, q_len), (1, 2, kv_len), dtype), is_causal=is_causal, scale=0.4)


@pytest.mark.parametrize(
    ("q_shape", "kv_shape", "mask_shape"),
    [
        ((5,), (9,), (5, 9)),
        ((3, 5), (3, 9), (3, 1, 9)),
        ((2, 4, 5), (2, 4, 9), (2, 1, 5, 9)),
        ((2, 4, 5), (1, 1, 9), (5, 9)),
        ((1, 1, 5), (2, 4, 9), (4, 5, 9)),
        ((2, 4, 5), (9,), (1, 9)),
        ((2, 3, 2, 5), (2, 1, 2, 9), (3, 1, 5, 9)),
    ],
    ids=str,
)
def test_any_rank_and_broadcast(device, q_shape, kv_shape, mask_shape):
    additive = torch.randn(mask_shape, device=device)
    for mask in (None, additive, additive > -1):
        assert_as_torch(*tensors(device, q_shape, kv_shape), mask)


def test_grouped_heads_must_be_asked_for(device):
    q, k, v = tensors(device, kv_shape=(2, 2, 9))
    assert_as_torch(q, k, v, enable_gqa=True)
    with pytest.raises(ValueError, match="enable_gqa=True"):
        hrx.scaled_dot_product_attention(q, k, v)


def test_a_mask_and_is_causal_both_apply(device):
    inputs, mask = tensors(device), torch.rand(5, 9, device=device) > 0.3
    ours = hrx.scaled_dot_product_attention(*inputs, mask, is_causal=True)
    torch.testing.assert_close(ours, hrx.scaled_dot_product_attention(*inputs, mask.tril()))


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_causal_bias_objects(device, bias, diagonal, dtype):
    inputs = tensors(device, dtype=dtype)
    mask = torch.ones(5, 9, dtype=torch.bool, device=device).tril(diagonal)
    ours = hrx.scaled_dot_product_attention(*inputs, bias(5, 9))
    torch.testing.assert_close(ours, hrx.scaled_dot_product_attention(*inputs, mask))


def test_key_and_value_may_have_head_counts_of_their_own(device):
    q, k, _ = tensors(device, (1, 6, 5), (1, 2, 9))
    assert_as_torch(q, k, torch.randn(1, 3, 9, 8, device=device), enable_gqa=True)


def test_scale_as_a_tensor(device):
    assert_as_torch(*tensors(device), scale=torch.tensor(0.4, device=device))


def test_what_no_kernel_computes_is_torchs_own(device, monkeypatch):
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", hrx.scaled_dot_product_attention)
    q, k, v = tensors(device, dtype=torch.float64)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(hrx.scaled_dot_product_attention(q, k, v), torch_sdpa(q, k, v))
    assert hrx.scaled_dot_product_attention(*tensors("meta")).shape == (2, 4, 5, 8)


def test_heads_of_no_channels(device):
    q, k, v = tensors(device)
    out = hrx.scaled_dot_product_attention(q[..., :0], k[..., :0], v)
    torch.testing.assert_close(out, v.mean(2, keepdim=True).expand(2, 4, 5, 8))
    assert hrx.scaled_dot_product_attention(q, k, v[..., :0]).shape == (2, 4, 5, 0)
    assert hrx.scaled_dot_product_attention(*[q[:0, :0, :0, :0]] * 3).shape == (0, 0, 0, 0)


def nested(device, lengths, heads=4, layout=torch.jagged):
    parts = [torch.randn(length, heads, 16, device=device) for length in lengths]
    return torch.nested.nested_tensor(parts, layout=layout).transpose(1, 2)


def with_holes(device):
    starts, lengths = torch.tensor([[2, 0, 1], [5, 3, 9]], device=device)
    padded = torch.randn(3, 10, 4, 16, device=device)
    return torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged).transpose(1, 2)


NESTED = {
    "shared offsets": lambda on: (x := nested(on, [5, 3, 9]), x.sin(), x.cos()),
    "offsets of their own": lambda on: [nested(on, [5, 3, 9]) for _ in range(3)],
    "other keys, grouped": lambda on: (nested(on, [5, 3, 9]), x := nested(on, [7, 3, 2], heads=2), x.cos()),
    "holes": lambda on: (x := with_holes(on), x.sin(), x.cos()),
    "strided": lambda on: [nested(on, [5, 3, 9], layout=torch.strided) for _ in range(3)],
    "dense keys": lambda on: (nested(on, [5, 3, 9]), *torch.randn(2, 3, 4, 6, 16, device=on)),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", NESTED)
@pytest.mark.parametrize("is_causal", [False, True])
def test_nested_tensors(device, name, is_causal):
    inputs, options = NESTED[name](device), {"is_causal": is_causal, "scale": 0.4, "enable_gqa": True}
    out = hrx.scaled_dot_product_attention(*inputs, **options)
    assert (out + inputs[0]).layout == inputs[0].layout
    for ours, *sequence in zip(*(x.unbind() for x in (out, *inputs)), strict=True):
        torch.testing.assert_close(ours, torch_sdpa(*(x.double() for x in sequence), **options).float())


@pytest.mark.parametrize("shared_offsets", [False, True])
def test_jagged_tensors_have_gradients(device, shared_offsets):
    rows, offsets = torch.randn(17, 4, 16, device=device), torch.tensor([0, 5, 8, 17], device=device)
    with torch.enable_grad():
        q, k = (
            torch.nested.nested_tensor_from_jagged(rows.requires_grad_(), own).transpose(1, 2)
            for own in (offsets, offsets if shared_offsets else offsets.clone())
        )
        ours = hrx.scaled_dot_product_attention(q, k, k, is_causal=True).values()
        stock = [torch_sdpa(x, x, x, is_causal=True) for x in rows.transpose(0, 1).split([5, 3, 9], 1)]
        found, expected = (torch.autograd.grad(x.square().sum(), rows) for x in (ours, torch.cat(stock, 1)))
    torch.testing.assert_close(found, expected)


def test_jagged_tensors_compile_whole(device):
    x = nested(device, [5, 3, 9])
    compiled = torch.compile(hrx.scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    results = (f(x, x, x, is_causal=True).values() for f in (compiled, hrx.scaled_dot_product_attention))
    assert torch.equal(*results)


def test_autocast_sets_the_type(device):
    with torch.autocast(device, torch.bfloat16):
        assert hrx.scaled_dot_product_attention(*tensors(device)).dtype == torch.bfloat16


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole(device, dynamic):
    inputs, options = tensors(device), {"is_causal": True, "scale": 0.4}
    function = hrx.scaled_dot_product_attention
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert torch.equal(compiled(*inputs, **options), function(*inputs, **options))


def test_refusals():
    q, k, v = tensors("cpu")
    with pytest.raises(hrx.UnsupportedError, match=r"dropout_p is 0\.1"):
        hrx.scaled_dot_product_attention(q, k, v, dropout_p=0.1)
    with pytest.raises(TypeError, match="key is a ndarray"):
        hrx.scaled_dot_product_attention(q, k.numpy(), v)
    with pytest.raises(ValueError, match=r"query has shape \(16,\)"):
        hrx.scaled_dot_product_attention(q[0, 0, 0], k, v)
    sequences = nested("cpu", [5, 3, 9])
    with pytest.raises(ValueError, match="attn_mask is given with nested tensors"):
        hrx.scaled_dot_product_attention(sequences, sequences, sequences, torch.ones(1))
    with pytest.raises(ValueError, match=r"have \[3, 2, 2\] sequences"):
        hrx.scaled_dot_product_attention(sequences, k, v)
