"""The training loop of every method and preset.

A step's batch and random draws depend on the seed and the step alone, so a run that resumes from a checkpoint
continues as an uninterrupted one would.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tasclib.config import Config
from tasclib.errors import InputError
from tasclib.problem import Problem
from tasclib.refinement.backbone import Adapters, Backbone, History, Refined
from tasclib.refinement.checkpoint import TrainingState
from tasclib.refinement.objective import Batch, Objective
from tasclib.settings.groups import Schedule, Training
from tasclib.utils import progress, runtime
from tasclib.utils.storage import acquire_file_lock

_MOMENTUM = 0.9


def refine(
    problem: Problem, config: Config, objective: Objective, names: Sequence[str] = (), balanced: bool = True
) -> Refined:
    """Train the preset's backbone and `objective` together.

    Parameters
    ----------
    problem : the source and target images.
    config : supplies the preset, the seed and the `Training` settings.
    objective : the loss, with any heads. It is trained in place.
    names : the names that the text encoder embeds at each step, as `Batch.texts`.
    balanced : whether source batches sample the classes uniformly, rather than the images.
    """
    training, checkpoint_path = config.select(Training), None
    with ExitStack() as stack:
        stack.enter_context(runtime.fork_seeded_rng(config.seed))
        if config.preset == "fast":
            stack.enter_context(runtime.limit_to_one_thread())
            backbone: Backbone = Adapters(problem, names, training.rank)
        else:
            from tasclib.refinement import lora  # peft takes seconds to import

            backbone = lora.Lora(problem, names, training, config.seed)
            checkpoint_path = lora.get_checkpoint_path(problem, config, objective, names, balanced)
            stack.enter_context(acquire_file_lock(checkpoint_path.with_suffix(".lock")))
        history = train_backbone(backbone, objective, problem, training, config.seed, balanced, checkpoint_path)
        return backbone.build_result(history)


def compute_lr_factor(step: int, schedule: Schedule) -> float:
    """Compute the learning rate's multiplier: a linear warm-up, times the paper's (1 + 10 p)^-0.75 or a cosine."""
    fraction = step / schedule.steps
    decays = {"none": 1.0, "inverse": (1 + 10 * fraction) ** -0.75, "cosine": (1 + math.cos(math.pi * fraction)) / 2}
    return decays[schedule.decay] * min(1.0, (step + 1) / max(1, schedule.warmup_steps))


def draw_batches(
    labels: Tensor, target_count: int, schedule: Schedule, seed: int, balanced: bool = True
) -> tuple[Tensor, Tensor]:
    """Draw every step's source and target indices, [steps, B] each, given the source `labels` [N].

    The source is sampled with replacement, and the target in shuffled epochs.
    """
    rng = torch.Generator().manual_seed(seed)
    shape = schedule.steps, schedule.batch_size
    count = math.prod(shape)
    weights = 1 / labels.bincount()[labels] if balanced else torch.ones(len(labels))
    source = torch.multinomial(weights.double(), max(count, 1), replacement=True, generator=rng)
    target = torch.cat([torch.randperm(target_count, generator=rng) for _ in range(count // target_count + 1)])
    return source[:count].view(shape), target[:count].view(shape)


def create_optimiser(backbone: torch.nn.Module, objective: Objective, schedule: Schedule) -> torch.optim.Optimizer:
    """Create the optimiser of both modules' trainable parameters. Each group stores its initial rate as "base_lr"."""
    groups = [
        {"params": parameters, "lr": rate, "base_lr": rate}
        for module, rate in ((backbone, schedule.lr), (objective, objective.head_lr or schedule.lr))
        if (parameters := [parameter for parameter in module.parameters() if parameter.requires_grad])
    ]
    if not groups:
        raise InputError("rank=0 leaves this method nothing to train; use steps=0 to skip refinement")
    options: dict[str, Any] = {"weight_decay": schedule.weight_decay, "fused": True}
    if schedule.optimiser == "adam":
        return torch.optim.Adam(groups, **options)
    return torch.optim.SGD(groups, momentum=_MOMENTUM, nesterov=schedule.optimiser == "nesterov", **options)


def train_backbone(
    backbone: Backbone,
    objective: Objective,
    problem: Problem,
    schedule: Schedule,
    seed: int,
    balanced: bool = True,
    checkpoint_path: Path | None = None,
) -> History:
    """Run `schedule`, resuming from `checkpoint_path` if it exists, and return each loss term by step."""
    device, batch_size = backbone.device, schedule.batch_size
    optimiser = create_optimiser(backbone, objective.to(device), schedule)
    state = TrainingState(backbone, objective, optimiser, checkpoint_path)
    source_ids, target_ids = draw_batches(problem.labels, len(problem.target), schedule, seed, balanced)
    if not objective.uses_target:
        target_ids = target_ids[:, :0]
    labels, target_rows = problem.labels[source_ids].to(device), target_ids.to(device)
    start_step = state.restore_checkpoint()
    with ExitStack() as stack:
        if device.type == "cuda":  # the host only queues kernels, and its threads would compete with the loader's
            stack.enter_context(runtime.limit_to_one_thread())
        bar = stack.enter_context(progress.create_progress_bar("Training", schedule.steps, start_step))
        step_inputs = stack.enter_context(closing(backbone.load_inputs(source_ids, target_ids, start_step)))
        for step, inputs in enumerate(step_inputs, start_step):
            seed_generators(runtime.derive_step_seed(seed, step), device)
            for group in optimiser.param_groups:
                group["lr"] = group["base_lr"] * compute_lr_factor(step, schedule)
            features, texts = backbone(inputs, step)
            batch = Batch(step, features[:batch_size], labels[step], features[batch_size:], target_rows[step], texts)
            terms = objective(batch)
            losses = torch.stack(list(terms.values()))
            losses.sum().backward()
            optimiser.step()
            optimiser.zero_grad()
            with torch.no_grad():
                objective.after_step(batch)
            state.record_step(list(terms), losses.detach(), is_last=step + 1 == schedule.steps)
            bar.update()
    return state.history


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the generator of `device` and the CPU's, since an objective on an accelerator may draw from either."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
