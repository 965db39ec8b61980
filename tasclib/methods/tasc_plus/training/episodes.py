"""Episodes: tasks sampled from labelled image sets, in the shapes that real sources and targets have."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tasclib.data.benchmarks import SCENARIOS as STANDARD_SCENARIOS
from tasclib.data.benchmarks import Split
from tasclib.embeddings.means import class_means
from tasclib.methods.tasc_plus.training.image_sets import ImageSet
from tasclib.problem import Problem

# The share of the training tasks that each shape gets.
SHAPES = {"balanced": 0.32, "long tail": 0.12, "few unknown": 0.18, "most unknown": 0.05, "one class": 0.09}
SHAPES |= {"few images": 0.11, "few source images": 0.07, "few of both": 0.06}
SCENARIOS = ("OPDA", "ODA", "PDA", "CDA", "OPDA", "ODA")  # cycled; the first two have unknown classes
MANY_CLASS_PROBABILITY, MAX_CLASSES = 0.12, 36  # this share of the tasks may have more than MAX_CLASSES
SOURCE_IMAGES, TARGET_IMAGES, MIN_PER_CLASS = 500, 700, 12  # a domain's size, unless its classes would be smaller
TAIL_RATIO = 20.0  # of the largest class to the smallest
NUMBERED_PROBABILITY, AUGMENTED_PROBABILITY = (
    0.12,
    0.33,
)  # the shares of tasks with numbers for names, and with augmented embeddings
STYLE_LENGTH, STYLE_FADING = (0.2, 1.2), (0.0, 0.4)
NOISE_IMAGES = 400
STANDARD_IMAGES, FIRST_TRAINING_ORDER = 1_000, 100


@dataclass(frozen=True, repr=False)
class Episode:
    """A problem with its target's labels."""

    image_set: str
    encoder: str
    problem: Problem
    truth: Tensor  # [target images]: a source class's index, or a larger number for an unknown class


def make_episode(image_set: ImageSet, pair: tuple[str, str], split: Split) -> Episode:
    """Make an episode from all images of the classes in `split`, with the source and target domains in `pair`."""
    order = [*split.source, *split.target_private]
    index = torch.full((len(image_set.names),), -1)
    index[order] = torch.arange(len(order))

    def select_domain(domain: str, classes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        vectors, labels = image_set.domains[domain]
        is_selected = torch.isin(labels, torch.tensor(classes))
        return vectors[is_selected], index[labels[is_selected]]

    (source, labels), (target, truth) = select_domain(pair[0], split.source), select_domain(pair[1], split.target)
    names = [image_set.names[label] for label in split.source]
    return Episode(
        image_set.name, image_set.encoder, Problem(names, source, labels, target, image_set.vocabulary), truth
    )


def sample_rows_by_class(labels: Tensor, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample `sizes[c]` rows of each class c, or all that it has."""
    members = {label: np.flatnonzero(labels.numpy() == label) for label in labels.unique().tolist()}
    return np.concatenate([rng.permutation(rows)[: int(sizes[label])] for label, rows in members.items()])


def select_source_rows(episode: Episode, rows: np.ndarray) -> Episode:
    """Return the episode with only these source images."""
    problem = episode.problem
    return replace(episode, problem=replace(problem, source=problem.source[rows], labels=problem.labels[rows]))


def select_target_rows(episode: Episode, rows: np.ndarray) -> Episode:
    """Return the episode with only these target images."""
    return replace(
        episode, problem=replace(episode.problem, target=episode.problem.target[rows]), truth=episode.truth[rows]
    )


def replace_names_with_numbers(episode: Episode) -> Episode:
    """Return the episode with "0", "1" and so on as class names."""
    names = [str(label) for label in range(len(episode.problem.classes))]
    return replace(episode, problem=replace(episode.problem, classes=names))


def sample_noise(problem: Problem, count: int, rng: np.random.Generator) -> Tensor:
    """Sample offsets [count, D] in the directions in which the images vary, as long as the spread inside a class."""
    images = torch.cat([problem.source, problem.target])
    basis = images[rng.permutation(len(images))[:NOISE_IMAGES].tolist()] - images.mean(0)
    means = class_means(problem.source, problem.labels, len(problem.classes))
    spread = (problem.source - means[problem.labels]).square().sum(1).mean().sqrt()
    mixtures = torch.from_numpy(rng.standard_normal((count, len(basis)), dtype=np.float32))
    return spread * F.normalize(mixtures @ basis)


def _simulate_views(problem: Problem, images: Tensor, labels: Tensor, rng: np.random.Generator) -> Tensor:
    """Replace each class's `images` [N, D] by several noisy views of a few of them."""
    views_per_object, originals = rng.integers(2, 7), torch.arange(len(images))
    for label in labels.unique():
        rows = (labels == label).nonzero()[:, 0]
        object_count = max(2, len(rows) // int(views_per_object))
        originals[rows] = rows[torch.arange(len(rows)) % object_count]
    return F.normalize(images[originals] + rng.uniform(0.15, 0.7) * sample_noise(problem, len(images), rng))


def _simulate_shift(problem: Problem, truth: Tensor, rng: np.random.Generator) -> Tensor:
    """Translate the target as a whole, by class and by image."""
    global_offset = rng.uniform(0, 2.5) * sample_noise(problem, 1, rng)
    class_offsets = rng.uniform(0.2, 0.8) * sample_noise(problem, int(truth.max()) + 1, rng)[truth]
    image_offsets = rng.uniform(0, 0.7) * sample_noise(problem, len(truth), rng)
    return F.normalize(problem.target + rng.uniform(0.2, 1) * (global_offset + class_offsets + image_offsets))


def augment_episode(episode: Episode, rng: np.random.Generator) -> Episode:
    """Simulate a domain shift or several views of each object, which few real sets have."""
    problem = episode.problem
    kind = rng.choice(["source views", "target views", "both views", "shift"], p=[0.1, 0.2, 0.25, 0.45])
    if kind in ("source views", "both views"):
        problem = replace(problem, source=_simulate_views(episode.problem, problem.source, problem.labels, rng))
    if kind in ("target views", "both views"):
        problem = replace(problem, target=_simulate_views(episode.problem, problem.target, episode.truth, rng))
    if kind == "shift" or rng.random() < 0.4:
        problem = replace(problem, target=_simulate_shift(problem, episode.truth, rng))
    return replace(episode, problem=problem)


def _sample_split(class_count: int, scenario: str, shape: str, rng: np.random.Generator) -> Split:
    max_count = class_count if rng.random() < MANY_CLASS_PROBABILITY else min(class_count, MAX_CLASSES)
    count = rng.integers(3, 7) if shape == "few of both" else max(rng.integers(4, max_count + 1), rng.integers(4, 13))
    order = tuple(rng.permutation(class_count)[:count].tolist())
    source_count = int(np.clip(round(len(order) * rng.uniform(0.3, 0.75)), 2, len(order) - 1))
    shared_count = int(np.clip(round(source_count * rng.uniform(0.45, 0.85)), 1, source_count - 1))
    split = {
        "OPDA": Split(order[:shared_count], order[shared_count:source_count], order[source_count:]),
        "ODA": Split(order[:source_count], (), order[source_count:]),
        "PDA": Split(order[:source_count], order[source_count:], ()),
        "CDA": Split(order, (), ()),
    }[scenario]
    if shape == "one class":
        return Split(split.source[:1], split.source[1:], split.target_private[: rng.integers(2)])
    return split


def _sample_class_sizes(episode: Episode, shape: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Sample the number of images of each class, in the source and in the target."""
    known_count, present_count = len(episode.problem.classes), len(episode.truth.unique())
    class_count = max(known_count, int(episode.truth.max()) + 1)
    source_size = min(int(rng.integers(8, 80)), max(MIN_PER_CLASS, SOURCE_IMAGES // known_count))
    largest = int(episode.truth.bincount().max())
    target_size = min(int(rng.integers(10, 100)), max(MIN_PER_CLASS, TARGET_IMAGES // present_count), largest)
    source, target = np.full(class_count, source_size), np.full(class_count, float(target_size))
    if shape in ("few source images", "few of both"):
        source[:] = rng.integers(2, 7)
    if shape == "few of both":
        target[:] = rng.integers(3, 9)
    if shape == "long tail":
        target = np.maximum(1, target * TAIL_RATIO ** -rng.random(class_count))
    if shape == "few unknown":
        target[known_count:] = rng.choice([1, 1, 2, 3], class_count - known_count)
    if shape == "most unknown":
        target[:known_count] = rng.integers(2, 5)
    return source, target


def sample_random_episode(image_set: ImageSet, episode_index: int) -> Episode:
    """Sample a direction, classes, sizes and a shape. They depend only on the set, its encoder and `episode_index`."""
    rng = np.random.default_rng([episode_index, *f"{image_set.name}/{image_set.encoder}".encode()])
    source, target = image_set.domain_pairs[rng.integers(len(image_set.domain_pairs))]
    pair = (source, target) if rng.random() < 0.5 else (target, source)
    shape = str(rng.choice(list(SHAPES), p=list(SHAPES.values())))
    scenario = SCENARIOS[episode_index % (2 if shape.endswith("unknown") else len(SCENARIOS))]
    episode = make_episode(image_set, pair, _sample_split(len(image_set.names), scenario, shape, rng))

    source_sizes, target_sizes = _sample_class_sizes(episode, shape, rng)
    episode = select_source_rows(episode, sample_rows_by_class(episode.problem.labels, source_sizes, rng))
    rows = sample_rows_by_class(episode.truth, target_sizes, rng)
    episode = select_target_rows(
        episode, rng.permutation(rows)[: rng.integers(12, 40)] if shape == "few images" else rows
    )
    if rng.random() < NUMBERED_PROBABILITY:
        episode = replace_names_with_numbers(episode)
    return augment_episode(episode, rng) if rng.random() < AUGMENTED_PROBABILITY else episode


def sample_standard_episode(image_set: ImageSet, episode_index: int) -> Episode:
    """Sample an episode with one of the set's standard splits, in a class order that no table reports."""
    rng = np.random.default_rng([episode_index, *image_set.name.encode()])
    repetition, scenario = divmod(episode_index, len(STANDARD_SCENARIOS))
    source, target = image_set.domain_pairs[rng.integers(len(image_set.domain_pairs))]
    split = image_set.benchmark.get_split(STANDARD_SCENARIOS[scenario], FIRST_TRAINING_ORDER + episode_index)
    episode = make_episode(image_set, (target, source) if repetition % 2 else (source, target), split)
    sizes = np.full(len(image_set.names), max(MIN_PER_CLASS, STANDARD_IMAGES // len(image_set.names)))
    episode = select_source_rows(episode, sample_rows_by_class(episode.problem.labels, sizes, rng))
    return select_target_rows(episode, sample_rows_by_class(episode.truth, sizes, rng))


def sample_restyled_episode(image_set: ImageSet, episode_index: int) -> Episode:
    """Sample an episode with a simulated change of style, which disturbs image similarity more than the names.

    Each target class is translated in a random direction, by its own length. Such a direction is nearly orthogonal
    to the text embeddings.
    """
    rng = np.random.default_rng([episode_index, *f"{image_set.name}/{image_set.encoder}/restyled".encode()])
    scenario = STANDARD_SCENARIOS[episode_index % len(STANDARD_SCENARIOS)]
    pair = image_set.domain_pairs[rng.integers(len(image_set.domain_pairs))]
    episode = make_episode(
        image_set, pair, _sample_split(min(len(image_set.names), MAX_CLASSES), scenario, "balanced", rng)
    )
    source_sizes, target_sizes = _sample_class_sizes(episode, "balanced", rng)
    episode = select_source_rows(episode, sample_rows_by_class(episode.problem.labels, source_sizes, rng))
    episode = select_target_rows(episode, sample_rows_by_class(episode.truth, target_sizes, rng))

    problem, class_count = episode.problem, int(episode.truth.max()) + 1
    directions = torch.from_numpy(rng.standard_normal((class_count + 1, problem.target.shape[1]), dtype=np.float32))
    lengths = torch.from_numpy(rng.uniform(*STYLE_LENGTH, (class_count + 1, 1))).float()
    offsets = lengths * F.normalize(directions)
    # The classes contract, as sketches do, and then separate in directions that the source does not span.
    faded = torch.lerp(problem.target, problem.target.mean(0), rng.uniform(*STYLE_FADING))
    spread = (problem.target - problem.target.mean(0)).norm(dim=1).mean()
    target = F.normalize(faded + spread * (offsets[-1] + offsets[episode.truth]))
    return replace(episode, problem=replace(problem, target=target))
