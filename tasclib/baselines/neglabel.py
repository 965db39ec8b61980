"""NegLabel (Jiang et al., 2024): the class names compete with groups of words that are far from all of them.

The noun bank replaces its corpus of nouns and adjectives, and the threshold is a mixture's, as for MCM.
"""

import torch
from torch import Tensor

from tasclib.baselines.zero_shot_scores import LOGIT_SCALE, compute_class_share, fit_threshold, predict_by_score
from tasclib.config import Config
from tasclib.methods.model import Model, Prediction, State
from tasclib.problem import Problem

CLOSENESS_QUANTILE, NEGATIVE_FRACTION, GROUP_COUNT = 0.95, 0.15, 100
_BATCH_SIZE = 2_048


def select_negatives(class_embeddings: Tensor, bank: Tensor) -> Tensor:
    """Select the words of `bank` [nouns, D] that are least close to the classes [S, D], as groups [G, size, D]."""
    batches = bank.split(_BATCH_SIZE)
    closeness = torch.cat([(batch @ class_embeddings.T).quantile(CLOSENESS_QUANTILE, dim=1) for batch in batches])
    indices = closeness.argsort(stable=True)[: max(1, int(NEGATIVE_FRACTION * len(bank)))]
    indices = indices[torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))]
    group_count = min(GROUP_COUNT, len(indices))
    return bank[indices[: len(indices) // group_count * group_count]].unflatten(0, (group_count, -1))


def compute_score(state: State, features: Tensor) -> Tensor:
    """Average over the groups the class names' share of the softmax, for unit `features` [N, D]."""
    negative_logits = torch.einsum("nd,gsd->ngs", LOGIT_SCALE * features, state["negatives"])
    return compute_class_share(state, features, negative_logits.logsumexp(2)).mean(1)


def fit(problem: Problem, config: Config) -> Model:
    """Select the negative words, and fit the threshold."""
    class_embeddings = problem.vocabulary.embed(problem.classes)
    state = {"classes": class_embeddings, "negatives": select_negatives(class_embeddings, problem.vocabulary.bank)}
    return fit_threshold(state, compute_score, problem.target)


def predict(state: State, features: Tensor) -> Prediction:
    """Assign unit `features` [N, D] the nearest class name, and reject those below the threshold."""
    return predict_by_score(state, compute_score, features)
