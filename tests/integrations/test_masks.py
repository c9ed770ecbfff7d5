"""A mask is built only for a model that computes with it, and is then eager attention's."""

import pytest
import torch
import transformers
from model_support import (
    FLOAT32_BOUND,
    left_padded,
    relative_error,
    small_config,
    small_model,
    stepped_logits,
)
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils

import hrx_runtime as hrx
from hrx_runtime.integrations.transformers.deferred import Deferred

TOKENS = 70


class Squares(TorchDispatchMode):
    """Counts the tensors that are made with an element for each query and key."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if isinstance(out, torch.Tensor) and out.shape[-2:] == (TOKENS, TOKENS) and all(out.stride()[-2:]):
            self.count += 1
        return out


def squares_made(model, *args, **kwargs):
    with Squares() as squares:
        output = model(*args, **kwargs)[0]
    return squares.count, output


@pytest.mark.parametrize("lengths", [[TOKENS], [TOKENS, 9]], ids=["unpadded", "padded"])
@pytest.mark.parametrize("family", ["gpt_oss", "olmo2", "granite", "cohere2", "opt", "stablelm", "bert"])
def test_a_model_that_passes_its_mask_on_makes_no_square_one(family, lengths):
    config = small_config(family, sliding_window=6) if family == "cohere2" else small_config(family)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    tokens, mask = left_padded(lengths, "cpu")
    stock_squares, expected = squares_made(model, tokens, mask)
    squares, actual = squares_made(hrx.patch(model).model, tokens, mask)
    assert (stock_squares > 0, squares) == (True, 0)
    assert relative_error(actual[mask.bool()], expected[mask.bool()]) < FLOAT32_BOUND


@pytest.mark.parametrize("family", ["olmo2", "stablelm"])
def test_nor_for_packed_texts_even_if_its_layers_drop_their_keywords(family):
    model, (tokens, _) = small_model(family), left_padded([TOKENS], "cpu")
    options = {"position_ids": torch.cat([torch.arange(30), torch.arange(40)])[None], "use_cache": False}
    expected = model(tokens, **options).logits
    squares, actual = squares_made(hrx.patch(model).model, tokens, **options)
    assert squares == 0
    assert relative_error(actual, expected) < FLOAT32_BOUND


def test_nor_when_it_is_compiled():
    def record(graph, inputs):
        shapes.extend(getattr(node.meta.get("val"), "shape", ())[-2:] for node in graph.graph.nodes)
        return graph

    from torch._dynamo.backends.common import aot_autograd

    shapes, model, inputs = [], hrx.patch(small_model("olmo2")).model, left_padded([TOKENS, 9], "cpu")
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=False, backend=aot_autograd(fw_compiler=record))
    assert torch.equal(compiled(*inputs).logits, model(*inputs).logits)
    assert (TOKENS, 64) in shapes
    assert (TOKENS, TOKENS) not in shapes


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("doge", {}),
        ("llama4_text", {"attention_chunk_size": 8, "num_local_experts": 2, "intermediate_size_mlp": 32}),
    ],
    ids=["computes with its mask", "chunks, which are no window"],
)
def test_other_masks_mean_what_they_do_to_eager(device, family, changes):
    model, inputs = small_model(family, device, **changes), left_padded([23, 9], device)
    expected = stepped_logits(model, *inputs, (1, 3))
    assert relative_error(stepped_logits(hrx.patch(model).model, *inputs, (1, 3)), expected) < FLOAT32_BOUND


MAKERS = [
    masking_utils.create_causal_mask,
    masking_utils.create_sliding_window_causal_mask,
    masking_utils.create_bidirectional_mask,
]


@pytest.mark.parametrize("cache_class", [transformers.DynamicCache, transformers.StaticCache])
@pytest.mark.parametrize("make", MAKERS)
def test_a_built_mask_is_eagers(make, cache_class):
    def mask(implementation):
        config = small_config("gemma2", attn_implementation=implementation)
        cache = cache_class(config=config, **{"max_cache_len": 20} if cache_class.__name__[0] == "S" else {})
        for layer in range(2):
            cache.update(*torch.zeros(2, 2, 2, 8, 16), layer)
        others = () if make is MAKERS[-1] else (cache,)
        return make(config, torch.zeros(2, 5, 64).half(), left_padded([13, 7], "cpu")[1], *others)

    ours, eager = mask("hrx"), mask("eager")
    assert isinstance(ours, Deferred)
    assert (ours.shape, ours.dtype, ours.to("cpu").built) == (eager.shape, eager.dtype, None)
    assert torch.equal(ours, eager)


def test_a_layer_that_writes_to_its_mask_is_followed():
    def hide_the_second_key(layer, args, kwargs):
        kwargs["attention_mask"][..., 1] = torch.finfo(torch.float32).min

    model, (tokens, _) = small_model("llama"), left_padded([12], "cpu")
    untouched = model(tokens).logits
    model.model.layers[0].register_forward_pre_hook(hide_the_second_key, with_kwargs=True)
    expected = model(tokens).logits
    assert relative_error(hrx.patch(model).model(tokens).logits, expected) < FLOAT32_BOUND
    assert relative_error(untouched, expected) > 0.01
