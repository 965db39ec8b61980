"""Execute a method file and the helper modules that it imports.

Each version of the code becomes a package of its own. An edited helper therefore runs anew in a live kernel, and two
method files can each have a `helper.py`. `sys.path` is not changed.
"""

import builtins
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from tasclib.errors import InputError
from tasclib.settings.code_version import METHOD_FILE_MODULE, get_helper_roots, read_method_code
from tasclib.utils.storage import compute_digest

_PACKAGE_PREFIX = "tasclib_method_"


def load_method_file(method: str) -> ModuleType:
    """Return the method file at the path `method` as a module. Each version of its code is executed once."""
    code = read_method_code(method)
    file = code.files[METHOD_FILE_MODULE]
    digests = {name: code.digests[name] for name in (METHOD_FILE_MODULE, *code.helper_modules)}
    name = _PACKAGE_PREFIX + compute_digest(str(file), digests)
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = str(file), name
    module.__path__ = [str(root) for root in get_helper_roots(method)]
    vars(module)["__builtins__"] = _create_builtins(name, code.helper_modules)
    try:
        _UncachedLoader(name, str(file)).exec_module(module)
        if not (hasattr(module, "fit") and hasattr(module, "predict")):
            raise InputError(f"{method} must define fit(problem, config) and predict(state, features)")
    except BaseException:
        for loaded_name in [loaded_name for loaded_name in sys.modules if loaded_name.startswith(name)]:
            del sys.modules[loaded_name]
        raise
    return module


def _create_builtins(package: str, helper_modules: Sequence[str]) -> dict[str, Any]:
    """Return builtins whose `import` statement loads `helper_modules` as submodules of `package`."""
    top_level_names = {name.partition(".")[0] for name in helper_modules}

    def import_module(
        name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        top_level_name = name.partition(".")[0]
        if level or top_level_name not in top_level_names:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{package}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[f"{package}.{top_level_name}"]

    return vars(builtins) | {"__import__": import_module}


class _UncachedLoader(SourceFileLoader):
    """A loader without the bytecode cache, which misses an edit of the same size within the same second."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(sys.modules[self.name.partition(".")[0]])["__builtins__"]
        exec(compile(self.get_data(self.path), self.path, "exec"), vars(module))


class _HelperFinder:
    """An import hook that gives helper modules the `_UncachedLoader`."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_PACKAGE_PREFIX):
            return None
        PathFinder.invalidate_caches()  # the helper may be newer than the directory listing
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _UncachedLoader(name, spec.loader.path)
        return spec


sys.meta_path.insert(0, _HelperFinder())
