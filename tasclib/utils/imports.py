"""Follow the imports of source files without executing them, and remember the source that this process imported."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from tasclib.utils.storage import PACKAGE
from tasclib.utils.syntax import summarize_source

LIBRARY = PACKAGE.name
_IMPORTED_SOURCES: dict[str, bytes] = {}


def is_library_module(name: str) -> bool:
    """Return whether the dotted `name` is in tasclib."""
    return name.partition(".")[0] == LIBRARY


def find_module_file(name: str, roots: Sequence[Path] = ()) -> Path | None:
    """Find the source file of a library module, or of another module under the directories `roots`."""
    if name.partition(".")[0] in sys.stdlib_module_names:
        return None
    bases = [root.joinpath(*name.split(".")) for root in ([PACKAGE.parent] if is_library_module(name) else roots)]
    files = (file for base in bases for file in (base / "__init__.py", base.with_name(f"{base.name}.py")))
    return next((file for file in files if file.is_file()), None)


def find_imported_modules(name: str, file: Path, roots: Sequence[Path] = ()) -> Iterator[tuple[str, Path]]:
    """Yield the name and file of each module in the library or under `roots` that the module `name` imports.

    The parent packages of a library module are omitted: importing one stage of a method does not run the method.
    """
    package = name.split(".") if file.name == "__init__.py" else name.split(".")[:-1]
    for module, attribute, level in summarize_source(file.read_bytes()).imports:
        parts = [*(package[: len(package) + 1 - level] if level else ()), *module.split("."), attribute]
        parts = [part for part in parts if part]
        for length in range(len(parts), 0, -1):
            imported_name = ".".join(parts[:length])
            if imported_file := find_module_file(imported_name, roots):
                yield imported_name, imported_file
                if is_library_module(imported_name):
                    break


def find_import_closure(
    modules: Mapping[str, Path], is_included: Callable[[str], bool], roots: Sequence[Path] = ()
) -> dict[str, Path]:
    """Return the files of `modules` and of all that they import, directly or not, by module name.

    A module for whose name `is_included` is false is neither listed nor followed.
    """
    closure, pending = dict(modules), list(modules.items())
    while pending:
        for name, file in find_imported_modules(*pending.pop(), roots):
            if name not in closure and is_included(name):
                closure[name] = file
                pending.append((name, file))
    return closure


def get_imported_source(name: str) -> bytes | None:
    """Return the source that a library module had when this process imported it, or None if it has not."""
    return _IMPORTED_SOURCES.get(name) if name in sys.modules else None


class _SourceRecorder:
    """An import hook that records each library module's source and leaves the import to Python.

    A reload is not recorded, because other modules still hold the functions and classes of the first import.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if target is None and is_library_module(name) and (file := find_module_file(name)):
            _IMPORTED_SOURCES[name] = file.read_bytes()


sys.meta_path.insert(0, _SourceRecorder())
