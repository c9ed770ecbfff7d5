"""Random calls of patched models: a padded, packed or cached text gets stock's logits for it alone."""

import copy
import functools
from itertools import accumulate

import pytest
import torch
import transformers
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from model_support import FAMILIES, FLOAT32_BOUND, RELATIVES, cache_argument, relative_error, small_model
from transformers.masking_utils import create_masks_for_generate

import hrx_runtime as hrx

SPARSE = ("deepseek_v32", "glm_moe_dsa")
WHOLE_MASKED = {"cohere2": {"sliding_window": 6}, "opt": {"ffn_dim": 32}}
"""Families whose layers get eager's mask."""
ONE_MASK_FOR_ALL = ("llama", "gpt2", "opt", "deepseek_v3", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
"""With no window and no indexer, so that a caller can write their mask."""
MARKS = ("position_ids", "cu_seq_lens", "seq_idx")
ROOM = 48


@pytest.fixture(autouse=True)
def _delta_rule_in_float32(monkeypatch):
    """The matrix units' rounding would hide a small leak. test_packing.py looks for one there."""
    monkeypatch.setenv("HRX_DISABLE", "delta_prefill")


@functools.lru_cache(1)
def stock_and_patched(family, device):
    stock = small_model(family, device, **WHOLE_MASKED.get(family, {}))
    return stock, hrx.patch(copy.deepcopy(stock)).model


class Batch:
    """Each row is `(left padding, lengths of its texts)`. Padding on the right makes them equally long."""

    def __init__(self, rows, device):
        width = max(left + sum(lengths) for left, lengths in rows)
        self.numbers = torch.full((len(rows), width), -1, device=device)
        self.positions = torch.zeros_like(self.numbers)
        self.places, self.offsets = [], [0]
        for row, (left, lengths) in enumerate(rows):
            ends = list(accumulate(lengths, initial=left))[1:]
            for number, (length, end) in enumerate(zip(lengths, ends, strict=True)):
                self.places.append(place := (row, slice(end - length, end)))
                self.numbers[place], self.positions[place] = number, torch.arange(length)
            self.offsets += [row * width + end for end in (*ends[:-1], width)]
        self.real = self.numbers >= 0
        generator = torch.Generator().manual_seed(width)
        self.tokens = torch.randint(2, 64, self.real.shape, generator=generator).to(device)

    def marks(self, names):
        offsets = torch.tensor(self.offsets, dtype=torch.int32, device=self.tokens.device)
        keywords = {
            "position_ids": {"position_ids": self.positions},
            "cu_seq_lens": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
            "seq_idx": {"seq_idx": self.numbers.int()},
        }
        return {key: value for name in names for key, value in keywords[name].items()}

    def whole_mask(self, keys):
        visible = (self.numbers[:, :, None] == self.numbers[:, None]).tril() & self.real[:, None]
        return torch.nn.functional.pad(visible, (0, keys - visible.shape[2]))[:, None]

    def assert_each_text_is_as_alone(self, logits, stock):
        for place in self.places:
            alone = stock(self.tokens[place][None], use_cache=False).logits[0]
            assert relative_error(logits[place], alone) < FLOAT32_BOUND


def new_cache(kind, model):
    if kind == "static":
        return transformers.StaticCache(model.config, max_cache_len=ROOM)
    return transformers.DynamicCache(config=model.config) if kind == "dynamic" else None


def as_generate_makes_it(model, padding, cache, tokens):
    embeddings = torch.empty((*tokens.shape, 0), device=tokens.device)
    return create_masks_for_generate(model.config, embeddings, padding, cache, None)


def rows(texts, most_rows=2, most_padding=4):
    row = st.tuples(st.integers(0, most_padding), st.lists(st.integers(1, 12), min_size=1, max_size=texts))
    return st.lists(row, min_size=1, max_size=most_rows)


def check_packed_texts(device, family, data):
    stock, patched = stock_and_patched(family, device)
    layout = rows(3, most_rows=1, most_padding=0) if family in SPARSE else rows(3)
    batch = Batch(data.draw(layout.filter(lambda drawn: len(drawn[0][1]) > 1)), device)
    kind = data.draw(
        st.sampled_from(["none", "the model's own", "dynamic"] + ["static"] * (family not in SPARSE))
    )
    cache = new_cache(kind, patched)
    forms = ["padding"] + ["none"] * bool(batch.real.all())
    forms += ["made before"] * (
        family in (FAMILIES | RELATIVES) and family not in SPARSE and cache is not None
    )
    forms += ["Boolean", "additive"] * (family in ONE_MASK_FOR_ALL)
    form = data.draw(st.sampled_from(forms))
    marks = data.draw(st.sets(st.sampled_from(MARKS), min_size=1))

    mask = None if form == "none" else batch.real.long()
    if form == "made before":
        mask = as_generate_makes_it(patched, mask, cache, batch.tokens)
    elif form in ("Boolean", "additive"):
        mask, marks = batch.whole_mask(ROOM if kind == "static" else mask.shape[1]), marks | {"position_ids"}
        if form == "additive":
            mask = torch.where(mask, 0.0, data.draw(st.sampled_from([-1e4, torch.finfo().min])))
    caching = cache_argument(patched, cache) if cache is not None else {"use_cache": kind != "none"}
    logits = patched(batch.tokens, attention_mask=mask, **batch.marks(sorted(marks)), **caching).logits
    batch.assert_each_text_is_as_alone(logits, stock)


def check_padded_texts_in_steps(device, family, data):
    stock, patched = stock_and_patched(family, device)
    drawn = data.draw(rows(1))
    width = 4 + max(left + length for left, (length,) in drawn)
    batch = Batch([(left, [width - left]) for left, _ in drawn], device)
    cache = new_cache(data.draw(st.sampled_from(["dynamic", "static"])), patched)
    made_before = data.draw(st.booleans()) and family not in SPARSE and family != "opt"
    # Stock's delta net does not blank a step of one token, so padding ends within the first.
    cuts = data.draw(st.sets(st.integers(1 + max(left for left, _ in drawn), width - 1), max_size=3))

    logits, start = [], 0
    for end in sorted(cuts | {width}):
        tokens, mask = batch.tokens[:, start:end], batch.real[:, :end].long()
        if made_before:
            mask = as_generate_makes_it(patched, mask, cache, tokens)
        step = {"attention_mask": mask, "position_ids": batch.positions[:, start:end]}
        logits.append(patched(tokens, **step, **cache_argument(patched, cache)).logits)
        start = end
    batch.assert_each_text_is_as_alone(torch.cat(logits, 1), stock)


@pytest.mark.parametrize(("check", "examples"), [(check_packed_texts, 10), (check_padded_texts_in_steps, 5)])
@pytest.mark.parametrize("family", [*FAMILIES, *RELATIVES, *WHOLE_MASKED])
def test_each_text_gets_its_logits_alone(device, family, check, examples):
    """Each family has a seed, and so calls, of its own."""

    @seed(family)
    @settings(max_examples=examples)
    @given(st.data())
    def run(data):
        check(device, family, data)

    run()
