"""The augmentations, and the loader that caches and batches their images."""

import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from helpers import make_image, write_source_and_target
from PIL import Image
from refinement_helpers import write_pixels
from torchvision import transforms

from tasclib import TASC, Config
from tasclib.bench.plain import augment_plainly
from tasclib.problem import Pixels
from tasclib.refinement import augment, loader
from tasclib.utils import runtime

INDICES = tuple(torch.randint(8, (2, 6, 5), generator=torch.Generator().manual_seed(0)))
SLOT_BYTES = 2 * 32 * 32 * 3


def load_batches(pixels, strength="mild", start_step=0):
    settings = {"image_size": 32, "seed": 7, "device": torch.device("cpu")}
    return loader.load_batches(pixels, INDICES, source_augmentation=strength, start_step=start_step, **settings)


def test_presets_select_their_augmentation():
    assert [Config(preset=preset).source_augmentation for preset in ("short", "paper")] == ["mild", "strong"]


def test_mild_batches_equal_the_torchvision_pipeline(tmp_path):
    pixels, bicubic = write_pixels(tmp_path), transforms.InterpolationMode.BICUBIC
    crop, flip = transforms.RandomCrop(32), transforms.RandomHorizontalFlip()
    pipelines = (
        transforms.Compose([transforms.Resize((36, 36), bicubic), flip, crop, transforms.RandAugment(num_ops=2)]),
        transforms.Compose([transforms.Resize(32, bicubic), crop, flip]),
    )
    for step, batch in zip(range(6), list(load_batches(pixels)), strict=True):
        with runtime.fork_seeded_rng(runtime.derive_step_seed(8, step)):
            domains = zip(pipelines, pixels, INDICES)
            expected = [apply(images.open(row, 32)) for apply, images, rows in domains for row in rows[step].tolist()]
        np.testing.assert_array_equal(batch, np.stack(expected))


@pytest.mark.parametrize("strength", ["mild", "strong"])
@pytest.mark.parametrize("slot_count", [0, 3, 8])
def test_batches_do_not_depend_on_the_cache_size_or_the_start_step(tmp_path, monkeypatch, strength, slot_count):
    monkeypatch.setattr(loader, "MAX_CACHE_BYTES", slot_count * SLOT_BYTES)
    pixels = write_pixels(tmp_path)
    expected = [augment_plainly(pixels, INDICES, 32, strength, 7, step) for step in range(2, 6)]
    torch.testing.assert_close(list(load_batches(pixels, strength, start_step=2)), expected)


def test_cache_is_bounded_and_decodes_each_cached_image_once(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "MAX_CACHE_BYTES", 5 * SLOT_BYTES)
    decode_counts, open_image = Counter(), Pixels.open
    monkeypatch.setattr(
        Pixels, "open", lambda self, row, size: decode_counts.update([row]) or open_image(self, row, size)
    )
    images = loader.AugmentedImages(
        write_pixels(tmp_path)[1], augment.build_target_augmentation(32), 32, tmp_path / "c"
    )
    for index in [*range(8)] * 3:
        images.sample(index)
    assert [decode_counts[index] for index in range(8)] == [1, 1, 1, 3, 1, 3, 3, 3]  # image 3 exceeds a slot
    assert (tmp_path / "c" / "slots").stat().st_size == 5 * SLOT_BYTES


def test_temporary_files_are_removed_when_loading_stops_early(tmp_path, monkeypatch):
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    batches = load_batches(write_pixels(tmp_path))
    next(batches)
    assert any(directory.iterdir())
    batches.close()
    assert not any(directory.iterdir())


def test_strong_operations_follow_the_authors_distribution():
    with runtime.fork_seeded_rng(0):
        draws = [augment.sample_strong_operations() for _ in range(10_000)]
    assert np.bincount([len(draw) for draw in draws]) / len(draws) == pytest.approx([0.25, 0.5, 0.25], abs=0.02)
    assert any(len(draw) == 2 and draw[0][0] == draw[1][0] for draw in draws)  # with replacement
    magnitudes = defaultdict(list)
    for name, magnitude in (operation for draw in draws for operation in draw):
        magnitudes[name].append(round(magnitude, 6))
    assert [len(values) for values in magnitudes.values()] == pytest.approx([10_000 / 14] * 14, rel=0.15)

    def make_levels(first, last, signs=(1, -1)):
        return {round(sign * value, 6) for value in np.linspace(first, last, 10).tolist() for sign in signs}

    expected = dict.fromkeys(["identity", "auto_contrast", "equalize"], {0})
    expected |= dict.fromkeys(["brightness", "color", "contrast", "sharpness"], make_levels(0.28, 1.9))
    expected |= dict.fromkeys(["shear_x", "shear_y"], make_levels(0.03, 0.3))
    expected |= dict.fromkeys(["translate_x", "translate_y"], make_levels(-0.24, 0.3))
    expected |= {"rotate": make_levels(-24, 30), "posterize": make_levels(4.4, 8, [1])}
    expected |= {"solarize": make_levels(25.6, 256, [1])}
    assert {name: set(values) for name, values in magnitudes.items()} == expected


@pytest.mark.parametrize(
    ("name", "magnitude", "position", "expected"),
    [
        ("brightness", 1.0, (0, 0), (200, 102, 255)),
        ("brightness", -1.9, (0, 0), (0, 0, 0)),
        ("posterize", 4.4, (0, 0), (96, 48, 192)),
        ("solarize", 76.8, (0, 0), (155, 51, 55)),
        ("rotate", 30, (0, 0), (128, 128, 128)),
        ("translate_x", 0.3, (13, 0), (100, 51, 200)),
        ("translate_x", 0.3, (14, 0), (128, 128, 128)),
        ("translate_y", -0.3, (10, 5), (128, 128, 128)),
        ("shear_x", 0.3, (19, 0), (100, 51, 200)),
        ("shear_x", 0.3, (15, 19), (128, 128, 128)),
        ("shear_y", 0.3, (19, 15), (128, 128, 128)),
    ],
)
def test_strong_operations_worked_cases(name, magnitude, position, expected):
    image = Image.new("RGB", (20, 20), (100, 51, 200))
    assert augment.STRONG_OPERATIONS[name].apply(image, magnitude).getpixel(position) == expected


def test_strong_augmentation_resizes_bilinearly_and_every_operation_acts():
    image = make_image(0)
    resized = augment.build_source_augmentation(224, "strong").resize(image)
    assert resized == image.resize((256, 256), Image.Resampling.BILINEAR)
    dim_image = image.point(lambda value: value // 2)
    unchanged = [
        name
        for name, operation in augment.STRONG_OPERATIONS.items()
        if operation.apply(dim_image, 0.75 * operation.minimum + 0.25 * operation.maximum) == dim_image
    ]
    assert unchanged == ["identity"]


@pytest.mark.slow
def test_workers_start_under_spawn_from_a_script_with_no_main_guard(tiny, tmp_path):
    directories = write_source_and_target(tmp_path)
    settings = tiny | {"steps": 8, "batch_size": 2}  # more steps than the ring buffer holds
    (tmp_path / "script.py").write_text(
        "import multiprocessing, open_clip, tasclib\n"
        "from tasclib.refinement import loader\n"
        "multiprocessing.set_start_method('spawn', force=True)\n"
        "loader.get_worker_count = lambda device: 1\n"
        f"open_clip.add_model_config({tiny['pretrained'].replace('.safetensors', '.json')!r})\n"
        f"tasclib.TASC('dance', 'short', settings={settings!r}).fit('source', 'target').save('model')\n"
    )
    variables = os.environ | {"TASC_CACHE": str(tmp_path / "second")}
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=variables, check=True, timeout=300)
    without_workers = TASC("dance", "short", settings=settings).fit(*directories).fitted_
    torch.testing.assert_close(TASC.load(tmp_path / "model").fitted_.adapter, without_workers.adapter)
