"""Measures from the class names and WordNet's nouns, and the names' accuracy on the source."""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from tasclib.embeddings import relations
from tasclib.embeddings.means import class_means
from tasclib.methods.model import State
from tasclib.problem import Problem

NOUNS_PER_IMAGE = 2
_IMAGE_BATCH_SIZE = 256


def propose_nouns(images: Tensor, bank: Tensor, nouns_per_image: int = NOUNS_PER_IMAGE) -> Tensor:
    """Return the rows of `bank` that are among the best `nouns_per_image` of some image in `images` [N, D]."""
    best = [(batch @ bank.T).topk(min(nouns_per_image, len(bank))).indices for batch in images.split(_IMAGE_BATCH_SIZE)]
    return torch.cat(best).unique()


def compute_name_scores(state: State, images: Tensor) -> Tensor:
    """Compute cosines [N, S] to the class names, partly corrected for how each name fits its own source images."""
    return F.normalize(images) @ state["names"].T - state["forgiven"] * state["name_fit"]


def compute_text_margins(state: State, images: Tensor) -> Tensor:
    """Compute how far [N, S] each class's name, or its best hyponym, trails the best word of all. It is at most 0."""
    name_cosines, noun_cosines = images @ state["names"].T, images @ state["nouns"].T
    class_indices, noun_indices = state["kinds"].T
    class_cosines = name_cosines.scatter_reduce(
        1, class_indices.expand(len(images), -1), noun_cosines[:, noun_indices], "amax"
    )
    return class_cosines - torch.cat([name_cosines, noun_cosines], dim=1).amax(1, keepdim=True)


def compute_adjusted_accuracy(predicted: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Compute the accuracy, rescaled so that chance is 0 and no error is 1."""
    if class_count == 1:
        return torch.tensor(1.0)
    accuracy, chance = (predicted == labels).float().mean(), 1 / class_count
    return ((accuracy - chance) / (1 - chance)).clamp_min(0)


def _make_empty_words(class_count: int, width: int) -> dict[str, Tensor]:
    return {
        "names": torch.zeros(class_count, width),
        "nouns": torch.zeros(0, width),
        "kinds": torch.zeros(0, 2, dtype=torch.long),
        "name_fit": torch.zeros(class_count),
        "name_accuracy": torch.tensor(0.0),
        "source_margin": torch.zeros(class_count),
    }


def fit_words(
    state: State, problem: Problem, source: Tensor, labels: Tensor, disabled_parts: Collection[str] = ()
) -> dict[str, Tensor]:
    """Embed the class names, select the competing nouns, and evaluate the names on `source` [M, D].

    The nouns come from WordNet even where a custom vocabulary names the new concepts, because a margin needs a
    word for everything. Without a text encoder, every measure from words is zero.
    """
    if not problem.has_text_encoder:
        return _make_empty_words(len(problem.classes), source.shape[1])
    wordnet, class_count = problem.vocabulary.with_wordnet(), len(problem.classes)
    centres = F.normalize(class_means(source, labels, class_count))
    rows = propose_nouns(torch.cat([state["images"], centres]), wordnet.bank)
    nouns = [wordnet.nouns[row] for row in rows.tolist()]
    hyponym_pairs = [] if "wordnet" in disabled_parts else relations.find_hyponym_pairs(problem.classes, nouns)
    names = problem.vocabulary.embed(problem.classes)
    state_update = {
        "names": names,
        "nouns": wordnet.bank[rows],
        "kinds": torch.tensor(hyponym_pairs, dtype=torch.long).view(-1, 2),
        "name_fit": (centres * names).sum(1),
    }
    zero_shot = compute_name_scores({**state, **state_update}, source).argmax(1)
    state_update["name_accuracy"] = (
        torch.tensor(0.0) if "names" in disabled_parts else compute_adjusted_accuracy(zero_shot, labels, class_count)
    )
    state_update["source_margin"] = (
        class_means(compute_text_margins(state_update, source), labels, class_count).diagonal().clone()
    )
    return state_update
