"""`hrx.explain` of a drop-in call names the kernels that the call launches, and writes nothing."""

import pytest
import torch

import hrx_runtime as hrx
from hrx_runtime.dispatch.registry import OWN_EXPLAINERS
from hrx_runtime.integrations.flash_attn import vllm


@pytest.fixture
def qkv(device):
    return torch.randn(2, 20, 3, 2, 16, device=device).half()


def test_every_drop_in_call_has_its_kernel_functions_plan(qkv):
    (q, k, v), offsets = qkv.unbind(2), torch.tensor([0, 20], device=qkv.device)
    g, packed = -q[..., 0].abs(), {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    dense = hrx.explain(hrx.attention, q, k, v)
    varlen = hrx.explain(hrx.attention, q[0], k[0], v[0], **packed)
    delta = hrx.explain(hrx.gated_delta_rule, q, k, v, g, -g)
    kda = hrx.explain(hrx.gated_delta_rule, q, k, v, -q.abs(), -g)
    calls = {
        hrx.scaled_dot_product_attention: (dense, *(x.transpose(1, 2) for x in (q, k, v))),
        hrx.flash_attn_func: (dense, q, k, v),
        hrx.flash_attn_qkvpacked_func: (dense, qkv),
        hrx.flash_attn_kvpacked_func: (dense, q, qkv[:, :, 1:]),
        hrx.flash_attn_with_kvcache: (dense, q, k, v),
        hrx.flash_attn_varlen_func: (varlen, q[0], k[0], v[0], offsets, offsets, 20, 20),
        hrx.flash_attn_varlen_qkvpacked_func: (varlen, qkv[0], offsets, 20),
        hrx.flash_attn_varlen_kvpacked_func: (varlen, q[0], qkv[0, :, 1:], offsets, offsets, 20, 20),
        vllm.flash_attn_varlen_func: (varlen, q[0], k[0], v[0], 20, offsets, 20, offsets),
        hrx.chunk_gated_delta_rule: (delta, q, k, v, g, -g),
        hrx.fused_recurrent_gated_delta_rule: (delta, q, k, v, g, None, None, -g),
        hrx.chunk_kda: (kda, q, k, v, -q.abs(), -g),
        hrx.fused_recurrent_kda: (kda, q, k, v, -q.abs(), -g),
    }
    assert set(calls) == set(OWN_EXPLAINERS)
    for function, (expected, *arguments) in calls.items():
        assert repr(hrx.explain(function, *arguments)) == repr(expected)


def test_nothing_is_appended_or_written(qkv):
    q, k, v = qkv[:, :1].unbind(2)
    written = torch.zeros(3, 2, 1, 2, 16, dtype=q.dtype, device=q.device)
    options = {"cache_seqlens": 0, "out": written[2], "return_softmax_lse": True}
    plan = hrx.explain(hrx.flash_attn_with_kvcache, q, *written[:2], k, v, **options)
    assert plan.kernels == ["append_kv", *hrx.explain(hrx.attention, q, k, v).kernels]
    assert not written.any()
    hrx.flash_attn_with_kvcache(q, *written[:2], k, v, **options)
    assert torch.equal(written, torch.stack([k, v, v]))


def test_a_call_of_several_operations_lists_them_all(qkv):
    short, long = qkv[0, :3, 0], qkv[1, :, 0]
    inputs = [torch.nested.nested_tensor([short, long], layout=torch.jagged).transpose(1, 2) for _ in "qkv"]
    first, second = (hrx.explain(hrx.attention, *[x[None]] * 3) for x in (short, long))
    plan = hrx.explain(hrx.scaled_dot_product_attention, *inputs)
    assert plan.kernels == first.kernels + second.kernels
    assert set(plan.declined) == set(first.declined) & set(second.declined)

    shared = hrx.explain(hrx.scaled_dot_product_attention, *[inputs[0]] * 3)
    offsets, rows = inputs[0].offsets(), torch.cat([short, long])
    assert repr(shared) == repr(hrx.explain(hrx.flash_attn_varlen_func, rows, rows, rows, offsets, offsets))


def test_refusals(qkv):
    q = qkv[:, :, 0]
    with pytest.raises(hrx.UnsupportedError, match="left to torch"):
        hrx.explain(hrx.scaled_dot_product_attention, *[q.double()] * 3)
    with pytest.raises(hrx.UnsupportedError, match="dropout_p"):
        hrx.explain(hrx.flash_attn_func, q, q, q, 0.5)
    with pytest.raises(TypeError, match=r"one of hrx\."):
        hrx.register_kernel(hrx.flash_attn_func, print, print)
    assert torch.equal(hrx.flash_attn_func(q[:, :1], q[:, :1], q[:, :1]), q[:, :1])
