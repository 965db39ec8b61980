"""Resolving the `dataset` setting to a published benchmark, a directory, or a sample shipped with the package."""

import os
from pathlib import Path

from tasclib.data import shipped
from tasclib.data.benchmarks import BENCHMARKS, SAMPLES, Benchmark
from tasclib.data.catalogue import Catalogue
from tasclib.data.custom_benchmark import read_custom_benchmark, read_layout
from tasclib.data.directories import list_subdirectories
from tasclib.data.feature_files import list_feature_files, read_feature_benchmark, read_feature_layout
from tasclib.data.published import find_dataset_directory, read_published
from tasclib.errors import InputError, make_unknown_name_error
from tasclib.utils.storage import get_data_directory


def is_path(dataset: str) -> bool:
    """Return whether `dataset` can only be a path, and not a name."""
    return os.path.basename(dataset) != dataset or dataset in (".", "..", "~")


def resolve_dataset_path(dataset: str, base: Path) -> str:
    """Return the absolute path if `dataset` is a directory relative to `base`. A known name is returned unchanged."""
    directory = base / Path(dataset).expanduser()
    if is_path(dataset):
        return os.path.abspath(directory)
    if dataset in BENCHMARKS or dataset in SAMPLES or not dataset or not directory.is_dir():
        return dataset
    in_data_directory = get_data_directory() / dataset
    if in_data_directory.is_dir() and not in_data_directory.samefile(directory):
        raise InputError(f"dataset={dataset} could be {directory} or {in_data_directory}. Give its full path.")
    return os.path.abspath(directory)


def find_custom_directory(dataset: str) -> Path | None:
    """Return the directory of a custom benchmark or sample, or None for a sample whose images are absent."""
    dataset = resolve_dataset_path(dataset, Path.cwd())
    if is_path(dataset):
        if not os.path.isdir(dataset):
            raise InputError(f"dataset: there is no directory {dataset}")
        return Path(dataset)
    if dataset and (get_data_directory() / dataset).is_dir():
        return get_data_directory() / dataset
    if dataset in SAMPLES:
        return None
    available = list_subdirectories(get_data_directory()) if get_data_directory().is_dir() else []
    raise make_unknown_name_error("dataset", dataset, [*BENCHMARKS, *SAMPLES, *(path.name for path in available)])


def find_benchmark(dataset: str) -> Benchmark:
    """Return the domains and splits of `dataset`, without reading any image."""
    if dataset in BENCHMARKS:
        return BENCHMARKS[dataset]
    directory = find_custom_directory(dataset)
    if directory and (files := list_feature_files(directory)):
        return read_feature_layout(files)[0]
    return read_layout(directory).benchmark if directory else SAMPLES[dataset]


def read_catalogue(dataset: str, domains: tuple[str, ...]) -> Catalogue:
    """Read the images and labels of at least `domains`. Raise MissingDataError if they are absent and not shipped."""
    if dataset in BENCHMARKS:
        root = find_dataset_directory(dataset)
        if root is None and dataset in shipped.NAMES:
            return shipped.load_catalogue(dataset)
        return read_published(dataset, root, domains)
    directory = find_custom_directory(dataset)
    if directory and (files := list_feature_files(directory)):
        return read_feature_benchmark(files)
    return read_custom_benchmark(read_layout(directory)) if directory else shipped.load_catalogue(dataset)
