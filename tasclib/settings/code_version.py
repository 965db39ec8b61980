"""The version of the code behind a run, read from source files without importing them. See docs/formats.md."""

import json
import os
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from tasclib.errors import InputError
from tasclib.settings.methods import METHODS, is_method_file
from tasclib.utils import imports
from tasclib.utils.storage import ASSETS, compute_digest, compute_file_digest
from tasclib.utils.syntax import summarize_source

RELEASED_CODE_FILE = ASSETS / "released_code.json"
METHOD_FILE_MODULE = "__method__"  # a method file's name in `MethodCode`

# Every run executes these modules and their imports.
_COMMON_MODULES = ("tasclib.methods.model", "tasclib.problem", "tasclib.scores.metrics")
# Every run executes these too, but their imports handle records and saved models, or belong to single methods.
_COMMON_LEAF_MODULES = ("tasclib.experiments.task", "tasclib.experiments.evaluation")
# These compute no result. Defaults reach a run's key through its settings.
_EXCLUDED_MODULES = (
    *("tasclib.config", "tasclib.errors", "tasclib.settings", "tasclib.utils.imports", "tasclib.utils.syntax"),
    *("tasclib.utils.machine", "tasclib.utils.progress", "tasclib.utils.stopwatch", "tasclib.utils.storage"),
)
_LORA_MODULE = "tasclib.refinement.lora"  # preset="fast" never imports it
# The built-in methods above version 1 in the last release that versioned a method file by its bytes.
_FILE_DIGEST_RELEASE_VERSIONS = {"tasc_plus": 2}

type CodeVersion = int | str


@dataclass(frozen=True)
class MethodCode:
    """The modules that a method's runs execute, as they were on disk when read.

    Attributes
    ----------
    files : the source files, by module name.
    digests : the digests of their syntax trees, by module name.
    """

    files: dict[str, Path]
    digests: dict[str, str]

    @cached_property
    def helper_modules(self) -> list[str]:
        """The names of the user's modules that a method file imports."""
        return [name for name in self.files if name != METHOD_FILE_MODULE and not imports.is_library_module(name)]

    def get_imported_digests(self) -> dict[str, str]:
        """Return `digests`, with those of the library modules in this process as they were imported."""
        sources = {name: imports.get_imported_source(name) for name in self.files}
        return self.digests | {name: summarize_source(source).digest for name, source in sources.items() if source}


_CODE_CACHE: dict[object, tuple[list[str], list[tuple[int, ...]], MethodCode]] = {}


def get_module_name(method: str) -> str:
    """Return the dotted name of a built-in method's module."""
    return f"tasclib.{METHODS[method].package}.{method}"


def get_helper_roots(method: str) -> tuple[Path, ...]:
    """Return the directories that hold a method file's helper modules: its own, then those in `PYTHONPATH`."""
    python_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return Path(method).expanduser().resolve().parent, *(Path(entry).resolve() for entry in python_path)


def read_method_code(method: str, preset: str = "paper") -> MethodCode:
    """Read the import closure of a built-in method or a method file. Unchanged files cost one `stat` each."""
    file = Path(method).expanduser().resolve() if is_method_file(method) else None
    roots = get_helper_roots(method) if file else ()
    key = file or method, roots, preset == "fast"
    if key in _CODE_CACHE:
        paths, stamps, code = _CODE_CACHE[key]
        if _read_stamps(paths) == stamps:
            return code
    if file and not file.is_file():
        raise InputError(f"method: there is no file {method}")
    entry = {METHOD_FILE_MODULE: file} if file else _find_library_files(get_module_name(method))
    files = _find_closure(entry, preset, roots)
    paths = [str(path) for path in (*files.values(), *roots)]  # a new helper changes its directory's timestamp
    stamps = _read_stamps(paths)
    code = MethodCode(files, {name: summarize_source(path.read_bytes()).digest for name, path in files.items()})
    _CODE_CACHE[key] = paths, stamps, code
    return code


def _find_library_files(*names: str) -> dict[str, Path]:
    return {name: file for name in names if (file := imports.find_module_file(name))}


def _find_closure(entry: dict[str, Path], preset: str, roots: tuple[Path, ...] = ()) -> dict[str, Path]:
    excluded = (*_EXCLUDED_MODULES, _LORA_MODULE) if preset == "fast" else _EXCLUDED_MODULES

    def is_included(name: str) -> bool:
        return name != imports.LIBRARY and not any(f"{name}.".startswith(f"{prefix}.") for prefix in excluded)

    closure = imports.find_import_closure(entry | _find_library_files(*_COMMON_MODULES), is_included, roots)
    # A method file that imports its own name means an installed package of that name.
    closure = {name: file for name, file in closure.items() if file != entry.get(METHOD_FILE_MODULE)}
    return entry | closure | _find_library_files(*_COMMON_LEAF_MODULES)


def _read_stamps(paths: list[str]) -> list[tuple[int, ...]]:
    stamps: list[tuple[int, ...]] = []
    for path in paths:
        try:
            stat = os.stat(path)
            stamps.append((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        except OSError:
            stamps.append(())
    return stamps


@cache
def _load_released_digests() -> dict[str, str]:
    return json.loads(RELEASED_CODE_FILE.read_bytes())["modules"]


def _select_unreleased(digests: dict[str, str]) -> dict[str, str]:
    released = _load_released_digests()
    return {name: digest for name, digest in digests.items() if digest != released.get(name)}


@cache
def _find_common_modules() -> frozenset[str]:
    return frozenset(_find_closure({}, "fast"))


def _get_related_versions(code: MethodCode) -> dict[str, int]:
    """Return the versions of the built-in methods that share a stage with a method file."""
    stages = {name for name in code.files if imports.is_library_module(name)} - _find_common_modules()
    related = [name for name in METHODS if stages and stages & read_method_code(name, "fast").files.keys()]
    return {name: METHODS[name].version for name in related}


def get_code_version(method: str, preset: str, as_imported: bool = False) -> CodeVersion:
    """Return the version of the code that a run executes.

    Parameters
    ----------
    method : a built-in method's name, or the path of a method file.
    preset : the run's preset. Under "fast", the LoRA modules are not part of the code.
    as_imported : whether to take library modules as this process imported them, and not as they are on disk.

    Returns
    -------
    The declared version of a built-in method whose code is as released. For any other method, a string with a
    digest of the modules that differ from the release.
    """
    code = read_method_code(method, preset)
    unreleased = _select_unreleased(code.get_imported_digests() if as_imported else code.digests)
    if is_method_file(method):
        return compute_digest(unreleased, _get_related_versions(code))
    version = METHODS[method].version
    return f"{version}+{compute_digest(unreleased)}" if unreleased else version


def get_accepted_versions(method: str, preset: str) -> list[CodeVersion]:
    """Return `get_code_version`, followed by any other version with which a stored record is current.

    Earlier releases versioned a method file by its bytes. That identifies its code if all its imports are unchanged.
    """
    versions = [get_code_version(method, preset)]
    if is_method_file(method):
        code = read_method_code(method, preset)
        related = _get_related_versions(code).items()
        has_same_stages = all(version == _FILE_DIGEST_RELEASE_VERSIONS.get(name, 1) for name, version in related)
        if has_same_stages and _select_unreleased(code.digests).keys() == {METHOD_FILE_MODULE}:
            versions.append(compute_file_digest(code.files[METHOD_FILE_MODULE]))
    return versions


def has_edited_code() -> bool:
    """Return whether any built-in method's code differs from the release."""
    return any(_select_unreleased(read_method_code(method).digests) for method in METHODS)


def check_imported_code(method: str, preset: str) -> None:
    """Raise `InputError` if this process would run code of `method` that has since been edited on disk."""
    code = read_method_code(method, preset)
    for name, digest in code.get_imported_digests().items():
        if digest != code.digests[name]:
            raise InputError(
                f"{code.files[name]} was edited after this process imported it, so method={method!r} would run the "
                "old code. Restart the kernel, or run the command again."
            )
