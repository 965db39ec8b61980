"""Evaluate a fitted model against the ground truth, and record its metrics and per-image scores."""

from typing import Any

import numpy as np

from tasclib.config import Config
from tasclib.data.catalogue import Catalogue
from tasclib.embeddings import precision
from tasclib.errors import InputError
from tasclib.experiments import provenance
from tasclib.experiments.identity import Run
from tasclib.experiments.records import Record, get_model_directory, supersede_other_record, write_record
from tasclib.experiments.results import Results
from tasclib.experiments.task import Task, load_task
from tasclib.methods import serialization
from tasclib.methods.model import Model, Prediction, fit, get_target_features, load_method, predict
from tasclib.scores import metrics
from tasclib.scores.mixture import fit_mixture
from tasclib.settings.code_version import get_code_version
from tasclib.utils.stopwatch import Stopwatch


def execute_run(run: Run, results: Results, catalogue: Catalogue | None = None) -> Record:
    """Load the task of `run`, fit its method, and write its record to `results`."""
    load_method(run.config.method)  # so that imports are not timed
    task = load_task(run.config, catalogue)
    with Stopwatch() as stopwatch:
        model = fit(task.problem, run.config)
    return record_run(run, results, task, model, stopwatch.seconds)


def record_run(run: Run, results: Results, task: Task, model: Model, seconds: float) -> Record:
    """Evaluate a model that is already fitted, and write its record.

    Parameters
    ----------
    run : the result of `identify_run`, called before the fit.
    results : where to write.
    task, model : the run's task, and the model that was fitted on its problem.
    seconds : the duration of the fit, from a `Stopwatch`.
    """
    config = run.config
    metric_values, scores = evaluate_model(task, model, config)
    if get_code_version(config.method, config.preset, as_imported=True) != run.sources.method:
        raise InputError(f"The code of method={config.method!r} changed during the run. Run it again.")
    encoder = task.problem.image_encoder
    arithmetic = precision.resolve_float_precision(config.encoder) if task.is_shipped else encoder.precision
    info = model.info | {"images": [len(task.problem.source), len(task.truth)]}
    if config.spec.supports_feedback:  # its score is a probability
        gaps = metrics.compute_calibration_gaps(scores["score"], task.truth < len(task.problem.classes))
        info["calibration_gaps"] = gaps.round(2).tolist()
    if model.refined:
        scores |= {f"loss/{term}": np.array(values, np.float32) for term, values in model.refined.history.items()}
    body = {
        "metrics": {name: round(value, 4) for name, value in metric_values.items()},
        "info": info,
        "seconds": round(seconds, 2),
        "device": f"{encoder.device}/{arithmetic}",
        "commit": provenance.get_commit(),
        "versions": provenance.get_versions(),
    }
    if config.preset != "fast":  # too costly to fit again
        supersede_other_record(results.directory, run)  # before its model is overwritten
        stored_model = serialization.StoredModel.from_model(model, config, task.problem.classes)
        serialization.save_model(stored_model, get_model_directory(results.directory, run.portable))
    return write_record(results.directory, run, body, scores)


def evaluate_model(task: Task, model: Model, config: Config) -> tuple[dict[str, float], dict[str, Any]]:
    """Predict the target, and return the metrics and the per-image scores."""
    features = get_target_features(model, task.problem)
    prediction = predict(config.method, model.state, features)
    return evaluate_prediction(task, model, prediction, config.seed)


def evaluate_prediction(
    task: Task, model: Model, prediction: Prediction, seed: int
) -> tuple[dict[str, float], dict[str, Any]]:
    """Return the metrics and per-image scores of `prediction`, which covers the target. `seed` seeds the NMI."""
    features, class_count = get_target_features(model, task.problem), len(task.problem.classes)
    private = task.truth >= class_count
    scores: dict[str, Any] = {
        "truth": task.truth.astype(np.int16),
        "classes": np.array(class_count),
        "closed": prediction.closed.numpy().astype(np.int16),
        "rejected": prediction.rejected.numpy(),
        "score": prediction.score.numpy(),
        **{name: part.numpy() for name, part in prediction.parts.items()},
    }
    metric_values = metrics.compute_metrics(
        task.truth, class_count, scores["closed"], scores["rejected"], scores["score"]
    )
    if private.any():
        metric_values["nmi"] = metrics.compute_clustering_nmi(features.numpy()[private], task.truth[private], seed)
        metric_values["h3_score"] = metrics.compute_harmonic_mean(
            metric_values["known_accuracy"], metric_values["unknown_accuracy"], metric_values["nmi"]
        )
    if prediction.concept is not None and "nouns" in model.info and task.problem.has_text_encoder:
        metric_values |= _compute_naming_metrics(task, model, prediction, scores)
    if model.mixture:
        scores["mixture"] = np.array(model.mixture)
        if "MS-s" in scores:
            metric_values |= _compute_scoring_ablations(scores)
    return metric_values, scores


def _compute_naming_metrics(
    task: Task, model: Model, prediction: Prediction, scores: dict[str, Any]
) -> dict[str, float]:
    """Measure how well the concepts count and name the target's classes. Add Figure A2's arrays to `scores`."""
    assert prediction.concept is not None
    embed, concept = task.problem.vocabulary.embed, prediction.concept.numpy()
    similarity = (embed(task.names) @ embed(model.concepts).T).numpy()
    scores |= {"names": np.array(task.names), "concepts": np.array(model.concepts)}
    scores |= {"similarity": similarity.astype(np.float16), "concept": concept.astype(np.int16)}
    K, true_K = len(model.info["kept"]) + len(model.info["nouns"]), len(task.target_classes)
    metric_values: dict[str, float] = {"K": K, "true_K": true_K, "K_error": abs(K - true_K)}
    metric_values["shared_kept"] = len(set(model.info["kept"]) & set(task.target_classes))
    if (private := task.truth >= len(task.problem.classes)).any():
        truth = task.truth[private]
        pairs = truth, concept[private]
        words = [set(name.lower().split()) for name in model.concepts]
        overlap = np.array(
            [[bool(concept_words & set(name.lower().split())) for concept_words in words] for name in task.names]
        )
        metric_values["name_similarity"] = metrics.compute_class_mean(similarity[pairs], truth)
        metric_values["name_overlap"] = metrics.compute_class_mean(overlap[pairs], truth)
    return metric_values


def rescore(scores: dict[str, np.ndarray], name: str, known_weight: float | None) -> dict[str, float]:
    """Recompute the metrics from a record's per-image `scores`, with the mixture fitted to the score `name`.

    `known_weight` is the weight of the mixture's known component, or None to fit it. Nothing is trained again.
    """
    values = scores["score" if name == "UniMS" else name]
    rejected = values < fit_mixture(values, known_weight).threshold
    return metrics.compute_metrics(scores["truth"], int(scores["classes"]), scores["closed"], rejected, values)


def _compute_scoring_ablations(scores: dict[str, np.ndarray]) -> dict[str, float]:
    """Compute the metrics of Tables 2-4, so that those need only the JSON records."""
    estimated = float(scores["mixture"][0])
    metric_values = {
        "score, equal weights": rescore(scores, "UniMS", 0.5)["score"],
        "score, fitted weights": rescore(scores, "UniMS", None)["score"],
    }
    for name in ("MS-t", "MS-t w/ ent", "MS-s", "MS-s w/ ent"):
        rescored = rescore(scores, name, estimated)
        metric_values |= {f"{metric}, {name}": rescored[metric] for metric in ("score", "auroc") if metric in rescored}
    return metric_values
