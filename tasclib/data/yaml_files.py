"""Parsing users' YAML files and command-line values, without YAML 1.1's octal and sexagesimal numbers."""

import re
from pathlib import Path
from typing import Any

import yaml

from tasclib.errors import InputError

_INT_TAG, _FLOAT_TAG, _TIMESTAMP_TAG = (f"tag:yaml.org,2002:{name}" for name in ("int", "float", "timestamp"))
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*\Z")
_FLOAT = re.compile(
    r"([-+]?([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))\Z"
)


class _Loader(yaml.SafeLoader):
    """A safe loader that reads numbers as decimal, keeps dates as text and refuses duplicate keys."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in (_INT_TAG, _FLOAT_TAG, _TIMESTAMP_TAG)]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        if duplicates := [key for key, _ in node.value if names.count(key.value) > 1]:
            raise InputError(f"{duplicates[-1].value} is given twice (line {duplicates[-1].start_mark.line + 1})")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(_INT_TAG, _INTEGER, list("-+0123456789"))
_Loader.add_implicit_resolver(_FLOAT_TAG, _FLOAT, list("-+0123456789."))
_Loader.add_constructor(_INT_TAG, lambda _, node: int(node.value))


class _TextLoader(_Loader):
    """A loader that reads every scalar as text, so that directories named `010` or `no` keep their names."""

    yaml_implicit_resolvers: dict[Any, Any] = {}


def read_yaml(path: Path, as_text: bool = False) -> Any:
    """Parse the file at `path`. With `as_text`, every scalar is a string."""
    return _parse_yaml(path.read_bytes(), str(path), _TextLoader if as_text else _Loader)


def parse_yaml_value(text: str) -> Any:
    """Parse a command-line value as `read_yaml` does: `010` is 10, `1e-4` is a float and `12:00:00` is text."""
    return _parse_yaml(text, repr(text), _Loader)


def _parse_yaml(content: str | bytes, description: str, loader: type[_Loader]) -> Any:
    try:
        return yaml.load(content, loader)
    except yaml.YAMLError as error:
        raise InputError(f"{description} is not valid YAML: {error}") from error


def parse_pair(text: Any) -> tuple[str, str]:
    """Split text such as "amazon>webcam" into the source and the target."""
    if str(text).count(">") != 1:
        raise InputError(f"A pair of domains must look like amazon>webcam, not {text!r}")
    source, target = text.split(">")
    return source.strip(), target.strip()
