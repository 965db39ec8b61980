"""Score a fitted model on labelled images, and find thresholds for it."""

from typing import Any, NamedTuple

import numpy as np

from tasclib.app.estimator.model import FittedModel
from tasclib.app.feedback.labels import encode_labels, get_unknown_label
from tasclib.app.feedback.state import FinalPredictions
from tasclib.app.inputs import readers
from tasclib.errors import InputError
from tasclib.scores import thresholds
from tasclib.scores.breakdown import Evaluation


class LabelledPredictions(NamedTuple):
    """Predictions for N images, with their true classes."""

    names: list[Any]  # paths, or row indices of embeddings
    predictions: FinalPredictions
    truth: np.ndarray  # [N], indices into `class_labels`
    class_labels: list[Any]  # the model's classes, then the other true labels, then the unknown label


def predict_labelled(model: FittedModel, images: readers.Images, labels: list[Any]) -> LabelledPredictions:
    """Predict `images`, all of which must be readable, and encode their true `labels`."""
    classes, embedded = model.feedback.classes, model.embed_all(images)
    predictions = model.feedback.predict(model.compute_outputs(embedded.embeddings, embedded.keys))
    indices, other_labels = encode_labels(labels, classes)
    class_labels = [*classes, *other_labels, get_unknown_label(classes)]
    return LabelledPredictions(embedded.names, predictions, np.array(indices) % len(class_labels), class_labels)


def evaluate_predictions(model: FittedModel, labelled: LabelledPredictions) -> Evaluation:
    """Compute the metrics and their breakdown by class."""
    predictions, class_count = labelled.predictions, len(model.feedback.classes)
    columns = predictions.closed.numpy(), predictions.rejected.numpy(), predictions.score.numpy()
    return Evaluation.from_predictions(labelled.class_labels, class_count, labelled.truth, columns, labelled.names)


def find_threshold(model: FittedModel, labelled: LabelledPredictions | None, precision: float | None) -> float:
    """Return the lowest threshold that reaches `precision`, or without one the threshold of the best blind score.

    If `labelled` is None, the model's own probabilities on its target replace the labels.
    """
    if labelled is None:
        if precision is None:
            raise InputError("calibrate needs labelled images, or a precision")
        outputs = model.require_feedback("calibrate without labels").outputs
        predictions = model.feedback.predict(outputs, threshold=0.0)
        is_correct = 1 - predictions.doubt.numpy()
    else:
        predictions, class_count = labelled.predictions, len(model.feedback.classes)
        closed, score = predictions.closed.numpy(), predictions.score.numpy()
        is_correct = closed == labelled.truth
        if precision is None:
            if (labelled.truth >= class_count).all():
                raise InputError("To choose a threshold, some of the images must be of the model's classes")
            current = model.feedback.threshold
            return thresholds.find_best_threshold(labelled.truth, class_count, closed, score, current)[0]
    threshold = thresholds.find_precision_threshold(predictions.score.numpy(), is_correct, precision)
    if threshold is None:
        raise InputError(f"No threshold reaches precision={precision} on these images")
    return threshold
