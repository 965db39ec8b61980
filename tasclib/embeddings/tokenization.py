"""Tokenizing many similar prompts with CLIP's byte-pair tokenizer, each distinct word once."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tasclib.embeddings.packing import split_into_padded_rows
from tasclib.embeddings.templates import fill_template

# The words before the first placeholder, the span of words from the first to the last, and the words after it.
_TEMPLATE_PARTS = re.compile(r"(.*?)(\S*\{\}(?:.*\{\})?\S*)(.*)", re.DOTALL)


class WordTokenizer:
    """Compute the token ids of open_clip's `SimpleTokenizer`. No token spans whitespace, so words are independent."""

    def __init__(self, tokenizer: Any) -> None:
        self.start_token, self.end_token = tokenizer.sot_token_id, tokenizer.eot_token_id
        self.context_length = tokenizer.context_length
        self._encode_word = cache(tokenizer.encode)

    def tokenize_prompts(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return zero-padded token ids [N, L] and the column of each end token [N]. L fits the longest prompt."""
        tokens, end_indices = self.tokenize_templates(["{}"], prompts)
        return tokens[0], end_indices[0]

    def tokenize_templates(self, templates: Sequence[str], names: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Tokenize every template filled with every name.

        Returns
        -------
        tokens
            Zero-padded token ids [templates, names, L]. L fits the longest prompt, up to the context length.
        end_indices
            The column of each end token, [templates, names].
        """
        parts = [self._split_template(template) for template in templates]
        spans = {span: self._tokenize_span(span, names) for span in {span for _, span, _ in parts}}
        width = max(len(prefix) + spans[span][0].shape[1] + len(suffix) for prefix, span, suffix in parts) + 1
        tokens = np.zeros((len(templates), len(names), width), dtype=np.int64)
        end_indices = np.zeros((len(templates), len(names)), dtype=np.int64)
        rows = np.arange(len(names))[:, None]
        for index, (prefix, span, suffix) in enumerate(parts):
            span_tokens, span_lengths = spans[span]
            tokens[index, :, : len(prefix)] = prefix
            tokens[index, :, len(prefix) : len(prefix) + span_tokens.shape[1]] = span_tokens
            tokens[index, rows, len(prefix) + span_lengths[:, None] + np.arange(len(suffix))] = suffix
            end_indices[index] = len(prefix) + span_lengths + len(suffix)
        ends = torch.from_numpy(end_indices).clamp_max(self.context_length - 1)
        truncated = torch.from_numpy(tokens[..., : self.context_length]).contiguous()
        return truncated.scatter_(2, ends[..., None], self.end_token), ends

    def _split_template(self, template: str) -> tuple[list[int], str, list[int]]:
        """Return the ids before the words that hold a placeholder, those words as text, and the ids after them."""
        prefix, span, suffix = match.groups() if (match := _TEMPLATE_PARTS.fullmatch(template)) else (template, "", "")
        return [self.start_token, *self._encode_text(prefix)], span, self._encode_text(suffix)

    def _tokenize_span(self, span: str, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        encoded = [self._encode_text(fill_template(span, name)) for name in names]
        lengths = np.array([len(tokens) for tokens in encoded])
        return split_into_padded_rows(np.fromiter(chain(*encoded), np.int64), lengths).numpy(), lengths

    def _encode_text(self, text: str) -> list[int]:
        return [token for word in text.split() for token in self._encode_word(word) if token != self.end_token]
