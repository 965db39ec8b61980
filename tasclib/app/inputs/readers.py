"""Reading a user's source and target, in any accepted form, as image paths or embeddings. Nothing is encoded here."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from tasclib.app.inputs import lists, memory
from tasclib.app.inputs.labels import (
    check_missing_labels,
    convert_label_array,
    get_declared_labels,
    has_numeric_keys,
    merge_spellings,
    resolve_labels,
)
from tasclib.app.inputs.text import read_lines
from tasclib.data import directories
from tasclib.data.image_formats import is_image
from tasclib.data.names import MAX_CLASSES, ClassNames, is_missing_label, normalize_text
from tasclib.data.pixels import find_decoding_error, has_several_pages
from tasclib.errors import InputError, format_truncated_list
from tasclib.utils.storage import PACKAGE

MIN_TARGET = 10
Images = list[str] | np.ndarray  # paths, or embeddings [N, D]


class InputWarning(UserWarning):
    """Part of an input is not used, or may have been read differently than intended."""


def read_images(images: Any, root: str | Path | None = None, path_column: str | None = None) -> Images:
    """Return image paths or embeddings [N, D], without labels.

    Parameters
    ----------
    images
        A directory tree, a list file, a table, an image file, a PIL image, or an iterable of these; a DataFrame of
        images; a torch or Hugging Face dataset; or an array of embeddings.
    root
        The directory where relative image paths start.
    path_column
        The column of images, if `images` is a table.
    """
    if isinstance(images, str | os.PathLike | Image.Image):
        images = [images]
    elif memory.is_dataset(images):
        images, _ = memory.read_dataset(images, path_column, None, prefer_numbers=False, needs_labels=False)
    elif _is_image_table(images, path_column):
        images, root = lists.read_paths(images, _resolve_root(root), path_column), None
    elif hasattr(images, "detach"):
        images = images.detach().cpu().float().numpy()
    elif not isinstance(images, Iterable):
        raise InputError(f"Expected a directory, a file, paths or embeddings, not {type(images).__name__}")
    items: Any = images if getattr(images, "ndim", 1) != 1 else list(map(memory.convert_to_path, images))
    if len(items) == 0:
        raise InputError("No images were given")
    if getattr(items, "ndim", 1) != 1 or not all(isinstance(item, str | os.PathLike) for item in items):
        return _convert_embeddings(items)
    root_directory = _resolve_root(root)
    paths = [path for item in items for path in _list_images(item, root_directory, path_column)]
    _warn_of_unread_pages(paths)
    return paths


def read_labelled(
    images: Any,
    labels: Any = None,
    root: str | Path | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    class_names: ClassNames | None = None,
) -> tuple[Images, list[Any]]:
    """Return images and one label for each.

    Parameters
    ----------
    images
        A directory of class directories, a labelled list, table, DataFrame or dataset, or a pair of images and
        labels. With `labels`, anything that `read_images` accepts.
    labels
        One label for each image.
    root, path_column
        As for `read_images`.
    label_column
        The column of labels, or one-hot columns separated by commas.
    class_names
        If it refers to numbers, a file's numeric labels are not replaced with directory names. A label such as `NA`
        is a class, and not a missing value, if it is a key.
    """
    if labels is None and isinstance(images, tuple) and len(images) == 2:
        images, labels = images
    _check_column_settings(images, labels, path_column, label_column)
    if labels is not None:
        images = read_images(images, root, path_column)
        return images, convert_label_array(labels, len(images))
    prefer_numbers = has_numeric_keys(class_names)
    if memory.is_dataset(images):
        paths, labels = memory.read_dataset(images, path_column, label_column, prefer_numbers, needs_labels=True)
        return read_images(paths, root), convert_label_array(labels, len(paths))
    is_frame = _is_image_table(images, path_column)
    if not is_frame and not isinstance(images, str | os.PathLike):
        raise InputError("A source given as paths, PIL images or embeddings needs `labels`")
    path = Path("DataFrame") if is_frame else _require_path(images)
    if not is_frame and path.is_dir():
        paths, labels = _read_class_directories(path, class_names)
    else:
        source = images if is_frame else path
        entries = lists.read_labelled(source, _resolve_root(root), path_column, label_column, prefer_numbers)
        paths, labels = [entry.path for entry in entries], resolve_labels(path, entries, class_names)
        if label_column is None and len(splits := directories.find_split_names(set(labels))) == len(set(labels)):
            raise InputError(
                f"The labels in {path} are splits ({format_truncated_list(sorted(splits))}), not classes. "
                "Give a table with a column of classes, and name it with label_column (--label-column)."
            )
        if is_frame and any(list(map(str, column)) == labels for _, column in images.select_dtypes(int).items()):
            labels = list(map(int, labels))
    _warn_of_unread_pages(paths)
    return paths, labels


def read_source(
    images: Any,
    labels: Any = None,
    root: str | Path | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    class_names: ClassNames | None = None,
) -> tuple[Images, list[Any]]:
    """Call `read_labelled`, and check that the labels can define a source's classes."""
    has_label_array = labels is not None or isinstance(images, tuple) or memory.is_dataset(images)
    images, labels = read_labelled(images, labels, root, path_column, label_column, class_names)
    if has_label_array and isinstance(labels[0], str):
        check_missing_labels(dict(enumerate(labels)), class_names, "`labels` has no label in row")
        if class_names is None:  # otherwise it may distinguish labels such as `a` and `A`
            labels = merge_spellings(labels, normalize_text)
    check_classes(labels)
    return images, labels


def check_classes(labels: list[Any]) -> None:
    """Raise InputError unless there are from 2 to `MAX_CLASSES` distinct labels."""
    if (class_count := len(set(labels))) < 2:
        raise InputError(f"The source has only one class, {labels[0]!r}; it needs at least two")
    if class_count > MAX_CLASSES:
        raise InputError(f"The source has {class_count:,} classes; the limit is {MAX_CLASSES:,}")


def check_target(count: int) -> None:
    """Raise InputError if `count` readable images are too few to fit on."""
    if count < MIN_TARGET:
        raise InputError(f"The target has too few images: {count} readable, where fitting needs at least {MIN_TARGET}")


def read_phrases(phrases: str | os.PathLike[str] | Iterable[str] | None, setting: str) -> list[str] | None:
    """Return the distinct phrases of an iterable, or of a text file with one to a line. Errors name `setting`."""
    if phrases is None:
        return None
    lines = read_lines(_require_path(phrases)) if isinstance(phrases, str | os.PathLike) else phrases
    if not (distinct := list(dict.fromkeys(" ".join(str(line).split()) for line in lines if str(line).strip()))):
        raise InputError(f"{setting} is empty")
    return distinct


def _is_image_table(images: Any, path_column: str | None) -> bool:
    """Return whether `images` is a DataFrame that lists images. One that holds only numbers is embeddings."""
    if not isinstance(images, pd.DataFrame):
        return False
    return path_column in images or not all(map(pd.api.types.is_numeric_dtype, images.infer_objects().dtypes))


def _warn(message: str) -> None:
    warnings.warn(message, InputWarning, skip_file_prefixes=(str(PACKAGE),))


def _warn_of_unread_pages(paths: list[str]) -> None:
    if files := list(filter(has_several_pages, dict.fromkeys(paths))):
        _warn(
            f"Only the first page or frame is read from {len(files)} of the files: {format_truncated_list(files)}. "
            "Save each page as a separate image to use the others."
        )


def _require_path(path: str | os.PathLike[str]) -> Path:
    expanded = os.path.expanduser(path)
    if not os.path.exists(expanded):
        raise InputError(f"There is no file or directory {str(path)!r}")
    return Path(expanded)


def _resolve_root(root: str | Path | None) -> Path | None:
    if not root:
        return None
    if not (directory := _require_path(root)).is_dir():
        raise InputError(f"`root` must be the directory where the listed paths start, but {directory} is a file")
    return directory


def _list_images(item: str | os.PathLike[str], root: Path | None, path_column: str | None) -> list[str]:
    item = os.path.expanduser(item)
    if root and is_image(item) and os.path.exists(under_root := os.path.join(root, item)):
        if os.path.exists(item) and not os.path.samefile(item, under_root):
            raise InputError(f"{item} could be {os.path.abspath(item)} or {under_root}. Give its full path.")
        item = under_root
    if not (path := _require_path(item)).is_dir():
        return [str(path)] if is_image(path.name) else lists.read_paths(path, root, path_column)
    if not (paths := list(directories.walk_images(path))):
        raise InputError(f"There are no images in {path}")
    return paths


def _convert_embeddings(embeddings: Any) -> np.ndarray:
    try:
        array = np.atleast_2d(np.asarray(embeddings, dtype=np.float32))
    except (TypeError, ValueError) as error:
        raise InputError(f"Expected paths, or embeddings of shape (images, dimensions): {error}") from error
    if array.ndim != 2:
        raise InputError(f"Embeddings must have the shape (images, dimensions), not {array.shape}")
    if len(invalid_rows := np.flatnonzero(~np.isfinite(array).all(1) | ~array.any(1))):
        raise InputError(f"Embeddings are zero or not finite in row {format_truncated_list(invalid_rows)}")
    return array


def _check_column_settings(images: Any, labels: Any, path_column: str | None, label_column: str | None) -> None:
    """Refuse a `path_column` or `label_column` that would have no effect."""
    if label_column is not None and labels is not None:
        raise InputError("Both `labels` and label_column give the source's labels. Leave one out.")
    setting, value = ("label_column", label_column) if path_column is None else ("path_column", path_column)
    if value is None or memory.is_dataset(images) or _is_image_table(images, path_column):
        return
    is_path = isinstance(images, str | os.PathLike)
    is_list_file = is_path and not is_image(str(images)) and not _require_path(images).is_dir()
    # Without `labels`, `lists.read_labelled` checks that the file has the column.
    if not is_list_file or (labels is not None and not lists.is_table(_require_path(images), path_column)):
        source = images if is_path else "the source"
        raise InputError(f"{setting}={value!r} names a table's column, but {source} is not a table. Leave it out.")


def _read_class_directories(directory: Path, class_names: ClassNames | None) -> tuple[list[str], list[str]]:
    root = directories.find_class_root(directory)
    class_directories = directories.list_subdirectories(root)
    directories.check_class_directories(root, [path.name for path in class_directories])
    for path in class_directories:
        if pair := directories.find_image_mask_pair(child.name for child in directories.list_subdirectories(path)):
            raise InputError(
                f"The class directory {path} holds images ({pair[0]}) beside masks or annotations ({pair[1]}). "
                "Move those out of the class directories, or give a list of the images and their labels."
            )
    if not (by_class := directories.list_images_by_class(directory)):
        raise InputError(f"{directory} has no class directories. Give one for each class, or a table of the labels.")
    if empty := [name for name, paths in by_class.items() if all(map(find_decoding_error, paths))]:
        reasons = [f"{path} ({find_decoding_error(path)})" for name in empty for path in by_class[name][:1]]
        raise InputError(
            f"The class directory {format_truncated_list(empty)} in {directory} is empty, or holds no readable image"
            + (f": {format_truncated_list(reasons)}" if reasons else "")
        )
    _check_placeholder_directories(root, by_class.keys() - get_declared_labels(class_names))
    if loose := directories.list_loose_images(directory):
        _warn(f"These images are in no class directory, and are not used: {format_truncated_list(loose)}")
    if nested := directories.find_nested_directories(root, by_class.values()):
        _warn(
            f"The classes are the subdirectories of {root} ({format_truncated_list(by_class)}), and not the deeper "
            f"directories {format_truncated_list(nested, 12)}. If those are the classes, give one directory that "
            f"holds them, such as {root / Path(nested[0]).parent}, or a table of the labels."
        )
    return [path for paths in by_class.values() for path in paths], [name for name in by_class for _ in by_class[name]]


def _check_placeholder_directories(root: Path, names: Iterable[str]) -> None:
    """Refuse a class directory named `unlabelled`. Names such as `NA` or `-` may be classes, and get a warning."""
    for name in sorted(filter(is_missing_label, names)):
        message = f"The name of {root / name} denotes a missing label"
        hint = "Move it out of the source, or name it in a class_names mapping if it is a class."
        if "label" in name.lower():
            raise InputError(f"{message}. {hint}")
        _warn(f"{message}, but it is used as a class. {hint}")
