"""The errors that users can act on."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A setting or a file is wrong. The message names the cause."""


def make_unknown_name_error(kind: str, name: object, known_names: Iterable[str]) -> InputError:
    """Make an error for a `name` outside `known_names`, with the closest match. `kind` says what it names."""
    by_lowercase = {choice.lower(): choice for choice in known_names}
    matches = get_close_matches(str(name).lower(), by_lowercase, n=1)
    hint = (
        f"Did you mean {by_lowercase[matches[0]]!r}?"
        if matches
        else f"Choose from: {', '.join(by_lowercase.values())}."
    )
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def format_truncated_list(items: Iterable[object], max_items: int = 5) -> str:
    """Join the first `max_items` items for a message, and count the rest."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:max_items]) + (f" and {len(texts) - max_items} more" if len(texts) > max_items else "")


class MissingDataError(InputError):
    """A benchmark's images are needed and absent."""

    def __init__(self, dataset: str, detail: str = "", downloadable: bool = True) -> None:
        download = f"Run `tasc data {dataset}`, or point" if downloadable else "Point"
        super().__init__(
            f"Images of dataset {dataset!r}{detail} not found under TASC_DATA. "
            f"{download} TASC_DATA at the directory that holds `{dataset}`."
        )


class WriteError(InputError, OSError):
    """A directory can't be written to: it is read-only, or its disk is full."""
