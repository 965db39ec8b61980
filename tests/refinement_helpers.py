"""Small LoRA problems and estimators for the tests of the refinement stage."""

import torch
from helpers import NOUNS, make_image, make_unit_vectors

from tasclib import TASC, Config
from tasclib.embeddings.vocabulary import load_vocabulary
from tasclib.problem import Pixels, Problem
from tasclib.refinement import loop
from tasclib.refinement.lora import LoraTowers

LORA_METHODS = ["tasc", "source_only", "dance", "ovanet", "uniot"]
PROMPTS = ["a photo of a cat.", "a photo of a dog.", "a harp"]
PIXELS = torch.randn(10, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TEMPLATES = ["a {}.", "the {}.", "a blurry photo of the {}, a kind of thing."]


def write_pixels(directory):
    """Write 8 source and 8 target images. One of each is too wide for a slot of the loader's cache."""
    sizes = [(48, 40), (40, 48), (32, 32), (200, 40)] * 4
    paths = [str(directory / f"{seed}.png") for seed in range(len(sizes))]
    for seed, (path, size) in enumerate(zip(paths, sizes)):
        make_image(seed, size).save(path)
    return Pixels(paths[:8]), Pixels(paths[8:])


def make_problem(encoder_settings, directory):
    vocabulary = load_vocabulary(Config(**encoder_settings), NOUNS, TEMPLATES)
    source, target = make_unit_vectors(2, 8, 32)
    return Problem(["cat", "dog"], source, torch.arange(8) % 2, target, vocabulary, *write_pixels(directory))


def make_trained_towers(clip):
    towers = LoraTowers(clip, 4)
    for name, weight in towers.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return towers


def make_tower_inputs(clip, pixels=PIXELS, prompts=PROMPTS):
    return [tensor.to(clip.device) for tensor in (pixels, *clip.word_tokenizer.tokenize_prompts(prompts))]


def make_short_estimator(encoder_settings, method="tasc", **settings):
    settings = encoder_settings | {"steps": 6, "batch_size": 4} | settings
    if method != "tasc":
        return TASC(method, "short", settings=settings)
    settings |= {"K0": 5, "rounds": 2, "warm_rounds": 0}
    return TASC(method, "short", vocabulary=NOUNS, templates=["a {}.", "the {}."], settings=settings)


def intercept_step(patch, step, action):
    """Call `action` for the learning rate's factor at `step`, and save a checkpoint after every step."""
    compute_lr_factor = loop.compute_lr_factor
    patch.setattr("tasclib.refinement.checkpoint.CHECKPOINT_SECONDS", 0)
    patch.setattr(
        loop,
        "compute_lr_factor",
        lambda index, schedule: action() if index == step else compute_lr_factor(index, schedule),
    )
