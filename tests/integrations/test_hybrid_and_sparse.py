"""The newest delta nets, indexers and sparse attention, moved whole."""

import copy
import pickle

import pytest
import torch
import transformers
from model_support import (
    NEWEST,
    left_padded,
    logits_alone,
    needs_recent_transformers,
    relative_error,
    small_model,
    stepped_logits,
)
from torch.utils._python_dispatch import TorchDispatchMode

import hrx_runtime as hrx

BOUND = 2e-3  # the delta rule's promise
INDEXED = ["deepseek_v32", "glm_moe_dsa", "qwen4_text", "glm5_next_text"]
each_family = pytest.mark.parametrize("family", NEWEST)


@each_family
@needs_recent_transformers
def test_every_delta_net_indexer_and_attention_moves(family):
    model = small_model(family)
    patch = hrx.patch(model)
    kinds = {name: type(module).__name__ for name, module in model.named_modules()}
    mixers = {name for name, kind in kinds.items() if kind.endswith(("Attention", "DeltaNet", "Indexer"))}
    assert set(patch.moved) == mixers
    assert all(kinds[name].endswith("Compressor") for name in patch.left)


@each_family
@pytest.mark.parametrize("lengths", [[39], [39, 21]], ids=["alone", "padded"])
def test_prefill_and_cached_decode_match_stock(device, family, lengths):
    model, inputs = small_model(family, device), (*left_padded(lengths, device), (1, 3, 1, 1))
    expected = stepped_logits(model, *inputs)
    patch = hrx.patch(model)
    ours = stepped_logits(model, *inputs)
    assert 0 < relative_error(ours, expected) < BOUND
    assert torch.equal(stepped_logits(pickle.loads(pickle.dumps(model)), *inputs), ours)
    patch.undo()
    assert torch.equal(stepped_logits(model, *inputs), expected)


@pytest.mark.parametrize("family", INDEXED)
def test_a_row_may_sit_out_a_decode_step(device, family):
    model, (tokens, mask) = small_model(family, device), left_padded([39, 21], device)
    mask[1, -3] = 0
    expected = stepped_logits(model, tokens, mask, (1,) * 4)
    assert relative_error(stepped_logits(hrx.patch(model).model, tokens, mask, (1,) * 4), expected) < BOUND


@pytest.mark.parametrize("family", ["kimi_linear", "deepseek_v32", "glm5_next_text"])
def test_the_norms_keep_their_weights_and_types(device, family):
    model = small_model(family, device, torch.bfloat16)
    norm, x = model.base_model.norm, torch.randn(3, model.config.hidden_size, device=device).bfloat16()
    torch.nn.init.normal_(norm.weight)
    expected = norm(x)
    hrx.patch(model)
    assert "forward" in vars(norm)
    with torch.autocast(x.device.type):
        torch.testing.assert_close(norm(x), expected)


@each_family
def test_a_static_cache(device, family):
    if family == "deepseek_v4":
        pytest.skip("stock transformers gives it none")
    model, inputs = small_model(family, device), (*left_padded([23, 17], device), (1, 3, 1))
    cache = transformers.StaticCache(model.config, max_cache_len=40)
    expected = stepped_logits(model, *inputs, copy.deepcopy(cache))
    assert relative_error(stepped_logits(hrx.patch(model).model, *inputs, cache), expected) < BOUND


@each_family
def test_in_bfloat16_it_is_as_near_to_float32_as_stock(device, family):
    every_key = {"index_topk": 32, "indexer_budget": 32}  # so that rounding cannot change the choice
    model, inputs = (
        small_model(family, device, torch.bfloat16, **every_key),
        (*left_padded([23], device), (1,)),
    )
    stock, exact = stepped_logits(model, *inputs), stepped_logits(copy.deepcopy(model).float(), *inputs)
    ours = stepped_logits(hrx.patch(model).model, *inputs)
    assert relative_error(ours, exact) < 1.5 * relative_error(stock, exact)


@each_family
def test_packed_texts_stay_apart_or_are_refused(device, family):
    model, (tokens, _) = small_model(family, device), left_padded([40], device)
    expected = logits_alone(model, tokens, [17, 23])
    offsets = torch.tensor([0, 17, 40], device=device)
    if hrx.patch(model).left:
        with pytest.raises(hrx.UnsupportedError, match=r"(Compressor|Indexer) layers run stock code"):
            model(tokens, cu_seq_lens_q=offsets, use_cache=False)
    else:
        assert relative_error(model(tokens, cu_seq_lens_q=offsets, use_cache=False)[0], expected) < BOUND


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype != torch.uint8:  # a workspace has its own bound
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.element_size())
        return result


@pytest.mark.parametrize("family", INDEXED)
@needs_recent_transformers
def test_no_tensor_of_queries_by_keys_is_made(family):
    model, (tokens, _) = small_model(family, dtype=torch.float16), left_padded([1100], "cpu")

    def largest():
        with LargestTensor() as mode:
            model(tokens, use_cache=False)
        return mode.elements

    assert largest() >= 1100**2
    hrx.patch(model)
    assert largest() < 1100**2
