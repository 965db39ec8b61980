"""Tests that need a CUDA GPU."""

import pytest
import torch
from helpers import NOUNS, make_unit_vectors, write_source_and_target
from refinement_helpers import (
    LORA_METHODS,
    PIXELS,
    PROMPTS,
    intercept_step,
    make_problem,
    make_tower_inputs,
    make_trained_towers,
)

from tasclib import TASC, Config
from tasclib.baselines import dance, uniot
from tasclib.embeddings.clip import Clip
from tasclib.methods.tasc.loss import TascLoss
from tasclib.methods.tasc.search import run_greedy_search
from tasclib.refinement import loader, lora
from tasclib.refinement.loop import refine
from tasclib.refinement.objective import Objective
from tasclib.utils import runtime

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def cuda_settings(tiny, monkeypatch):
    """The tiny encoder's settings on the GPU, with graph replay and without the slow start of loader processes."""
    monkeypatch.setenv("TASC_CUDA_GRAPHS", "1")
    monkeypatch.setenv("TASC_DEVICE", "cuda")
    monkeypatch.setattr(loader, "get_worker_count", lambda device: 0)
    return tiny


def test_encoders_match_the_cpu(tiny, monkeypatch):
    cpu, pixels, prompts = Clip(Config(**tiny).encoder), torch.randn(5, 3, 32, 32), ["a cat.", "a cat nap."]
    monkeypatch.setenv("TASC_DEVICE", "cuda")
    gpu = Clip(Config(**tiny | {"precision": "auto"}).encoder)
    assert (gpu.encode_pixels(pixels) * cpu.encode_pixels(pixels)).sum(1).min() > 0.999
    assert (gpu.encode_prompts(prompts) * cpu.encode_prompts(prompts)).sum(1).min() > 0.999


def test_int8_encoder_matches_the_cpu(tiny, monkeypatch):
    encoder, pixels = Config(**tiny | {"precision": "int8"}).encoder, torch.randn(5, 3, 32, 32)
    on_cpu = Clip(encoder).encode_pixels(pixels)
    monkeypatch.setenv("TASC_DEVICE", "cuda")
    assert (Clip(encoder).encode_pixels(pixels) * on_cpu).sum(1).min() > 0.999


@pytest.mark.parametrize("image_count", [50, 5000])
def test_search_matches_the_cpu(image_count):
    inputs = [make_unit_vectors(count, 16, seed=count).double() for count in (100, 3, 200)]
    config = Config(K0=10, rounds=8, search_tau=0.1, search_images=image_count)
    cpu, gpu = run_greedy_search(*inputs, config), run_greedy_search(*(part.cuda() for part in inputs), config)
    assert (gpu.kept, gpu.nouns) == (cpu.kept, cpu.nouns)


@pytest.mark.parametrize("method", LORA_METHODS)
@pytest.mark.parametrize("replay", ["0", "1"])
def test_lora_trains_in_mixed_precision(cuda_settings, tmp_path, monkeypatch, method, replay):
    monkeypatch.setenv("TASC_CUDA_GRAPHS", replay)
    source, target = write_source_and_target(tmp_path)
    settings = cuda_settings | {"precision": "auto", "steps": 110, "batch_size": 4}
    search = {"K0": 5, "vocabulary": NOUNS} if method == "tasc" else {}
    model = TASC(method, "short", settings=settings, **search).fit(source, target)
    assert all(weight.any() for name, weight in model.fitted_.adapter.items() if ".image." in name)
    assert model.predict(target).score.notna().all()


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_replay_matches_eager_execution_on_new_inputs_and_weights(cuda_settings, precision, tolerance):
    clip = Clip(Config(**cuda_settings | {"precision": precision}).encoder)
    towers = make_trained_towers(clip)
    weights = [weight for weight in towers.parameters() if weight.requires_grad]
    replay = lora.build_step_function(towers, make_tower_inputs(clip, 0 * PIXELS, PROMPTS[::-1]))
    for scale in (1.0, -0.5):
        inputs, outputs = make_tower_inputs(clip, scale * PIXELS), []
        for function in (replay, towers):
            features = function(*inputs)
            gradients = torch.autograd.grad((features[:10] @ features[10:].T).square().sum(), weights)
            outputs.append((features.detach(), torch.cat([gradient.flatten() for gradient in gradients])))
        for actual, expected in zip(*outputs):
            assert (actual - expected).norm() < tolerance * expected.norm()
        for weight in weights:
            weight.data.mul_(2)


class HistoryDependentLoss(Objective):
    """Branches on values, ignores the texts, and retains features across steps."""

    previous = None

    def forward(self, batch):
        previous = batch.source.detach() if self.previous is None else self.previous
        sign = 1 if batch.labels.sum().item() % 2 else -1
        self.previous = batch.target.detach()
        return {"custom": sign * (batch.target - previous).square().sum()}


def train_objective(name, settings, directory, steps=8):
    problem = make_problem(settings, directory)
    config = Config(**settings, preset="short", steps=steps, batch_size=2)
    with runtime.fork_seeded_rng(0):
        objective = {
            "tasc": lambda: TascLoss(2, [0, 3], config),
            "dance": lambda: dance.Dance(2, problem.target),
            "uniot": lambda: uniot.UniOT(2, problem.target, Config(method="uniot", batch_size=2, queue_length=4)),
            "custom": HistoryDependentLoss,
        }[name]()
    refined = refine(problem, config, objective, NOUNS[:4] if name in ("tasc", "custom") else ())
    return {"history": {term: torch.tensor(values) for term, values in refined.history.items()}} | refined.adapter


@pytest.mark.parametrize("name", ["tasc", "dance", "uniot", "custom"])
def test_replayed_training_matches_eager_training(cuda_settings, tmp_path, monkeypatch, name):
    monkeypatch.setattr(uniot, "DETECTION_START", 2)
    replayed = train_objective(name, cuda_settings, tmp_path)
    monkeypatch.setenv("TASC_CACHE", str(tmp_path / "second"))
    monkeypatch.setenv("TASC_CUDA_GRAPHS", "0")
    torch.testing.assert_close(replayed, train_objective(name, cuda_settings, tmp_path), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["tasc", "uniot"])
def test_resumed_training_matches_uninterrupted_training(cuda_settings, tmp_path, monkeypatch, name):
    monkeypatch.setattr(uniot, "DETECTION_START", 2)
    uninterrupted = train_objective(name, cuda_settings, tmp_path)
    monkeypatch.setenv("TASC_CACHE", str(tmp_path / "second"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        intercept_step(patch, 5, lambda: 1 / 0)
        train_objective(name, cuda_settings, tmp_path)
    intercept_step(monkeypatch, 2, lambda: pytest.fail("training restarted"))
    torch.testing.assert_close(train_objective(name, cuda_settings, tmp_path), uninterrupted, atol=1e-4, rtol=1e-3)


def test_loader_processes_give_the_same_training(cuda_settings, tmp_path, monkeypatch):
    expected = train_objective("tasc", cuda_settings, tmp_path, steps=20)
    monkeypatch.setenv("TASC_CACHE", str(tmp_path / "second"))
    monkeypatch.setattr(loader, "get_worker_count", lambda device: 2)
    torch.testing.assert_close(train_objective("tasc", cuda_settings, tmp_path, 20), expected, atol=1e-4, rtol=1e-3)
