"""Find the parameters of a method file: a Python file with `fit`, `predict` and, optionally, a `Parameters` class."""

import ast
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType

from tasclib.errors import InputError, format_truncated_list
from tasclib.settings.code_version import METHOD_FILE_MODULE, get_module_name, read_method_code
from tasclib.settings.fields import Parameters, create_group, get_fields
from tasclib.settings.groups import COMMON_GROUPS, COMMON_SETTINGS, NounBank, Training
from tasclib.settings.method_loader import load_method_file
from tasclib.settings.methods import ALL_PRESETS, METHODS, MethodSpec, TascParameters
from tasclib.utils.imports import find_imported_modules


def get_file_spec(method: str) -> MethodSpec:
    """Execute the method file at the path `method`, and return its title, parameters and presets."""
    return _describe_module(load_method_file(method))


@cache
def _describe_module(module: ModuleType) -> MethodSpec:
    path = Path(str(module.__file__))
    declared_groups = [group for group in _find_groups(module) if group.__module__ == module.__name__]
    if len(declared_groups) > 1:
        names = format_truncated_list(group.__name__ for group in declared_groups)
        raise InputError(f"{path.name} declares its parameters in several classes: {names}")
    parameters = declared_groups[0] if declared_groups else _infer_parameters(module)
    if reserved_names := [name for name in get_fields(parameters) if name in COMMON_SETTINGS]:
        raise InputError(
            f"{path.name} can't call a parameter {reserved_names[0]}: every run has a setting of that name"
        )
    return MethodSpec(path.stem, parameters, presets=ALL_PRESETS if issubclass(parameters, Training) else ("fast",))


def _find_groups(module: ModuleType) -> list[type[Parameters]]:
    """Return the `Parameters` classes that `module` defines or imports."""
    classes = dict.fromkeys(value for value in vars(module).values() if isinstance(value, type))
    return [group for group in classes if issubclass(group, Parameters) and group not in COMMON_GROUPS]


def _infer_parameters(module: ModuleType) -> type[Parameters]:
    """Combine the parameters of the stages that the file and its helpers use, and those of TASC's that they read."""
    code = read_method_code(str(module.__file__))
    files = {name: code.files[name] for name in (METHOD_FILE_MODULE, *code.helper_modules)}
    imported_modules = {imported for name, file in files.items() for imported, _ in find_imported_modules(name, file)}
    attributes = {name for file in files.values() for name in _find_read_attributes(file)}
    helpers = filter(None, (sys.modules.get(f"{module.__name__}.{name}") for name in code.helper_modules))

    groups = [group for namespace in (module, *helpers) for group in _find_groups(namespace)]
    groups += [spec.parameters for name, spec in METHODS.items() if get_module_name(name) in imported_modules]
    groups += [Training] if "tasclib.refinement.loop" in imported_modules else []
    groups += [NounBank] if "vocabulary" in attributes else []
    bases = [group for group in dict.fromkeys(groups) if sum(issubclass(other, group) for other in set(groups)) == 1]
    inherited_names = {name for group in bases for name in get_fields(group)}
    fields = {name: field for name, field in get_fields(TascParameters).items() if name in attributes - inherited_names}
    return create_group(fields, bases)


def _find_read_attributes(file: Path) -> Iterable[str]:
    """Yield each NAME in `x.NAME` and `getattr(x, "NAME")`, unless it is a call or `x` is `self`."""
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    callees = {node.func for node in nodes if isinstance(node, ast.Call)}
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case ast.Attribute(attr=name, ctx=ast.Load()) if node not in callees:
                yield name
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=str(name)), *_]):
                yield name
