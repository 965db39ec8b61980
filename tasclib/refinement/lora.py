"""The paper's backbone: LoRA on W_q and W_v of both towers, trained from pixels (Appendix A)."""

import inspect
import random
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasclib.config import Config
from tasclib.embeddings.clip import Clip
from tasclib.embeddings.towers import ImageTower, TextTower
from tasclib.embeddings.vocabulary import Vocabulary
from tasclib.errors import InputError
from tasclib.problem import Pixels, Problem
from tasclib.refinement.backbone import Backbone, History, Refined
from tasclib.refinement.loader import copy_to_device, load_batches
from tasclib.refinement.merging import merge_lora
from tasclib.refinement.objective import Objective
from tasclib.refinement.replay import capture_cuda_graphs, is_replay_enabled
from tasclib.settings.code_version import get_code_version
from tasclib.settings.groups import Training
from tasclib.utils import runtime
from tasclib.utils.storage import compute_digest, compute_source_digest, get_cache_directory

_STEP_OVERHEAD_FACTOR = 1.1  # a whole step's time over that of the image tower's passes
_TIMED_NOUN_COUNT = 32
_MAX_DIGESTED_BUFFER_SIZE = 4096
_MAX_DISPLAYED_MINUTES = 90


def make_lora_config(rank: int) -> Any:
    """Return peft's configuration of adapters of this rank on the q and v projections."""
    return peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=["q", "v"])


def towers(clip: Clip) -> nn.ModuleDict:
    """Build a new "image" and "text" tower from the weights of `clip`, for peft to wrap."""
    if not clip.packs_prompts or not ImageTower.supports_model(clip.open_clip_model):
        raise InputError(
            f"LoRA does not support model={clip.encoder.model!r}: it needs a plain ViT and CLIP's causal "
            "text transformer. This model works with preset='fast'."
        )
    pair = {"image": ImageTower(clip.open_clip_model), "text": TextTower(clip.open_clip_model)}
    return nn.ModuleDict({name: tower.move_to_device(clip.device, clip.dtype) for name, tower in pair.items()})


class LoraTowers(nn.Module):
    """Both towers of `clip` with new float32 adapters of rank `rank`. All shapes follow from the inputs' shapes."""

    def __init__(self, clip: Clip, rank: int) -> None:
        super().__init__()
        self.peft_model = peft.get_peft_model(towers(clip), make_lora_config(rank))
        self.image_batch_size = clip.image_batch_size
        # In a CUDA graph, the text tower's many small kernels overlap with the image tower's large ones.
        self.text_stream = torch.cuda.Stream(clip.device) if is_replay_enabled(clip.device) else None
        for module in self.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.cast_input_dtype_enabled = False  # autocast casts the small weights instead

    def forward(self, pixels: Tensor, *prompts: Tensor) -> Tensor:
        """Return the unit features of the images followed by those of the prompts, [N + P, D].

        Parameters
        ----------
        pixels : normalised images [N, 3, H, W].
        prompts : token ids [P, L] and the column of each end token [P], or nothing.
        """
        if not prompts:
            return F.normalize(self._encode_images(pixels))
        if self.text_stream is None:
            return F.normalize(torch.cat([self._encode_images(pixels), self.peft_model.text.encode_padded(*prompts)]))
        main_stream = torch.cuda.current_stream(pixels.device)
        self.text_stream.wait_stream(main_stream)
        with torch.cuda.stream(self.text_stream):
            texts = self.peft_model.text.encode_padded(*prompts)
        images = self._encode_images(pixels)
        main_stream.wait_stream(self.text_stream)
        return F.normalize(torch.cat([images, texts]))

    def _encode_images(self, pixels: Tensor) -> Tensor:
        return torch.cat([self.peft_model.image(batch) for batch in pixels.split(self.image_batch_size)])


def build_step_function(lora_towers: LoraTowers, sample_inputs: Sequence[Tensor]) -> Callable[..., Tensor]:
    """Return the forward pass of `lora_towers` for inputs like `sample_inputs`, replayed if that is enabled."""
    if is_replay_enabled(sample_inputs[0].device):
        return capture_cuda_graphs(lora_towers, sample_inputs)
    return lora_towers.forward


class Lora(Backbone):
    """Both towers with their adapters, fed with augmented images and with each name in a random template."""

    def __init__(self, problem: Problem, names: Sequence[str], training: Training, seed: int) -> None:
        super().__init__()
        self.problem, self.names, self.seed = problem, names, seed
        self.pixels, self.clip = _require_pixels(problem), problem.vocabulary.clip
        self.source_augmentation = training.source_augmentation
        self.towers, self.device = LoraTowers(self.clip, training.rank), self.clip.device
        self.step_function: Callable[..., Tensor] | None = None
        self.prompt_tables: tuple[Tensor, ...] = ()  # token ids [templates, names, L], end indices [templates, names]
        if names:
            self.prompt_tables = self.clip.word_tokenizer.tokenize_templates(problem.vocabulary.templates, names)

    def load_inputs(self, source_ids: Tensor, target_ids: Tensor, start_step: int) -> Generator[Tensor]:
        mean = torch.tensor(self.clip.preprocessing.mean, device=self.device)[:, None, None]
        std = torch.tensor(self.clip.preprocessing.std, device=self.device)[:, None, None]
        batches = load_batches(
            self.pixels,
            (source_ids, target_ids),
            image_size=self.clip.image_size,
            source_augmentation=self.source_augmentation,
            seed=self.seed,
            start_step=start_step,
            device=self.device,
        )
        with closing(batches):
            for batch in batches:
                yield (batch.permute(0, 3, 1, 2).contiguous() / 255 - mean) / std

    def forward(self, inputs: Tensor, step: int) -> tuple[Tensor, Tensor | None]:
        arguments = inputs, *self._sample_prompts(step)
        self.step_function = self.step_function or build_step_function(self.towers, arguments)
        features = self.step_function(*arguments)
        return features[: len(inputs)], features[len(inputs) :] if self.names else None

    def _sample_prompts(self, step: int) -> list[Tensor]:
        """Return the token ids [names, L] and end indices [names] of each name in a random template."""
        rng = random.Random(runtime.derive_step_seed(self.seed, step))
        template_indices = torch.tensor([rng.randrange(len(self.prompt_tables[0])) for _ in self.names])
        name_indices = torch.arange(len(self.names))
        return [copy_to_device(table[template_indices, name_indices], self.device) for table in self.prompt_tables]

    def build_result(self, history: History) -> Refined:
        self.step_function = None  # releases the graphs' memory
        weights = peft.get_peft_model_state_dict(self.towers.peft_model, save_embedding_layers=False)
        adapter = {name: weight.detach().cpu() for name, weight in weights.items()}
        clip, texts = merge_lora(self.clip, adapter), None
        if self.names:
            texts = Vocabulary(clip, self.problem.vocabulary.template_set, "exact").embed(self.names)
        return Refined(adapter, self.pixels[1].embed(clip), texts, history)


def get_checkpoint_path(
    problem: Problem, config: Config, objective: Objective, names: Sequence[str], balanced: bool
) -> Path:
    """Return the checkpoint's path in the cache, keyed by the data, settings, code and objective of a `refine` call."""
    code = [get_code_version(config.method, config.preset, as_imported=True), _compute_objective_digest(objective)]
    settings = vars(config.parameters) | {"preset": config.preset, "seed": config.seed}
    key = compute_digest(problem.compute_key(), list(names), balanced, problem.vocabulary.clip.key, code, settings)
    return get_cache_directory() / "checkpoints" / f"{key}.pt"


def _compute_objective_digest(objective: Objective) -> str:
    """Digest the objective's code, scalar attributes and small buffers.

    Large buffers are computed from the data, with rounding that differs between machines. An objective from a
    notebook cell has no file, so the bytecode of its `forward` identifies it.
    """
    file = getattr(inspect.getmodule(objective), "__file__", None)
    code = type(objective).forward.__code__
    code_digest = compute_source_digest(file) if file else compute_digest(code.co_code.hex(), repr(code.co_consts))
    scalars = {name: value for name, value in vars(objective).items() if isinstance(value, int | float | str)}
    buffers = [buffer.tolist() for buffer in objective.buffers() if buffer.numel() <= _MAX_DIGESTED_BUFFER_SIZE]
    return compute_digest(type(objective).__qualname__, code_digest, scalars, buffers)


def _require_pixels(problem: Problem) -> tuple[Pixels, Pixels]:
    if problem.source_pixels is None or problem.target_pixels is None:
        raise InputError(
            "The presets 'short' and 'paper' train from pixels, but only embeddings are available. Pass image files "
            "(for a benchmark: `tasc data DATASET`, or set TASC_DATA), or use preset='fast'."
        )
    return problem.source_pixels, problem.target_pixels


def estimate_duration(problem: Problem, config: Config) -> str:
    """Describe how long the run will take on this machine, from timed passes over blank images and a few nouns."""
    _require_pixels(problem)
    clip = problem.vocabulary.clip
    step_seconds = _measure_step_seconds(clip, config.select(Training))
    duration = _format_duration(config.steps * step_seconds)
    message = f"{config.steps:,} steps at {step_seconds:.2g} s each: about {duration} on {clip.device}."
    if config.spec.uses_nouns and not (problem.vocabulary.quick or problem.vocabulary.bank_file.exists()):
        vocabulary = problem.vocabulary
        nouns = vocabulary.nouns[:_TIMED_NOUN_COUNT]
        start_time = time.perf_counter()
        vocabulary.compute_mean_embeddings(nouns, vocabulary.templates)
        bank_seconds = (time.perf_counter() - start_time) * len(vocabulary.nouns) / len(nouns)
        message += f" A search first needs the exact noun bank, once: about {_format_duration(bank_seconds)}."
    return message + " An interrupted run resumes."


def _measure_step_seconds(clip: Clip, training: Training) -> float:
    with runtime.fork_seeded_rng(0):
        lora_towers = LoraTowers(clip, training.rank)
    image_count = min(clip.image_batch_size, 2 * training.batch_size)
    pixels = torch.zeros(image_count, 3, clip.image_size, clip.image_size, device=clip.device)
    step_function = build_step_function(lora_towers, [pixels])
    for _ in range(2):  # the first pass warms up
        start_time = time.perf_counter()
        step_function(pixels).sum().backward()
        pixels.sum().item()  # waits for the device
        seconds = time.perf_counter() - start_time
    return seconds * 2 * training.batch_size / image_count * _STEP_OVERHEAD_FACTOR


def _format_duration(seconds: float) -> str:
    minutes = seconds / 60
    return f"{minutes / 60:.1f} hours" if minutes > _MAX_DISPLAYED_MINUTES else f"{max(1, round(minutes))} min"
