"""A call that binds to a peer's parameters binds to the drop-in's, by position or by name, with its defaults.

A peer is read from its installed source, since importing it takes a GPU, Triton or its compiled kernels.
"""

import ast
import inspect
from importlib.metadata import PackageNotFoundError, distribution

import pytest
import torch

import hrx_runtime as hrx
from hrx_runtime.integrations.flash_attn import vllm

REQUIRED = inspect.Parameter.empty
FLASH_ATTN = [name for name in hrx.__all__ if name.startswith("flash_attn")]


def definition(package, path, name):
    module = ast.parse(distribution(package).locate_file(path).read_text())
    return next(node for node in module.body if getattr(node, "name", None) == name)


def parameters(function):
    """Name to default, in order."""
    names = [argument.arg for argument in function.args.args]
    defaults = [ast.literal_eval(default) for default in function.args.defaults]
    return dict(zip(names, [REQUIRED] * (len(names) - len(defaults)) + defaults, strict=True))


def written(signature):
    return parameters(ast.parse(f"def peer({signature}): ...").body[0])


def assert_takes(function, theirs):
    ours = [p for p in inspect.signature(function).parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert [p.name for p in ours] == list(theirs)
    optional = {name: default for name, default in theirs.items() if default is not REQUIRED}
    assert {p.name: p.default for p in ours if p.name in optional} == optional


@pytest.mark.parametrize("theirs", ["a, b=1, c=2", "b, a=1", "a, b=2", "a=0, b=1"])
def test_the_comparison_tells_a_difference(theirs):
    assert_takes(lambda a, b=1: None, written("a, b=1"))
    with pytest.raises(AssertionError):
        assert_takes(lambda a, b=1: None, written(theirs))


def test_torch():
    arguments = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    theirs = {a.name: a.default_value if a.has_default_value() else REQUIRED for a in arguments}
    assert_takes(hrx.scaled_dot_product_attention, theirs)


@pytest.mark.parametrize("kind", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize("rule", ["gated_delta_rule", "kda"])
def test_flash_linear_attention(kind, rule):
    name = f"{kind}_{rule}"
    theirs = definition("fla-core", f"fla/ops/{rule}/{kind}.py", name)
    assert_takes(getattr(hrx, name), parameters(theirs))
    from_kwargs = {
        node.args[0].value
        for node in ast.walk(theirs)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("kwargs.get", "kwargs.pop")
    }
    assert "transpose_state_layout" in from_kwargs
    assert from_kwargs <= inspect.signature(getattr(hrx, name)).parameters.keys()


SCORES = "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0"
FORWARD = f"dropout_p=0.0, {SCORES}, alibi_slopes=None, deterministic=False, return_attn_probs=False"
VARLEN = f"cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, {FORWARD}"
FLASH_ATTN_2_8 = {
    "flash_attn_func": f"q, k, v, {FORWARD}",
    "flash_attn_kvpacked_func": f"q, kv, {FORWARD}",
    "flash_attn_qkvpacked_func": f"qkv, {FORWARD}",
    "flash_attn_varlen_func": f"q, k, v, {VARLEN}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {VARLEN}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {FORWARD}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        f"cache_batch_idx=None, cache_leftpad=None, block_table=None, {SCORES}, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    ),
}


@pytest.mark.parametrize("name", FLASH_ATTN)
def test_flash_attn(name):
    """pip cannot build it from an extra, so where it is missing, one release's signatures stand in."""
    try:
        theirs = parameters(definition("flash-attn", "flash_attn/flash_attn_interface.py", name))
    except PackageNotFoundError:
        theirs = written(FLASH_ATTN_2_8[name])
    assert_takes(getattr(hrx, name), theirs)


def test_vllm_0_33():
    """Written out, since vLLM pins a torch of its own."""
    theirs = written(
        "q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, q_v=None, "
        "dropout_p=0.0, softmax_scale=None, causal=False, window_size=None, softcap=0.0, alibi_slopes=None, "
        "deterministic=False, return_attn_probs=False, block_table=None, return_softmax_lse=False, out=None, "
        "scheduler_metadata=None, q_descale=None, k_descale=None, v_descale=None, num_splits=0, "
        "output_scale=None, fa_version=2, s_aux=None, cp_world_size=1, cp_rank=0, cp_tot_seqused_k=None, "
        "mask_mod=None, block_sparse_tensors=None, aux_tensors=None, aux_tensor_leading_dims=None, "
        "dynamic_causal=None, gather_kv_indices=None, gather_kv_valid_length=None"
    )
    assert_takes(vllm.flash_attn_varlen_func, theirs)
    q, offsets = torch.randn(3, 1, 16), torch.tensor([0, 3])
    given = {"q": q, "k": q, "v": q, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    by_keyword = theirs | given | {"max_seqlen_q": 3, "max_seqlen_k": 3}
    assert torch.equal(hrx.flash_attn_varlen_func(**by_keyword), hrx.attention(q[None], q[None], q[None])[0])
