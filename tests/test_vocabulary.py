"""The embeddings of names and nouns, and WordNet."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import make_unit_vectors

from tasclib import Config
from tasclib.embeddings import bundled_text_embeddings, relations, wordnet
from tasclib.embeddings.clip import Clip
from tasclib.embeddings.vocabulary import Vocabulary
from tasclib.experiments.task import load_task


def test_zero_shot_accuracy_is_as_published():
    accuracies = []
    for source, target in (("dslr", "amazon"), ("amazon", "dslr"), ("amazon", "webcam")):
        task = load_task(Config(scenario="CDA", source=source, target=target))
        predictions = (task.problem.target @ task.problem.vocabulary.embed(task.names).T).argmax(1)
        accuracies.append(100 * (predictions.numpy() == task.truth).mean())
    assert np.mean(accuracies) == pytest.approx(78.5, abs=0.7)


@pytest.mark.slow
def test_quick_bank_is_close_to_the_exact_ensemble(task):
    vocabulary = task.problem.vocabulary
    rows = random.Random(5).sample(sorted({*range(len(vocabulary.nouns))} - {*vocabulary.get_fitted_indices()}), 20)
    exact = F.normalize(
        vocabulary.compute_mean_embeddings([vocabulary.nouns[row] for row in rows], vocabulary.templates)
    )
    assert (exact * vocabulary.bank[rows]).sum(1).mean() >= 0.995  # 0.998 for the quick bank, 0.997 for its rounding


def test_bank_quantisation_preserves_cosine(tmp_path):
    vectors = F.normalize(make_unit_vectors(2_000, 64) * torch.linspace(0.1, 1, 64) ** 2 + 0.08)
    bundled_text_embeddings.write_bank(tmp_path / "bank.npz", vectors.numpy())
    stored = torch.from_numpy(bundled_text_embeddings.read_bank(tmp_path / "bank.npz"))
    assert F.cosine_similarity(stored, vectors).mean() > 0.997


@pytest.mark.slow
def test_bundled_names_are_exact_and_need_no_encoder(task, monkeypatch):
    vocabulary = task.problem.vocabulary
    exact = F.normalize(vocabulary.compute_mean_embeddings(["mug"], vocabulary.templates))[0]
    monkeypatch.setattr(Clip, "encode_ensembles", lambda *_: pytest.fail("encoded"))
    assert vocabulary.embed(task.names)[task.names.index("mug")] @ exact > 0.9995


def test_text_caches_are_keyed_by_templates_nouns_and_weights(tiny, tiny_weights):
    clip, other_clip = Clip(Config(**tiny).encoder), Clip(Config(**tiny | tiny_weights["tiny-gelu"]).encoder)
    cases = [(clip, "a {}", "cat"), (clip, "the {}", "cat"), (clip, "a {}", "dog"), (other_clip, "a {}", "cat")]
    for encoder, template, noun in cases:
        vocabulary = Vocabulary(encoder, [template], "quick", [noun])
        expected = encoder.encode_prompts([template.format(noun)])
        torch.testing.assert_close(vocabulary.bank, expected, atol=3e-4, rtol=0)
        torch.testing.assert_close(vocabulary.embed([noun]), expected, atol=3e-4, rtol=0)


def test_name_stored_by_a_concurrent_writer_is_not_encoded_again(tiny, monkeypatch):
    clip, encoded_names = Clip(Config(**tiny).encoder), []
    vocabulary, concurrent = (Vocabulary(clip, ["a {}"], "exact") for _ in range(2))

    def encode_while_concurrent_writer_runs(names, templates):
        encoded_names.extend(names)
        concurrent.embed(["dog"])
        return clip.encode_ensembles(templates, names)

    monkeypatch.setattr(vocabulary, "compute_mean_embeddings", encode_while_concurrent_writer_runs)
    assert torch.equal(vocabulary.embed(["cat", "dog"]), concurrent.embed(["cat", "dog"]))
    assert encoded_names == ["cat"]


def test_wordnet_nouns_hyponyms_and_glosses():
    assert len(wordnet.load_nouns()) == 67_176
    pairs = relations.find_hyponym_pairs(["dog", "person", "back pack"], ["basenji", "dog", "cat", "rucksack"])
    assert pairs == [(0, 0), (0, 1), (2, 3)]
    assert "machine" in relations.get_gloss("stapler") and relations.get_gloss("qwzx") == ""
