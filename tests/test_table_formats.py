import shutil
import subprocess

import pandas as pd
import pytest
from helpers import RESULTS

from tasclib.reports.cells import find_best
from tasclib.reports.formats import Cell, Table, format_csv


def test_user_text_is_escaped():
    frame = pd.DataFrame({"a": ["=cmd()", "-1.5 ± 0.2", "x|<b>"], "b": [-1.0, 0, 1]})
    assert format_csv(frame).splitlines()[1:3] == ["'=cmd(),-1.0", "-1.5 ± 0.2,0.0"]
    assert r"x\|\<b\>" in Table("", frame).to_markdown()
    assert r"x\textbar{}\textless{}b\textgreater{}" in Table("", frame).to_latex()


def test_csv_holds_numbers_with_separate_deviations():
    cells = [Cell(80.25, 1.5, 3), Cell(70.0, seeds=1, note="1 seed"), Cell(), None]
    table = Table("", pd.DataFrame({"Method": list("abcd"), "Score": cells}))
    assert table.to_csv().split("\n") == [
        "Method,Score,Score sd,Score seeds",
        "a,80.25,1.5,3",
        "b,70.0,,1",
        "c,,,",
        "d,,,",
        "",
    ]


def test_best_cells_are_found_within_groups():
    cells = pd.DataFrame({"Group": list("aabbc"), "Score": [*map(Cell, [1, 2, 3.01, 2.99, 9])]})
    cells["Error"] = [Cell(1), Cell(2), Cell(), None, Cell(3)]
    assert find_best(cells, "Group", ["Error"]) == {(1, 1), (2, 1), (3, 1), (0, 2)}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_latex_compiles_and_fits_two_columns(tmp_path, packages):
    frame = pd.DataFrame({"a_b": [r"[x] \input{no} $#~^", "*"], "[100%]": [Cell(-1, interval=", p < 0.001"), Cell()]})
    tables = [
        Table("100% & more", frame).to_latex("a b#"),
        *(path.read_text() for path in RESULTS.glob("tables/*.tex")),
    ]
    body = "\\clearpage\n".join(tables) + r"\clearpage\ref{tab:table_1}"
    (tmp_path / "all.tex").write_text(
        rf"\documentclass[twocolumn]{{article}}\usepackage{{{packages}}}\begin{{document}}{body}\end{{document}}"
    )
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "all.tex"], cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert process.returncode == 0, process.stdout[-500:]
    assert (tmp_path / "all.aux").read_text().count(r"\newlabel{tab:") == len(tables)
    if "graphicx" in packages:
        assert b"Overfull" not in process.stdout and b"Float too large" not in process.stdout
