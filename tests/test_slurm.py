"""The tests marked `requires_slurm` submit real jobs. `.ci/with-slurm` starts a cluster for them."""

import os
import re
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from helpers import EXAMPLES, TASC_COMMAND, run_tasc
from submitit.slurm.slurm import _make_sbatch_string
from sweep_helpers import TIMEOUT_SECONDS, lock_run, make_run, wait_until, write_grid

from tasclib.cli import main
from tasclib.experiments import slurm
from tasclib.experiments.records import read_records
from tasclib.experiments.results import Results
from tasclib.experiments.slurm_options import parse_slurm_options, parse_time_limit
from tasclib.experiments.sweep import Job

requires_slurm = pytest.mark.skipif(
    not os.environ.get("TASC_TEST_SLURM"), reason="set TASC_TEST_SLURM=1 to submit jobs to your Slurm"
)
TWO_RUNS = f"method: {EXAMPLES / 'nearest_mean.py'}\nseed: [0, 1]"
REPORTING_WRAPPER = """
import os
import torch
from tasclib.utils.machine import get_core_count

fit_means = fit

def fit(problem, config):
    model = fit_means(problem, config)
    model.info["environment"] = [torch.get_num_threads(), get_core_count(), os.environ["GREETING"]]
    return model
"""


def make_job(directory, timeout=None, **settings):
    return Job([make_run(directory, **settings)], Results(directory), directory / "job.ipynb", timeout)


def make_script(job, *pairs, max_core_count=64):
    parameters = slurm.make_slurm_parameters(job, parse_slurm_options(pairs), max_core_count)
    assert isinstance(parameters["time"], int)  # submitit's signal handler multiplies it
    return _make_sbatch_string("COMMAND", "logs", **parameters).splitlines()


def test_options_reach_the_script_as_typed(tmp_path):
    script = make_script(
        make_job(tmp_path),
        ("time", "12:00:00"),
        ("account", "0123"),
        ("comment", "no"),
        ("gpus-per-node", "a100:1"),
        ("exclusive", "true"),
        ("setup", "[ -f env.sh ] && source env.sh"),
        ("setup", "[module load cuda, 'export A=1']"),
        ("srun_args", "--cpu-bind=none --comment 'a b'"),
        ("additional_parameters", "{reservation: 007, contiguous: true}"),
    )
    flags = ["time=12:00:00", "account=0123", "comment=no", "gpus-per-node=a100:1", "exclusive", "reservation=007"]
    assert {f"#SBATCH --{flag}" for flag in [*flags, "contiguous", "requeue"]} <= set(script)
    assert sum("--time=" in line for line in script) == 1
    assert "\n[ -f env.sh ] && source env.sh\nmodule load cuda\nexport A=1\n" in "\n".join(script)
    assert script[-1].endswith("--cpus-per-task=1 --cpu-bind=none --comment 'a b' COMMAND")


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("5:30", 6), ("12:00:00", 720), ("1-2", 1560), ("1-2:03", 1563), ("1-0:00:01", 1441)],
)
def test_time_limits_follow_sbatch(text, minutes):
    assert parse_time_limit(text) == minutes


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--slurm --slurm-option partiton gpu", "Did you mean 'partition'"),
        ("--slurm --slurm-option time 12h", "time '12h' is invalid"),
        ("--slurm --slurm-option cpus_per_task many", "positive integer"),
        ("--slurm --slurm-option mem 1G --slurm-option mem 2G", "twice"),
        ("--slurm --slurm-option exclusive --no-tables", "expected a value"),
        ("--slurm --workers 2 --slurm-option array_parallelism 3", "not both"),
        ("--slurm-option partition gpu", "requires --slurm"),
    ],
)
def test_invalid_option_fails_a_dry_run(arguments, expected_message, tmp_path, capsys):
    assert main(["sweep", "figure_A2", "--dry-run", "--results-dir", str(tmp_path), *arguments.split()]) == 2
    assert expected_message in capsys.readouterr().err


def test_job_requests_the_cores_that_it_uses(tmp_path):
    long_job = make_job(tmp_path, preset="paper")
    assert "#SBATCH --cpus-per-task=1" in make_script(make_job(tmp_path))
    assert "#SBATCH --cpus-per-task=8" in make_script(long_job)
    assert "#SBATCH --cpus-per-task=2" in make_script(long_job, max_core_count=2)
    assert "#SBATCH --cpus-per-task=16" in make_script(long_job, ("cpus_per_task", "16"))
    assert "cpus-per-task" not in "".join(make_script(long_job, ("cpus_per_gpu", "4"), ("gpus_per_task", "1")))


def test_requeue_signal_comes_after_the_timeout_and_within_a_short_limit(tmp_path):
    assert {"#SBATCH --time=13", "#SBATCH --signal=USR2@90"} <= set(make_script(make_job(tmp_path, timeout=600)))
    assert "#SBATCH --signal=USR2@30" in make_script(make_job(tmp_path), ("time", "2"))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("MaxArraySize            = 1001", 1001),
        ("MaxArraySize = 1001\nSchedulerParameters = bf_continue,max_array_tasks=50", 50),
        ("MaxArraySize = 0", 1),
    ],
)
def test_array_size_follows_the_cluster_config(config, expected, monkeypatch):
    monkeypatch.setattr(slurm, "_query_slurm", lambda *_: config)
    assert slurm._get_max_array_size() == expected


@contextmanager
def submit_sweep(directory, *arguments):
    """Yield the waiting `tasc sweep` process and its Slurm job id. The job is cancelled on exit."""
    command = [*TASC_COMMAND, "sweep", "grid.yaml", "--slurm", "--no-tables", *arguments]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as process:
        job_id = next(match[1] for line in process.stdout if (match := re.search(r"Slurm job (\d+)", line)))
        try:
            yield process, job_id
        finally:
            subprocess.run(["scancel", job_id], capture_output=True)


def get_restart_count(job_id):
    return int(re.search(r"Restarts=(\d+)", subprocess.check_output(["scontrol", "show", "job", job_id], text=True))[1])


@pytest.mark.slow
@requires_slurm
def test_more_jobs_than_max_array_size_finish_within_their_thread_limit(tmp_path):
    if slurm._get_max_array_size() != 2:
        pytest.skip("needs MaxArraySize=2")
    (tmp_path / "reporting.py").write_text((EXAMPLES / "nearest_mean.py").read_text() + REPORTING_WRAPPER)
    grid_path = write_grid(tmp_path, "method: reporting.py\nseed: [0, 1, 2]")
    options = ["--slurm-option", "time", "12:00:00", "--slurm-option", "setup", "export GREETING='a b'"]
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    process = run_tasc(
        "sweep", grid_path, "--slurm", "--workers", 3, "--no-tables", *options, cwd=tmp_path, env=environment
    )
    assert process.returncode == 0 and "3 runs done" in process.stdout, process.stdout + process.stderr
    (first_size, first_id), (second_size, second_id) = re.findall(r"(\d+) jobs as Slurm job (\d+)", process.stdout)
    assert (first_size, second_size) == ("2", "1")
    assert "TimeLimit=12:00:00" in subprocess.check_output(["scontrol", "show", "job", second_id], text=True)
    assert f"afterany:{first_id}" in next(tmp_path.glob(f"results/**/{second_id}_submission.sh")).read_text()
    assert [record.info["environment"] for record in read_records(tmp_path / "results")] == [[1, 1, "a b"]] * 3


@pytest.mark.slow
@requires_slurm
def test_timed_out_jobs_are_requeued_and_finish(tmp_path):
    """Slurm's limit and `--timeout` are tested concurrently, because both mostly wait."""
    limits = {"time": ["--slurm-option", "time", "1"], "timeout": ["--timeout", "30"]}
    with ExitStack() as stack:
        sweeps = []
        for name, arguments in limits.items():
            lock = stack.enter_context(ExitStack())
            lock.enter_context(lock_run(write_grid(tmp_path / name, TWO_RUNS), tmp_path / name / "results", 1))
            sweeps.append((lock, *stack.enter_context(submit_sweep(tmp_path / name, *arguments))))

        def release_requeued_jobs():
            for lock, process, job_id in sweeps:
                if process.poll() is None and get_restart_count(job_id):
                    lock.close()
            return all(process.poll() is not None for _, process, _ in sweeps)

        wait_until(release_requeued_jobs)
        for _, process, job_id in sweeps:
            assert "2 runs done, 0 finished before, 0 failed" in process.stdout.read()
            assert process.returncode == 0 and get_restart_count(job_id) >= 1


@pytest.mark.slow
@requires_slurm
def test_cancelled_slurm_job_resumes(tmp_path):
    grid_path, directory = write_grid(tmp_path, TWO_RUNS), tmp_path / "results"
    with lock_run(grid_path, directory, 1), submit_sweep(tmp_path) as (process, job_id):
        wait_until(lambda: read_records(directory), process)
        subprocess.run(["scancel", job_id], check=True)
        assert process.wait(TIMEOUT_SECONDS) == 1 and "Failed: job-1" in process.stdout.read()
    assert len(read_records(directory)) == 1
    output = run_tasc("sweep", grid_path, "--slurm", "--no-tables", cwd=tmp_path).stdout
    assert "1 runs done, 1 finished before, 0 failed" in output
