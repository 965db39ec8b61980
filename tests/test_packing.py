"""Tokenizing and packing prompts."""

import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from tasclib.embeddings.packing import MAX_ROW_LENGTH, compute_ancestor_mask, pack_tokens
from tasclib.embeddings.templates import fill_template, get_templates
from tasclib.embeddings.tokenization import WordTokenizer

START, END = 8, 9


def pack_bodies(bodies):
    tokens = pad_sequence([torch.tensor([START, *body, END]) for body in bodies], batch_first=True)
    return pack_tokens(tokens, tokens.argmax(1))


@pytest.fixture(scope="module")
def tokenizer():
    return open_clip.SimpleTokenizer()


@given(st.lists(st.lists(st.integers(0, 3), max_size=40), min_size=1, max_size=40))
def test_each_end_token_attends_to_exactly_its_prompt(bodies):
    packed = pack_bodies(bodies)
    mask = compute_ancestor_mask(packed.depths)
    assert packed.tokens.shape[1] <= MAX_ROW_LENGTH
    for body, index in zip(bodies, packed.prompt_indices.tolist(), strict=True):
        row, column = divmod(index, packed.end_indices.shape[1])
        is_attended = mask[row, packed.end_indices[row, column]]
        assert packed.tokens[row, is_attended].tolist() == [START, *body, END]
        assert packed.depths[row, is_attended].tolist() == list(range(len(body) + 2))


def test_common_prefixes_and_duplicates_are_stored_once():
    packed = pack_bodies([[1, 3], [1, 2], [1, 3]])
    assert packed.tokens.tolist() == [[START, 1, 2, END, 3, END]]
    assert packed.depths.tolist() == [[0, 1, 2, 3, 2, 3]]
    assert packed.end_indices.flatten()[packed.prompt_indices].tolist() == [5, 3, 5]


def test_template_tables_equal_open_clip_tokens(tokenizer):
    templates = [*get_templates("all"), "({}) and {}!", "x{}y z", "no placeholder", "two\nlines {}"]
    names = ["dog", "ring binder", "c++", "", "Café's", "1,000", "long " * 99]
    tokens, end_indices = WordTokenizer(tokenizer).tokenize_templates(templates, names)
    expected = tokenizer([fill_template(template, name) for template in templates for name in names])
    assert torch.equal(tokens.flatten(0, 1), expected)
    assert torch.equal(end_indices.flatten(), expected.argmax(1))


def test_each_word_is_tokenized_once(tokenizer, monkeypatch):
    words, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda word: words.append(word) or encode(word))
    tokens, _ = WordTokenizer(tokenizer).tokenize_templates(["a {}.", "a big {}."], ["cat", "big cat"])
    assert sorted(words) == ["a", "big", "cat."]
    assert tokens.shape == (2, 2, 7)
