"""Benchmarks of LoRA training: one step's augmented images, and the step without and with their loading."""

import time
from collections.abc import Callable
from contextlib import closing

import torch
import torch.nn.functional as F
from torch import Tensor

from tasclib.bench.plain import PlainLora, augment_plainly
from tasclib.bench.timing import Row, Timing, compute_mean_cosine, make_row, time_interleaved
from tasclib.config import Config
from tasclib.embeddings.clip import Clip
from tasclib.errors import MissingDataError
from tasclib.experiments.task import Task
from tasclib.methods.tasc.loss import TascLoss
from tasclib.problem import Pixels, Problem
from tasclib.refinement.loader import load_batches
from tasclib.refinement.loop import draw_batches, train_backbone
from tasclib.refinement.lora import Lora, LoraTowers, build_step_function
from tasclib.refinement.objective import Batch
from tasclib.settings.groups import TascLossParameters, Training
from tasclib.utils import machine, runtime

_AUGMENTED_STEP_COUNT = 15
_GPU_STEPS_PER_REPEAT = 20  # a GPU queues steps, so one step alone would include the host's latency
_CPU_LOOP_STEPS, _GPU_LOOP_STEPS = (1, 2), (200, 500)  # warm-up steps and timed steps


def _require_pixels(problem: Problem) -> tuple[Pixels, Pixels]:
    if problem.source_pixels is None or problem.target_pixels is None:
        raise MissingDataError("office31")
    return problem.source_pixels, problem.target_pixels


def benchmark_augmentation(task: Task, strength: str) -> Row:
    """Time one step's augmented images on one core, with the resized images cached, against decoding each file."""
    problem, count = task.problem, _AUGMENTED_STEP_COUNT
    pixels, image_size = _require_pixels(problem), problem.vocabulary.clip.image_size
    training = Config(preset="paper", steps=count).select(Training)
    indices = [ids.repeat(2, 1) for ids in draw_batches(problem.labels, len(problem.target), training, seed=0)]
    batches = load_batches(
        pixels,
        indices,
        image_size=image_size,
        source_augmentation=strength,
        seed=0,
        start_step=0,
        device=torch.device("cpu"),
    )
    plain_batches = (
        augment_plainly(pixels, indices, image_size, strength, 0, step) for step in range(count, 2 * count)
    )
    with closing(batches), runtime.limit_to_one_thread():
        for _ in range(count):  # fills the cache
            next(batches)
        optimized, baseline = time_interleaved(lambda: next(batches), lambda: next(plain_batches), count)
    agreement = float((optimized.result == baseline.result).double().mean())
    description = f"one step: {len(optimized.result)} Office-31 JPEG files, {strength} source augmentation, one core"
    return make_row(description, optimized, baseline, agreement, "share of identical bytes")


def _get_names(problem: Problem) -> list[str]:
    return [*problem.classes, *problem.vocabulary.nouns[::7000]]


def _time_steps(problem: Problem, clip: Clip, lora_towers: LoraTowers) -> tuple[Timing, Timing, float]:
    """Time one step of `lora_towers` and of stock open_clip on fixed inputs, and compare their gradients."""
    config, class_count = Config(preset="paper"), len(problem.classes)
    prompts = [f"a photo of a {name}." for name in _get_names(problem)]
    with runtime.fork_seeded_rng(0):
        labels = torch.randint(class_count, (16,)).to(clip.device)
        pixels = F.interpolate(torch.randn(32, 3, 8, 8), clip.image_size, mode="bicubic").to(clip.device)
    inputs = pixels, *(tensor.to(clip.device) for tensor in clip.word_tokenizer.tokenize_prompts(prompts))
    plain_towers, step_function = PlainLora(clip, lora_towers), build_step_function(lora_towers, inputs)
    plain_tokens = clip.tokenizer(prompts).to(clip.device)
    loss = TascLoss(class_count, [*range(len(prompts))], config.select(TascLossParameters)).to(clip.device)
    step_count = 1 if clip.device.type == "cpu" else _GPU_STEPS_PER_REPEAT

    def make_steps(encode: Callable[[], Tensor], weights: tuple[Tensor, ...]) -> tuple[Callable[[], Tensor], Tensor]:
        optimiser = torch.optim.SGD(weights, lr=config.lr, momentum=0.9, nesterov=True, fused=True)

        def run_steps(count: int = step_count) -> Tensor:
            for _ in range(count):
                optimiser.zero_grad()
                features = encode()
                terms = loss(Batch(0, features[:16], labels, features[16:32], labels, features[32:]))
                torch.stack([*terms.values()]).sum().backward()
                optimiser.step()
            return torch.cat([weight.grad.flatten() for weight in weights if weight.grad is not None]).cpu()

        return run_steps, run_steps(1)

    weights, plain_weights = zip(*plain_towers.weight_pairs, strict=True)
    run_steps, gradients = make_steps(lambda: step_function(*inputs), weights)
    peak_memory = machine.get_peak_memory_gb()
    run_plain_steps, plain_gradients = make_steps(lambda: plain_towers(pixels, plain_tokens), plain_weights)
    optimized, baseline = time_interleaved(run_steps, run_plain_steps, 2 if clip.device.type == "cpu" else 3)
    agreement = compute_mean_cosine(gradients, plain_gradients)
    return Timing(optimized.seconds / step_count, peak_memory), Timing(baseline.seconds / step_count, None), agreement


def benchmark_lora_step(task: Task) -> Row:
    """Time a LoRA step on images that are already on the device, against stock open_clip with the same adapters."""
    clip = task.problem.vocabulary.clip
    with runtime.fork_seeded_rng(0):
        lora_towers = LoraTowers(clip, Config(preset="paper").rank)
    optimized, baseline, agreement = _time_steps(task.problem, clip, lora_towers)
    description = f"one step: 32 images, {len(_get_names(task.problem))} prompts"
    row = make_row(description, optimized, baseline, agreement, "cosine of the gradients")
    return row | {"peak_gb": round(optimized.result, 1)}


def benchmark_lora_step_with_loading(task: Task) -> Row:
    """Time the `paper` preset's training loop per step, against a stock open_clip step that loads no images."""
    problem, names = task.problem, _get_names(task.problem)
    _require_pixels(problem)
    clip, timestamps = problem.vocabulary.clip, []
    warmup_count, timed_count = _CPU_LOOP_STEPS if clip.device.type == "cpu" else _GPU_LOOP_STEPS
    config = Config(preset="paper", steps=warmup_count + timed_count)

    class TimedLoss(TascLoss):
        def after_step(self, batch: Batch) -> None:
            if batch.step + 1 in (warmup_count, config.steps):
                batch.source.sum().item()  # waits for the device
                timestamps.append(time.perf_counter())

    training = config.select(Training)
    loss = TimedLoss(len(problem.classes), [*range(len(names))], config.select(TascLossParameters))
    with runtime.fork_seeded_rng(0):
        backbone = Lora(problem, names, training, seed=0)
        train_backbone(backbone, loss, problem, training, seed=0)
    optimized = Timing((timestamps[1] - timestamps[0]) / timed_count, None)
    _, baseline, agreement = _time_steps(problem, clip, backbone.towers)
    description = f"mean of {timed_count} steps: 32 Office-31 files, {len(names)} prompts; the baseline loads nothing"
    return make_row(description, optimized, baseline, agreement, "cosine of the gradients")
