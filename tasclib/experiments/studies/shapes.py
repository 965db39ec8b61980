"""Measure TASC+ on unbalanced, small or duplicated data, each derived from the same balanced OPDA task."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from tasclib.config import Config
from tasclib.data.benchmarks import SUITE_CLASS_ORDERS
from tasclib.experiments.image_sets import load_image_set
from tasclib.methods.model import fit, predict
from tasclib.methods.tasc_plus.training.episodes import (
    TAIL_RATIO,
    Episode,
    make_episode,
    replace_names_with_numbers,
    sample_noise,
    sample_rows_by_class,
    select_source_rows,
    select_target_rows,
)
from tasclib.scores.metrics import compute_blind_score

COPY_COUNT, COPIED_SHARE = 4, 0.25
COPY_DISTANCE = (0.1, 0.6)  # from the original, in spreads of a source class
Transform = Callable[[Episode, np.random.Generator], Episode]


def _get_known_mask(episode: Episode) -> np.ndarray:
    return (episode.truth < len(episode.problem.classes)).numpy()


def apply_long_tail(episode: Episode, rng: np.random.Generator) -> Episode:
    """Subsample the known classes, and the unknown ones, to sizes that fall geometrically by `TAIL_RATIO`."""
    sizes, known = episode.truth.bincount().numpy().astype(float), _get_known_mask(episode)
    for mask in (known, ~known):
        classes = rng.permutation(episode.truth[mask].unique().numpy())
        sizes[classes] *= np.geomspace(1, 1 / TAIL_RATIO, len(classes))
    return select_target_rows(episode, sample_rows_by_class(episode.truth, np.ceil(sizes), rng))


def make_unknown_share_transform(share: float) -> Transform:
    """Make a transform that drops images until `share` are unknown, and retains one known and one unknown image."""

    def transform(episode: Episode, rng: np.random.Generator) -> Episode:
        known, unknown = (
            rng.permutation(np.flatnonzero(mask)) for mask in (_get_known_mask(episode), ~_get_known_mask(episode))
        )
        total = min(len(known) / (1 - share), len(unknown) / share)
        selected = known[: max(1, round(total * (1 - share)))], unknown[: max(1, round(total * share))]
        return select_target_rows(episode, np.concatenate(selected))

    return transform


def select_single_class(episode: Episode, rng: np.random.Generator) -> Episode:
    """Reduce the target to the first source class."""
    return select_target_rows(episode, np.flatnonzero(episode.truth.numpy() == 0))


def select_twenty_images(episode: Episode, rng: np.random.Generator) -> Episode:
    """Reduce the target to ten known images and ten unknown ones."""
    indices = [
        rng.permutation(np.flatnonzero(mask))[:10] for mask in (_get_known_mask(episode), ~_get_known_mask(episode))
    ]
    return select_target_rows(episode, np.concatenate(indices))


def add_near_duplicates(episode: Episode, rng: np.random.Generator) -> Episode:
    """Add copies of `COPIED_SHARE` of the target images, simulated by perturbing their embeddings."""
    image_count = len(episode.truth)
    originals = np.repeat(rng.permutation(image_count)[: round(COPIED_SHARE * image_count)], COPY_COUNT).tolist()
    distances = torch.from_numpy(rng.uniform(*COPY_DISTANCE, (len(originals), 1))).float()
    copies = F.normalize(
        episode.problem.target[originals] + distances * sample_noise(episode.problem, len(originals), rng)
    )
    problem = replace(episode.problem, target=torch.cat([episode.problem.target, copies]))
    return replace(episode, problem=problem, truth=torch.cat([episode.truth, episode.truth[originals]]))


def select_two_source_classes(episode: Episode, rng: np.random.Generator) -> Episode:
    """Reduce the source to two shared classes, and the target to those and two unknown ones."""
    first_unknown = len(episode.problem.classes)
    episode = select_source_rows(episode, np.flatnonzero(episode.problem.labels.numpy() < 2))
    episode = select_target_rows(
        episode, np.flatnonzero(np.isin(episode.truth.numpy(), [0, 1, first_unknown, first_unknown + 1]))
    )
    return replace(episode, problem=replace(episode.problem, classes=episode.problem.classes[:2]))


def select_three_source_images(episode: Episode, rng: np.random.Generator) -> Episode:
    """Reduce each source class to three images."""
    return select_source_rows(
        episode, sample_rows_by_class(episode.problem.labels, np.full(len(episode.problem.classes), 3), rng)
    )


SHAPES: dict[str, Transform] = {
    "Balanced": lambda episode, _: episode,
    "Long-tailed classes": apply_long_tail,
    "1% unknown": make_unknown_share_transform(0.01),
    "90% unknown": make_unknown_share_transform(0.9),
    "A single class": select_single_class,
    "20 images": select_twenty_images,
    "Near-duplicates": add_near_duplicates,
    "Two source classes": select_two_source_classes,
    "Three source images a class": select_three_source_images,
    "Numbers for names": lambda episode, _: replace_names_with_numbers(episode),
}


def measure_shapes(dataset: str, model: str) -> pd.DataFrame:
    """Score each of `SHAPES` on an OPDA task for each class order, cycling through the pairs of domains."""
    images, rows = load_image_set(dataset, model), []
    config = Config(method="tasc_plus", model=model, left_out=dataset)
    for order in SUITE_CLASS_ORDERS:
        pair = images.domain_pairs[order * len(images.domain_pairs) // len(SUITE_CLASS_ORDERS) - 1]
        balanced = make_episode(images, pair, images.benchmark.get_split("OPDA", order))
        for shape, transform in SHAPES.items():
            episode = transform(balanced, np.random.default_rng(order))
            fitted = fit(episode.problem, config)
            predictions = predict(config.method, fitted.state, episode.problem.target)
            labels = predictions.closed.numpy(), predictions.rejected.numpy()
            score = compute_blind_score(episode.truth.numpy(), len(episode.problem.classes), *labels)
            task = {"dataset": dataset, "encoder": images.encoder, "class_order": order, "shape": shape}
            rows.append(task | {"blind_score": score, "notices": len(fitted.info["notices"])})
    return pd.DataFrame(rows)
