"""Reading a file that lists images: `path label` lines, or a table in CSV, TSV, JSON lines or xlsx."""

import re
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from tasclib.app.inputs import columns, tables
from tasclib.app.inputs.locate import locate_files
from tasclib.app.inputs.memory import convert_to_path
from tasclib.app.inputs.tables import SEPARATORS
from tasclib.app.inputs.text import read_lines
from tasclib.data.benchmarks import normalize_name
from tasclib.data.image_formats import SUFFIX_PATTERN, is_image
from tasclib.errors import InputError

_WORKBOOK_SUFFIXES, _JSON_LINES_SUFFIXES = (".xlsx", ".xlsm"), (".jsonl", ".ndjson", ".json")
_NO_IMAGES = "lists no images. Each line needs an image's path, or give a header with `path` or `id`."
# A path ends at its image suffix, so both the path and the label may contain spaces.
_LINE = re.compile(
    rf"""["']?(?P<path>.+{SUFFIX_PATTERN})["']?(?:(?P<gap>[\s{SEPARATORS}]+)(?P<label>.*))?""", re.IGNORECASE
)


class Entry(NamedTuple):
    """One listed image."""

    line: int
    path: str  # of an existing file
    label: str  # as written; empty if the line has none


def _load_source(source: Path | pd.DataFrame, *custom_names: str | None) -> tuple[Path, pd.DataFrame | list[str]]:
    """Return a file and its content. A DataFrame is read as a table of text in the working directory."""
    if isinstance(source, Path):
        return source, read_content(source, columns.get_header_names(*custom_names))
    if source.empty:
        raise InputError(f"The DataFrame {_NO_IMAGES}")
    cells = source.astype(object).where(source.notna(), "").map(lambda cell: str(convert_to_path(cell)).strip())
    return Path("DataFrame"), cells.reset_index(drop=True).rename(columns=str).astype(object)


def read_content(file: Path, names: set[str] | None = None) -> pd.DataFrame | list[str]:
    """Return the file's table, or its lines if it is a plain list. `names` defaults to the standard column names."""
    names = names or columns.get_header_names()
    if file.suffix.lower() in _WORKBOOK_SUFFIXES:
        table = tables.read_workbook(file, names)
    else:
        lines = read_lines(file)
        first_line = next(filter(None, map(str.strip, lines)), "")
        if file.suffix.lower() in _JSON_LINES_SUFFIXES or first_line.startswith('{"'):
            table = tables.read_json_lines(file, lines)
        elif (table := tables.read_delimited(file, lines, names)) is None:
            return lines
    if table.empty:
        raise InputError(f"{file} {_NO_IMAGES}")
    return table


def is_table(file: Path, path_column: str | None = None) -> bool:
    """Return whether the file has columns, unlike a plain list."""
    return not isinstance(read_content(file, columns.get_header_names(path_column)), list)


def read_paths(source: Path | pd.DataFrame, root: Path | None = None, path_column: str | None = None) -> list[str]:
    """Return the listed files. Relative paths start at `root`, and `path_column` applies only to a table."""
    file, content = _load_source(source, path_column)
    if isinstance(content, list):
        return [entry.path for entry in _parse_list(file, content, root)]
    paths = content[columns.select_path_column(file, content, path_column)]
    return list(locate_files(file, paths.to_dict(), root).values())


def read_labelled(
    source: Path | pd.DataFrame,
    root: Path | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    prefer_numbers: bool = False,
) -> list[Entry]:
    """Return the listed files with their labels. The parameters are those of `read_paths` and `read_labels`."""
    file, content = _load_source(source, path_column, label_column)
    if isinstance(content, list):
        if path_column is not None or label_column is not None:
            raise InputError(f"{file} has no header, so path_column and label_column must be unset")
        _check_column_count(file, content)
        return _parse_list(file, content, root)
    path_column = columns.select_path_column(file, content, path_column)
    labels = columns.read_labels(file, content, path_column, label_column, prefer_numbers)
    paths = locate_files(file, content[path_column].to_dict(), root)
    return [Entry(line, path, label) for (line, path), label in zip(paths.items(), labels)]


def _parse_list(file: Path, lines: list[str], root: Path | None) -> list[Entry]:
    """Parse a plain list. Titles may precede the entries. `# ` starts a comment, unless a file has that name."""
    paths, labels, commented, unparsed = {}, {}, set(), {}
    for number, line in enumerate(lines, 1):
        line = line.strip().strip(SEPARATORS + " ")
        if match := _LINE.fullmatch(line):
            paths[number], labels[number] = match["path"], _parse_label(file, number, match)
            if line.startswith("# "):
                commented.add(number)
        elif line.strip('"' + SEPARATORS) and not line.startswith("#"):
            unparsed[number] = line

    first_entry, classes = min(paths.keys() - commented, default=len(lines)), set(labels.values())
    for number, line in unparsed.items():
        words = re.split(rf"[\s{SEPARATORS}]+", line)
        has_mistyped_path = re.search(r"[./\\]\w", line) and words[-1] in classes
        if number > first_entry or has_mistyped_path or any(map(is_image, words)):
            raise InputError(f"{file}, line {number}: expected an image's path, then its label, not {line[:80]!r}")

    if not (files := locate_files(file, paths, root, optional_lines=commented)):
        raise InputError(f"{file} {_NO_IMAGES}")
    return [Entry(line, path, labels[line]) for line, path in files.items()]


def _parse_label(file: Path, number: int, match: re.Match[str]) -> str:
    """Return the text after the path, without quotes or a trailing comment."""
    label = re.split(r"\s+# ", match["label"] or "")[0]
    if len(label) > 1 and label[0] == label[-1] and label[0] in "\"'":
        return label[1:-1].replace('""', '"').strip()
    if match[0].startswith("# "):
        return label
    if label.startswith('"'):
        raise InputError(f"{file}, line {number}: a quote is opened and not closed. Close or remove it.")
    if "\t" in label or any(separator in label for separator in SEPARATORS if separator in (match["gap"] or "")):
        raise InputError(f"{file}, line {number}: more cells than a path and a label. Give the file a header.")
    return label


def _check_column_count(file: Path, lines: list[str]) -> None:
    """Refuse more than two space-separated columns, since the extra ones would become part of the label."""
    rows = [line.split() for line in lines[: tables.MAX_HEADER_ROWS]]
    entries = [words for words in rows if any(map(is_image, words))]
    for words in rows:
        is_header = words not in entries and any(normalize_name(word) in columns.LABEL_NAMES for word in words)
        if is_header and len(words) > 2 and {len(entry) for entry in entries} == {len(words)}:
            raise InputError(f"{file} separates the columns {' '.join(words)!r} by spaces. Use commas or tabs.")
