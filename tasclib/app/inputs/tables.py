"""Parsing CSV, TSV, xlsx and JSON lines files into tables of text, indexed by line number.

`names` is always the set of normalized column names by which a header is recognised.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import pandas as pd

from tasclib.app.inputs.text import check_size
from tasclib.data.benchmarks import normalize_name
from tasclib.data.image_formats import SUFFIX_PATTERN, is_image
from tasclib.errors import InputError, format_truncated_list

SEPARATORS = ",;\t|"
MAX_HEADER_ROWS = 50  # the header is among this many non-empty rows

_IMAGE_IN_TEXT = re.compile(rf"{SUFFIX_PATTERN}(?!\w)", re.IGNORECASE)
_UNCLOSED_QUOTE = "a quote is opened and not closed, so the rows below it would be lost. Close or remove it."

Rows = dict[int, list[str]]  # cells by line number


def read_workbook(file: Path, names: set[str]) -> pd.DataFrame:
    """Read the only sheet that has image paths, or else the only one with a recognised header."""
    check_size(file)
    try:
        frames = pd.read_excel(file, sheet_name=None, header=None, dtype=str, na_filter=False, engine="openpyxl")
    except Exception as error:  # openpyxl raises many types on damaged files
        raise InputError(f"Can't read {file} as a workbook: {error}. Save it again as .xlsx or CSV.") from error
    sheets = {title: _strip_rows(enumerate(frame.fillna("").to_numpy(), 1)) for title, frame in frames.items()}
    titles = [title for title, rows in sheets.items() if _find_image_rows(rows)]
    titles = titles or [title for title, rows in sheets.items() if _find_header(rows, names)[1]]
    if not titles:
        raise InputError(f"{file} lists no images. A sheet needs a column of paths, or a header with `path` or `id`.")
    if len(titles) > 1:
        raise InputError(f"{file} lists images on several sheets: {format_truncated_list(titles)}. Keep one.")
    return _build_table(file, sheets[titles[0]], *_find_header(sheets[titles[0]], names))


def read_json_lines(file: Path, lines: list[str]) -> pd.DataFrame:
    """Read one row from each line's JSON object. Values that are not strings become JSON text."""
    records = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        try:
            record = json.loads(line or "{}")
            cells = {key.strip(): _format_json_cell(value) for key, value in record.items()}
        except ValueError, RecursionError, AttributeError:
            raise InputError(
                f"{file}, line {number}: expected one JSON object to a line, "
                f'like {{"file_name": "a.jpg", "label": "cat"}}, not {line[:80]!r}'
            ) from None
        if any(cells.values()):
            records[number] = cells
    return pd.DataFrame(list(records.values()), index=list(records), dtype=object).fillna("")


def _format_json_cell(value: object) -> str:
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value)


def read_delimited(file: Path, lines: list[str], names: set[str]) -> pd.DataFrame | None:
    """Read the table in a text file. Return None if the file is a plain list of `path label` lines."""
    nonempty = ((number, line) for number, line in enumerate(lines, 1) if line.strip(SEPARATORS + ' "\r\n'))
    first_lines = list(islice(nonempty, MAX_HEADER_ROWS))
    try:
        samples = {separator: _split_lines(first_lines, separator) for separator in SEPARATORS}
    except csv.Error as error:
        raise InputError(f"{file} is not a list or table of images: {error}") from error
    separator = max(SEPARATORS, key=lambda separator: _rank_separator(samples[separator], names))
    sample = samples[separator]
    header_line, known_count = _find_header(sample, names)
    if not _is_table(sample, sample[header_line] if known_count else []):
        return None
    first_line = header_line or min(_find_image_rows(sample))
    rows = _parse_records(file, lines, separator, first_line, len(sample[first_line]))
    return _build_table(file, rows, header_line, known_count)


def _split_lines(lines: list[tuple[int, str]], separator: str) -> Rows:
    """Split each line separately, so that a stray quote in a title does not affect the lines below."""
    return _strip_rows(
        (number, next(csv.reader([line], delimiter=separator, skipinitialspace=True))) for number, line in lines
    )


def _strip_rows(rows: Iterable[tuple[int, Iterable[str]]]) -> Rows:
    """Strip whitespace from the cells, and drop empty rows."""
    return {line: stripped for line, cells in rows if any(stripped := [cell.strip() for cell in cells])}


def _count_values(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _find_image_rows(rows: Rows) -> Rows:
    """Select the leading rows in which a cell is an image path. A comment that ends in a file name is not one."""
    return {
        line: cells
        for line, cells in islice(rows.items(), MAX_HEADER_ROWS)
        if any(map(is_image, cells)) and not (cells[0].startswith("#") and _count_values(cells) == 1)
    }


def _rank_separator(rows: Rows, names: set[str]) -> tuple[int, int, int]:
    """Count the recognised column names, the rows with a separate image cell, and the rows of equal width."""
    widths = Counter(len(cells) for cells in rows.values() if len(cells) > 1)
    image_row_count = sum(len(cells) > 1 for cells in _find_image_rows(rows).values())
    return _find_header(rows, names)[1], image_row_count, max(widths.values(), default=0)


def _find_header(rows: Rows, names: set[str]) -> tuple[int, int]:
    """Return the header's line number, or 0 if there is none, and its count of recognised names.

    The header is the row above the first image with the most recognised names, or else the widest one.
    """
    lines = list(islice(rows, MAX_HEADER_ROWS))
    if first := min(_find_image_rows(rows), default=0):
        min_width = min(2, _count_values(rows[first]))
        lines = [line for line in reversed(lines) if line < first and _count_values(rows[line]) >= min_width]
    else:
        lines = [line for line in lines if not any(map(_IMAGE_IN_TEXT.search, rows[line]))]
    counts = {line: sum(normalize_name(cell) in names for cell in rows[line]) for line in lines}
    return max(counts.items(), key=lambda item: (item[1], _count_values(rows[item[0]])), default=(0, 0))


def _is_table(rows: Rows, recognised_header: list[str]) -> bool:
    """Return whether there is a recognised header, or rows other than a path followed by a label."""
    image_rows = [list(filter(None, cells)) for cells in _find_image_rows(rows).values()]
    if _count_values(recognised_header) == 1:  # a single column, unless labels follow the paths
        mention_count = sum(any(map(_IMAGE_IN_TEXT.search, cells)) for cells in rows.values())
        return len(image_rows) == mention_count and all(len(cells) == 1 for cells in image_rows)
    has_columns = any(len(cells) > 2 or not is_image(cells[0]) for cells in image_rows)
    return bool(recognised_header) or (has_columns and all(len(cells) > 1 for cells in image_rows))


def _parse_records(file: Path, lines: list[str], separator: str, first_line: int, width: int) -> Rows:
    """Parse the CSV records from `first_line` on, keyed by the line on which each starts."""
    # A quote that is still open at the end of the file consumes the appended line, which shows in `line_num`.
    reader = csv.reader([*lines[first_line - 1 :], "\n"], delimiter=separator, skipinitialspace=True)
    rows, line = {}, first_line
    try:
        for cells in reader:
            last_line = first_line + reader.line_num - 1
            if last_line > line and (last_line > len(lines) or _contains_rows(cells, separator, width)):
                raise InputError(f"{file}, line {line}: {_UNCLOSED_QUOTE}")
            rows[line], line = cells, last_line + 1
    except csv.Error as error:
        limit = f"{csv.field_size_limit():,} characters"
        raise InputError(f"{file}, line {line}: a cell is longer than {limit}, or {_UNCLOSED_QUOTE}") from error
    return _strip_rows(rows.items())


def _contains_rows(cells: list[str], separator: str, width: int) -> bool:
    """Return whether a quoted cell extends over other rows. The record's image path may contain line breaks."""
    path = next(filter(is_image, cells), None) if len(cells) == width else None
    continuations = [line for cell in cells if cell != path for line in cell.splitlines()[1:]]
    return any(_IMAGE_IN_TEXT.search(line) or line.count(separator) >= width - 1 for line in continuations)


def _build_table(file: Path, rows: Rows, header_line: int, known_count: int) -> pd.DataFrame:
    """Build the table of the data rows. Without a header, the columns are named 1, 2 and so on."""
    first_line = header_line + 1 if header_line else min(_find_image_rows(rows))
    header = rows[header_line] if header_line else []
    has_paths = bool(_find_image_rows(rows))
    body = {
        line: cells
        for line, cells in rows.items()
        if line >= first_line and cells != header and not _is_comment(cells, has_paths)  # joined files repeat headers
    }
    header = header or [str(index + 1) for index in range(len(rows[first_line]))]
    width = max(index + 1 for index, name in enumerate(header) if name)
    for line, cells in body.items():
        if any(cells[width:]):
            raise InputError(f"{file}, line {line}: more cells than columns. Quote any cell that has a separator.")
    padded = [cells[:width] + [""] * (width - len(cells)) for cells in body.values()]
    table = pd.DataFrame(padded, index=list(body), columns=header[:width], dtype=object)

    # An unrecognised header that has a file suffix and a value of its column is a row with a mistyped path.
    has_suffix = not known_count and any(re.search(r"\w\.[A-Za-z]{2,4}$", name) for name in header)
    if has_suffix and any(name and name in column.to_numpy() for name, column in table.items()):
        raise InputError(f"{file}, line {header_line}: expected a header, or a row with an image's path")
    return table.loc[:, (table != "").any().to_numpy() | ((table.columns != "") & bool(header_line))]


def _is_comment(cells: list[str], has_paths: bool) -> bool:
    """Return whether the row starts with `#` and names no image. In a table of ids, a comment has one cell."""
    return cells[0].startswith("#") and not any(map(is_image, cells)) and (has_paths or _count_values(cells) == 1)
