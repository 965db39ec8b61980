import os
import signal
import subprocess
from statistics import mean

import nbformat
import pandas as pd
import psutil
import pytest
from helpers import EXAMPLES, TASC_COMMAND, run_tasc
from sweep_helpers import lock_run, make_run, wait_until, write_grid, write_timed_record

from tasclib import Config, InputError
from tasclib.cli import main
from tasclib.experiments import grid
from tasclib.experiments.batch import run_all
from tasclib.experiments.identity import identify_run
from tasclib.experiments.records import read_records
from tasclib.experiments.results import Results
from tasclib.experiments.sweep import Job, make_jobs, make_thread_limits, make_worker_environments

BROKEN_METHOD = "def fit(problem, config): raise KeyError('oops')\npredict = None\n"


@pytest.fixture
def runs(tmp_path):
    """One long run, then 72 small ones."""
    configs = [Config(preset="short"), *grid.expand_sweep("tasc", {"dataset": "office31"})]
    return [identify_run(config, Results(tmp_path)) for config in configs]


@pytest.fixture
def in_process_jobs(monkeypatch):
    """Execute each job's runs without a kernel."""

    def execute(job, environment):
        try:
            run_all([run.config for run in job.runs], job.results)
        except RuntimeError:
            return "failed"

    monkeypatch.setattr(Job, "execute", execute)


def test_jobs_cover_each_run_once_and_share_no_target(runs, tmp_path):
    jobs = make_jobs(runs, "x", Results(tmp_path), 2, None)
    assert [len(job.runs) for job in jobs] == [1, 36, 36]
    assert {run.key for job in jobs for run in job.runs} == {run.key for run in runs}
    first, second = ({(run.config.target, run.config.scenario) for run in job.runs} for job in jobs[1:])
    assert not first & second


def test_long_runs_get_a_gpu_each_and_small_ones_share_the_selected_gpu(runs, monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TASC_DEVICE", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("tasclib.utils.machine.get_core_count", lambda: 16)
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in make_worker_environments(runs, None)] == ["4", "6"]
    monkeypatch.setenv("TASC_DEVICE", "cuda:1")
    expected = {"OMP_NUM_THREADS": "4", "CUDA_VISIBLE_DEVICES": "6", "TASC_DEVICE": "cuda"}
    assert make_worker_environments(runs[1:], None) == [expected] * 4
    monkeypatch.setenv("TASC_DEVICE", "cuda:2")
    with pytest.raises(InputError, match="2 GPUs"):
        make_worker_environments(runs, None)


@pytest.mark.parametrize(("user_limit", "expected"), [("1", "1"), ("3,2", "3"), ("64", "8"), ("", "8"), ("0", "8")])
def test_worker_respects_the_users_thread_limit(tmp_path, monkeypatch, user_limit, expected):
    monkeypatch.setenv("TASC_DEVICE", "cpu")
    monkeypatch.setenv("OMP_NUM_THREADS", user_limit)
    monkeypatch.setenv("MKL_NUM_THREADS", "64")
    monkeypatch.setattr("tasclib.utils.machine.get_core_count", lambda: 8)
    (environment,) = make_worker_environments([make_run(tmp_path)], 1)
    assert environment["OMP_NUM_THREADS"] == expected
    assert make_thread_limits(2)["MKL_NUM_THREADS"] == "2"


def test_terminal_names_each_error_when_all_runs_fail(tmp_path, in_process_jobs, capsys):
    (tmp_path / "broken.py").write_text(BROKEN_METHOD)
    (tmp_path / "missing.py").write_text("def fit(problem, config): open('absent.txt')\npredict = None\n")
    grid_path = write_grid(tmp_path, "method: [broken.py, missing.py]\nseed: [0, 1]")
    assert main(["sweep", grid_path, "--workers", "1", "--results-dir", str(tmp_path / "results")]) == 1
    failures = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Failed: ")]
    assert len(failures) == 2 and "absent.txt" in failures[1]
    assert failures[0] == f"Failed: KeyError: 'oops' ({tmp_path / 'broken.py'}, line 1)"


def test_status_reports_each_state(tmp_path, capsys):
    method_path, directory = tmp_path / "broken.py", tmp_path / "results"
    method_path.write_text(BROKEN_METHOD)
    grid_path = write_grid(tmp_path, "[{seed: [0, 1, 2, 3]}, {method: broken.py}]")
    write_timed_record(directory, 1)
    with pytest.raises(RuntimeError, match="oops"):
        run_all([Config(method=str(method_path))], Results(directory))

    def get_status():
        capsys.readouterr()
        assert main(["status", grid_path, "--results-dir", str(directory)]) == 0
        return capsys.readouterr().out

    with lock_run(grid_path, directory, 1):
        output = get_status()
    assert "1 finished, 1 running, 1 failed, 2 left" in output and "Failed: KeyError: 'oops'" in output
    assert "seed=2" in next(line for line in output.splitlines() if line.startswith("Running: "))
    method_path.write_text(BROKEN_METHOD.replace("oops", "edited"))
    assert "1 finished, 0 running, 0 failed, 4 left" in get_status()


def test_default_sweep_in_a_clone_leaves_published_results_unchanged(tmp_path, in_process_jobs, monkeypatch):
    monkeypatch.setattr("tasclib.utils.storage.CHECKOUT", tmp_path)
    monkeypatch.chdir(tmp_path)
    table_directories = []
    monkeypatch.setattr("tasclib.cli.sweeps.update_tables", lambda directory, *_: table_directories.append(directory))
    published = write_timed_record(tmp_path / "results", 1, method="probe")
    assert main(["sweep", write_grid(tmp_path, "method: probe\nseed: [0, 1]"), "--workers", "1"]) == 0
    assert read_records(tmp_path / "results") == [published]
    assert [record.config.seed for record in read_records(tmp_path / "results" / "local")] == [1]
    assert table_directories == [tmp_path / "results" / "local"]


@pytest.mark.slow
def test_custom_method_reaches_the_tables_and_a_failure_stops_no_other_run(tmp_path):
    directory = tmp_path / "{braces} and {0}"
    grid_path = write_grid(directory, f"method: [broken.py, {EXAMPLES / 'nearest_mean.py'}]\nsource: all\ntarget: all")
    (directory / "broken.py").write_text(BROKEN_METHOD)
    process = run_tasc("sweep", grid_path, "--workers", 1, cwd=directory)
    assert process.returncode == 1 and "6 runs done, 0 finished before, 6 failed" in process.stdout, process.stderr
    mean_score = mean(record.metrics["score"] for record in read_records(directory / "results"))
    for name, column in (("table_1", "Office OPDA"), ("table_A2", "Avg")):
        table = pd.read_csv(directory / "results" / "tables" / f"{name}.csv").set_index("Method")
        assert table.loc["nearest_mean", column] == pytest.approx(mean_score, abs=0.051)
        rows = (directory / "results" / "tables" / f"{name}.md").read_text("utf-8").splitlines()
        assert any("nearest" in row and "(1 seed)" in row for row in rows)
    assert process.stdout.count("Running on cpu/") == 1 and "Mean blind_score over 6 tasks" in process.stdout
    assert process.stdout.count("Failed: KeyError: 'oops'") == 1
    executed_names = {path.stem for path in directory.glob("results/executed/*.ipynb")}
    assert {"04_ablations", "05_sensitivity", "06_tables"} < executed_names
    assert len(read_records(directory / "results")) == 6
    metrics, errors = read_tables(next(directory.glob("results/executed/*/job-1.ipynb")))[1:]
    assert "h_score" in metrics and errors.count("KeyError: 'oops'") == 6


def read_outputs(notebook_path, mime_type):
    outputs = [output for cell in nbformat.read(notebook_path, 4).cells for output in cell.get("outputs", ())]
    return [output.data[mime_type] for output in outputs if mime_type in output.get("data", ())]


def read_tables(notebook_path):
    return read_outputs(notebook_path, "text/html")


@pytest.mark.slow
def test_job_times_out(tmp_path):
    grid_path = write_grid(tmp_path, "steps: 1000000")
    process = run_tasc("sweep", grid_path, "--timeout", 1, cwd=tmp_path)
    assert process.returncode == 1 and "Failed: job-1 timed out after 1 s" in process.stdout
    assert "1 failed" in run_tasc("status", grid_path, cwd=tmp_path).stdout


@pytest.mark.slow
def test_killed_sweep_resumes_to_the_same_results_and_its_notebook_shows_them(tmp_path):
    grid_path, directory = write_grid(tmp_path, "steps: [30, 40]\ntarget_weight: [0, 1]"), tmp_path / "results"
    arguments = ["sweep", grid_path, "--no-tables", "--workers", "1"]
    with (
        lock_run(grid_path, directory, 2),
        subprocess.Popen([*TASC_COMMAND, *arguments], cwd=tmp_path, start_new_session=True) as process,
    ):
        try:
            wait_until(lambda: len(read_records(directory)) == 2, process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
        # The kernel has its own session, and must not outlive the sweep to take the lock.
        wait_for_exit(tmp_path)
    assert len(read_records(directory)) == 2
    earlier_notebooks = set(directory.glob("executed/*/job-1.ipynb"))
    process = run_tasc(*arguments, cwd=tmp_path)
    assert process.returncode == 0 and "2 runs done, 2 finished before" in process.stdout
    run_all(grid.expand_sweep(grid_path), Results(tmp_path / "uninterrupted"))
    resumed, uninterrupted = (
        [record.metrics for record in read_records(path)] for path in (directory, tmp_path / "uninterrupted")
    )
    assert resumed == uninterrupted and len(resumed) == 4
    (notebook_path,) = set(directory.glob("executed/*/job-1.ipynb")) - earlier_notebooks
    settings, metrics = read_tables(notebook_path)
    assert "target_weight" in settings and len(read_outputs(notebook_path, "image/png")) == 1
    scores = [record.metrics["h_score"] for record in read_records(directory) if record.config.steps == 40]
    assert all(f"<td>{score:.1f}</td>" in metrics for score in scores)


def wait_for_exit(working_directory):
    processes = [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(working_directory)]
    assert not [process for process in psutil.wait_procs(processes, 30)[1] if process.status() != "zombie"]
