"""MCM (Ming et al., 2022): the maximum softmax probability of the cosines to the class names.

It publishes a ranking only, so the threshold is that of a mixture fitted to the target's scores.
"""

from torch import Tensor

from tasclib.baselines.zero_shot_scores import fit_threshold, predict_by_score
from tasclib.config import Config
from tasclib.methods.model import Model, Prediction, State
from tasclib.problem import Problem


def compute_score(state: State, features: Tensor) -> Tensor:
    """Compute the largest entry [N] of the softmax, at temperature 1, of the cosines of `features` [N, D]."""
    return (features @ state["classes"].T).softmax(1).amax(1)


def fit(problem: Problem, config: Config) -> Model:
    """Embed the class names, and fit the threshold."""
    return fit_threshold({"classes": problem.vocabulary.embed(problem.classes)}, compute_score, problem.target)


def predict(state: State, features: Tensor) -> Prediction:
    """Assign unit `features` [N, D] the nearest class name, and reject those below the threshold."""
    return predict_by_score(state, compute_score, features)
