"""Execute the notebooks that show the methods, and check what they write."""

import json
import shutil
import subprocess
import sys

import nbformat
import pandas as pd
import pytest
from helpers import CLIP, RESULTS, run_tasc

from tasclib import TASC, Config
from tasclib.experiments import execute as execution
from tasclib.experiments.batch import run_once
from tasclib.experiments.execute import Execution, execute_notebook, execute_notebooks_sequentially
from tasclib.experiments.records import read_records
from tasclib.experiments.results import Results
from tasclib.methods.tasc_plus import weights
from tasclib.utils.storage import NOTEBOOKS

RECORDS = RESULTS / "records"

pytestmark = pytest.mark.slow


def execute_all(*executions):
    """Execute the notebooks, and return the text of each executed copy."""
    failure = execute_notebooks_sequentially(executions, timeout=900)
    assert failure is None, executions[0].output_path.with_suffix(".log").read_text()[-2000:]
    texts = [execution.output_path.read_text() for execution in executions]
    assert all("**Result.**" in text and "TqdmWarning" not in text for text in texts)
    return texts


def make_execution(results, name, **parameters):
    return Execution(name, results / f"{name}.ipynb", {"results_dir": str(results), **parameters})


@pytest.fixture(scope="module")
def executed_directory(tmp_path_factory, isolated_environment):
    """Execute notebooks 8 and 12 in one kernel, and return the directory of their results."""
    root = tmp_path_factory.mktemp("executed")
    execute_all(
        Execution("08_tasc_plus", root / "08" / "08_tasc_plus.ipynb", {"dataset": "trashnet", "class_order": 1}),
        make_execution(root / "12", "12_refit_plus", models=[CLIP], sets=["neu_defects", "trashnet"], share=0.1),
    )
    return root


def run_papermill(tmp_path, *arguments):
    command = [sys.executable, "-m", "papermill", NOTEBOOKS / "02_search.ipynb", "out.ipynb", "-p", "results_dir", "r"]
    return subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, text=True)


def test_demo(tmp_path):
    process = run_tasc("demo", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    results = tmp_path / "results" / "demo"
    (record, plus), (row, _) = read_records(results), pd.read_csv(results / "summary.csv").to_dict("records")
    assert (
        f"H-score: {plus.metrics['h_score']:.1f}" in process.stdout and "86.5" in process.stdout and not process.stderr
    )
    assert row["score"] == pytest.approx(record.metrics["h_score"], abs=0.01) and row["score"] > 70
    assert f"H-score: {record.metrics['h_score']:.1f}" in process.stdout and record.info["nouns"][0] in process.stdout
    assert record.content["versions"]["torch"] and "commit" in record.content
    assert pd.read_csv(next(results.glob("stages/*split.csv"))).target.sum() == 564
    assert json.loads(next(results.glob("stages/*search.json")).read_text())["nouns"] == record.info["nouns"]
    assert [path.read_text().count('"image/png"') for path in sorted(results.glob("executed/*.ipynb"))] == [1, 2, 2]


def test_plain_papermill_passes_parameters(tmp_path):
    assert run_papermill(tmp_path, *"-p K0 150 -p lambda_div 0.4 -p gamma_ent 0.2".split()).returncode == 0  # noqa: SIM905
    search_result = json.loads(next(tmp_path.glob("r/stages/*search.json")).read_text())
    assert (
        search_result["history"][0]["K"],
        search_result["config"]["lambda_div"],
        search_result["config"]["gamma_ent"],
    ) == (150, 0.4, 0.2)


@pytest.mark.parametrize(("name", "value"), [("lamda_div", "0.4"), ("K0", "5")])
def test_plain_papermill_fails_on_a_bad_parameter(tmp_path, name, value):
    process = run_papermill(tmp_path, "-p", name, value)
    assert process.returncode != 0 and name in process.stderr.split("InputError")[-1]


def test_from_pixels(office, tmp_path, monkeypatch):
    for directory in (*office.glob("amazon/*/*"), *office.glob("webcam/*/*")):
        (copy := tmp_path / "data" / "office31" / directory.parts[-3] / directory.name).mkdir(parents=True)
        shutil.copy(min(directory.iterdir()), copy)
    monkeypatch.setenv("TASC_DATA", str(tmp_path / "data"))
    settings = {"scenario": "4/0/3", "preset": "short", "K0": 6, "steps": 2, "batch_size": 2}
    first, third = execute_all(
        make_execution(tmp_path, "01_data_prep", scenario="4/0/3"),
        make_execution(tmp_path, "03_refinement", **settings),
    )
    assert "computed from the images" in first and "2 steps at" in third
    (record,) = read_records(tmp_path)
    assert record.config.preset == "short" and record.info["images"] == [4, 7]
    assert TASC.load(next(tmp_path.glob("models/**/tasc.safetensors")).parent).fitted_.has_lora


def test_a_changed_stage_shows_in_the_notebook_but_not_in_the_record_or_the_published_results(tmp_path, monkeypatch):
    shutil.copytree(
        RECORDS / "office31" / "tasc" / "short", tmp_path / "results" / "records" / "office31" / "tasc" / "short"
    )
    before = set(tmp_path.rglob("*"))
    text = (NOTEBOOKS / "03_refinement.ipynb").read_text().replace("threshold = mixture.threshold", "threshold = -9.0")
    (tmp_path / "mine.ipynb").write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(execution, "NOTEBOOKS", tmp_path)
    assert execute_notebook("mine", tmp_path / "out.ipynb", {}) is None
    written = [path for path in (tmp_path / "results").rglob("*") if path not in before]
    assert all(path.is_relative_to(tmp_path / "results" / "local") for path in written)
    (record,) = read_records(tmp_path / "results" / "local")
    table = nbformat.read(tmp_path / "out.ipynb", 4).cells[-2].outputs[-1].data["text/plain"]
    assert ["h_score", "0.0", f"{record.metrics['h_score']:.1f}"] in [line.split() for line in table.splitlines()]
    assert len(pd.read_csv(tmp_path / "results" / "local" / "summary.csv")) > 2  # the published records too


def test_the_stages_of_tasc_plus_give_the_methods_own_score(executed_directory, tmp_path):
    text = (executed_directory / "08" / "08_tasc_plus.ipynb").read_text()
    record = run_once(Config(dataset="trashnet", class_order=1, method="tasc_plus"), Results(tmp_path))
    assert f"blind score of {record.metrics['blind_score']:.1f}" in text and text.count('"image/png"') == 3


def test_the_refit_writes_weights_like_the_shipped_ones(executed_directory):
    refitted, shipped = (
        weights.load_weights("trashnet", executed_directory / "12" / "tasc_plus.safetensors"),
        weights.load_weights("trashnet"),
    )
    assert {name: value.shape for name, value in refitted.items()} == {
        name: value.shape for name, value in shipped.items()
    }
    assert all(value.isfinite().all() for value in refitted.values())
