"""Format tables as CSV, Markdown and booktabs LaTeX. Users' text is escaped in each."""

import math
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from tasclib.utils.storage import write_text

NOT_RUN = "not run"
_MAX_NARROW_WIDTH = 60  # in characters; a wider LaTeX table spans both columns of a page
_HEADING_WIDTH = 11  # in characters; a longer LaTeX heading is wrapped
# Scale a table down if it is wider than the line. Without graphicx, it stays as it is.
_LATEX_FIT = r"""\smallskip\footnotesize\setlength{\tabcolsep}{4pt}\providecommand{\resizebox}[3]{#3}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%
"""
# pandas' own escaping covers neither captions nor the characters ± < > | [ ] *.
_LATEX_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)


def format_csv(frame: pd.DataFrame) -> str:
    """Format `frame` as CSV without its index, with an apostrophe before text that a spreadsheet would evaluate."""
    return frame.map(_escape_csv_formula).rename(columns=_escape_csv_formula).to_csv(index=False, lineterminator="\n")


def _escape_csv_formula(value: Any) -> Any:
    is_formula = isinstance(value, str) and re.match(r"[=+\-@\t\r]", value) and not re.fullmatch(r"[-+\d. ±]+", value)
    return f"'{value}" if is_formula else value


def escape_markdown(text: str) -> str:
    """Join `text` into one line, and escape Markdown's syntax."""
    return re.sub(r"[\\|<>*`\[\]$]", r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX_ESCAPES)


@dataclass(frozen=True)
class Cell:
    """A number in a table. It becomes text only when the table is formatted.

    Attributes
    ----------
    mean : NaN if it was not run.
    sd : the standard deviation over seeds, or NaN.
    seeds : the number of seeds, where there are any.
    note : text that follows in parentheses.
    number_format : the format specification of `mean`.
    interval : text that follows `mean`.
    """

    mean: float = math.nan
    sd: float = math.nan
    seeds: int | None = None
    note: str = ""
    number_format: str = ".1f"
    interval: str = ""

    def __str__(self) -> str:
        text = NOT_RUN if math.isnan(self.mean) else format(self.mean, self.number_format) + self.interval
        return text + ("" if math.isnan(self.sd) else f" ± {self.sd:.1f}") + (f" ({self.note})" if self.note else "")


def _format_value(value: Any) -> str:
    return "-" if pd.isna(value) else str(value)


def _format_latex_number(value: Any, is_bold: bool) -> str:
    """Format a `Cell` or a count for the two LaTeX columns `r@{}l`, which meet at its decimal point."""
    cell = value if isinstance(value, Cell) else Cell(math.nan if pd.isna(value) else value, number_format=".0f")
    if math.isnan(cell.mean):
        return r"\multicolumn{2}{c}{--}"
    integer, point, decimals = format(cell.mean, cell.number_format).replace("-", "$-$").partition(".")
    number = " & ".join(rf"\textbf{{{part}}}" if is_bold else part for part in (integer, point + decimals))
    suffix = cell.interval + (f" ({cell.note})" if cell.note and not cell.seeds else "")
    number += rf"\,{{\scriptsize {_escape_latex(suffix).replace('-', '$-$')}}}" if suffix else ""
    number += "" if math.isnan(cell.sd) else rf"{{\tiny$\pm${cell.sd:.1f}}}"
    return number + (rf"\textsuperscript{{({cell.seeds})}}" if cell.note and cell.seeds else "")


@dataclass(frozen=True, repr=False)
class Table:
    """A captioned table, which Jupyter displays as Markdown.

    Attributes
    ----------
    caption : plain text.
    frame : labels, counts and `Cell`s, with a missing value where none applies. The index is not shown.
    bold : the (row, column) positions of the bold cells.
    """

    caption: str
    frame: pd.DataFrame
    bold: frozenset[tuple[int, int]] = frozenset()

    def to_markdown(self) -> str:
        """Format as Markdown, with the caption as a paragraph above the table."""
        rows = [[escape_markdown(_format_value(value)) for value in row] for row in self.frame.to_numpy(object)]
        for row, column in self.bold:
            rows[row][column] = f"**{rows[row][column]}**"
        frame = pd.DataFrame(rows, columns=[escape_markdown(heading) for heading in self.frame])
        return f"{escape_markdown(self.caption)}\n\n{frame.to_markdown(index=False, disable_numparse=True)}\n"

    _repr_markdown_ = to_markdown

    def to_latex(self, name: str = "") -> str:
        """Format as a float that fits a two-column page, labelled `tab:<name>`. It uses booktabs and graphicx."""
        headings, columns, column_format, width = [], [], "", 0
        for index, (heading, values) in enumerate(self.frame.items()):
            if any(isinstance(value, str) for value in values):
                headings.append(_escape_latex(heading))
                columns.append([_escape_latex(_format_value(value)) for value in values])
                column_format += "l"
            else:
                lines = textwrap.wrap(heading, _HEADING_WIDTH, break_long_words=False)
                headings.append(r"\multicolumn{2}{c}{\shortstack{%s}}" % r"\\".join(map(_escape_latex, lines)))  # noqa: UP031
                columns.append(
                    [_format_latex_number(cell, (row, index) in self.bold) for row, cell in enumerate(values)]
                )
                column_format += "r@{}l"
            width += max(len(_format_value(value)) for value in values) + 2
        body = "".join(cell for column in columns for cell in column)
        caption = self.caption + " A dash has no result." * ("{--}" in body)
        caption += " A superscript is the number of seeds." * (r"\textsuperscript" in body)
        latex = (
            pd.DataFrame(zip(*columns), columns=headings)
            .style.hide()
            .to_latex(
                caption=_escape_latex(caption),
                label="tab:" + re.sub(r"[^\w-]", "_", name, flags=re.ASCII) if name else None,
                column_format=column_format,
                environment="table*" if width > _MAX_NARROW_WIDTH else "table",
                position="tp",
                position_float="centering",
                hrules=True,
            )
        )
        return latex.replace(r"\begin{tabular}", _LATEX_FIT + r"\begin{tabular}").replace(
            r"\end{tabular}", r"\end{tabular}}"
        )

    def to_csv(self) -> str:
        """Format as CSV of numbers. A column of `Cell`s is followed by its "sd" and "seeds", where it has any."""
        columns = {}
        for heading, values in self.frame.items():
            if not any(isinstance(value, Cell) for value in values):
                columns[heading] = values.tolist()
                continue
            cells = [value if isinstance(value, Cell) else Cell() for value in values]
            columns[heading] = [round(cell.mean, 4) for cell in cells]
            if any(cell.seeds for cell in cells):
                columns[f"{heading} sd"] = [round(cell.sd, 4) for cell in cells]
                columns[f"{heading} seeds"] = [cell.seeds for cell in cells]
        return format_csv(pd.DataFrame(columns, dtype=object).convert_dtypes().astype(object).fillna(""))

    def write(self, stem: Path) -> None:
        """Write `stem` with each of the suffixes .csv, .md and .tex."""
        for suffix, text in ((".csv", self.to_csv()), (".md", self.to_markdown()), (".tex", self.to_latex(stem.name))):
            write_text(stem.with_name(stem.name + suffix), text)
