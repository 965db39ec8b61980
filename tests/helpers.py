import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from tasclib import Config
from tasclib.experiments.identity import identify_run, resolve_config
from tasclib.experiments.records import write_record
from tasclib.experiments.results import Results

CLIP = "ViT-B-16-quickgelu"
EXAMPLES = Path(__file__).parents[1] / "examples"
RESULTS = Path(__file__).parents[1] / "results"
NOUNS = ["apple", "boat", "cloud", "drum", "eagle", "fern", "goat", "harp"]
TASC_COMMAND = [sys.executable, "-m", "tasclib.cli"]


def make_unit_vectors(*shape, seed=0):
    return F.normalize(torch.randn(*shape, generator=torch.Generator().manual_seed(seed)), dim=-1)


def make_image(seed, size=(48, 40)):
    blocks = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size)


def write_images(directory, count, start=0):
    directory.mkdir(parents=True, exist_ok=True)
    for seed in range(start, start + count):
        make_image(seed).save(directory / f"{seed}.png")
    return directory


def write_source_and_target(root, classes=("cat", "dog")):
    for index, name in enumerate(classes):
        write_images(root / "source" / name, 4, 10 * index)
    return root / "source", write_images(root / "target", 12, 100)


def write_benchmark(root, classes=("ant", "bee", "cat", "dog", "eel"), domains=("day", "night"), count=3):
    """<domain>/<class>/, with no image in it twice."""
    for index, (domain, name) in enumerate(product(domains, classes)):
        write_images(root / domain / name, count, count * index)
    return root


def write_fake_record(results, score, **settings):
    """A current record of these settings with a made-up score. Nothing is run."""
    run = identify_run(resolve_config(Config(**settings)), Results(results))
    return write_record(results, run, {"metrics": {"score": score, "blind_score": score}, "info": {}}, {})


def run_tasc(*arguments, **options):
    return subprocess.run([*TASC_COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)
