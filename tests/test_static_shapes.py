"""The towers' static-shape paths, which CUDA graphs and `torch.compile` need."""

import pytest
import torch

from tasclib import Config
from tasclib.embeddings.clip import Clip

PROMPTS = ["a photo of a dog.", "a photo of a dog house.", "", "long " * 99]


def test_padded_prompts_equal_packed_prompts_whatever_the_padding(tiny):
    clip = Clip(Config(**tiny).encoder)
    tokens, end_indices = clip.word_tokenizer.tokenize_prompts(PROMPTS)
    expected = clip.text_tower(clip.pack(PROMPTS))
    for padding in (0, 7):
        padded = tokens.masked_fill(torch.arange(tokens.shape[1]) > end_indices[:, None], padding)
        torch.testing.assert_close(clip.text_tower.encode_padded(padded, end_indices), expected)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_towers_compile_without_graph_breaks(tiny, precision):
    clip = Clip(Config(**tiny | {"precision": precision}).encoder)
    text_inputs, image_inputs = clip.word_tokenizer.tokenize_prompts(PROMPTS), [torch.randn(2, 3, 32, 32)]
    tolerance = 0.05 if precision == "bfloat16" else 1e-5
    for encode, inputs in ((clip.text_tower.encode_padded, text_inputs), (clip.image_tower, image_inputs)):
        compiled = torch.compile(encode, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(*inputs), encode(*inputs), atol=tolerance, rtol=0)
