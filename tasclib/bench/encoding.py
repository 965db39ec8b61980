"""Benchmarks of encoding prompts, the noun bank and image files."""

import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from tasclib.bench.timing import Row, compute_mean_cosine, make_row, time_interleaved
from tasclib.config import Config
from tasclib.embeddings.clip import Clip
from tasclib.embeddings.templates import fill_template
from tasclib.embeddings.vocabulary import QUICK_TEMPLATES
from tasclib.errors import MissingDataError
from tasclib.experiments.task import Task

_CPU_FILE_COUNT, _GPU_FILE_COUNT, _COMPARED_FILE_COUNT = 32, 2048, 8
_CPU_NOUN_COUNT, _GPU_NOUN_COUNT = 4, 200
_BASELINE_BATCH_SIZE = 32


def benchmark_random_prompts(task: Task) -> Row:
    """Time prompts of random nouns, which share only the template's prefix."""
    vocabulary, rng = task.problem.vocabulary, random.Random(1)
    nouns = sorted(rng.sample(vocabulary.nouns, vocabulary.clip.prompt_batch_size // 4))
    prompts = [fill_template(template, noun) for template in rng.sample(vocabulary.templates, 4) for noun in nouns]
    return _time_prompts(vocabulary.clip, prompts, "random nouns, 4 random templates")


def benchmark_sorted_prompts(task: Task) -> Row:
    """Time prompts in the bank's order, in which adjacent nouns often begin with the same token."""
    vocabulary, rng = task.problem.vocabulary, random.Random(1)
    count = vocabulary.clip.prompt_batch_size
    starts = [rng.randrange(len(vocabulary.nouns) - count) for _ in QUICK_TEMPLATES]
    ranges = zip(QUICK_TEMPLATES, (vocabulary.nouns[start : start + count] for start in starts))
    prompts = [fill_template(template, noun) for template, nouns in ranges for noun in nouns]
    return _time_prompts(vocabulary.clip, prompts, "three random ranges of the noun bank")


@torch.no_grad()
def _encode_with_open_clip(clip: Clip, prompts: Sequence[str]) -> Tensor:
    model = clip.open_clip_model.to(clip.device)
    with clip.autocast():
        batches = clip.tokenizer(list(prompts)).to(clip.device).split(clip.prompt_batch_size // 16)
        return torch.cat([model.encode_text(batch) for batch in batches]).cpu()


def _warm_up_text_encoders(clip: Clip) -> None:
    clip.encode_prompts(["a photo of a cat."])
    _encode_with_open_clip(clip, ["a photo of a cat."] * 8)


def _time_prompts(clip: Clip, prompts: list[str], description: str) -> Row:
    _warm_up_text_encoders(clip)
    optimized, baseline = time_interleaved(
        lambda: clip.encode_prompts(prompts), lambda: _encode_with_open_clip(clip, prompts), 2
    )
    agreement = compute_mean_cosine(optimized.result, baseline.result)
    return make_row(f"{len(prompts)} prompts: {description}", optimized, baseline, agreement, "mean cosine")


def benchmark_quick_bank(task: Task) -> Row:
    """Time the quick bank's templates against the exact ensemble, on nouns that its correction was not fitted on."""
    vocabulary = task.problem.vocabulary
    rows = sorted(
        random.Random(1).sample(sorted({*range(len(vocabulary.nouns))} - {*vocabulary.get_fitted_indices()}), 32)
    )
    nouns = [vocabulary.nouns[row] for row in rows]
    optimized, baseline = time_interleaved(
        lambda: vocabulary.compute_mean_embeddings(nouns, QUICK_TEMPLATES),
        lambda: vocabulary.compute_mean_embeddings(nouns, vocabulary.templates),
        2,
    )
    description = f"{len(nouns)} nouns that the correction was not fitted on; its one-off fit is not timed"
    agreement = compute_mean_cosine(vocabulary.bank[rows], baseline.result)
    return make_row(description, optimized, baseline, agreement, "mean cosine of the shipped bank")


def benchmark_exact_bank(task: Task) -> Row:
    """Time the exact ensembles of a range of the noun bank against open_clip's `encode_text`."""
    vocabulary, clip = task.problem.vocabulary, task.problem.vocabulary.clip
    count = _CPU_NOUN_COUNT if clip.device.type == "cpu" else _GPU_NOUN_COUNT
    start = random.Random(1).randrange(len(vocabulary.nouns) - count)
    nouns, templates = vocabulary.nouns[start : start + count], vocabulary.templates

    def compute_plain_ensembles() -> Tensor:
        features = _encode_with_open_clip(clip, [fill_template(text, noun) for noun in nouns for text in templates])
        return F.normalize(features.float()).unflatten(0, (count, len(templates))).mean(1)

    _warm_up_text_encoders(clip)
    optimized, baseline = time_interleaved(
        lambda: vocabulary.compute_mean_embeddings(nouns, templates), compute_plain_ensembles, 2
    )
    description = f"{count} consecutive nouns of the bank's {len(vocabulary.nouns):,}, {len(templates)} templates"
    agreement = compute_mean_cosine(optimized.result, baseline.result)
    return make_row(description, optimized, baseline, agreement, "mean cosine")


def benchmark_images(task: Task, **encoder_settings: Any) -> Row:
    """Time JPEG files to embeddings, with the encoder that `encoder_settings` select."""
    if task.source_paths is None or task.target_paths is None:
        raise MissingDataError("office31")
    clip = Clip(Config(**encoder_settings).encoder)
    count = _CPU_FILE_COUNT if clip.device.type == "cpu" else _GPU_FILE_COUNT
    paths = random.Random(1).sample(task.source_paths + task.target_paths, count)
    model = clip.open_clip_model.to(clip.device)

    def encode_plainly(files: Sequence[str], precision: Callable[[], Any] = clip.autocast) -> Tensor:
        features = []
        for start in range(0, len(files), _BASELINE_BATCH_SIZE):
            batch = files[start : start + _BASELINE_BATCH_SIZE]
            pixels = torch.stack([clip.preprocess(Image.open(path)) for path in batch])
            with torch.no_grad(), precision():
                features.append(model.encode_image(pixels.to(clip.device)).cpu())
        return torch.cat(features)

    sample = paths[:_COMPARED_FILE_COUNT]  # encoding it also warms up both implementations
    features = torch.stack(cast(list[Tensor], list(clip.encode_files(sample))))
    encode_plainly(sample)
    agreement = compute_mean_cosine(features, encode_plainly(sample, nullcontext))  # autocast's own error is larger
    optimized, baseline = time_interleaved(lambda: list(clip.encode_files(paths)), lambda: encode_plainly(paths))
    description = f"{len(paths)} Office-31 JPEG files; ours in {clip.precision}"
    return make_row(description, optimized, baseline, agreement, "mean cosine to open_clip in float32")
