"""The loss, the schedule and the training loop."""

import math

import pytest
import torch
from helpers import write_source_and_target
from refinement_helpers import LORA_METHODS, intercept_step, make_problem, make_short_estimator

from tasclib import Config, InputError
from tasclib.baselines.source_only import SourceOnly
from tasclib.methods.model import fit
from tasclib.methods.tasc.loss import TascLoss
from tasclib.refinement import loop
from tasclib.refinement.backbone import Adapters
from tasclib.refinement.objective import Batch, Objective
from tasclib.settings.groups import Training
from tasclib.utils import runtime
from tasclib.utils.stopwatch import Stopwatch


def test_eq_11_worked_case():
    # With tau = 1 / ln 3, an image on a name's axis predicts (3/4, 1/4).
    config, axes = Config(tau=1 / math.log(3), label_smoothing=0.2), torch.eye(3)
    terms = TascLoss(2, [0, 2], config)(Batch(0, axes[:1], torch.tensor([0]), axes[[0, 2]], None, axes))
    expected = {
        "source": -0.9 * math.log(0.75) - 0.1 * math.log(0.25),
        "entropy": -0.75 * math.log(0.75) - 0.25 * math.log(0.25),
        "diversity": -0.6 * math.log(2),
    }
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected)


def test_paper_schedule_and_batches():
    training = Config(preset="paper").select(Training)
    assert [loop.compute_lr_factor(step, training) for step in (0, 5000)] == pytest.approx([1 / 50, 6**-0.75])
    labels = torch.tensor([0] * 95 + [1] * 5)
    source, target = loop.draw_batches(labels, 32, training, seed=0)
    assert labels[source].float().mean() == pytest.approx(0.5, abs=0.01)
    assert target[:2].flatten().sort().values.tolist() == list(range(32))


def test_fast_refinement_learns_and_repeats_on_any_thread_count(task):
    thread_count, config = torch.get_num_threads(), Config(steps=100)
    first = fit(task.problem, config)
    torch.set_num_threads(1 if thread_count > 1 else 2)
    second = fit(task.problem, config)
    torch.set_num_threads(thread_count)
    assert torch.equal(first.refined.target, second.refined.target)
    assert not torch.equal(first.refined.target, fit(task.problem, config.replace(seed=1)).refined.target)
    assert sum(first.refined.history["entropy"][-20:]) < sum(first.refined.history["entropy"][:20])


@pytest.mark.parametrize("method", LORA_METHODS)
def test_resumed_run_equals_uninterrupted_run(tiny, tmp_path, monkeypatch, capsys, method):
    directories = write_source_and_target(tmp_path)
    expected = make_short_estimator(tiny, method).fit(*directories).fitted_
    assert "6 steps at" in capsys.readouterr().out
    monkeypatch.setenv("TASC_CACHE", str(tmp_path / "second"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        intercept_step(patch, 3, lambda: 1 / 0)
        make_short_estimator(tiny, method).fit(*directories)
    intercept_step(monkeypatch, 2, lambda: pytest.fail("training restarted"))
    resumed = make_short_estimator(tiny, method).fit(*directories).fitted_
    torch.testing.assert_close((resumed.adapter, resumed.state), (expected.adapter, expected.state), atol=0, rtol=0)
    assert all(weight.any() for name, weight in resumed.adapter.items() if ".image." in name)


def test_non_finite_loss_retains_the_last_finite_checkpoint(tiny, tmp_path, monkeypatch):
    intercept_step(monkeypatch, 3, lambda: math.inf)
    with pytest.raises(FloatingPointError, match="step 4.*checkpoint of step 3"):
        make_short_estimator(tiny).fit(*write_source_and_target(tmp_path))
    checkpoint = torch.load(next((tmp_path / "cache" / "checkpoints").glob("*.pt")), weights_only=True)
    assert checkpoint["step"] == 3 and all(weight.isfinite().all() for weight in checkpoint["weights"].values())


def test_restored_checkpoint_reports_its_training_time(tiny, tmp_path):
    problem, config = make_problem(tiny, tmp_path), Config(**tiny, preset="short", steps=2, batch_size=2)
    loop.refine(problem, config, SourceOnly(2, 32))
    path = next((tmp_path / "cache" / "checkpoints").glob("*.pt"))
    checkpoint = torch.load(path, weights_only=True)
    assert checkpoint["seconds"] > 0
    torch.save(checkpoint | {"seconds": 1e6}, path)
    with Stopwatch() as stopwatch:
        loop.refine(problem, config, SourceOnly(2, 32))
    assert stopwatch.seconds > 1e6


class WeightedLoss(Objective):
    def __init__(self, weights, scale=1.0):
        super().__init__()
        self.scale = scale
        self.register_buffer("weights", torch.tensor(weights))

    def forward(self, batch):
        return {"source": self.scale * (batch.source[:, :2] * self.weights).sum()}


def test_checkpoints_are_not_shared_between_different_runs(tiny, tmp_path):
    problem, config = make_problem(tiny, tmp_path), Config(**tiny, preset="short", steps=2, batch_size=2)
    histories = [
        loop.refine(problem, config, WeightedLoss([1.0, 0.0])).history,
        loop.refine(problem, config, WeightedLoss([0.0, 1.0])).history,
        loop.refine(problem, config, WeightedLoss([0.0, 1.0], scale=2.0)).history,
        loop.refine(problem, config.replace(source_augmentation="strong"), WeightedLoss([1.0, 0.0])).history,
    ]
    assert len({tuple(history["source"]) for history in histories}) == 4
    loop.refine(problem, config, WeightedLoss([1.0, 0.0]), balanced=False)
    assert len(list((tmp_path / "cache" / "checkpoints").glob("*.pt"))) == 5


class CpuSamplingLoss(Objective):
    def forward(self, batch):
        return {"draw": 0 * batch.source.sum() + torch.rand(())}


@pytest.mark.parametrize("device_type", ["cuda", "mps"])
def test_cpu_generator_is_reseeded_at_each_step_on_an_accelerator(tiny, tmp_path, monkeypatch, device_type):
    problem, device_seeds = make_problem(tiny, tmp_path), []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", device_seeds.append)
    monkeypatch.setattr(torch.mps, "manual_seed", device_seeds.append)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *arguments: tensor)  # all tensors stay on the CPU
    monkeypatch.setattr(Adapters, "device", torch.device(device_type))
    history = loop.refine(problem, Config(**tiny, steps=3, seed=5), CpuSamplingLoss()).history
    assert device_seeds == [runtime.derive_step_seed(5, step) for step in range(3)]
    assert history["draw"] == [torch.rand((), generator=torch.Generator().manual_seed(seed)) for seed in device_seeds]


def test_rank_zero_without_heads_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match="rank=0"):
        loop.refine(make_problem(tiny, tmp_path), Config(**tiny, rank=0), CpuSamplingLoss())
