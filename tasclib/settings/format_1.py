"""Migrate the settings in run records and saved models of format 1, which held 35 fields for every method."""

from collections.abc import Mapping
from typing import Any

from tasclib.settings import defaults
from tasclib.settings.fields import get_defaults
from tasclib.settings.groups import WEIGHT_SUFFIXES
from tasclib.settings.methods import TascParameters, is_method_file


def migrate_settings(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the migrated settings, and the defaults of the parameters that were set for a method file."""
    values = dict(values)
    if values["pretrained"].endswith(WEIGHT_SUFFIXES):
        values["preprocessing"] = "openai"  # format 1 applied it to every weights file
    if not is_method_file(values["method"]):
        return values, {}
    tasc_defaults = get_defaults(TascParameters) | defaults.PRESETS[values["preset"]]
    return values, {name: default for name, default in tasc_defaults.items() if values.get(name, default) != default}
