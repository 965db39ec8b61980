"""Listing the images in a directory tree, and checking that its subdirectories are classes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from tasclib.data.image_formats import is_image
from tasclib.errors import InputError, format_truncated_list

_IGNORED_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}

# Words in the names of directories that are not classes.
_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training", "trainset", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "holdout"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled"), "unlabelled"),
}
_IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages"}
_MASK_WORDS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "ann", "anns", "gt", "groundtruth", "truth"),
    *("seg", "segs", "segmentation", "segmentations", "trimaps"),
}
_STOP_WORDS = {"set", "data", "dataset", "split", "dir", "ground", "class", "object"}


def _list_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(os.path.expanduser(directory)) as entries:
            visible = [entry for entry in entries if entry.name[0] != "." and entry.name not in _IGNORED_NAMES]
    except OSError as error:
        raise InputError(f"Can't read the directory {directory}: {error.strerror}") from error
    return sorted(visible, key=lambda entry: entry.name)


def list_subdirectories(directory: Path) -> list[Path]:
    """List the immediate subdirectories by name, without hidden and system directories."""
    return [Path(entry) for entry in _list_entries(directory) if entry.is_dir()]


def list_loose_images(directory: Path) -> list[str]:
    """List the images directly in `directory`."""
    return [entry.path for entry in _list_entries(directory) if is_image(entry.name) and not entry.is_dir()]


def walk_images(directory: str | Path, _ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield every image in the tree, following symbolic links but not cycles."""
    real_path = os.path.realpath(os.path.expanduser(directory))
    if real_path in _ancestors:
        return
    for entry in _list_entries(directory):
        if entry.is_dir():
            yield from walk_images(entry.path, _ancestors | {real_path})
        elif is_image(entry.name):
            yield entry.path


def find_class_root(directory: Path) -> Path:
    """Return the parent of the class directories: `directory`, or its only subdirectory if that is `images`."""
    directory = directory.expanduser()
    children = list_subdirectories(directory)
    has_images_level = [path.name.lower() for path in children] == ["images"] and list_subdirectories(children[0])
    return children[0] if has_images_level else directory


def list_images_by_class(directory: Path) -> dict[str, list[str]]:
    """Map the name of each class directory to the images in its tree."""
    ancestors = frozenset({os.path.realpath(directory.expanduser())})
    children = list_subdirectories(find_class_root(directory))
    return {
        path.name: list(walk_images(path, ancestors)) for path in children if os.path.realpath(path) not in ancestors
    }


def split_words(name: str) -> list[str]:
    """Split a name into lower-case words, without numbers: `TrainImages_2017` gives `train` and `images`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.lower())


def detect_split(name: str) -> str | None:
    """Return the split that a word of `name` denotes, such as `val` for `Validation_images`, or None."""
    return next((_SPLIT_BY_WORD[word] for word in split_words(name) if word in _SPLIT_BY_WORD), None)


def _get_content_words(name: str) -> set[str]:
    return set(split_words(name)) - _SPLIT_BY_WORD.keys() - _STOP_WORDS


def is_mask_directory(name: str) -> bool:
    """Return whether `name` denotes a directory of masks or annotations."""
    words = _get_content_words(name)
    return bool(words & _MASK_WORDS) and words <= _MASK_WORDS | _IMAGE_WORDS


def find_split_names(names: Iterable[str]) -> list[str]:
    """Return the names that differ only in their split, as `seg_train` and `seg_test`. A lone `train` is a class."""
    groups = defaultdict(list)
    for name in filter(detect_split, names):
        groups[frozenset(_get_content_words(name) - _IMAGE_WORDS)].append(name)
    return next((group for group in groups.values() if len(set(map(detect_split, group))) > 1), [])


def find_image_mask_pair(names: Iterable[str]) -> tuple[str, str] | None:
    """Return the names of an image directory and a mask or annotation directory, if `names` has both."""
    words_by_name = {name: _get_content_words(name) for name in names}
    images = [name for name, words in words_by_name.items() if words and words <= _IMAGE_WORDS]
    masks = list(filter(is_mask_directory, words_by_name))
    if not images:  # `train` beside `train_masks`
        mask_splits = set(map(detect_split, masks)) - {None}
        images = [name for name, words in words_by_name.items() if not words and detect_split(name) in mask_splits]
    return (images[0], masks[0]) if images and masks else None


def check_class_directories(directory: Path, names: list[str]) -> None:
    """Raise InputError if `names`, the subdirectories of `directory`, are splits or images beside masks."""
    is_single_split = len(names) == 1 and detect_split(names[0]) and not _get_content_words(names[0])
    are_folds = all(re.fullmatch(r"(fold|split)[\W_]?\d+", name.lower()) for name in names)
    if splits := names if is_single_split or are_folds else find_split_names(names):
        contents = f"splits ({format_truncated_list(splits)})"
        suggestion = directory / next((name for name in splits if detect_split(name) == "train"), splits[0])
    elif pair := find_image_mask_pair(names):
        contents, suggestion = f"images ({pair[0]}) beside masks or annotations ({pair[1]})", directory / pair[0]
    else:
        return
    raise InputError(f"The subdirectories of {directory} are {contents}, not classes. {_format_hint(suggestion)}")


def _format_hint(directory: Path) -> str:
    if list_subdirectories(directory):
        return f"Give {directory}{os.sep} instead."
    return f"Sort {directory}{os.sep} into one directory for each class and give that, or give a table of its labels."


def find_nested_directories(class_root: Path, images_per_class: Iterable[list[str]]) -> list[str]:
    """Return `<class>/<subdirectory>` for the classes that have most of their images in subdirectories.

    Such subdirectories may be the intended classes. Levels named `images` or after a split are not counted.
    """
    nested: list[str] = []
    for paths in images_per_class:
        parents = [os.path.dirname(path) for path in paths]
        relative = {parent: Path(parent).relative_to(class_root) for parent in dict.fromkeys(parents)}
        deeper = {parent: path for parent, path in relative.items() if not all(map(_is_layout_level, path.parts[1:]))}
        if 2 * sum(parent in deeper for parent in parents) > len(parents):
            nested += [path.as_posix() for path in deeper.values()]
    return nested


def _is_layout_level(name: str) -> bool:
    return bool(split_words(name)) and _get_content_words(name) <= _IMAGE_WORDS
