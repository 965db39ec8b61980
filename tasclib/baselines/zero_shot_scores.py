"""What MCM, NegLabel and TANL share: the nearest class name, and a mixture's threshold on their score."""

from collections.abc import Callable

import torch
from torch import Tensor

from tasclib.methods.model import Model, Prediction, State
from tasclib.scores.mixture import fit_mixture

LOGIT_SCALE = 100.0
_BATCH_SIZE = 2_048

Score = Callable[[State, Tensor], Tensor]  # unit features [N, D] -> scores [N]; higher means known


def compute_class_share(state: State, features: Tensor, negative_log_mass: Tensor) -> Tensor:
    """Compute the class names' share [N, G] of the softmax, against each of G sets of negative words.

    `negative_log_mass` [N, G] is the logsumexp of the logits of `features` [N, D] over each set.
    """
    class_log_mass = (LOGIT_SCALE * features @ state["classes"].T).logsumexp(1, keepdim=True)
    return (class_log_mass - negative_log_mass).sigmoid()


def score_in_batches(state: State, compute_score: Score, features: Tensor) -> Tensor:
    """Score unit `features` [N, D] in bounded memory."""
    return torch.cat([compute_score(state, batch) for batch in features.split(_BATCH_SIZE)])


def fit_threshold(state: State, compute_score: Score, target: Tensor) -> Model:
    """Add the threshold of a two-Gaussian mixture, with fitted weights, of the scores of `target` [N, D]."""
    mixture = fit_mixture(score_in_batches(state, compute_score, target).numpy(), known_weight=None)
    return Model({**state, "threshold": torch.tensor(mixture.threshold, dtype=torch.float64)})


def predict_by_score(state: State, compute_score: Score, features: Tensor) -> Prediction:
    """Assign unit `features` [N, D] the nearest class name, and reject those that score below the threshold."""
    logits, score = LOGIT_SCALE * features @ state["classes"].T, compute_score(state, features)
    return Prediction(logits.argmax(1), score, score < state["threshold"], logits=logits)
