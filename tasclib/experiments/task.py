"""A benchmark task: the problem that a method gets, and the truth that only evaluation gets."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tasclib.config import Config
from tasclib.data import shipped
from tasclib.data.benchmarks import MIN_SOURCE_CLASSES
from tasclib.data.catalogue import Catalogue
from tasclib.data.datasets import read_catalogue
from tasclib.data.names import get_class_words
from tasclib.embeddings import precision
from tasclib.embeddings.images import embed_files
from tasclib.embeddings.loading import load_encoder
from tasclib.embeddings.store import l2_normalize
from tasclib.embeddings.vocabulary import load_vocabulary
from tasclib.errors import InputError
from tasclib.experiments.identity import check_available, resolve_config, uses_shipped_embeddings
from tasclib.problem import Pixels, Problem

_COMPARISON_IMAGE_COUNT = 8


@dataclass(frozen=True, repr=False)
class Task:
    """A problem with its ground truth. A method gets `problem` alone."""

    problem: Problem
    truth: np.ndarray  # [target images], indices into `names`
    names: list[str]  # the source classes, then the target-private ones
    source_paths: list[str] | None = None  # None where the images are unavailable
    target_paths: list[str] | None = None
    is_shipped: bool = False  # whether the embeddings came with the package

    @property
    def target_classes(self) -> list[str]:
        """The names of the classes that the target has."""
        return [self.names[label] for label in np.unique(self.truth)]

    def tabulate_classes(self) -> pd.DataFrame:
        """Tabulate each class's role and its image counts."""
        source = np.bincount(self.problem.labels.numpy(), minlength=len(self.names))
        target = np.bincount(self.truth, minlength=len(self.names))
        role = np.select([source == 0, target == 0], ["target-private", "source-private"], "shared")
        return pd.DataFrame({"name": self.names, "role": role, "source": source, "target": target})

    def describe_origin(self) -> str:
        """Describe the embeddings' origin. Shipped ones are compared with a few images, if those are available."""
        if not self.is_shipped:
            return "These embeddings were computed from the images."
        if self.target_paths is None:
            return "These embeddings ship with the package."
        paths = self.target_paths[:_COMPARISON_IMAGE_COUNT]
        computed = embed_files(self.problem.image_encoder, paths).require_all(paths)
        cosine = (computed * self.problem.target[: len(paths)]).sum(1).min()
        return f"These embeddings ship with the package. A sample encoded here matches them to cosine {cosine:.4f}."


def load_task(config: Config, catalogue: Catalogue | None = None) -> Task:
    """Load the task of `config`, from the shipped embeddings if they match its encoder and images.

    `catalogue` is the data set's, if it has been read already.
    """
    config = resolve_config(config, catalogue.benchmark if catalogue else None)
    catalogue = catalogue or read_catalogue(config.dataset, (config.source, config.target))
    check_available(config, catalogue)
    split = catalogue.benchmark.get_split(config.scenario, config.class_order)
    in_source = set(catalogue.get_domain(config.source).labels)
    known = [label for label in split.source if label in in_source]
    order = [*known, *split.target_private]
    in_target = [label for label in split.target if label in order]
    has_shared = set(known) & set(in_target) & set(catalogue.domains[config.target].labels)
    if not has_shared or len(known) < min(MIN_SOURCE_CLASSES, len(split.source)):
        raise InputError(f"{config.source} and {config.target} have images of too few classes for {config.scenario}")

    is_shipped = uses_shipped_embeddings(config, catalogue)
    if config.precision == "auto" and precision.resolve_precision(config.encoder) == "int8":
        config = config.replace(precision="float")  # a run's key must mean the same on every machine
    image_encoder = load_encoder(config.encoder)
    encoders = load_vocabulary(config) if config.encoder.has_text_encoder else image_encoder

    def load_domain(domain: str, labels: list[int]) -> tuple[Tensor, Tensor, list[str] | None]:
        """Return embeddings [N, D], indices into `order` [N], and paths."""
        images, index = catalogue.get_domain(domain), {label: order.index(label) for label in labels}
        rows = [row for row, label in enumerate(images.labels) if label in index]
        paths = [images.paths[row] for row in rows] if images.paths else None
        if is_shipped:
            vectors = l2_normalize(shipped.load_vectors(Path(config.dataset).name, domain)[rows])
        elif images.features is not None:
            features = images.features[rows]
            vectors = l2_normalize(features / np.abs(features).max(1, keepdims=True))  # the norm can't overflow
        else:
            digests = [images.digests[row] for row in rows]
            vectors = embed_files(image_encoder, paths or [], digests).require_all(paths or [])
        return vectors, torch.tensor([index[images.labels[row]] for row in rows]), paths

    source, labels, source_paths = load_domain(config.source, known)
    target, truth, target_paths = load_domain(config.target, in_target)
    words = get_class_words(catalogue.classes, catalogue.class_names, need_names=False)
    names = [words[label] for label in order]
    source_pixels, target_pixels = (Pixels(paths) if paths else None for paths in (source_paths, target_paths))
    problem = Problem(names[: len(known)], source, labels, target, encoders, source_pixels, target_pixels)
    return Task(problem, truth.numpy(), names, source_paths, target_paths, is_shipped)
