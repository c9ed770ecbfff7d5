"""Texts packed into a row of a patched model: what is taken for a boundary, and what is refused."""

import pytest
import torch
import transformers
from model_support import (
    FLOAT32_BOUND,
    STOCK_MIXERS,
    cache_argument,
    left_padded,
    logits_alone,
    relative_error,
    small_model,
)
from torch.utils._python_dispatch import TorchDispatchMode

import hrx_runtime as hrx

LENGTHS = [8, 5]
dense_and_hybrid = pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
each_mark = pytest.mark.parametrize("mark", ["position_ids", "cu_seq_lens", "seq_idx"])


def marked(mark, device="cpu", lengths=LENGTHS):
    """As transformers' own collator marks them."""
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    keywords = collator([{"input_ids": [2] * length} for length in lengths])
    return {name: value.to(device) for name, value in keywords.items() if name.startswith(mark)}


def patched_and_alone(family, device="cpu", **changes):
    model, (tokens, _) = small_model(family, device, **changes), left_padded([sum(LENGTHS)], device)
    alone = logits_alone(model, tokens, LENGTHS)
    return hrx.patch(model).model, tokens, alone


def assert_close(actual, expected):
    assert relative_error(actual, expected) < FLOAT32_BOUND


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss", "qwen3_5_text", "deepseek_v32", "doge"])
@each_mark
@pytest.mark.parametrize("use_cache", [False, True])
def test_any_one_mark_is_enough(device, family, mark, use_cache):
    model, tokens, alone = patched_and_alone(family, device)
    assert_close(model(tokens, use_cache=use_cache, **marked(mark, device)).logits, alone)


@pytest.mark.parametrize("mark", ["cu_seq_lens", "seq_idx"])
def test_the_keywords_reach_attention_that_is_chosen_by_name(device, mark):
    model, (tokens, _) = small_model("gpt_oss", device, attention="hrx"), left_padded([13], device)
    assert_close(model(tokens, **marked(mark, device)).logits, logits_alone(model, tokens, LENGTHS))


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_an_encoder_follows_the_keywords_and_keeps_its_own_reading_of_positions(family):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.AutoModelForMaskedLM.from_config(config, attn_implementation="eager").eval()
    tokens, mask = left_padded([13], "cpu")
    alone, stock = logits_alone(model, tokens, LENGTHS), model(tokens, mask, **marked("position_ids")).logits
    hrx.patch(model)
    assert_close(model(tokens, **marked("cu_seq_lens")).logits, alone)
    assert_close(model(tokens, mask, **marked("position_ids")).logits, stock)


@dense_and_hybrid
def test_on_the_matrix_units_a_text_owes_nothing_to_the_one_before(device, family):
    """Unmarked, the same change to the first text does reach the second."""
    model = hrx.patch(small_model(family, device, torch.float16)).model
    model.set_experts_implementation("batched_mm")
    tokens, _ = left_padded([60], device)
    others = torch.cat([tokens[:, :21].flip(1), tokens[:, 21:]], 1)
    first, second = (model(x, **marked("position_ids", device, [21, 39])).logits for x in (tokens, others))
    assert relative_error(first[:, 21:].float(), second[:, 21:].float()) < 2e-3
    first, second = (model(x).logits for x in (tokens, others))
    assert relative_error(first[:, 21:].float(), second[:, 21:].float()) > 2e-2


@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_attention_has_no_square_mask(monkeypatch, use_cache):
    model, tokens, _ = patched_and_alone("llama")
    calls = []
    monkeypatch.setattr(
        "hrx_runtime.integrations.transformers.attention.attention",
        lambda *args, **options: calls.append(options) or hrx.attention(*args, **options),
    )
    model(tokens, use_cache=use_cache, **marked("position_ids"))
    assert [(call.get("mask"), call["cu_seqlens_q"].tolist()) for call in calls] == [(None, [0, 8, 13])] * 2


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5_text"])
@pytest.mark.parametrize(
    "positions",
    [[0, 1, 2, 7, 8, 9], [0, 0, 1, 1, 2, 2], [0, 3, 1, 0, 2, 5]],
    ids=["gap", "halved", "shuffled"],
)
def test_other_uses_of_positions_are_read_as_stock_reads_them(family, positions):
    model, (tokens, _) = small_model(family), left_padded([6], "cpu")
    expected = model(tokens, position_ids=torch.tensor([positions])).logits
    assert_close(hrx.patch(model).model(tokens, position_ids=torch.tensor([positions])).logits, expected)


def test_the_delta_net_parts_wherever_stocks_own_mask_does():
    model, tokens, alone = patched_and_alone("qwen3_5_text")
    positions = torch.tensor([[*range(8), *range(20, 25)]])
    assert_close(model(tokens, position_ids=positions, use_cache=False).logits, alone)


@pytest.mark.parametrize("axes", [3, 4])
def test_positions_with_several_rotary_axes(axes):
    model, tokens, alone = patched_and_alone("qwen3_5_text")
    assert_close(
        model(tokens, position_ids=marked("position_ids")["position_ids"].expand(axes, 1, -1)).logits, alone
    )


def test_padding_within_a_text_is_no_boundary():
    model, (tokens, _) = small_model("llama"), left_padded([6], "cpu")
    mask = torch.tensor([[1, 0, 0, 1, 1, 0]])
    call = {"attention_mask": mask, "position_ids": torch.tensor([[0, 0, 0, 1, 2, 0]])}
    expected = model(tokens, **call).logits[mask.bool()]
    assert_close(hrx.patch(model).model(tokens, **call).logits[mask.bool()], expected)


def test_a_callers_mask_outranks_the_positions():
    """Two passages that begin at 0, and a question that sees both."""
    model, (tokens, _) = small_model("llama", attention="sdpa"), left_padded([7], "cpu")
    mask = torch.ones(1, 1, 7, 7).tril().bool()
    mask[..., 3:6, :3] = False
    call = {"attention_mask": mask, "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]])}
    expected = model(tokens, **call).logits
    assert_close(hrx.patch(model).model(tokens, **call).logits, expected)


def test_the_last_text_of_a_callers_mask_goes_on_from_the_cache(device):
    model, (tokens, _) = small_model("qwen3_5_text", device), left_padded([10], device)
    alone = logits_alone(model, tokens, [8, 2])
    hrx.patch(model)
    mask = torch.block_diag(torch.ones(8, 8), torch.ones(2, 2)).tril().bool()[None, None].to(device)
    cache = cache_argument(model, transformers.DynamicCache(config=model.config))
    logits = [
        model(tokens[:, now], attention_mask=mask[:, :, now, : now.stop], **cache).logits
        for now in (slice(0, 9), slice(9, 10))
    ]
    assert_close(torch.cat(logits, 1), alone)


@dense_and_hybrid
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("mark", ["position_ids", "seq_idx"])
@pytest.mark.parametrize("lengths", [[8, 5], [8, 12]], ids=["decode", "prefill"])
def test_the_first_text_of_a_call_goes_on_from_the_cache(device, monkeypatch, family, static, mark, lengths):
    monkeypatch.setenv("HRX_DISABLE", "delta_prefill")  # which rounds to 16 bits
    model, (tokens, _) = small_model(family, device), left_padded([sum(lengths)], device)
    alone, config = logits_alone(model, tokens, lengths), hrx.patch(model).model.config
    cache = transformers.StaticCache(config, 24) if static else transformers.DynamicCache(config=config)
    model(tokens[:, :3], **cache_argument(model, cache))
    later = {mark: marked(mark, device, lengths)[mark][:, 3:]}
    assert_close(model(tokens[:, 3:], **later, **cache_argument(model, cache)).logits, alone[:, 3:])


@dense_and_hybrid
def test_a_cache_of_packed_texts_is_not_continued(family):
    model, tokens, alone = patched_and_alone(family)
    cache = transformers.StaticCache(model.config, 20)
    model(tokens, **marked("position_ids"), **cache_argument(model, cache))
    with pytest.raises(hrx.UnsupportedError, match="the cache holds packed texts"):
        model(tokens[:, :1], **cache_argument(model, cache))
    cache.reset()
    steps = [model(x, **cache_argument(model, cache)).logits for x in (tokens[:, :7], tokens[:, 7:8])]
    assert_close(torch.cat(steps, 1), alone[:, :8])


def test_nor_is_one_that_the_model_made():
    model, tokens, _ = patched_and_alone("llama")
    _, cache = model(tokens, **marked("position_ids")).values()
    with pytest.raises(hrx.UnsupportedError, match="the cache holds packed texts"):
        model(tokens[:, :1], **cache_argument(model, cache))


@pytest.mark.parametrize(
    ("family", "mark"),
    [("qwen3_5_text", "position_ids"), ("qwen3_5_text", "seq_idx"), ("llama", "cu_seq_lens")],
)
def test_a_packed_call_compiles_whole(device, family, mark):
    """The one graph serves other boundaries too."""
    torch.compiler.reset()
    model, (tokens, _) = small_model(family, device), left_padded([13], device)
    layouts = [LENGTHS, [2, 11]]
    expected = [logits_alone(model, tokens, lengths) for lengths in layouts]
    compiled = torch.compile(hrx.patch(model).model, fullgraph=True, backend="eager")
    for lengths, alone in zip(layouts, expected, strict=True):
        assert_close(compiled(tokens, **marked(mark, device, lengths)).logits, alone)


class Waits(TorchDispatchMode):
    """Counts the operations that would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        if function is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        self.count += bool(waits)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_decode_step_does_not_wait_for_the_device(family):
    model, tokens, _ = patched_and_alone(family)
    cache = cache_argument(model, transformers.DynamicCache(config=model.config))
    counts = []
    for now in (slice(0, 9), slice(9, 10), slice(10, 13)):
        with Waits() as waits:
            model(tokens[:, now], position_ids=torch.arange(13)[None, now], **cache)
        counts.append(waits.count)
    assert counts == [1, 0, 0]


@pytest.mark.parametrize("family", STOCK_MIXERS)
def test_a_model_with_a_stock_mixer_takes_only_one_text_to_a_row(family):
    model, tokens, alone = patched_and_alone(family)
    assert_close(model(tokens[:, :8], position_ids=torch.arange(8)[None]).logits, alone[:, :8])
    blocks = torch.block_diag(torch.ones(8, 8), torch.ones(5, 5)).tril().bool()[None, None]
    for marks in (*map(marked, ("position_ids", "cu_seq_lens", "seq_idx")), {"attention_mask": blocks}):
        with pytest.raises(hrx.UnsupportedError, match="layers run stock code"):
            model(tokens, **marks)


def test_a_model_that_withholds_its_keywords_is_packed_only_as_stock_is():
    model, tokens, alone = patched_and_alone("stablelm")
    assert_close(model(tokens, use_cache=False, **marked("position_ids")).logits, alone)
    with pytest.raises(hrx.UnsupportedError, match="only from position_ids"):
        model(tokens, **marked("position_ids"))


@each_mark
def test_a_head_that_drops_its_keywords_does_not_lose_the_marks(mark):
    config = transformers.FalconConfig(
        vocab_size=64, hidden_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    tokens, _ = left_padded([sum(LENGTHS)], "cpu")
    alone, joined = logits_alone(model, tokens, LENGTHS), model(tokens).logits
    hrx.patch(model)
    embedded = model.get_input_embeddings()(tokens)
    assert_close(model(tokens, use_cache=False, **marked(mark)).logits, alone)
    assert_close(model(inputs_embeds=embedded, use_cache=False, **marked(mark)).logits, alone)
    with pytest.raises(hrx.UnsupportedError, match="only from position_ids"):
        model(input_ids=tokens, **marked(mark))
    assert_close(model(tokens).logits, joined)


def test_chunked_attention_is_packed_within_one_chunk():
    sizes = {"intermediate_size_mlp": 32, "num_local_experts": 2}
    model, tokens, alone = patched_and_alone("llama4_text", attention_chunk_size=13, **sizes)
    assert_close(model(tokens, **marked("position_ids")).logits, alone)
    model, tokens, _ = patched_and_alone("llama4_text", attention_chunk_size=12, **sizes)
    with pytest.raises(hrx.UnsupportedError, match="chunks of attention"):
        model(tokens, **marked("position_ids"))


def test_what_an_indexer_cannot_follow_is_refused():
    model, tokens, _ = patched_and_alone("deepseek_v32")
    static = cache_argument(model, transformers.StaticCache(model.config, 20))
    padded = {"attention_mask": torch.tensor([[1] * 12 + [0]])}
    for batch, more in ((tokens.expand(2, -1), {}), (tokens, static), (tokens, padded)):
        with pytest.raises(hrx.UnsupportedError, match="its indexer"):
            model(batch, **marked("position_ids"), **more)


def test_a_decoder_that_reads_an_encoder_is_not_packed():
    model, tokens, alone = patched_and_alone("gpt2", add_cross_attention=True)
    assert_close(model(tokens, **marked("seq_idx")).logits, alone)
    with pytest.raises(hrx.UnsupportedError, match="the encoder's tokens"):
        model(tokens, encoder_hidden_states=torch.randn(1, 13, 64), **marked("seq_idx"))


def test_a_decoder_that_counts_positions_itself_is_not_packed():
    model, tokens, _ = patched_and_alone(
        "bart", decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=32
    )
    with pytest.raises(hrx.UnsupportedError, match="takes no position_ids"):
        model(tokens, **marked("cu_seq_lens"))


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"cu_seq_lens_q": [0, 8, 12]}, "from 0 to 13"),
        ({"cu_seq_lens_q": [0, 8, 13, 14]}, "from 0 to 13"),
        ({"cu_seq_lens_q": [0, 8, 5, 13]}, "rising"),
        ({"cu_seq_lens_q": [0, 8, 13], "cu_seq_lens_k": [0, 7, 13]}, "the same offsets"),
        ({"seq_idx": [[0] * 12]}, r"seq_idx has shape \(1, 12\)"),
    ],
)
def test_marks_that_do_not_fit_are_refused_before_the_cache_is_written(marks, message):
    model, tokens, _ = patched_and_alone("llama")
    cache = transformers.DynamicCache(config=model.config)
    with pytest.raises(ValueError, match=message):
        model(tokens, **{name: torch.tensor(x) for name, x in marks.items()}, **cache_argument(model, cache))
    assert cache.get_seq_length() == 0
    model(tokens, **cache_argument(model, cache))
    with pytest.raises(hrx.UnsupportedError, match="already holds tokens"):
        model(tokens, **marked("cu_seq_lens"), **cache_argument(model, cache))
