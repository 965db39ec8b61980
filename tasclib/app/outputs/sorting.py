"""Copy or link images into one directory per class and discovered concept. The originals are only read.

A file is deleted only if the manifest lists it and the same contents have just been written elsewhere. The manifest
is written before the files, so the next sort completes an interrupted one.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
from pathvalidate import sanitize_filename

from tasclib.data.names import normalize_unicode
from tasclib.errors import InputError
from tasclib.utils import progress
from tasclib.utils.storage import acquire_file_lock, compute_file_digest, translate_write_errors, write_json

DIRECTORY_NAME = "sorted"
MODES = ("copy", "link")
_MANIFEST_NAME, _LOCK_NAME, _TEMPORARY_NAME = ".made-by-tasc.json", ".lock", ".partial"
_MAX_NAME_BYTES = 200  # leaves room for a numeric suffix within the usual limit of 255

Group = tuple[str, ...]  # (label,), or (label, concept) for the rejected images of a discovered concept
Manifest = dict[str, Any]  # relative POSIX path of each file that a sort wrote -> its group


def make_directory_name(label: object) -> str:
    """Convert `label` to a visible directory name that is valid on every platform."""
    text = normalize_unicode(label).encode(errors="replace").decode()
    return sanitize_filename(text, replacement_text="_", max_len=_MAX_NAME_BYTES).strip(" .") or "_"


def check_options(images: Any, directory: Path, mode: str) -> None:
    """Raise `InputError` if `mode` is invalid, or if a path in `images` and `directory` contain one another."""
    if mode not in MODES:
        raise InputError(f"sort must be 'copy' or 'link', not {mode!r}")
    directory = directory.resolve()
    for item in [images] if isinstance(images, str | Path) else images:
        path = Path(item).expanduser().resolve()
        if path.is_relative_to(directory) or (path.is_dir() and directory.is_relative_to(path)):
            raise InputError(f"{path} and {directory} overlap. Choose an output directory outside the images.")


def sort_images(predictions: pd.DataFrame, directory: Path, mode: str = "copy") -> None:
    """Write each readable image to `directory/label`, or to `directory/label/concept` if it is rejected.

    Parameters
    ----------
    predictions : the result of `TASC.predict` on image files.
    directory : the output directory. Files of other batches, and those that the user added, moved or changed, stay.
    mode : "copy", or "link" for symbolic links.
    """
    rows = predictions[predictions.error == ""]
    if not all(isinstance(path, str) for path in rows.path):
        raise InputError("Sorting needs image files, but these predictions were made from embeddings")
    originals = [Path(path).absolute() for path in rows.path]
    parents = {path.parent.resolve() for path in originals} | {path.resolve().parent for path in originals}
    check_options([parent for parent in parents if parent.is_relative_to(directory.resolve())], directory, mode)
    groups: list[Group] = [
        (str(row.label), row.concept) if row.rejected and row.concept else (str(row.label),)
        for row in rows.itertuples()
    ]
    with translate_write_errors(directory), acquire_file_lock(directory / _LOCK_NAME):
        _synchronize_directory(directory, originals, groups, mode)


def _synchronize_directory(directory: Path, originals: list[Path], groups: list[Group], mode: str) -> None:
    (directory / _TEMPORARY_NAME).unlink(missing_ok=True)
    digests = [compute_file_digest(path) for path in originals]
    existing = _digest_existing_files(directory, {path.stat().st_size for path in originals})
    manifest = {name: group for name, group in _read_manifest(directory).items() if name in existing}
    for name in [name for name in manifest if not (directory / name).exists()]:  # a broken link holds no image
        _delete_file(directory, name)
        del manifest[name], existing[name]

    subdirectories = _assign_directories(groups, manifest, existing)
    paths = [subdirectories[group] / original.name for original, group in zip(originals, groups)]
    names = _assign_file_names(paths, digests, existing)
    planned = dict(zip(names, groups))
    write_json(directory / _MANIFEST_NAME, manifest | planned)
    with progress.create_progress_bar("Sorting", len(names)) as bar:
        for original, name in zip(originals, names):
            _write_file(original.resolve(), directory, name, mode)
            bar.update()

    written_digests = set(digests)
    for name in manifest.keys() - planned.keys():
        if existing[name] in written_digests:
            _delete_file(directory, name)
            del manifest[name]
    write_json(directory / _MANIFEST_NAME, manifest | planned)


def _read_manifest(directory: Path) -> Manifest:
    """Return the manifest. If it is missing or damaged, it is empty, so no file is deleted."""
    try:
        return dict(json.loads((directory / _MANIFEST_NAME).read_bytes()))
    except FileNotFoundError, TypeError, ValueError:
        return {}


def _digest_existing_files(directory: Path, sizes: set[int]) -> dict[str, str | None]:
    """Map each file's relative path to its digest, or to None if its size is not in `sizes`."""
    paths = (parent / name for parent, _, names in directory.walk() for name in names)
    return {
        path.relative_to(directory).as_posix(): (
            compute_file_digest(path) if path.is_file() and path.stat().st_size in sizes else None
        )
        for path in paths
    }


def _generate_candidates(parent: Path, stem: str, suffix: str = "") -> Iterator[Path]:
    yield parent / f"{stem}{suffix}"
    yield from (parent / f"{stem} ({number}){suffix}" for number in count(2))


def _assign_directories(groups: list[Group], manifest: Manifest, existing: dict[str, str | None]) -> dict[Group, Path]:
    """Give each group a distinct relative directory, ignoring letter case. A group keeps that of an earlier sort."""
    directories: dict[Group, Path] = {(): Path()}
    for name, group in manifest.items():
        if isinstance(group[0], str):  # an older manifest has a size and a time here
            directories |= {tuple(group[:depth]): Path(*Path(name).parts[:depth]) for depth in (1, len(group))}
    used = {name.casefold() for name in existing} | {path.as_posix().casefold() for path in directories.values()}
    for group in dict.fromkeys(prefix for names in groups for prefix in (names[:1], names)):
        if group not in directories:
            candidates = _generate_candidates(directories[group[:-1]], make_directory_name(group[-1]))
            directories[group] = next(path for path in candidates if path.as_posix().casefold() not in used)
            used.add(directories[group].as_posix().casefold())
    return directories


def _assign_file_names(paths: list[Path], digests: list[str], existing: dict[str, str | None]) -> list[str]:
    """Number each of `paths` until it is unused, ignoring letter case, or is a file that already has its digest."""
    used = {name.casefold() for name in existing}
    reusable = dict(existing)
    names = []
    for path, digest in zip(paths, digests):
        candidates = (candidate.as_posix() for candidate in _generate_candidates(path.parent, path.stem, path.suffix))
        name = next(name for name in candidates if name.casefold() not in used or reusable.get(name) == digest)
        used.add(name.casefold())
        reusable.pop(name, None)
        names.append(name)
    return names


def _write_file(original: Path, directory: Path, name: str, mode: str) -> None:
    """Create a copy or link atomically. A file that exists under `name` has the contents of `original`."""
    destination, temporary = directory / name, directory / _TEMPORARY_NAME
    if mode == "link":
        temporary.symlink_to(original)
    elif destination.is_symlink() or not destination.exists():
        shutil.copyfile(original, temporary)
    else:
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    os.replace(temporary, destination)


def _delete_file(directory: Path, name: str) -> None:
    """Delete a file, and the subdirectories that this leaves empty."""
    (directory / name).unlink()
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (directory / parent).rmdir()
