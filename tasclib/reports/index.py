"""Rebuild every table and figure by executing the notebooks that define them, and write the page that lists them."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

from tasclib.errors import InputError
from tasclib.experiments.execute import Execution, execute_notebooks_sequentially
from tasclib.experiments.results import Results
from tasclib.settings.methods import ALL_PRESETS
from tasclib.utils import machine
from tasclib.utils.storage import acquire_file_lock, write_text

# The parameters with which each notebook reads the stored records alone. This order balances two kernels.
_PARAMETERS: dict[str, dict[str, Any]] = {
    "05_sensitivity": {"run_missing": False, "seeds": []},
    "06_tables": {},
    "11_studies": {"run_missing": False},
    "04_ablations": {"run_missing": False},
    "09_suite": {},
}
OUTPUTS = {
    "06_tables": ("table_1", *(f"table_A{number}" for number in range(1, 20)), "figure_A1", "figure_A2"),
    "04_ablations": ("table_2", "table_3", "table_4", "table_search"),
    "05_sensitivity": ("figure_3a", "figure_3b", "figure_3c", "figure_3d"),
    "09_suite": ("table_suite", "table_encoders", "table_naming", "table_pacs", "table_precision"),
    "11_studies": (
        *("table_trust", "figure_trust", "table_shapes", "table_plus"),
        *("table_review", "figure_review", "table_names"),
    ),
}
_COMMANDS = {  # for the outputs that have no sweep of the same name
    "table_A1": "tables",
    "figure_trust": "sweep table_trust",
    "table_shapes": "study shapes",
    "table_review": "study review",
    "figure_review": "study review",
}
_EMBEDDED_TABLES = {
    "Office-31": "table_1_office31",
    "The suite": "table_suite",
    "Encoders": "table_encoders",
    "PACS": "table_pacs",
    "Counting and naming": "table_naming",
}
_FIGURE_3_DATASETS = ("office31", "officehome", "domainnet")


def rebuild_tables(directory: Path) -> None:
    """Execute the table notebooks on a results `directory`, with a kernel for each core. They start no runs.

    The executed copies are written to `executed/`.
    """
    executions = [
        Execution(notebook, directory / "executed" / f"{stem}.ipynb", parameters | {"results_dir": str(directory)})
        for notebook, stem, parameters in _list_executions(directory)
    ]
    kernel_count = min(machine.get_core_count(), len(executions))
    with acquire_file_lock(directory / "executed" / "locks" / "tables"):  # concurrent sweeps write the same files
        with ThreadPoolExecutor(kernel_count) as pool:
            batches = (executions[start::kernel_count] for start in range(kernel_count))
            failures = list(filter(None, pool.map(execute_notebooks_sequentially, batches)))
        if failures:
            raise InputError(f"A notebook {failures[0]}")
        write_text(directory / "README.md", _format_page(directory))


def _list_executions(directory: Path) -> list[tuple[str, str, dict[str, Any]]]:
    """List each notebook, the stem of its copy and its parameters. Figure 3 is repeated where it may have runs."""
    executions = [(notebook, notebook, parameters) for notebook, parameters in _PARAMETERS.items()]
    roots = [root / "records" for root in Results.for_notebook(directory).directories]
    for dataset, preset in list(product(_FIGURE_3_DATASETS, ALL_PRESETS))[1:]:
        # The names of records with changed settings, or with class counts as their scenario.
        patterns = [f"{dataset}/tasc/{preset}/{name}" for name in ("variants/*.json", "*_*_*-*.json")]
        if any(any(root.glob(pattern)) for root in roots for pattern in patterns):
            parameters = _PARAMETERS["05_sensitivity"] | {"dataset": dataset, "preset": preset}
            executions.append(("05_sensitivity", f"05_sensitivity_{dataset}_{preset}", parameters))
    return executions


def _format_page(directory: Path) -> str:
    parts = [
        "# Results",
        "`tasc tables` writes this page, `summary.csv`, the tables and the figures from `records/` and `studies/`.\n"
        "`make results` also leaves executed notebooks in `notebooks/`.",
    ]
    for heading, name in _EMBEDDED_TABLES.items():
        parts += [f"## {heading}", (directory / "tables" / f"{name}.md").read_text(encoding="utf-8").strip()]
    outputs = [(notebook, name) for notebook, names in OUTPUTS.items() for name in names]
    figures = [f"![{name}](figures/{name}.png)" for _, name in outputs if (directory / f"figures/{name}.png").exists()]
    rows = [_format_output_row(directory, notebook, name) for notebook, name in outputs]
    parts += [
        "## Figures",
        "\n".join(figures) or "not run",
        "## Where each one comes from",
        "\n".join(["| Result | Files | Notebook | Command |", "|---" * 4 + "|", *rows]),
    ]
    return "\n\n".join(parts) + "\n"


def _format_output_row(directory: Path, notebook: str, name: str) -> str:
    kind, label = name.split("_")
    paths = [f"{kind}s/{name}.{suffix}" for suffix in ("md", "csv", "tex", "png", "pdf")]
    links = [f"[{Path(path).suffix[1:]}]({path})" for path in paths if (directory / path).exists()]
    title = f"Ours: {label}" if label.isalpha() else f"{kind.title()} {label}"
    command = _COMMANDS.get(name, f"sweep {name}")
    return f"| {title} | {' '.join(links) or 'not run'} | `{notebook}` | `tasc {command}` |"
