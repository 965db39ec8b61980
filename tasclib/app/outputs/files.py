"""Write files that users may edit, without ever overwriting an edit."""

import csv
import io
from itertools import count
from pathlib import Path

import pandas as pd

from tasclib.errors import InputError
from tasclib.reports.formats import format_csv
from tasclib.utils import progress
from tasclib.utils.storage import compute_file_digest, translate_write_errors, write_bytes, write_text

_TEXT_SUFFIXES, _WORKBOOK_SUFFIX = (".csv", ".tsv", ".txt", ""), ".xlsx"


def write_editable_file(path: Path, content: bytes) -> None:
    """Write `content` to `path`, and its digest to a hidden file beside it.

    An existing file that does not match its recorded digest is first renamed to `NAME-edited-N`.
    """
    digest_path = path.with_name(f".{path.name}.digest")
    with translate_write_errors(path.parent):
        if path.exists() and path.read_bytes() != content and not _matches_digest(path, digest_path):
            candidates = (path.with_stem(f"{path.stem}-edited-{number}") for number in count(1))
            backup = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
            progress.log_once(f"{path.name} may contain your edits, so it is kept as {backup}")
        write_bytes(path, content)
        write_text(digest_path, compute_file_digest(path))


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write `table` as CSV, TSV or a workbook, according to the suffix of `path`. An edited file is kept."""
    if path.is_dir() or path.suffix.lower() not in (*_TEXT_SUFFIXES, _WORKBOOK_SUFFIX):
        raise InputError(f"Can't write a table to {path}. Give a file name that ends in .csv, .tsv or .xlsx.")
    if path.suffix.lower() == _WORKBOOK_SUFFIX:
        write_editable_file(path, _encode_workbook(table))
        return
    text = format_csv(table)
    if path.suffix.lower() == ".tsv":
        buffer = io.StringIO()
        csv.writer(buffer, csv.excel_tab).writerows(csv.reader(io.StringIO(text, newline="")))
        text = buffer.getvalue()
    write_editable_file(path, text.encode(errors="backslashreplace"))


def _matches_digest(path: Path, digest_path: Path) -> bool:
    return digest_path.is_file() and digest_path.read_bytes() == compute_file_digest(path).encode()


def _encode_workbook(table: pd.DataFrame) -> bytes:
    """Store every cell as text, so that a spreadsheet neither runs `=name` nor turns a typed `007` into 7."""
    from openpyxl import Workbook  # slow to import, and most commands write no workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    workbook = Workbook()
    sheet = workbook.active
    for row_index, values in enumerate([table.columns, *table.itertuples(index=False)], 1):
        for column_index, value in enumerate(values, 1):
            text = ILLEGAL_CHARACTERS_RE.sub("?", str(value).encode(errors="backslashreplace").decode())
            cell = sheet.cell(row_index, column_index, text)
            cell.data_type, cell.number_format = "s", "@"
    sheet.column_dimensions["A"].width = 60  # the paths
    content = io.BytesIO()
    workbook.save(content)
    return content.getvalue()
