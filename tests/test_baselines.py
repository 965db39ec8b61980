import math

import numpy as np
import pytest
import torch
from helpers import make_unit_vectors

from tasclib import Config, InputError
from tasclib.baselines import clip_distillation, dance, dcc, glc, layers, ovanet, probe, source_only, uniot, zero_shot
from tasclib.config import method_accepts_parameter
from tasclib.experiments.evaluation import evaluate_model
from tasclib.methods.model import fit, predict
from tasclib.problem import Problem
from tasclib.refinement.objective import Batch
from tasclib.settings.methods import METHODS

LN2, LN3, AXES = math.log(2), math.log(3), torch.eye(3)
IDENTITY_STATE = {"neck.weight": AXES, "neck.bias": torch.zeros(3), "classifier.bias": torch.zeros(2)}


def test_source_only_loss_and_entropy_rule():
    objective = source_only.SourceOnly(2, 3)
    objective.head.weight.data = AXES[:2].clone()
    images = torch.tensor([[0.05 * LN3, 0, 0], [0, 1.0, 0]])
    loss = objective(Batch(0, images[:1], torch.tensor([0]), None, None, None))["source"]
    assert loss.item() == pytest.approx(-math.log(0.75))
    actual = layers.predict_by_entropy(objective.get_state(), images)  # H(3/4, 1/4) = 0.56 > ln(2) / 2
    assert (actual.closed.tolist(), actual.rejected.tolist()) == ([0, 1], [True, False])


def test_dance_losses():
    # Each image sees one class, one remembered image and the other image as equals; the rest is masked.
    memory = torch.stack([AXES[0], AXES[1], AXES[2]])
    assert dance.compute_neighbourhood_loss(
        torch.zeros(2, 1), AXES[:2], torch.arange(2), memory
    ).item() == pytest.approx(LN3)
    assert dance.compute_separation_loss(torch.zeros(1, 2)).item() == -0.5
    assert dance.compute_separation_loss(torch.zeros(1, 9)).item() == pytest.approx(-LN3)


def test_ovanet_losses_and_rule():
    inlier = ovanet.compute_inlier_logits(torch.tensor([[LN3, 0, 0, 0, 0, 5]]))  # o = 3/4, 1/2, ~0
    assert ovanet.compute_one_vs_all_loss(inlier, torch.tensor([0])).item() == pytest.approx(
        (-math.log(0.75) + LN2) / 2
    )
    assert ovanet.compute_open_entropy(torch.zeros(2, 2)).item() == pytest.approx(LN2)
    state = {"closed.weight": AXES[:2], "open.weight": torch.stack([AXES[0], AXES[2], AXES[2], AXES[1]])}
    assert ovanet.predict(state, AXES[:2]).rejected.tolist() == [False, True]


def test_uniot_transport_is_the_textbook_iteration():
    cosines, marginal = (
        make_unit_vectors(40, 8) @ make_unit_vectors(3, 8, seed=1).T,
        torch.tensor([0.5, 0.3, 0.2]).double(),
    )
    kernel, v = (cosines.double() / 0.01).exp(), torch.ones(3).double()
    actual = uniot.solve_transport(cosines, marginal, v, 1e-9)
    for _ in range(2000):
        u = (1 / 40 / (kernel @ v)) ** (0.5 / 0.51)
        v = (marginal / (kernel.T @ u)) ** (0.5 / 0.51)
    plan = u[:, None] * kernel * v
    torch.testing.assert_close(actual.plan, plan / plan.sum(), atol=1e-6, rtol=0)


def test_uniot_rule_for_one_image_equals_the_rule_on_the_whole_plan():
    torch.manual_seed(0)
    features = make_unit_vectors(60, 8)
    state = uniot.UniOT(3, features, Config(method="uniot")).get_state()
    full_solution = uniot.solve_transport(
        uniot.project_features(state, features) @ state["head.weight"].T, *torch.ones(2, 3).double() / 3, 1e-9
    )
    state = {name: value.double() for name, value in state.items()}
    actual = uniot.predict(
        state | {"columns": full_solution.columns, "size": torch.tensor([60, full_solution.total])}, features.double()
    )
    torch.testing.assert_close(actual.score, 60 * full_solution.plan.amax(1), atol=1e-3, rtol=0)
    assert torch.equal(actual.rejected, full_solution.plan.amax(1) <= 1 / 60) and 0 < actual.rejected.sum() < 60


def test_uniot_filling_confidence_and_discovery():
    half = torch.full((2,), 0.5).double()
    filled = uniot.append_filler_rows(AXES[[0, 0]], AXES[:2], half, half)
    torch.testing.assert_close(filled[2:], torch.full((2, 2), 0.5**0.5))
    assert uniot.append_filler_rows(AXES[[0, 2, 2]], AXES[:2], half, half)[3:].tolist() == [[1, 0]]
    assert uniot.Transport(torch.tensor([[0.55, 0], [0.05, 0], [0, 0.4]]), half, 1).get_confident_mask().tolist() == [
        1,
        0,
        0,
    ]
    torch.testing.assert_close(
        uniot.compute_balanced_assignment(torch.tensor([[0.9, 0.1]] * 2)), torch.full((2, 2), 0.5)
    )
    loss = uniot.compute_discovery_loss(torch.tensor([[LN3, 0], [0, 0]]), torch.eye(2))
    assert loss.item() == pytest.approx((-math.log(0.75) + (math.log(4) + LN2) / 2) / 2)


def test_dcc_consensus_and_rule():
    centres = torch.nn.functional.normalize(torch.tensor([[1, 0, 0], [0.1, 0, 1], [0, 1, 0]]))
    matches, score = dcc.match_clusters(AXES[[0, 2, 1]], torch.tensor([0, 0, 1]), AXES[:2], centres, centres)
    assert (matches.tolist(), score) == ([0, -1, 1], pytest.approx((0.75 + 1) / 2))
    state = IDENTITY_STATE | {"classifier.weight": AXES[:2], "prototypes": centres, "matched": matches >= 0}
    assert dcc.predict(state, AXES).rejected.tolist() == [False, False, True]


def test_dcc_discrepancy_equals_its_definition():
    source, target = make_unit_vectors(3, 2, 4), make_unit_vectors(3, 2, 4, seed=1)

    def compute_gap(a, b):
        width = torch.pdist(torch.cat([a, b])).square().mean()

        def kernel(x, y):
            return sum((-torch.cdist(x, y).square() / (2.0**r * width)).exp() for r in range(-2, 3)).mean()

        return kernel(a, a) + kernel(b, b) - 2 * kernel(a, b)

    gaps = torch.tensor([[compute_gap(a, b) for b in target] for a in source])
    torch.testing.assert_close(
        dcc.compute_discrepancy(source, target, 5), gaps.trace() / 5 - (gaps.sum() - gaps.trace()) / 20
    )


def test_glc_targets_and_rule():
    z = AXES[[0, 0, 1, 1, 2, 2]]
    p = torch.tensor([[0.9, 0.1]] * 2 + [[0.1, 0.9]] * 2 + [[0.5, 0.5]] * 2)
    assert glc.compute_global_targets(z, p, 2, 2)[::2].tolist() == [[1, 0], [0, 1], [0.5, 0.5]]
    line = torch.arange(6.0)[:, None]
    assert glc.compute_local_targets(torch.ones(1, 1), line, line).item() == 2.5
    assert glc.predict(IDENTITY_STATE | {"classifier.weight": 5 * AXES[:2]}, AXES).rejected.tolist() == [
        False,
        False,
        True,
    ]


def test_the_probes_threshold_comes_from_the_source_and_ignores_copies():
    angles = torch.tensor([0.0, 0.0, 0.1, 0.3, 1.5, 1.9])  # the nearest other is 0.1, 0.1, 0.1, 0.2, 0.4, 0.4 away
    source = torch.stack([angles.cos(), angles.sin()], 1)
    assert probe.compute_nearest_cosines(source, torch.arange(6)).acos().tolist() == pytest.approx(
        [0.1, 0.1, 0.1, 0.2, 0.4, 0.4], abs=1e-4
    )
    problem = Problem(["a", "b"], source, torch.tensor([0, 0, 0, 0, 1, 1]), None, None)
    state = fit(problem, Config(method="probe", source_recall=1)).state
    new_angles = torch.tensor([-0.35, 2.25, 2.35])
    actual = predict("probe", state, torch.stack([new_angles.cos(), new_angles.sin()], 1))
    assert (actual.closed.tolist(), actual.rejected.tolist()) == ([0, 1, 1], [False, False, True])


def test_bottleneck_folds_into_one_map():
    neck, features = layers.Bottleneck(8, 4), make_unit_vectors(20, 8)
    neck(features)
    torch.testing.assert_close(layers.apply_linear_layer(neck.get_state(), "neck", features), neck.eval()(features))


def test_zero_shot_rule_and_calibration():
    assert zero_shot.predict({"classes": AXES[:2]}, AXES).rejected.tolist() == [False, False, True]
    loss = clip_distillation.compute_calibration_loss(torch.tensor([[LN3, 0]] * 2), torch.tensor([0, 4]))
    assert loss.item() == pytest.approx(-math.log(0.75) + 0.25 + 0.25)
    with pytest.raises(InputError, match="3 source classes"):
        clip_distillation.fit_temperature(torch.zeros(2, 2), torch.arange(2))
    assert clip_distillation.fit_temperature(5 * AXES, torch.arange(3)) > 0


@pytest.mark.slow
@pytest.mark.parametrize("method", [name for name in METHODS if not name.startswith("tasc")])
def test_each_baseline_learns_a_real_task(task, method):
    config = Config(method=method, source="dslr", steps=150 if method_accepts_parameter(method, "steps") else None)
    actual, scores = evaluate_model(task, fit(task.problem, config), config)
    assert actual["known_accuracy_closed"] > 80 and actual["auroc"] > 65 and np.isfinite(scores["score"]).all()
