"""MCM, NegLabel and TANL on worked cases."""

import math

import pytest
import torch
from helpers import make_unit_vectors

from tasclib.baselines import mcm, neglabel, tanl, zero_shot_scores

AXES = torch.eye(4)
IMAGE = torch.tensor([[math.log(2), 0, math.log(3), math.log(6)]]) / 100  # exp(100 cosine) is 2, 1, 3 and 6


def test_mcm_is_the_largest_softmax_entry_at_temperature_one():
    prediction = mcm.predict({"classes": AXES[:2], "threshold": torch.tensor(0.6)}, AXES[1:3])
    assert prediction.score.tolist() == pytest.approx([math.e / (math.e + 1), 0.5])
    assert (prediction.closed[0], prediction.rejected.tolist()) == (1, [False, True])


def test_neglabel_averages_the_class_share_over_groups():
    state = {"classes": AXES[:2], "negatives": AXES[2:, None]}
    assert neglabel.compute_score(state, IMAGE).item() == pytest.approx((3 / 6 + 3 / 9) / 2)


def test_neglabel_selects_the_most_distant_words_in_equal_groups():
    bank = make_unit_vectors(1_500, 4)
    negatives = neglabel.select_negatives(AXES[:1], bank)
    assert negatives.shape == (100, 2, 4)  # 225 words, without the remainder
    assert negatives[..., 0].max() <= bank[:, 0].kthvalue(225).values


def test_tanl_averages_the_class_share_over_prefixes_of_the_ranking():
    state = {"classes": AXES[:2], "negatives": AXES[2:]}
    assert tanl.compute_score(state, IMAGE).item() == pytest.approx((3 / 6 + 3 / 12) / 2)


def test_tanl_ranks_words_by_their_activation_on_unknown_above_known_images():
    assert tanl.compute_mean_activation(IMAGE, AXES[:2], AXES[2:]).tolist() == pytest.approx([3 / 12, 6 / 12])
    assert tanl.rank_negatives(AXES[3:], IMAGE, AXES[:2], AXES[2:])["negatives"].equal(AXES[[2, 3]])
    assert tanl.rank_negatives(AXES[:1], IMAGE, AXES[:2], AXES[2:])["negatives"].equal(AXES[[3, 2]])


def test_otsu_threshold_is_the_middle_of_the_gap():
    assert tanl.find_otsu_threshold(torch.tensor([0.1, 0.205, 0.795, 0.9])) == pytest.approx(0.5)


def test_threshold_separates_two_modes_of_the_score():
    scores = torch.tensor([0.1, 0.11, 0.12, 0.8, 0.81, 0.82])
    model = zero_shot_scores.fit_threshold({}, lambda _, features: features[:, 0], scores[:, None])
    assert model.state["threshold"].item() == pytest.approx(0.46, abs=1e-3)
