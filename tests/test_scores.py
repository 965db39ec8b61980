import math

import numpy as np
import pytest
import torch
from helpers import make_unit_vectors
from hypothesis import given
from hypothesis import strategies as st

from tasclib.methods.tasc import unims
from tasclib.scores import metrics
from tasclib.scores.mixture import find_crossing, fit_mixture


def test_unims_worked_case():
    axes = torch.eye(3)
    ent_s, ent_t = unims.compute_entropy_vectors(axes[[0, 1]], axes[[0, 2]], 0.02)
    assert ent_s.tolist() == ent_t.tolist() == pytest.approx([0, 1], abs=1e-6)
    components = unims.compute_components(torch.tensor([[0.3, 0.5]]), torch.tensor([[0.3, 0.2]]), ent_s, ent_t)
    expected = {"MS-t": -0.3, "MS-t w/ ent": -0.2, "MS-s": 0.5, "MS-s w/ ent": 0.3, "UniMS": 0.1}
    assert {name: part.item() for name, part in components.items()} == pytest.approx(expected, abs=1e-6)


def test_entropy_with_a_single_class_is_zero_only_for_its_own_centre():
    ent_s, ent_t = unims.compute_entropy_vectors(torch.eye(3)[:1], torch.eye(3), 0.02)
    assert (ent_s.tolist(), ent_t.tolist()) == (pytest.approx([0], abs=1e-6), [0, 1, 1])


@given(st.integers(1, 5), st.integers(1, 5), st.integers(0, 99))
def test_entropies_lie_between_0_and_1(classes, centres, seed):
    entropies = torch.cat(
        unims.compute_entropy_vectors(
            make_unit_vectors(classes, 4, seed=seed), make_unit_vectors(centres, 4, seed=seed + 1), 0.02
        )
    )
    assert ((entropies >= 0) & (entropies <= 1)).all()


def test_mixture_recovers_components_and_crosses_at_equal_weights():
    rng = np.random.default_rng(0)
    scores = np.r_[rng.normal(5, 1, 2000), rng.normal(-1, 1, 8000)]
    assert fit_mixture(scores, 0.2) == pytest.approx((0.2, 5, 1, -1, 1, 2), abs=0.08)
    assert fit_mixture(scores, 0.7).known_weight == 0.7
    assert fit_mixture(scores, None).known_weight == pytest.approx(0.2, abs=0.01)


def test_crossing_worked_case():
    # x^2 / 2 = (x - 3)^2 / 8 + ln 2
    assert find_crossing((0, 1), (3, 2)) == pytest.approx(-1 + math.sqrt(4 + 8 * math.log(2) / 3))


@pytest.mark.parametrize(
    ("scores", "weight", "threshold"),
    [([0, 1, 2], 1, -math.inf), ([0, 1, 2], 0, math.inf), ([3, 3, 3], 0.5, -math.inf), ([3], 0.5, -math.inf)],
    ids=["no noun found", "no class kept", "constant scores", "one image"],
)
def test_degenerate_mixtures_are_defined(scores, weight, threshold):
    assert fit_mixture(np.array(scores), weight).threshold == threshold


@given(st.lists(st.floats(-2, 2), min_size=1, max_size=30), st.one_of(st.none(), st.floats(0, 1)))
def test_mixture_is_never_nan(scores, weight):
    assert not np.isnan(fit_mixture(np.array(scores), weight)).any()


def test_metrics_worked_case():
    truth, closed = np.array([0, 0, 0, 0, 1, 2, 3]), np.array([0, 0, 0, 1, 1, 0, 1])
    rejected, score = np.array([0, 0, 1, 0, 0, 1, 0], bool), np.array([9, 8, 2, 7, 6, 1, 5])
    actual = metrics.compute_metrics(truth, 2, closed, rejected, score)
    names = ("known_accuracy_closed", "known_accuracy", "unknown_accuracy", "score", "blind_score", "auroc")
    assert [actual[name] for name in names] == pytest.approx([87.5, 75, 50, 60, 60, 90])
    actual = metrics.compute_metrics(truth[:5], 2, closed[:5], rejected[:5], score[:5])
    assert (actual["score"], actual["blind_score"]) == pytest.approx((80, 60))
    assert (metrics.compute_harmonic_mean(30, 60, 60), metrics.compute_harmonic_mean(0, 60)) == pytest.approx((45, 0))


def test_oscr_worked_case():
    # The correct known images outscore 2, 1.5 (one tie) and 0 of the 2 unknown ones; the misclassified one counts 0.
    known_scores, is_correct = np.array([9, 5, 0, 8]), np.array([True, True, True, False])
    assert metrics.compute_oscr(known_scores, is_correct, np.array([5, 1])) == pytest.approx(100 * 3.5 / 8)


@given(st.lists(st.integers(0, 5), min_size=4, max_size=20))
def test_oscr_equals_auroc_where_every_class_is_correct(scores):
    truth, closed = np.arange(len(scores)) % 2, np.zeros(len(scores), int)
    actual = metrics.compute_metrics(truth, 1, closed, closed.astype(bool), np.array(scores))
    assert actual["oscr"] == pytest.approx(actual["auroc"])


def test_nmi_of_separate_clusters():
    truth = np.arange(30) % 3
    features = np.eye(3, dtype=np.float32)[truth]
    assert metrics.compute_clustering_nmi(features, truth + 7, 0) == pytest.approx(100)
    assert metrics.compute_clustering_nmi(features, np.arange(30) // 10, 0) < 5
