"""The commands for benchmarks and results."""

import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from tasclib.cli.values import (
    ResultsDirectory,
    UserPath,
    parse_filters,
)
from tasclib.errors import InputError
from tasclib.settings.plus import PLUS_MODELS
from tasclib.utils import storage

SettingNames = Annotated[Sequence[str], Parameter(consume_multiple=(1, None), metavar="SETTING...", show_default=False)]
Repeatable = Parameter(allow_repeating=True, show_default=False)

_DEMO_NOTEBOOKS = ("01_data_prep", "02_search", "03_refinement")


def run_demo(*, results_dir: ResultsDirectory = None) -> None:
    """Run amazon -> webcam, OPDA, through the first three notebooks, and TASC+ beside it."""
    from tasclib.config import Config
    from tasclib.experiments.batch import run_once
    from tasclib.experiments.execute import Execution, execute_notebooks_sequentially
    from tasclib.experiments.results import Results
    from tasclib.reports.frames import load_quoted, write_summary

    results = Results(
        storage.get_results_directory(results_dir) if results_dir else storage.get_results_directory() / "demo"
    )
    executed_directory = results.directory / "executed"
    parameters = {"results_dir": str(results.directory)}
    os.environ["TASC_DATA"] = str(results.directory / "no-images")  # so that the shipped embeddings are always used
    notebooks = [Execution(name, executed_directory / f"{name}.ipynb", parameters) for name in _DEMO_NOTEBOOKS]
    print(f"Running the notebooks {', '.join(_DEMO_NOTEBOOKS)}", flush=True)
    with ThreadPoolExecutor() as pool:
        future = pool.submit(execute_notebooks_sequentially, notebooks, environment={"OMP_NUM_THREADS": "1"})
        _precompute_search()
        plus = run_once(Config(method="tasc_plus"), results)
    if failure := future.result():
        raise InputError(f"A notebook {failure}")
    write_summary(results)
    record, paper_score = run_once(Config(), results), load_quoted("table_A2").loc["TASC", "AW"].mean
    print(
        f"\nOffice-31, amazon -> webcam, OPDA, with {Config().encoder.title}\n"
        f"TASC+ (ours)      H-score: {plus.metrics['h_score']:.1f}\n"
        f"TASC, preset fast H-score: {record.metrics['h_score']:.1f}\n"
        f"TASC, as quoted from the paper: {paper_score:.1f}\n"
        "The paper trains LoRA from pixels for hours; `fast` trains small adapters on stored embeddings in seconds.\n"
        f"\nNouns found by TASC+: {', '.join(plus.info['nouns'])}\n"
        f"Nouns found by TASC: {', '.join(record.info['nouns'])}\n"
        f"Executed notebooks: {executed_directory}"
    )


def _precompute_search() -> None:
    """Cache the demo's search while the notebooks' kernel is still importing its libraries."""
    from tasclib.config import Config
    from tasclib.experiments.task import load_task
    from tasclib.methods.tasc import find_centres
    from tasclib.utils import runtime

    with runtime.limit_to_one_thread(), redirect_stderr(io.StringIO()):  # hides the progress bar
        find_centres(load_task(Config()).problem, Config())


def build_tables(*, results_dir: ResultsDirectory = None) -> None:
    """Rebuild all tables and figures from the stored records, by executing their notebooks."""
    from tasclib.experiments.results import Results

    update_tables(Results.for_tables(results_dir).directory)


def update_tables(directory: Path) -> None:
    """Rebuild the tables and figures in a results directory, and print the path of their index."""
    from tasclib.reports.index import rebuild_tables

    rebuild_tables(directory)
    print(f"Tables and figures: {directory / 'README.md'}")


def run_study(
    study: Literal["shapes", "review"],
    /,
    *,
    model: Annotated[Sequence[str], Repeatable, Parameter(choices=PLUS_MODELS)] = PLUS_MODELS,
    no_tables: bool = False,
    results_dir: ResultsDirectory = None,
) -> None:
    """Run a study of TASC+, skipping its finished parts, then rebuild the tables.

    Parameters
    ----------
    study
        The shapes of target, or simulated review.
    model
        Use only this encoder. May be repeated.
    no_tables
        Don't rebuild the tables at the end.
    """
    from tasclib.app.review_study import measure_review
    from tasclib.experiments.results import Results
    from tasclib.experiments.studies import running
    from tasclib.experiments.studies.shapes import measure_shapes

    results = Results.for_command(results_dir)
    running.run_study(study, {"shapes": measure_shapes, "review": measure_review}[study], results, model)
    if not no_tables:
        update_tables(results.directory)


def compare_runs(
    *,
    rows: Annotated[SettingNames, Parameter(show_default="method")] = ("method",),
    columns: SettingNames = (),
    metric: str = "blind_score",
    filters: Annotated[SettingNames, Repeatable, Parameter(name=("--filter", "--where"), metavar="NAME=VALUE...")] = (),
    against: str | None = None,
    out: Annotated[Sequence[Path], Repeatable] = (),
    plot: Literal["heatmap", "curve"] | None = None,
    results_dir: Annotated[Sequence[str], Repeatable, Parameter(metavar="DIR")] = (),
) -> None:
    """Compare any settings of the stored runs, as a table or a plot.

    Parameters
    ----------
    rows
        The settings of the rows, such as K0, or method encoder.
    columns
        The settings of the columns, such as lambda_div, scenario or dataset.
    metric
        The metric, such as score or auroc.
    filters
        Select runs, as in scenario=OPDA,ODA. May be repeated.
    against
        Show paired differences from this row or column, as K0=100.
    out
        Write a .md, .csv, .tex, .png, .pdf or .svg file. May be repeated.
    plot
        The kind of plot. By default a heat map if there are columns.
    results_dir
        A results directory. May be repeated, and all are read.
    """
    from tasclib.reports import comparison

    if plot and not any(path.suffix.lower() in comparison.IMAGE_SUFFIXES for path in out):
        raise InputError("--plot needs an image file to write, as in --out comparison.png")
    rows, columns = ([name for text in names for name in text.split(",")] for names in (rows, columns))
    table = comparison.compare(list(results_dir) or None, rows, columns, metric, parse_filters(filters), against)
    for path in out:
        table.write(path.expanduser(), plot)
    print(table)


def prepare_dataset(dataset: str, /, *, copy: Annotated[UserPath | None, Parameter(name="--from")] = None) -> None:
    """Download or adopt a benchmark, and check it.

    Parameters
    ----------
    dataset
        office31, officehome, visda or domainnet.
    copy
        An existing directory or archive of the benchmark.
    """
    from tasclib.data.download import install_dataset

    counts = install_dataset(dataset, copy)
    print(
        f"{dataset} is ready under {storage.get_data_directory()}: "
        + ", ".join(f"{name} {count:,}" for name, count in counts.items())
    )


def run_benchmarks(*names: str, scale: bool = False, results_dir: ResultsDirectory = None) -> None:
    """Time each stage against its plain baseline.

    Parameters
    ----------
    names
        Run only these benchmarks.
    scale
        Time whole tasks up to DomainNet's size instead.
    """
    from tasclib.bench import scale as scale_benchmarks
    from tasclib.bench import speed
    from tasclib.experiments.results import Results

    measure = scale_benchmarks.measure if scale else speed.measure
    print(measure(Results.for_command(results_dir).directory, list(names)).to_string(index=False))
