"""TASC+, our method. docs/tasc_plus.md describes it, and notebook 8 runs its stages one by one.

It compares each image with the source's images, the class names and the rest of the target, and two small networks
turn that into the probability that the image is of a source class. Nothing is trained on the user's images: the
networks' weights ship with the package, and `training/` fits them.

Shapes are written with N images, A anchors (the target images that the model retains), M source images, S source
classes and D dimensions. A `fit_*` function returns the tensors that it adds to the state.
"""

import torch
from torch import Tensor

from tasclib.config import Config
from tasclib.methods.model import Model, Prediction, State
from tasclib.methods.tasc_plus import choice, decision, naming, notices, prototypes, reliability, weights
from tasclib.methods.tasc_plus.comparison import ImageComparison, compare_images, fit_comparison
from tasclib.problem import Problem

_INFO_DIGITS = 4


def fit(problem: Problem, config: Config) -> Model:
    """Fit the method. The state holds every number that `predict` needs, and `info` the notices and the reliability."""
    disabled_parts = set(config.without.split("+"))
    state = fit_comparison(problem, config.seed, disabled_parts) | weights.disable_parts(
        weights.load_weights(config.left_out), disabled_parts
    )
    anchors = compare_images(state, state["images"])
    state |= choice.fit_class_priors(state, anchors)
    logits = choice.compute_class_logits(state, anchors)
    decision_result = decision.fit_decision(state, anchors, logits)
    return assemble_model(
        state | decision_result.state,
        problem,
        anchors,
        logits,
        decision_result.known,
        consensus="consensus" not in disabled_parts,
    )


def assemble_model(
    state: State,
    problem: Problem,
    anchors: ImageComparison,
    logits: Tensor,
    known_probability: Tensor,
    consensus: bool = True,
) -> Model:
    """Name the new concepts and estimate the reliability, from the anchors' `logits` [A, S] and probabilities [A]."""
    rejected = known_probability < state["threshold"]
    concepts = naming.fit_concepts(state, problem, anchors.smoothed, rejected, consensus)
    accepted_counts = logits.argmax(1)[~rejected].bincount(minlength=len(problem.classes))
    estimate = reliability.estimate_reliability(state, anchors, logits, known_probability)
    notices_by_subject = notices.collect_notices(estimate, state["source_sizes"], accepted_counts, int(rejected.sum()))
    info = {
        "kept": [name for name, image_count in zip(problem.classes, accepted_counts) if image_count],
        "nouns": concepts.discovered,
        "unknown_share": round(float(1 - known_probability.mean()), _INFO_DIGITS),
        "name_accuracy": round(float(state["name_accuracy"]), _INFO_DIGITS),
        "reliability": round(estimate, _INFO_DIGITS),
        "notices": list(notices_by_subject.values()),
        "warnings": [sentence for subject, sentence in notices_by_subject.items() if subject in notices.WARNINGS],
    }
    return Model({**state, **concepts.state}, None, problem.classes + concepts.names, info)


def predict(state: State, features: Tensor) -> Prediction:
    """Predict for unit features [N, D]. The score is the probability that an image is of a source class."""
    comparison = compare_images(state, features)
    logits = choice.compute_class_logits(state, comparison)
    log_odds = decision.compute_log_odds(state, comparison, logits)
    score = log_odds.sigmoid() if state["score_is_probability"] else log_odds
    confidence, closed = logits.softmax(1).amax(1), logits.argmax(1)
    rejected = score < state["threshold"]
    concept = torch.where(rejected, naming.assign_concepts(state, comparison.smoothed), closed)
    embedding = prototypes.project_images(state, comparison.smoothed)
    return Prediction(closed, score, rejected, concept, {"class probability": confidence}, logits, embedding)
