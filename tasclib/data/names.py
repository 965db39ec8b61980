"""Label normalisation, the order of the classes, and the words that represent them in prompts."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from tasclib.errors import InputError, format_truncated_list, make_unknown_name_error

MAX_CLASSES = 5_000
ClassNames = Mapping[Any, str] | Sequence[str]

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]\d{1,3})?")
# A hyphen after a letter or digit, as in `class-2`, is not a minus sign.
_NUMBER_IN_NAME = re.compile(r"((?:(?<![^\W_])-)?\d+(?:\.\d+)?)")
# What R, pandas, SQL, spreadsheets and people write for a missing value, after `normalize_text`.
_MISSING_MARKERS = {
    *("na", "n/a", "n.a", "<na>", "nan", "null", "\\n", "undefined", "(blank)", "tbd", "todo"),
    *("unlabeled", "unlabelled", "not labeled", "not labelled", "no label"),
    *("#n/a", "#na", "#value!", "#ref!", "#name?", "#div/0!", "#num!", "#null!", "#spill!", "#calc!", "#error!"),
}
_CASE_SENSITIVE_MISSING_MARKERS = {"None", "NaT"}  # `none` is an ordinary class
_PLACEHOLDER_CHARACTERS = " .?-\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}"
_INVISIBLE_CHARACTERS = str.maketrans("", "", "\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\N{SOFT HYPHEN}")
_SERIALIZED_COLLECTION = re.compile(r"""\[\s*["'{\[\]]|\{\s*["'}]""")


def convert_to_words(name: str) -> str:
    """Replace underscores with spaces, and collapse whitespace."""
    return " ".join(name.replace("_", " ").split())


def normalize_unicode(name: Any) -> str:
    """Return `name` as NFC text. macOS stores accents as separate combining marks."""
    return unicodedata.normalize("NFC", str(name))


def parse_number(label: Any) -> Decimal | None:
    """Return the label's numeric value, or None if it is not a number. 1, "01" and "1.0" are equal."""
    text = str(label)
    return Decimal(text) if _NUMBER.fullmatch(text) else None


def normalize_text(label: Any) -> str:
    """Remove differences in letter case, character width, underscores, whitespace and a closing full stop."""
    words = convert_to_words(unicodedata.normalize("NFKC", str(label)).translate(_INVISIBLE_CHARACTERS)).casefold()
    return words.rstrip(" .\N{IDEOGRAPHIC FULL STOP}") or words


def normalize_label(label: Any) -> Decimal | str:
    """Return the key by which labels are compared: `Desk_Lamp` equals `desk lamp.`, and 7 equals `007`."""
    text = normalize_text(label)
    number = parse_number(text)
    return text if number is None else number


def is_missing_label(label: Any) -> bool:
    """Return whether `label` is None, NaN, blank, or a placeholder such as `?`, `-`, `n/a` or `#N/A`."""
    text = normalize_text(label)
    is_marker = text in _MISSING_MARKERS or str(label).strip() in _CASE_SENSITIVE_MISSING_MARKERS
    return is_marker or not text.strip(_PLACEHOLDER_CHARACTERS)


def unwrap_label(cell: Any, location: str) -> Any:
    """Return the single label in a cell, or "" for an empty collection. A scalar is returned unchanged.

    Parameters
    ----------
    cell
        A label, a list of one label, Label Studio's `{"choices": [label]}`, or one of these as JSON or `repr` text.
    location
        The prefix of the error message for a cell with several values, such as "labels.csv, line 3".
    """
    value = cell
    if isinstance(cell, str):
        if not _SERIALIZED_COLLECTION.match(cell.strip()):
            return cell
        value = _parse_collection(cell.strip())
    while isinstance(value, list | tuple | set | dict):
        members = [value["choices"]] if isinstance(value, dict) and "choices" in value else value
        if not members:
            return ""
        if isinstance(members, dict) or len(members) > 1:
            raise InputError(f"{location}: {str(cell)[:80]!r} is several values, and an image has one class. Keep one.")
        (value,) = members
    return value


def _parse_collection(text: str) -> Any:
    """Parse JSON or a Python literal. Malformed text becomes a mapping, which `unwrap_label` refuses."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    return {"text": text}


def sort_classes(labels: Iterable[Any]) -> list[Any]:
    """Return the distinct labels in the order of `classes_`. Numbers sort numerically, also inside names."""
    return sorted(set(labels), key=_get_natural_sort_key)


def _get_natural_sort_key(label: Any) -> tuple[list[Any], str]:
    """Return alternating text and numbers, so that any two keys are comparable. The spelling breaks ties."""
    text = normalize_unicode(label)
    if (number := parse_number(text)) is not None:
        return ["", number, ""], text
    tokens = _NUMBER_IN_NAME.split(text)
    return [Decimal(token) if index % 2 else token for index, token in enumerate(tokens)], text


def get_class_words(classes: Sequence[Any], names: ClassNames | None, need_names: bool = True) -> list[str]:
    """Return each class's text for prompts: its entry in `names`, or else its label as words.

    Parameters
    ----------
    classes
        The distinct labels.
    names
        The `class_names` setting: a mapping from label to name, or a list in sorted order.
    need_names
        Whether to refuse classes that are all numbers and lack a name.
    """
    labels = [normalize_unicode(label) for label in classes]
    if names is None:
        name_by_label = {}
    elif hasattr(names, "items"):
        name_by_label = _match_name_mapping(labels, names.items())
    else:
        name_by_label = match_name_list(labels, names)

    if blank := [label for label, name in name_by_label.items() if _is_blank(name)]:
        raise InputError(f"class_names gives an empty name for {format_truncated_list(blank)}")
    unnamed = [label for label in labels if label not in name_by_label]
    if need_names and unnamed and all(parse_number(label) is not None for label in labels):
        raise InputError(
            "The labels are numbers, and the method uses class names: "
            f"set class_names for {format_truncated_list(unnamed)}"
        )

    words = [convert_to_words(normalize_unicode(name_by_label.get(label, label))) for label in labels]
    label_by_text: dict[str, str] = {}
    for label, text in zip(map(str, classes), map(normalize_text, words)):
        if label_by_text.setdefault(text, label) != label:
            raise InputError(
                f"Labels {label_by_text[text]!r} and {label!r} normalize to the same class name. "
                "Merge them, or set class_names."
            )
    return words


def _is_blank(name: Any) -> bool:
    return name is None or name != name or not convert_to_words(str(name))


def _match_name_mapping(labels: list[str], pairs: Iterable[tuple[Any, str]]) -> dict[str, str]:
    """Return names by label. A key matches its label exactly, or else after `normalize_label`."""
    exact_labels = set(labels)
    label_by_key = {normalize_label(label): label for label in labels}
    name_by_label: dict[str, str] = {}
    for key, name in pairs:
        label = normalize_unicode(key)
        if label not in exact_labels:
            if normalize_label(key) not in label_by_key:
                raise make_unknown_name_error("class in class_names", label, labels)
            label = label_by_key[normalize_label(key)]
        if name_by_label.setdefault(label, name) is not name and name_by_label[label] != name:
            raise InputError(f"class_names gives the class {label} two names: {name_by_label[label]!r} and {name!r}")
    return name_by_label


def match_name_list(labels: list[str], names: Any) -> dict[str, str]:
    """Return names by label, from one name per class in sorted order or a longer list that integer labels index."""
    ordered = sort_classes(labels)
    message = f"class_names must map labels to names, or list one name for each of: {format_truncated_list(ordered)}"
    if isinstance(names, str | set | frozenset) or not isinstance(names, Iterable):
        raise InputError(message)
    names = list(names)
    if len(names) == len(ordered):
        return dict(zip(ordered, names))

    indices = [int(value) for value in map(parse_number, ordered) if value is not None and value == int(value)]
    if len(indices) < len(ordered):
        raise InputError(message)
    offsets = [offset for offset in (0, 1) if offset <= min(indices) and max(indices) < offset + len(names)]
    if not offsets:
        raise InputError(message)
    if len(offsets) > 1:
        lowest = indices[0]
        raise InputError(
            f"class_names lists {len(names)} names for {len(ordered)} classes, so label {lowest} is "
            f"{names[lowest]!r} if labels count from 0, and {names[lowest - 1]!r} if from 1. "
            "Give class_names as a mapping from label to name."
        )
    return {label: names[index - offsets[0]] for label, index in zip(ordered, indices)}
