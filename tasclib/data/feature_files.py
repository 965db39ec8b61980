"""Reading a directory of <domain>.npz files of precomputed features as a benchmark."""

import zipfile
import zlib
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tasclib.data.benchmarks import Benchmark
from tasclib.data.catalogue import Catalogue, Domain
from tasclib.data.custom_benchmark import collect_duplicate_warnings, define_benchmark, emit_warnings, has_images
from tasclib.data.directories import detect_split, list_subdirectories
from tasclib.data.names import get_class_words, is_missing_label, match_name_list, normalize_text, sort_classes
from tasclib.errors import InputError, format_truncated_list
from tasclib.utils.storage import compute_digest


def list_feature_files(directory: Path) -> list[Path]:
    """List the .npz files, a training split first. The list is empty if `directory` has two domains of images."""
    files = sorted(directory.glob("[!.]*.npz", case_sensitive=False))
    if not files or sum(map(has_images, list_subdirectories(directory))) >= 2:
        return []
    if len(files) == 1:
        raise InputError(f"{directory} has only {files[0].name}. A benchmark needs two or more <domain>.npz files.")
    return sorted(files, key=lambda path: detect_split(path.stem) != "train")


def read_feature_layout(files: list[Path]) -> tuple[Benchmark, list[str], dict[str, str], list[list[int]]]:
    """Return the benchmark, its classes, its `class_names` option and each file's labels, without reading features."""
    labels_per_file = [_read_labels(file) for file in files]
    names_per_file = _match_class_names(files, labels_per_file)
    first_by_key: dict[str, tuple[str, str]] = {}  # the first label and name of each class
    for name_by_label in names_per_file:
        for label, name in name_by_label.items():
            first_by_key.setdefault(normalize_text(name), (label, name))
    rank = {label: index for index, label in enumerate(sort_classes(label for label, _ in first_by_key.values()))}
    classes = [name for _, name in sorted(first_by_key.values(), key=lambda first: rank[first[0]])]
    index_by_key = {normalize_text(name): index for index, name in enumerate(classes)}
    indices = [
        [index_by_key[normalize_text(names[label])] for label in labels]
        for labels, names in zip(labels_per_file, names_per_file)
    ]
    benchmark, class_names = define_benchmark(files[0].parent, [file.stem for file in files], classes)
    return replace(benchmark, has_features=True), classes, class_names, indices


def read_feature_benchmark(files: list[Path]) -> Catalogue:
    """Read each file's features and labels. Rows are sorted by content, so their order reveals no label."""
    benchmark, classes, class_names, labels_per_file = read_feature_layout(files)
    domains, widths = {}, {}
    for file, labels in zip(files, labels_per_file):
        features = _read_features(file, len(labels))
        digests, sorted_labels, rows = zip(*sorted(zip(map(compute_digest, features), labels, range(len(labels)))))
        domains[file.stem] = Domain(list(digests), list(sorted_labels), None, features[list(rows)])
        widths[file.name] = features.shape[1]
    if len(set(widths.values())) > 1:
        raise InputError(f"The features in {files[0].parent} differ in width: {widths}. Use one encoder for all.")
    emit_warnings(files[0].parent, collect_duplicate_warnings(domains))
    return Catalogue(benchmark, classes, domains, False, class_names, files[0].parent)


def _load_array(file: Path, key: str, is_optional: bool = False) -> Any:
    try:
        with open(file, "rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as arrays:
            keys, array = arrays.files, arrays.get(key)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Can't read `{key}` from {file}: {error}. Write arrays of numbers or of dtype=str with numpy.savez."
        ) from error
    if array is None and not is_optional:
        raise InputError(f"{file} needs the arrays `features` and `labels`. It has: {format_truncated_list(keys)}.")
    return array


def _convert_to_text(file: Path, key: str, array: np.ndarray) -> list[str]:
    if not array.size or np.squeeze(array).ndim > 1:
        raise InputError(f"`{key}` in {file} must be a non-empty vector, not an array of shape {array.shape}")
    values = array.ravel().tolist()
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]


def _read_labels(file: Path) -> list[str]:
    labels = _load_array(file, "labels")
    if labels.dtype.kind in "biuf":
        is_invalid = ~np.isfinite(labels) | (labels < 0) | (labels != np.floor(labels))
        labels = np.where(is_invalid, "", np.where(is_invalid, 0, labels).astype(np.int64).astype(str))
    texts = _convert_to_text(file, "labels", labels)
    missing = set(filter(is_missing_label, set(texts)))
    if rows := [row for row, text in enumerate(texts) if text in missing]:
        raise InputError(
            f"{file} has no valid label in row {format_truncated_list(rows)}. Labels are names or integers from 0 up."
        )
    return texts


def _read_class_names(file: Path) -> tuple[str, ...]:
    names = _load_array(file, "class_names", is_optional=True)
    return () if names is None else tuple(_convert_to_text(file, "class_names", names))


def _match_class_names(files: list[Path], labels_per_file: list[list[str]]) -> list[dict[str, str]]:
    """Map each file's labels to names. Files with equal `class_names`, or with none, share their numbering."""
    lists = [_read_class_names(file) for file in files]
    distinct = set(lists) - {()}
    if len(distinct) > 1 and () in lists:
        raise InputError(f"{files[lists.index(())]} needs `class_names`, since those of the other files differ")
    lists = [names or next(iter(distinct), ()) for names in lists]
    mappings = []
    for file, names in zip(files, lists):
        labels = sort_classes(chain(*(group for other, group in zip(lists, labels_per_file) if other == names)))
        are_indices = all(map(str.isdecimal, labels))
        if names and not are_indices and not set(labels) <= set(names):
            raise InputError(f"The labels in {file} must be integers that index `class_names`, or be among its names")
        try:
            mappings.append(match_name_list(labels, names) if names and are_indices else dict(zip(labels, labels)))
            if names:
                get_class_words(labels, mappings[-1], need_names=False)  # refuses blank and duplicate names
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
    return mappings


def _read_features(file: Path, row_count: int) -> np.ndarray:
    """Return float32 features [row_count, D]. Trailing axes of length 1, as pooling layers leave, are dropped."""
    array = _load_array(file, "features")
    if array.dtype.kind not in "biuf" or array.ndim < 2 or len(array) != row_count or set(array.shape[2:]) - {1}:
        raise InputError(
            f"`features` in {file} must be numbers of shape ({row_count}, width), with one row for each label, "
            f"not {array.dtype} of shape {array.shape}"
        )
    features = array.reshape(array.shape[:2]).astype(np.float32, copy=False)
    if len(rows := np.flatnonzero(~np.isfinite(features).all(1) | ~features.any(1))):
        raise InputError(f"`features` in {file} are zero or not finite in row {format_truncated_list(rows)}")
    return features
