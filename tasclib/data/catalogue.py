"""A benchmark's classes, and each domain's images and labels."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from tasclib.data.benchmarks import Benchmark, Split, normalize_name
from tasclib.errors import InputError
from tasclib.utils.storage import compute_digest, compute_file_digest, get_cache_directory, load_or_compute_json


@dataclass(frozen=True)
class Domain:
    """A domain's images, sorted by content digest so that neither layout nor file names affect a run."""

    digests: list[str]
    labels: list[int]
    paths: list[str] | None  # None where only embeddings or features exist
    features: np.ndarray | None = field(default=None, compare=False)  # [N, D], of a benchmark of .npz files

    @classmethod
    def from_files(cls, files: Sequence[tuple[str, int]]) -> Self:
        """Build a domain from each image's path and label."""
        paths, labels = [path for path, _ in files], [label for _, label in files]
        rows = sorted(zip(_compute_digests(paths), labels, paths))
        return cls([row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows])


@dataclass(frozen=True)
class Catalogue:
    """A benchmark's images and labels: the requested domains of a published one, and all domains of any other."""

    benchmark: Benchmark
    classes: list[str]  # directory names, in label order
    domains: dict[str, Domain]
    published: bool = True
    class_names: Mapping[str, str] = field(default_factory=dict)  # readable names, by directory name
    directory: Path | None = None  # of a custom benchmark

    @cached_property
    def keys(self) -> dict[str, str]:
        """The digest of each domain's images and labels."""
        names = [*map(normalize_name, self.classes)]
        return {
            name: compute_digest(names, "".join(domain.digests), domain.labels) for name, domain in self.domains.items()
        }

    @cached_property
    def contents_key(self) -> str:
        """The digest of all images, class names and splits."""
        splits = {
            name: [split.shared, split.source_private, split.target_private] if isinstance(split, Split) else split
            for name, split in self.benchmark.scenarios.items()
        }
        return compute_digest(self.keys, self.classes, dict(self.class_names), splits)

    def get_data_key(self, source: str, target: str) -> Any:
        """Return a JSON value that changes with the data of a task between these domains."""
        names = [*self.benchmark.list_pooled_domains(source), target] if self.published else []
        return [self.keys[name] for name in names] or self.contents_key

    def get_domain(self, name: str) -> Domain:
        """Return a domain, or the concatenation of the domains that a name such as "amazon+dslr" pools."""
        if name in self.domains:
            return self.domains[name]
        parts = [self.domains[part] for part in self.benchmark.list_pooled_domains(name)]
        features = [part.features for part in parts if part.features is not None]
        return Domain(
            [digest for part in parts for digest in part.digests],
            [label for part in parts for label in part.labels],
            [path for part in parts for path in part.paths or ()] or None,
            np.concatenate(features) if features else None,
        )

    @property
    def has_images(self) -> bool:
        """Whether the files are available, and not only their embeddings."""
        return all(domain.paths is not None for domain in self.domains.values())


def _compute_digests(paths: list[str]) -> list[str]:
    """Return the files' content digests, cached by their size, inode, mtime and ctime, which no program can reset."""
    try:
        versions = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for stat in map(os.stat, paths)]
        return load_or_compute_json(
            get_cache_directory() / "digests" / f"{compute_digest(versions)}.json",
            lambda: [*map(compute_file_digest, paths)],
        )
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Can't read {error.filename}: {error.strerror}") from error
