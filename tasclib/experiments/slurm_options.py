"""Convert `--slurm-option NAME VALUE` pairs into submitit's parameters. No Slurm command is called here.

Values remain text unless submitit needs another type: YAML would read `12:00:00` and `0123` as other numbers.
"""

import math
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import submitit
import yaml

from tasclib.errors import InputError, make_unknown_name_error

_UNLIMITED_MINUTES = 365 * 24 * 60  # how Slurm itself schedules an unlimited job
_REPEATABLE_NAMES = ("setup", "teardown", "srun_args")
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}


def parse_time_limit(text: str) -> int:
    """Return the minutes of a time limit in any of sbatch's formats, rounded up as sbatch does."""
    if text.lower() in ("unlimited", "infinite"):
        return _UNLIMITED_MINUTES
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not match:
        raise ValueError("expected minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS")
    days, fields = match[1], [int(field) for field in match[2].split(":")]
    unit_seconds = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    seconds = int(days or 0) * 86_400 + sum(field * unit for field, unit in zip(fields, unit_seconds))
    return math.ceil(seconds / 60) or _UNLIMITED_MINUTES


def _check_time_limit(text: str) -> str:
    parse_time_limit(text)
    return text


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("expected a positive integer")
    return int(text)


def _parse_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("expected true or false")
    return _BOOLEANS[text.lower()]


def _parse_flag(text: str) -> bool | str | None:
    """Return True for an sbatch flag without a value, None to omit the flag, or else the flag's value."""
    return _BOOLEANS.get(text.lower(), text) or None


def _parse_text_list(text: str) -> list[str] | None:
    """Return the items of a YAML list such as `[a, b]`, or None for any other text."""
    with suppress(yaml.YAMLError):
        items = yaml.load(text, yaml.BaseLoader)
        if text.startswith("[") and all(isinstance(item, str) for item in items):
            return items
    return None


def _parse_mapping(text: str) -> dict[str, Any]:
    mapping = yaml.load(text, yaml.BaseLoader)
    if not isinstance(mapping, dict) or not all(isinstance(value, str) for value in mapping.values()):
        raise ValueError("expected a mapping such as {reservation: name}")
    return {name: flag for name, value in mapping.items() if (flag := _parse_flag(value or "true"))}


_PARSERS: dict[str, Callable[[str], Any]] = {
    "time": _check_time_limit,
    "exclusive": _parse_flag,
    "additional_parameters": _parse_mapping,
    "srun_args": lambda text: _parse_text_list(text) or shlex.split(text),
    **dict.fromkeys(("setup", "teardown"), lambda text: _parse_text_list(text) or [text]),
    **dict.fromkeys(("use_srun", "stderr_to_stdout"), _parse_boolean),
    **dict.fromkeys(("nodes", "ntasks_per_node", "cpus_per_task", "array_parallelism", "signal_delay_s"), _parse_count),
}


def parse_slurm_options(pairs: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """Validate (name, value) pairs, and return them as parameters of `submitit.SlurmExecutor`."""
    valid_names = sorted(submitit.SlurmExecutor._valid_parameters())
    options: dict[str, Any] = {}
    for raw_name, text in pairs:
        name = raw_name.replace("-", "_")
        if name not in valid_names:
            raise make_unknown_name_error("Slurm option", raw_name, valid_names)
        if name in options and name not in _REPEATABLE_NAMES:
            raise InputError(f"--slurm-option {name} is given twice")
        try:
            if text.startswith("--") and name != "srun_args":
                raise ValueError("expected a value, not an option")
            value = _PARSERS.get(name, str)(text)
        except (ValueError, yaml.YAMLError) as error:
            raise InputError(f"--slurm-option {name} {text!r} is invalid: {' '.join(str(error).split())}") from None
        options[name] = options[name] + value if name in options else value
    return options
