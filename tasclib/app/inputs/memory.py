"""Converting PIL images, torch datasets and Hugging Face datasets to image files and labels.

Images that have no file are written losslessly to the cache, named by their contents. Every later stage then works on
paths, whatever form the images came in.
"""

import hashlib
import io
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from PIL import ExifTags, Image

from tasclib.app.inputs.columns import LABEL_NAMES, PATH_NAMES
from tasclib.data.benchmarks import normalize_name
from tasclib.data.image_formats import is_image
from tasclib.data.names import parse_number
from tasclib.errors import InputError, format_truncated_list
from tasclib.utils.storage import get_cache_directory, write_bytes

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_MAX_UNCOMPRESSED_PIXELS = 256 * 256  # smaller images are stored as BMP, which is much faster to write than PNG


def convert_to_path(image: Any) -> Any:
    """Return the path of a file that holds a PIL image. Any other value is returned unchanged."""
    if not isinstance(image, Image.Image):
        return image
    # An image with pending tiles has not been loaded, so it can't have been modified since it was opened.
    is_unmodified = getattr(image, "tile", None) and image.tell() == 0
    if is_unmodified and is_image(path := os.fsdecode(getattr(image, "filename", ""))) and os.path.isfile(path):
        return path
    content, exif = io.BytesIO(), Image.Exif()
    try:
        image.load()
        with suppress(Exception):  # most images have no orientation, and malformed metadata is ignored
            exif[ExifTags.Base.Orientation] = int(image.getexif()[ExifTags.Base.Orientation])
        if image.mode == "RGB" and not exif and image.width * image.height <= _MAX_UNCOMPRESSED_PIXELS:
            file_format = "bmp"
        elif image.mode in _PNG_MODES:
            file_format = "png"
        elif image.mode.startswith(("I", "F")):
            file_format = "tiff"
        else:
            file_format, image = "png", image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.save(content, file_format, compress_level=1, exif=exif)
    except (OSError, ValueError, AssertionError) as error:
        raise InputError(f"Can't read the PIL image {getattr(image, 'filename', '') or image}: {error}") from error
    return _store_file(content.getvalue(), f".{file_format}")


def _store_file(content: bytes, suffix: str) -> str:
    path = get_cache_directory() / "inputs" / (hashlib.sha256(content).hexdigest()[:32] + suffix)
    if not path.exists():
        write_bytes(path, content)
    return str(path)


def is_dataset(value: Any) -> bool:
    """Return whether `value` is a torch or Hugging Face dataset, without importing either library."""
    return hasattr(value, "cast_column") or any(
        (base.__module__, base.__name__) == ("torch.utils.data.dataset", "Dataset") for base in type(value).__mro__
    )


def read_dataset(
    dataset: Any, path_column: str | None, label_column: str | None, prefer_numbers: bool, needs_labels: bool
) -> tuple[list[str], list[Any]]:
    """Return the image files of a dataset, and its labels if `needs_labels`.

    Class indices are replaced with the dataset's class names, unless `prefer_numbers` is true and those are words.
    """
    if isinstance(dataset, Mapping):
        raise InputError(f"Select one split of the DatasetDict: {format_truncated_list(dataset)}")
    items, names_by_key = _list_items(dataset)
    paths, labels = [], []
    for row, item in enumerate(items):
        item = item if isinstance(item, Mapping | tuple | list) else (item,)
        if row == 0:
            image_key, label_key = _select_keys(item, path_column, label_column, names_by_key, needs_labels)
        paths.append(_convert_item(item[image_key], row))
        if needs_labels:
            labels.append(_name_label(item[label_key], names_by_key.get(label_key), prefer_numbers))
    return paths, labels


def _list_items(dataset: Any) -> tuple[Any, dict[Any, Any]]:
    """Return the items, with undecoded images where possible, and the class names by the label's key in an item."""
    if hasattr(dataset, "cast_column"):
        dataset, features = dataset.with_format(None), dataset.features or {}
        for name, feature in features.items():
            if type(feature).__name__ == "Image":
                dataset = dataset.cast_column(name, replace(feature, decode=False))
        return dataset, {name: getattr(feature, "names", None) for name, feature in features.items()}

    from torch.utils.data import IterableDataset, Subset
    from torchvision.datasets import DatasetFolder

    if isinstance(dataset, IterableDataset):
        return dataset, {}
    indices = list(range(len(dataset)))
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    has_indices = getattr(dataset, "target_transform", None) is None
    has_files = type(dataset).__getitem__ is DatasetFolder.__getitem__ and has_indices
    items = map((dataset.samples if has_files else dataset).__getitem__, indices)
    return items, {1: getattr(dataset, "classes", None) if has_indices else None}


def _select_keys(
    item: Any, path_column: str | None, label_column: str | None, names_by_key: dict[Any, Any], needs_labels: bool
) -> tuple[Any, Any]:
    """Return the keys of the image and the label in a dataset's item."""
    if not isinstance(item, Mapping):
        if needs_labels and (len(item) < 2 or path_column or label_column):
            raise InputError(
                "The dataset's items must be (image, label) pairs, with path_column and label_column unset"
            )
        return 0, 1

    def select_key(setting: str, requested: str | None, typed: list[str], default_names: tuple[str, ...]) -> str:
        keys = [requested] if requested else typed or [key for key in item if normalize_name(key) in default_names]
        if len(keys) != 1 or keys[0] not in item:
            raise InputError(f"Set {setting} to one of the dataset's columns: {format_truncated_list(item, 30)}")
        return keys[0]

    images = [key for key, value in item.items() if isinstance(value, Image.Image) or _is_encoded_image(value)]
    classes = [key for key in item if names_by_key.get(key)]
    classes = [key for key in item if normalize_name(key) == "label"] or classes
    label_key = select_key("label_column", label_column, classes, LABEL_NAMES) if needs_labels else None
    return select_key("path_column", path_column, images, PATH_NAMES), label_key


def _is_encoded_image(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}  # as Hugging Face stores it


def _convert_item(image: Any, row: int) -> str:
    if _is_encoded_image(image):
        content, image = image["bytes"], image["path"]
        if content:  # decoding goes by the contents, so an inexact suffix is harmless
            return _store_file(content, ".jpg" if content.startswith(b"\xff\xd8") else ".png")
    if getattr(image, "ndim", 0) in (2, 3):
        from torchvision.transforms.functional import to_pil_image

        is_displayable = str(image.dtype).endswith("uint8") or 0 <= image.min() <= image.max() <= 1
        with suppress(TypeError, ValueError):
            image = to_pil_image(image) if is_displayable else image
    if not isinstance(path := convert_to_path(image), str | os.PathLike):
        raise InputError(
            f"Item {row} of the dataset is a {type(image).__name__}, and not a path, a PIL image, or pixels that are "
            "uint8 or within 0..1. Remove the dataset's normalisation: the encoder applies its own."
        )
    return os.fspath(path)


def _name_label(label: Any, names: Any, prefer_numbers: bool) -> Any:
    label = label.tolist() if hasattr(label, "tolist") else label
    if not isinstance(label, int) or not isinstance(names, list | tuple):
        return label
    if not 0 <= label < len(names):  # Hugging Face uses -1 for an unlabelled image
        return None
    return label if prefer_numbers and parse_number(names[label]) is None else names[label]
