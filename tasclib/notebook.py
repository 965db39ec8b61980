"""Read a notebook's parameters, whether they were typed into its parameters cell or injected by papermill.

papermill only warns about an unknown name, and Jupyter accepts any. Both are validated here, from the kernel's
variables: `reset_parameters` runs before the parameters cell, and `get_parameters` or `configure` after it.
"""

from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from difflib import get_close_matches
from types import ModuleType
from typing import Any

from IPython.display import Markdown

from tasclib.config import Config, get_method_spec
from tasclib.errors import InputError, make_unknown_name_error
from tasclib.experiments.identity import resolve_config
from tasclib.reports.formats import escape_markdown
from tasclib.settings.fields import get_fields

Namespace = MutableMapping[str, Any]  # a notebook's `globals()`
_SNAPSHOT_KEY, _NAMES_KEY = "_variables_before_parameters", "_parameter_names"
_IPYTHON_VARIABLES = ("In", "Out")
_MIN_TYPO_SIMILARITY = 0.85


def reset_parameters(namespace: Namespace) -> None:
    """Delete the previous run's parameters, so that a line removed from the parameters cell has no effect."""
    for name in [*namespace.pop(_NAMES_KEY, ()), *_find_setting_names(namespace)]:
        namespace.pop(name, None)
    namespace[_SNAPSHOT_KEY] = _get_variables(namespace)


def get_parameters(namespace: Namespace) -> dict[str, Any]:
    """Return the variables that were assigned since `reset_parameters`, or since the kernel started.

    If the cells are run again without `reset_parameters`, later cells have assigned variables too. The result is
    then the earlier parameters, and every variable that is named like a setting.
    """
    if _NAMES_KEY in namespace:
        names = [*namespace[_NAMES_KEY], *_find_setting_names(namespace)]
    else:
        snapshot = namespace.pop(_SNAPSHOT_KEY, {})
        variables = _get_variables(namespace).items()
        names = [name for name, value in variables if name not in snapshot or snapshot[name] is not value]
    parameters = {name: namespace[name] for name in names if name in namespace}
    namespace[_NAMES_KEY] = list(parameters)
    return parameters


def check_parameters(parameters: Mapping[str, Any], *known_names: str) -> None:
    """Raise `InputError` for a name in `parameters` that is not in `known_names`."""
    for name in parameters:
        if name not in known_names:
            raise make_unknown_name_error("parameter", name, known_names)


def get_settings(parameters: Mapping[str, Any], *notebook_names: str) -> dict[str, Any]:
    """Return the parameters that are not None, without those in `notebook_names`, which the notebook itself uses."""
    unset = {name: value for name, value in parameters.items() if value is None}
    check_parameters(unset, *Config().to_dict(), *notebook_names)
    return {name: value for name, value in parameters.items() if value is not None and name not in notebook_names}


def configure(namespace: Namespace, *notebook_names: str, **defaults: Any) -> Config:
    """Return the run that a notebook's parameters define.

    Parameters
    ----------
    namespace : the notebook's `globals()`. Any setting may be a parameter, listed in the cell or not.
    notebook_names : the parameters that are not settings, such as "results_dir".
    defaults : settings that apply unless a parameter overrides them.
    """
    return resolve_config(Config(**defaults | get_settings(get_parameters(namespace), *notebook_names)))


def format_conclusion(sentence: str) -> Markdown:
    """Format a notebook's result as escaped Markdown."""
    return Markdown(f"**Result.** {escape_markdown(sentence)}")


def _get_variables(namespace: Namespace) -> dict[str, Any]:
    return {
        name: value
        for name, value in namespace.items()
        if not (name.startswith("_") or name in _IPYTHON_VARIABLES or callable(value) or isinstance(value, ModuleType))
    }


def _find_setting_names(namespace: Namespace) -> list[str]:
    """Return the names of the variables that hold a literal, and that are a setting's name or a typo of it."""
    settings = set(Config().to_dict())
    with suppress(InputError):  # an invalid method is reported by Config
        settings |= get_fields(get_method_spec(str(namespace.get("method"))).parameters).keys()
    lowercase_names = [name.lower() for name in settings]
    return [
        name
        for name, value in _get_variables(namespace).items()
        if _is_literal(value) and get_close_matches(name.lower(), lowercase_names, cutoff=_MIN_TYPO_SIMILARITY)
    ]


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if isinstance(value, list) else isinstance(value, str | int | float)
