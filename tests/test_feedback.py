"""Scoring, calibrating and correcting a model that was fitted on embeddings."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CLIP, make_unit_vectors
from hypothesis import given
from hypothesis import strategies as st

from tasclib import TASC, Config, InputError
from tasclib.app.feedback.update import compute_posterior_mode
from tasclib.app.review_study import Simulation
from tasclib.experiments.task import load_task
from tasclib.scores import thresholds

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def labels(task):
    return np.array(task.names)[task.truth]


@pytest.fixture(scope="module")
def model_directory(task, tmp_path_factory):
    problem, directory = task.problem, tmp_path_factory.mktemp("model")
    source_labels = [problem.classes[label] for label in problem.labels]
    TASC(model=CLIP).fit(problem.source, problem.target, source_labels).save(directory)
    return directory


@pytest.fixture
def model(model_directory):
    return TASC.load(model_directory)


@given(st.integers(0, 99), st.integers(1, 12))
def test_posterior_mode_satisfies_its_equation(seed, count):
    points, prior = (
        make_unit_vectors(count, 4, seed=seed).double(),
        make_unit_vectors(count, 3, seed=seed + 1).double().log_softmax(1),
    )
    covariance, labels = 30 * (points @ points.T - 1).exp(), torch.arange(count) % 3
    coefficients = compute_posterior_mode(covariance, prior, torch.eye(3)[labels].double())
    expected = torch.eye(3)[labels] - (prior + covariance @ coefficients).softmax(1)
    torch.testing.assert_close(coefficients, expected, atol=5e-3, rtol=0)


def test_thresholds_on_worked_cases():
    score, truth, closed = np.array([0.1, 0.3, 0.5, 0.9]), np.array([2, 2, 0, 1]), np.array([0, 0, 0, 1])
    assert thresholds.find_best_threshold(truth, 2, closed, score) == (0.4, 100)
    assert thresholds.find_best_threshold(truth, 2, closed, score, current=0.45) == (0.45, 100)
    assert [thresholds.find_precision_threshold(score, closed == truth, precision) for precision in (0.5, 0.6, 1)] == [
        0.1,
        0.2,
        0.4,
    ]
    assert thresholds.find_precision_threshold(score, np.zeros(4), 0.5) is None


def test_score_is_the_blind_score(model, task, labels):
    table, known = model.predict(task.problem.target), task.truth < 20
    by_class = (table.label == labels)[known].groupby(labels[known]).mean().mean()
    rejected = table.rejected[~known].mean()
    assert model.score(task.problem.target, labels) == pytest.approx(2 / (1 / by_class + 1 / rejected))
    assert model.score(task.problem.target[known], labels[known]) == pytest.approx(
        (table.label == labels)[known].mean()
    )
    assert model.score(task.problem.target[~known], ["unknown"] * (~known).sum()) == pytest.approx(rejected)
    evaluation = model.evaluate(task.problem.target, labels)
    assert (
        evaluation.metrics["auroc"] > 90
        and set(evaluation.by_class().truth) == set(labels)
        and "h_score" in repr(evaluation)
    )
    assert (table.likeliest == table.label)[~table.rejected].all() and (table.likeliest != table.runner_up).all()
    assert set(table.likeliest) | set(table.runner_up) <= set(model.classes_)


@pytest.mark.parametrize("method", ["tasc_plus", "zero_shot"])
def test_threshold_is_set_calibrated_and_saved(model, task, labels, tmp_path, method):
    target = task.problem.target
    if method == "zero_shot":
        model = TASC(method).fit(classes=task.problem.classes, target=target)
    model.threshold_ = threshold = float(model.predict(target).score.quantile(0.9))
    model.save(tmp_path)
    model = TASC.load(tmp_path)
    table = model.predict(target)
    assert model.threshold_ == threshold and table.rejected.equals(table.score < threshold)
    assert model.summary_.images[model.summary_.status == "new"].sum() == table.rejected.sum()
    assert model.score(target, labels) < 0.5
    best = model.calibrate(target, labels).score(target, labels)
    assert model.calibrate(target[::12], labels[::12]).score(target, labels) > best - 0.08 > 0.6
    table = model.calibrate(target, labels, precision=0.97).predict(target)
    assert (table.label == labels)[~table.rejected].mean() >= 0.97


def test_calibration_to_a_precision_needs_no_labels(model, task, labels):
    loose, strict = (model.calibrate(precision=precision).predict(task.problem.target) for precision in (0.6, 0.9))
    assert strict.rejected.sum() > loose.rejected.sum() and (strict.label == labels)[~strict.rejected].mean() > 0.85


def test_new_class_is_learnt_saved_and_undone(model, task, labels, tmp_path):
    target, rows = task.problem.target, np.flatnonzero(labels == "stapler")
    before = model.predict(target)
    table = model.correct(dict.fromkeys(rows[:3], "my stapler")).predict(target)
    assert (table.label[rows[3:]] == "my stapler").mean() > 0.6 and model.classes_[-1] == "my stapler"
    assert (table.label != before.label)[labels != "stapler"].mean() < 0.08
    assert dict(zip(model.summary_.name, model.summary_.images))["my stapler"] == (table.label == "my stapler").sum()
    assert model.predict(target[rows[5]]).score[0] == table.score[rows[5]]

    model.save(tmp_path)
    loaded = TASC.load(tmp_path)
    assert loaded.predict(target).equals(table) and loaded.corrections_.path.tolist() == rows[:3].tolist()
    assert loaded.undo().predict(target).equals(before) and "my stapler" not in loaded.classes_


def test_corrected_image_keeps_its_latest_label_under_any_threshold(model, task, labels):
    mug, scissors = (int(np.flatnonzero(labels == name)[0]) for name in ("mug", "scissors"))
    model.correct({mug: "bike", scissors: "Back_Pack"}).correct({mug: "Unknown"})
    for threshold in (0, 1):
        model.threshold_ = threshold
        assert model.predict(task.problem.target[[mug, scissors]]).label.tolist() == ["unknown", "back pack"]
    assert len(model.classes_) == 20 and not {mug, scissors} & set(model.to_review(600).path)


def test_accepted_concept_becomes_a_class(model, task):
    before = model.predict(task.problem.target)
    concept = model.summary_.name[model.summary_.status == "new"].iloc[0]
    members = before.rejected & (before.concept == concept)
    table = model.accept(concept, "thing").predict(task.problem.target)
    assert (table.label[members] == "thing").all() and (table.label[~members] == "thing").mean() < 0.02
    assert model.summary_.set_index("name").status["thing"] == "shared"
    assert model.undo().predict(task.problem.target).equals(before)


def test_selected_images_improve_the_score_more_than_random_ones(isolated_environment):
    simulation = Simulation.from_config(Config(dataset="gtsrb", method="tasc_plus", class_order=1))
    selected, random = (
        [dict(simulation.simulate_review(name, seed)) for seed in range(3)] for name in ("chosen", "random")
    )
    assert sum(curve[50] for curve in selected) > sum(curve[50] for curve in random) > sum(curve[0] for curve in random)


@pytest.mark.parametrize(
    ("operation", "expected_message"),
    [
        (lambda model: model.correct({0: "mug", 9_999: "mug"}), "9999"),
        (lambda model: model.correct({0: "mug", 1: None}), "None"),
        (lambda model: model.correct({0: "mug", "0": "bike"}), "two labels"),
        (lambda model: model.correct(["mug"]), "path: label"),
        (lambda model: model.accept("no such thing", "x"), "Unknown concept"),
        (lambda model: model.undo(), "no correction"),
        (lambda model: model.calibrate(precision=95), "from 0 to 1"),
        (lambda model: setattr(model, "threshold_", 50), "probability"),
    ],
)
def test_invalid_operation_is_refused_and_changes_nothing(model, operation, expected_message):
    before = model.target_predictions()
    with pytest.raises(InputError, match=expected_message):
        operation(model)
    assert model.target_predictions().equals(before)


def test_models_without_feedback_support_refuse_corrections(task):
    format_1_model = TASC.load(Path(__file__).parent / "data" / "format_1" / "tasc_plus")
    for model in (format_1_model, TASC("zero_shot").fit(classes=["mug", "bike"], target=task.problem.target)):
        for operation in (model.to_review, lambda model=model: model.correct({0: "mug"})):
            with pytest.raises(InputError, match="Fit again"):
                operation()


def test_names_only_classifies_common_objects_and_warns_on_specialised_images():
    task = load_task(Config(dataset="photoart50", source="art", class_order=1))
    model = TASC(model=CLIP).fit(classes=task.problem.classes, target=task.problem.target)
    assert model.score(task.problem.target, np.array(task.names)[task.truth]) > 0.88 and not model.notices_
    problem = load_task(Config(dataset="neu_defects", scenario="CDA")).problem
    model = TASC(model=CLIP).fit(classes=problem.classes, target=problem.target)
    assert "labelled images" in model.notices_[0]
    with pytest.raises(InputError, match="needs source images"):
        TASC("dance").fit(classes=problem.classes, target=problem.target)
