"""Argument types that several commands share, and parsers for their values."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, Token, validators

from tasclib.errors import InputError

_RESULTS_HELP = "The results directory. By default ./results, or results/local in a clone of the repository."


def _expand_user(_: type, tokens: Sequence[Token]) -> Path:
    return Path(tokens[0].value).expanduser()


UserPath = Annotated[Path, Parameter(converter=_expand_user)]
PositiveInt = Annotated[int, Parameter(validator=validators.Number(gte=1))]
Pairs = Annotated[Sequence[tuple[str, str]], Parameter(allow_repeating=True, metavar="NAME VALUE", show_default=False)]
SettingPairs = Annotated[Pairs, Parameter(alias="-p")]
ResultsDirectory = Annotated[str | None, Parameter(metavar="DIR", help=_RESULTS_HELP)]


def collect_pairs(pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Return NAME VALUE pairs as a dictionary, and refuse a repeated name."""
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise InputError(f"{name} is given twice. Give it once; a sweep accepts a list of values, as [1,2].")
    return dict(pairs)


def parse_settings(pairs: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """Return NAME VALUE pairs as a dictionary, with each value parsed as YAML."""
    from tasclib.data.yaml_files import parse_yaml_value

    settings = {}
    for name, text in collect_pairs(pairs).items():
        try:
            settings[name] = parse_yaml_value(text)
        except InputError as error:
            raise InputError(f"-p {name}: {' '.join(str(error).split())}") from None
    return settings


def parse_filters(tokens: Sequence[str]) -> dict[str, list[str]]:
    """Return the accepted values by setting, from `NAME=A,B` tokens or `NAME A,B` token pairs."""
    filters: dict[str, list[str]] = {}
    remaining = iter(tokens)
    for token in remaining:
        name, separator, text = token.partition("=")
        if not separator and (not (text := next(remaining, "")) or "=" in text):
            raise InputError(f"A filter is NAME=VALUE, as in --filter scenario=OPDA,ODA, not {token!r}")
        filters.setdefault(name, []).extend(text.split(","))
    return filters
