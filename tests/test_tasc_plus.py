"""The stages of TASC+ on worked cases, and the whole method on sets that its weights never saw."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CLIP, make_unit_vectors
from hypothesis import given
from hypothesis import strategies as st

from tasclib import TASC, Config
from tasclib.experiments.evaluation import evaluate_model
from tasclib.experiments.image_sets import load_image_set
from tasclib.experiments.studies.shapes import SHAPES
from tasclib.experiments.task import load_task
from tasclib.methods import tasc_plus
from tasclib.methods.model import predict
from tasclib.methods.tasc_plus import anchors, constants, decision, graph, kernel, naming, reliability, weights, words
from tasclib.methods.tasc_plus.training import refit
from tasclib.methods.tasc_plus.training.episodes import make_episode
from tasclib.methods.tasc_plus.training.measuring import measure_episode
from tasclib.scores.metrics import compute_blind_score, compute_calibration_gaps
from tasclib.settings.plus import MIN_RELIABILITY, PLUS_PARTS, PLUS_TRAINING_SETS

AXES = torch.eye(4)


def test_a_hyponym_counts_as_the_class():
    state = {"names": AXES[:2], "nouns": AXES[2:], "kinds": torch.tensor([[0, 0]])}
    images = torch.tensor([[0.2, 0.1, 0.3, 0.0], [0.2, 0.1, 0.0, 0.5]])
    torch.testing.assert_close(words.compute_text_margins(state, images), torch.tensor([[0, -0.2], [-0.3, -0.4]]))


def test_the_threshold_the_expected_score_and_the_calibration_error():
    actual = decision.compute_threshold(torch.tensor([0.0, 0.2, 0.9]), torch.tensor([0.3, 0.6, 0.25]))
    assert actual.tolist() == pytest.approx([0.3, 0.48, 0.6])
    known, confidence = torch.tensor([1.0, 1, 0, 0]), torch.tensor([1.0, 0.5, 1, 1])
    assert reliability.compute_expected_score(known, confidence, known == 0) == pytest.approx(2 * 0.75 / 1.75)
    gaps = compute_calibration_gaps(np.array([0.05, 0.05, 0.9, 1.0]), np.array([False, True, True, True]))
    assert gaps.tolist() == pytest.approx([-22.5, *[0] * 8, -2.5])


@given(st.integers(0, 99), st.integers(2, 12))
def test_leave_one_out_equals_fitting_without_the_row(seed, count):
    points, values = make_unit_vectors(count, 5, seed=seed), make_unit_vectors(count, 2, seed=seed + 1)
    gram = kernel.compute_gaussian_kernel(points @ points.T)
    dual, _ = kernel.fit_ridge_regression(points[1:], values[1:], 0.3)
    torch.testing.assert_close(
        kernel.fit_ridge_regression(points, values, 0.3)[1][0], gram[0, 1:] @ dual, atol=1e-4, rtol=0
    )


@given(st.integers(0, 99), st.integers(2, 30))
def test_smoothing_only_ever_averages(seed, count):
    images, values = make_unit_vectors(count, 6, seed=seed), make_unit_vectors(count, 2, seed=seed + 1)
    state = constants.get_initial_state() | graph.fit_graph(images, torch.eye(6))
    smoothed = graph.smooth_values(values, graph.find_neighbours(state, images))
    assert (smoothed >= values.amin(0) - 1e-5).all() and (smoothed <= values.amax(0) + 1e-5).all()


def test_neighbours_pool_their_evidence_and_an_outlier_keeps_its_own():
    images = F.normalize(AXES[torch.arange(40) % 2] + 0.1 * make_unit_vectors(40, 4))
    links = graph.find_neighbours(constants.get_initial_state() | graph.fit_graph(images, AXES), AXES[[0, 3]])
    near, outlier = graph.blend_with_neighbours(torch.full((2, 1), 9.0), links, (torch.arange(40.0) % 2)[:, None])[:, 0]
    assert near < 1.5 and outlier > 8.9


def test_consensus_noun_is_selected_and_source_names_are_excluded():
    bank = F.normalize(torch.tensor([[1, 0.5, 0], [1, -0.5, 0], [1, 0, 0.01], [0, 0, 1]]))
    image = torch.tensor([[0.02, 0.0051, -1]])
    assert naming.select_nouns(image, bank, [], consensus=False).tolist() == [0]
    assert naming.select_nouns(image, bank, []).tolist() == [2]
    assert naming.select_nouns(image, bank, [2]).tolist() == [0]


def fit_and_evaluate(**settings):
    config = Config(method="tasc_plus", **settings)
    task = load_task(config)
    model = tasc_plus.fit(task.problem, config)
    return model, *evaluate_model(task, model, config)


def test_it_rejects_only_where_something_is_unknown():
    (closed, without_unknowns, _), (open_, with_unknowns, _) = (
        fit_and_evaluate(source="dslr", scenario=s) for s in ("PDA", "OPDA")
    )
    assert without_unknowns["rejected"] < 2 and with_unknowns["score"] > 92
    assert not closed.info["warnings"] and not open_.info["warnings"]


@pytest.mark.slow
@pytest.mark.parametrize(("dataset", "min_score"), [("neu_defects", 90), ("gtsrb", 70), ("mnist", 85)])
def test_specialist_images_are_rejected_and_classified(dataset, min_score):
    assert fit_and_evaluate(dataset=dataset, class_order=1)[1]["blind_score"] > min_score


def test_it_flags_blood_cells():
    model, metrics, _ = fit_and_evaluate(dataset="blood_cells", class_order=1)
    assert metrics["blind_score"] < 60 and model.info["reliability"] < MIN_RELIABILITY
    assert "Do not trust" in model.info["warnings"][0]


def test_numbers_serve_as_names_and_a_concept_that_no_noun_fits_is_numbered():
    task = load_task(Config(dataset="neu_defects", scenario="ODA", class_order=1))
    model = TASC(model=CLIP).fit(task.problem.source, task.problem.target, task.problem.labels.tolist())
    assert model.score(task.problem.target, task.truth.tolist()) > 0.9
    assert "new 1" in set(model.summary_.name[model.summary_.status == "new"])


def test_without_a_text_encoder_names_are_off_and_concepts_are_numbered(balanced_episode):
    problem = replace(balanced_episode.problem, encoders=balanced_episode.problem.image_encoder)
    model, actual, score = fit_episode(replace(balanced_episode, problem=problem))
    torch.testing.assert_close(actual.score, fit_episode(balanced_episode, without="names")[1].score)
    assert score > 85 and model.info["nouns"][:2] == ["new 1", "new 2"]


def test_images_beyond_the_anchors_are_predicted_well(monkeypatch):
    monkeypatch.setattr(anchors, "MAX_ANCHORS", 250)
    model, metrics, _ = fit_and_evaluate(source="dslr")
    assert len(model.state["images"]) <= 250 and metrics["score"] > 90


def test_prediction_reads_no_module_constant(task, monkeypatch):
    state = tasc_plus.fit(task.problem, Config(method="tasc_plus")).state
    before = predict("tasc_plus", state, task.problem.target).score
    modules = [module for name, module in sys.modules.items() if name.startswith(tasc_plus.__name__)]
    numbers = [
        (module, name)
        for module in modules
        for name, value in vars(module).items()
        if name.isupper() and not name.startswith("_") and isinstance(value, int | float)
    ]
    assert len(numbers) > 30
    for module, name in numbers:
        monkeypatch.setattr(module, name, None)
    for name in constants.CONSTANTS:
        monkeypatch.setitem(constants.CONSTANTS, name, None)
    assert predict("tasc_plus", state, task.problem.target).score.equal(before)


@pytest.fixture(scope="module")
def balanced_episode(isolated_environment):
    images = load_image_set("office31", CLIP)
    return make_episode(images, ("dslr", "webcam"), images.benchmark.get_split("OPDA", 1))


def fit_episode(episode, **settings):
    model = tasc_plus.fit(episode.problem, Config(method="tasc_plus", **settings))
    actual = predict("tasc_plus", model.state, episode.problem.target)
    classes = len(episode.problem.classes)
    return (
        model,
        actual,
        compute_blind_score(episode.truth.numpy(), classes, actual.closed.numpy(), actual.rejected.numpy()),
    )


@pytest.mark.parametrize(
    ("shape", "min_score", "expected_notice"),
    [
        ("Balanced", 96, None),
        ("Long-tailed classes", 86, "far fewer images"),
        ("1% unknown", 63, "Rare unknown images"),
        ("90% unknown", 92, "so few known images"),
        ("A single class", 97, "few distinct images"),
        ("20 images", 58, "few distinct images"),
        ("Near-duplicates", 94, None),
        ("Two source classes", 96, None),
        ("Three source images a class", 96, "source classes have fewer"),
    ],
)
def test_each_shape_of_target_reaches_its_score_with_its_notice(balanced_episode, shape, min_score, expected_notice):
    episode = SHAPES[shape](balanced_episode, np.random.default_rng(0))
    model, _, score = fit_episode(episode)
    assert score > min_score
    assert expected_notice in " ".join(model.info["notices"]) if expected_notice else not model.info["notices"]
    if shape == "Long-tailed classes":
        present = {episode.problem.classes[label] for label in episode.truth[episode.truth < 20]}
        assert len(present - set(model.info["kept"])) <= 1


@pytest.mark.parametrize("part", PLUS_PARTS)
def test_each_ablation_changes_the_outcome(balanced_episode, part):
    episode = SHAPES["1% unknown"](balanced_episode, np.random.default_rng(0)) if part == "share" else balanced_episode
    (full_model, actual, _), (other, without, _) = fit_episode(episode), fit_episode(episode, without=part)
    same_threshold = full_model.state["threshold"] == other.state["threshold"]
    assert not (actual.score.equal(without.score) and same_threshold and full_model.concepts == other.concepts)


def test_without_kernel_no_stage_reads_the_regressions(balanced_episode, monkeypatch):
    model, expected, _ = fit_episode(balanced_episode, without="kernel")
    monkeypatch.setattr(kernel, "SOURCE_RIDGE", 5.0)
    monkeypatch.setattr(kernel, "JOINT_RIDGE", 5.0)
    other_model, actual, _ = fit_episode(balanced_episode, without="kernel")
    assert actual.score.equal(expected.score) and other_model.info == model.info


def test_source_sample_is_bounded_however_many_classes_there_are(task):
    class_count = 2_000
    labels = torch.arange(class_count).repeat(10)
    source = make_unit_vectors(len(labels), 512)
    problem = replace(task.problem, classes=[*map(str, range(class_count))], source=source, labels=labels)
    _, sample, sample_labels = anchors.fit_anchors(problem)
    assert len(sample) == 10_000 and sample_labels.bincount().tolist() == [5] * class_count


def test_the_refit_scores_a_task_as_the_method_does(balanced_episode):
    measured, state = measure_episode(balanced_episode), fit_episode(balanced_episode)[0].state
    actual = predict("tasc_plus", state, state["images"])
    expected = compute_blind_score(measured.truth.numpy(), 20, actual.closed.numpy(), actual.rejected.numpy())
    assert refit.score_episode(measured, weights.load_weights("office31")) == pytest.approx(expected, abs=0.01)


def test_each_training_set_has_weights_of_its_own_and_uses_them():
    assert len({float(weights.load_weights(name)["class_weights"][0]) for name in ("", *PLUS_TRAINING_SETS)}) == 11
    assert all(Config(method="tasc_plus", dataset=name).left_out == name for name in PLUS_TRAINING_SETS)
