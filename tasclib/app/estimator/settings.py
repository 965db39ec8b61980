"""Convert between the estimator's arguments and a run's settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tasclib.config import Config, get_file_settings, resolve_file_settings
from tasclib.errors import InputError
from tasclib.settings.fields import get_fields
from tasclib.settings.groups import TaskSettings
from tasclib.settings.plus import PLUS_MODEL

_SETTING_ARGUMENTS = ("method", "preset", "seed", "K0", "lambda_div", "gamma_ent", "model", "pretrained")
_SIGNATURE_DEFAULTS = {"method": "tasc_plus", "preset": "fast", "seed": 0}
_SOURCE_FREE_METHODS = ("names_only", "zero_shot")


def build_config(arguments: Mapping[str, Any], has_source: bool = True) -> Config:
    """Return the settings that `TASC.get_params()` specifies. An argument that would be ignored is refused."""
    settings = {name: arguments[name] for name in _SETTING_ARGUMENTS if arguments[name] is not None}
    for name, value in (arguments["settings"] or {}).items():
        if name in get_fields(TaskSettings):
            raise InputError(f"{name} selects a benchmark's task, and has no meaning for your own images. Omit it.")
        if value is None:
            continue
        if settings.get(name, value) not in (value, _SIGNATURE_DEFAULTS.get(name)):
            raise InputError(f"{name} is given twice: as {settings[name]!r}, and in settings as {value!r}")
        settings[name] = value
    if not has_source and settings.get("method") == "tasc_plus":
        settings["method"] = "names_only"
    if not has_source and settings.get("method") not in _SOURCE_FREE_METHODS:
        raise InputError(
            f"method={settings.get('method')!r} needs source images. For class names alone, keep the default method."
        )
    if settings.get("method") in ("tasc_plus", "names_only") and not settings.keys() & {"model", "pretrained"}:
        settings["model"] = PLUS_MODEL
    config = Config(**resolve_file_settings(settings, Path.cwd())).drop_task_defaults()

    if arguments["templates"] is not None and "templates" in settings:
        raise InputError("templates is given twice: as an argument, and in settings")
    for name, is_used in (("templates", config.spec.uses_prompts), ("vocabulary", config.spec.uses_nouns)):
        if arguments[name] is not None and not is_used:
            raise InputError(f"method={Path(config.method).name!r} does not accept `{name}`. Omit it.")
        if arguments[name] is not None and not config.encoder.has_text_encoder:
            raise InputError(f"`{name}` needs a text encoder, which model={config.model!r} lacks. Omit it.")
    return config


def restore_arguments(arguments: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Return a loaded model's `arguments` with the file paths of `config`. If none were saved, derive them from it."""
    settings = config.to_dict()
    restored = dict(arguments) or {name: settings[name] for name in _SETTING_ARGUMENTS if name in settings}
    paths = {name: settings[name] for name in get_file_settings(settings)}
    if restored.get("settings"):
        restored["settings"] = {name: paths.pop(name, value) for name, value in restored["settings"].items()}
    return restored | paths
