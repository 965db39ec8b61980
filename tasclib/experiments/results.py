"""The directories that records are read from and that results are written to."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Self

from tasclib.settings.code_version import has_edited_code
from tasclib.utils import storage

LOCAL = "local"  # the subdirectory for a user's runs, which git ignores
ALIAS_SEPARATOR = "~"  # records call a second file or directory of the same name "name~2"

type Directories = str | Path | Sequence[str | Path] | None


@dataclass(frozen=True)
class Results:
    """Results directories. Passing `directory` as `results_dir` to another process gives it `published` too.

    Attributes
    ----------
    directory : where everything is written.
    published : a directory whose records are read too, and never changed.
    others : further results, which only tables and comparisons read.
    """

    directory: Path
    published: Path | None = None
    others: tuple[Results, ...] = ()

    @classmethod
    def for_command(cls, results_dir: Directories = None) -> Self:
        """Select `results_dir`. The default is `./results`, or in a checkout the same as in `for_notebook`."""
        default = storage.get_results_directory()
        return cls.for_notebook(results_dir) if results_dir or default == _get_published_directory() else cls(default)

    @classmethod
    def for_notebook(cls, results_dir: Directories = None) -> Self:
        """Select `results_dir`. By default, read the results directory and write to `local/` inside it.

        Of several directories, all are read and the first is written to.
        """
        default = storage.get_results_directory()
        paths = [results_dir] if isinstance(results_dir, str | Path) else list(results_dir or ())
        directory = storage.get_results_directory(paths[0]) if paths and paths[0] else default / LOCAL
        is_local = directory.name == LOCAL and directory.parent in (default, _get_published_directory())
        return cls(directory, directory.parent if is_local else None, tuple(map(cls.for_notebook, paths[1:])))

    @classmethod
    def for_tables(cls, results_dir: Directories = None) -> Self:
        """Select as `for_command` does, but rebuild the published tables if a user has no runs and no edited code."""
        results = cls.for_command(results_dir)
        if results_dir or not results.published or (results.directory / "records").exists() or has_edited_code():
            return results
        return cls(results.published)

    @property
    def directories(self) -> list[Path]:
        """The directories with records, without `others`. Of two records of one run, the first counts."""
        return [self.published, self.directory] if self.published else [self.directory]

    @property
    def is_published(self) -> bool:
        """Whether `directory` is the checkout's committed `results/`."""
        return self.directory == _get_published_directory()

    @property
    def locations(self) -> PathAliasRegistry:
        """The aliases of the user's files and directories."""
        return PathAliasRegistry(self.directories[0])


def _get_published_directory() -> Path | None:
    return storage.CHECKOUT / "results" if storage.CHECKOUT else None


class PathAliasRegistry:
    """Aliases for the user's files and directories, because records hold no paths.

    An alias is the base name, or "name~2" for a second path with that name. `locations.json` maps the aliases to
    their paths, so that tables can detect changed contents. No result is lost without that file.
    """

    def __init__(self, results_directory: Path) -> None:
        self.directory = results_directory
        self.path = results_directory / "locations.json"

    def find_path(self, setting: str, alias: str) -> Path | None:
        """Return the path that `alias` has as a value of `setting`, if that path still exists."""
        return self._get_existing_path(self._read_entries().get(f"{setting}:{alias}"))

    def register_path(self, setting: str, path: Path, contents: str, is_name_reserved: bool = False) -> str:
        """Return the alias of `path`, and store it.

        Parameters
        ----------
        setting : the setting whose value is `path`.
        contents : a digest of the path's contents, which identifies it after a move.
        is_name_reserved : whether the base name already denotes something else.
        """
        entry = {"path": self._make_relative(path), "contents": contents}
        entries = self._read_entries()
        alias = self._select_alias(entries, setting, path, contents, is_name_reserved)
        if entries.get(f"{setting}:{alias}") == entry:
            return alias
        with storage.acquire_file_lock(self.directory / "executed" / "locks" / "locations"):
            entries = self._read_entries()
            alias = self._select_alias(entries, setting, path, contents, is_name_reserved)
            storage.write_json(self.path, entries | {f"{setting}:{alias}": entry})
        return alias

    def _select_alias(
        self, entries: dict[str, dict[str, str]], setting: str, path: Path, contents: str, is_name_reserved: bool
    ) -> str:
        """Return the alias of the same path, else that of the same contents before a move, else the first unused."""
        stem, suffix = (path.stem, path.suffix) if path.is_file() else (path.name, "")
        candidates = {
            key.removeprefix(f"{setting}:"): entry
            for key, entry in entries.items()
            if key == f"{setting}:{path.name}" or key.startswith(f"{setting}:{stem}{ALIAS_SEPARATOR}")
        }
        for alias, entry in candidates.items():
            if entry["path"] == self._make_relative(path):
                return alias
        for alias, entry in candidates.items():
            if entry["contents"] == contents and not self._get_existing_path(entry):
                return alias
        numbers = count(2 if is_name_reserved else 1)
        aliases = (f"{stem}{ALIAS_SEPARATOR}{number}{suffix}" if number > 1 else path.name for number in numbers)
        return next(alias for alias in aliases if not self._get_existing_path(candidates.get(alias)))

    def _read_entries(self) -> dict[str, dict[str, str]]:
        try:
            return json.loads(self.path.read_bytes())
        except OSError, ValueError:
            return {}

    def _make_relative(self, path: Path) -> str:
        """Return a path that survives moving a project with its results. Windows has none between drives."""
        path = path.resolve()
        return os.path.relpath(path, self.directory.resolve()) if path.anchor == self.directory.anchor else str(path)

    def _get_existing_path(self, entry: dict[str, str] | None) -> Path | None:
        path = Path(os.path.normpath(self.directory.resolve() / entry["path"])) if entry else None
        return path if path and path.exists() else None
