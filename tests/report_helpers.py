"""Execute a notebook's cells in this process, which spares a kernel's start, and read what it wrote."""

from contextlib import redirect_stdout
from io import StringIO

import nbformat
import pandas as pd
from helpers import write_fake_record

from tasclib.experiments.grid import expand_sweep
from tasclib.utils.storage import NOTEBOOKS


def run_cells(name, results_dir, **parameters):
    """Return the notebook's variables. `parameters` are injected after its parameters cell, as papermill does."""
    namespace = {}
    with redirect_stdout(StringIO()):
        for cell in nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4).cells:
            if cell.cell_type == "code":
                exec(cell.source, namespace)
            if "parameters" in cell.metadata.get("tags", ()):
                namespace |= parameters | {"results_dir": str(results_dir)}
    return namespace


def write_fake_sweep(directory, get_score, sweep="tasc", **overrides):
    """Write a record with the score `get_score(config)` for each run of a named sweep."""
    for config in expand_sweep(sweep, {"dataset": "office31"} | overrides):
        write_fake_record(directory, get_score(config), **config.get_explicit_settings())


def read_table(directory, name):
    """Read the cells of a Markdown table as text, without bold."""
    lines = (directory / "tables" / f"{name}.md").read_text().splitlines()
    headings, _, *rows = (
        [cell.strip().removeprefix("**").removesuffix("**") for cell in line[1:-1].split("|")] for line in lines[2:]
    )
    return pd.DataFrame(rows, columns=headings)


def read_caption(directory, name):
    return (directory / "tables" / f"{name}.md").read_text().splitlines()[0]
