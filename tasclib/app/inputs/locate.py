"""Resolving a list's paths to files. One rule applies to the whole list, and two matching rules are an error."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from tasclib.data.benchmarks import normalize_name
from tasclib.data.directories import (
    detect_split,
    is_mask_directory,
    list_loose_images,
    list_subdirectories,
    split_words,
)
from tasclib.data.image_formats import is_image, is_standard_image
from tasclib.data.names import normalize_unicode
from tasclib.errors import InputError, format_truncated_list

LOCAL_FILES = "/data/local-files/?d="  # Label Studio's URL prefix for a file under its document root
_SAMPLE_PATH_COUNT = 300  # rules other than the default are tried on about this many paths
_MAX_SUBDIRECTORIES = 30  # more subdirectories than this beside a list are classes, and are not searched
_IMAGES = "images"
_EXTERNAL_PATH = re.compile(r"/|\.\./|\w+:/")  # absolute on any system, or starting with `..`


@dataclass(frozen=True)
class _Rule:
    """A mapping from listed paths to local paths."""

    base: Path
    strip_count: int = 0  # leading components to remove
    remove_images: bool = False  # remove every `images` component
    images_index: int | None = None  # then insert one at this index

    def map_path(self, path: str) -> str:
        if self.strip_count or self.remove_images:
            parts = _split_path(path)[self.strip_count :]
            parts = [part for part in parts if part != _IMAGES or not self.remove_images]
            if self.images_index is not None:
                parts.insert(self.images_index, _IMAGES)
            path = "/".join(parts)
        joined = os.path.join(self.base, path)
        return joined if ".." in path else os.path.normpath(joined)  # `..` after a link is not the link's parent


class _FileIndex:
    """A lookup of files by path, with or without the image suffix. Each directory is listed at most once."""

    def __init__(self) -> None:
        self._index_directory = cache(_index_directory)

    def find_matches(self, rule: _Rule, listed_path: str) -> list[str]:
        path = rule.map_path(listed_path)
        if is_image(path) and os.path.isfile(path):
            return [path]
        directory, name = os.path.split(path)
        if matches := self._index_directory(directory).get(normalize_unicode(name)):
            return list(filter(is_standard_image, matches)) or matches  # an id means the JPEG, not its raw file
        return [path] if os.path.isfile(path) else []


def _index_directory(directory: str) -> dict[str, list[str]]:
    """Map each image's file name, and its stem, to the paths that have it."""
    index = defaultdict(list)
    with suppress(OSError, ValueError):
        for name in sorted(filter(is_image, os.listdir(directory or "."))):
            if os.path.isfile(path := os.path.join(directory, name)):
                index[normalize_unicode(name)].append(path)
                index[normalize_unicode(os.path.splitext(name)[0])].append(path)
    return index


def decode_label_studio_path(path: str) -> str:
    """Convert Label Studio's URL of a local file to a path. Other text is returned unchanged."""
    return unquote(path.removeprefix(LOCAL_FILES)) if path.startswith(LOCAL_FILES) else path


def locate_files(
    file: Path, listed: dict[int, str], root: Path | None, optional_lines: Collection[int] = ()
) -> dict[int, str]:
    """Return the existing file for each line of a list.

    Parameters
    ----------
    file, listed
        The list file, and its paths or ids by line number.
    root
        The directory where relative paths start. None searches around `file`.
    optional_lines
        Lines that are omitted, and not refused, if their file does not exist.
    """
    if empty_lines := [line for line, path in listed.items() if not path]:
        raise InputError(f"{file}, line {empty_lines[0]}: the path is empty. Fill in or remove that line.")
    paths = {line: _normalize_path(path) for line, path in listed.items()}
    required = [path for line, path in paths.items() if line not in optional_lines]
    index = _FileIndex()
    rule = _select_rule(file, required or list(paths.values()), root, index)

    files, missing = {}, []
    for line, path in paths.items():
        if len(matches := index.find_matches(rule, path)) > 1:
            raise InputError(f"{file}, line {line}: {path} could be {' or '.join(matches)}. Give the suffix.")
        if matches:
            files[line] = matches[0]
        elif line not in optional_lines:
            missing.append(f"{listed[line]} (line {line})")
    if missing:
        raise InputError(
            f"{file} lists files that don't exist: {format_truncated_list(missing)}. Looked in {rule.base.absolute()}. "
            "Restore the files, correct those lines, or set `root` to the directory where the paths start."
        )
    return files


def _normalize_path(path: str) -> str:
    path = decode_label_studio_path(path).replace("\\", "/")
    return os.path.expanduser(path).replace("\\", "/") if path.startswith("~") else path


def _split_path(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def _select_rule(file: Path, paths: list[str], root: Path | None, index: _FileIndex) -> _Rule:
    """Select the first kind of rule that finds any file: the default, another base directory, or a rewritten path."""
    default = _Rule(root or file.parent)
    relative = [path for path in paths if not os.path.isabs(path)] or paths
    if not paths or any(index.find_matches(default, path) for path in relative):
        return default
    sample = relative[:: max(1, len(relative) // _SAMPLE_PATH_COUNT)]

    def match_rules(rules: Iterator[_Rule]) -> dict[tuple[str, ...], _Rule]:
        """Map each distinct, non-empty result on the sample to the first rule that gives it."""
        rule_by_files: dict[tuple[str, ...], _Rule] = {}
        for rule in rules:
            if files := tuple(os.path.realpath(match) for path in sample for match in index.find_matches(rule, path)):
                rule_by_files.setdefault(files, rule)
        return rule_by_files

    bases = [] if root else [Path(os.path.abspath(default.base)).parent, Path()]
    bases += _list_candidate_subdirectories(file, default.base, sample)
    rules = match_rules(map(_Rule, bases))
    if not rules and not any(os.path.isabs(path) and index.find_matches(default, path) for path in paths):
        rules = match_rules(_generate_rewriting_rules([default.base, *bases], paths))
    if len(rules) > 1:
        raise InputError(
            f"The paths in {file} match more than one directory: {format_truncated_list(files[0] for files in rules)}. "
            "Set `root` to the directory where they start, or put each file's directory in its path."
        )
    return next(iter(rules.values()), default)


def _list_candidate_subdirectories(file: Path, base: Path, paths: list[str]) -> list[Path]:
    """List the subdirectories of `base` where the paths may start: those named like the list (`train.csv`, `train/`).

    Otherwise, bare file names may be in any subdirectory that holds neither masks nor another split.
    """
    directories = [path for path in list_subdirectories(base) if not is_mask_directory(path.name)]
    list_names = {*split_words(file.stem), *map(normalize_name, [file.stem, *re.split(r"[\W_]", file.stem)])}
    same_name = [path for path in directories if normalize_name(path.name) in list_names]
    if same_name or len(directories) > _MAX_SUBDIRECTORIES or any(len(_split_path(path)) > 1 for path in paths):
        return same_name
    if split := detect_split(file.stem):
        same_split = [path for path in directories if detect_split(path.name) == split]
        return same_split or [path for path in directories if detect_split(path.name) is None]
    return directories


def _generate_rewriting_rules(bases: list[Path], paths: list[str]) -> Iterator[_Rule]:
    """Yield the rules that strip leading components or add or remove `images/`, and preserve the domain."""
    parents = {tuple(_split_path(path)[:-1]) for path in paths}
    shallowest = min(paths, key=lambda path: path.count("/"))
    for base in bases:
        for strip_count in range(len(os.path.commonprefix(list(parents))) + 1):
            rule = _Rule(base, strip_count)
            if not strip_count or _preserves_domain(rule, shallowest, has_class_directories=len(parents) > 1):
                yield rule
                yield from (_Rule(base, strip_count, True, images_index) for images_index in (None, 0, -2, -1))


def _preserves_domain(rule: _Rule, path: str, has_class_directories: bool) -> bool:
    """Return whether the parent of the class directories has the same name in the listed and the local path.

    Domains repeat each other's class and file names, so only this name identifies the listed file.
    """
    is_external = bool(_EXTERNAL_PATH.match(path))
    listed = _split_path(path)[:-1]
    directory = Path(os.path.abspath(rule.map_path(path))).parent
    if is_external and not has_class_directories and not _may_be_class_directory(directory):
        return normalize_name(listed[-1]) == normalize_name(directory.name)

    def filter_distinctive_components(names: Collection[str]) -> list[str]:
        """Drop the components that any domain may have. In an external path, `train` can itself be the domain."""
        names = [name for name in names if name not in (_IMAGES, "..") and (is_external or not detect_split(name))]
        return list(map(normalize_name, names))

    expected = filter_distinctive_components(listed)[-2:]
    return bool(expected) and filter_distinctive_components(directory.parts)[-len(expected) :] == expected


def _may_be_class_directory(directory: Path) -> bool:
    """Return whether `directory` has a sibling with images, and is not named `images` or after a split."""
    if directory.name == _IMAGES or detect_split(directory.name) or not os.path.isdir(directory):
        return False
    try:
        return any(list_loose_images(path) for path in list_subdirectories(directory.parent) if path != directory)
    except InputError:  # no permission to read a sibling
        return False
