"""CLIP zero-shot, as in uniood. Its rule, unknown if no cosine is positive, in practice rejects nothing."""

from torch import Tensor

from tasclib.baselines.layers import TAU
from tasclib.config import Config
from tasclib.methods.model import Model, Prediction, State
from tasclib.problem import Problem


def fit(problem: Problem, config: Config) -> Model:
    """Embed the class names."""
    return Model({"classes": problem.vocabulary.embed(problem.classes)})


def predict(state: State, features: Tensor) -> Prediction:
    """Assign unit `features` [N, D] the nearest class name."""
    logits = features @ state["classes"].T / TAU
    max_logit, closed = logits.max(1)
    return Prediction(closed, max_logit, max_logit <= 0, logits=logits)
