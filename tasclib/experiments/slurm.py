"""Run a sweep's jobs as Slurm arrays, through submitit."""

import math
import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from itertools import batched, groupby
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, UncompletedJobError

from tasclib.errors import InputError
from tasclib.experiments.execute import TIMEOUT_PREFIX
from tasclib.experiments.slurm_options import parse_time_limit
from tasclib.experiments.sweep import Job, is_small_run, make_thread_limits

DEFAULT_TIME_LIMIT = "24:00:00"
MAX_REQUEUES = 5
LONG_JOB_CORE_COUNT = 8  # the training loop and its image loaders; a small run uses one thread
_SIGNAL_DELAY_SECONDS = 90  # how long before its time limit a job is signalled to requeue itself
_SIGNAL_JITTER_SECONDS = 60  # sbatch may send that signal this much earlier
_MAX_POLL_SECONDS = 30.0


class SlurmTask(submitit.helpers.Checkpointable):
    """The callable of an array task. submitit requeues a `Checkpointable` with the same arguments on a timeout.

    The next attempt skips the finished runs, and a LoRA run resumes from its checkpoint.
    """

    def __call__(self, job: Job) -> None:
        core_count = int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ["SLURM_CPUS_ON_NODE"])
        try:
            reason = job.execute(make_thread_limits(core_count))
            if reason and reason.startswith(TIMEOUT_PREFIX):  # job.timeout expired before Slurm's limit
                signal.raise_signal(submitit.JobEnvironment()._usr_sig())
        except UncompletedJobError:
            reason = f"{TIMEOUT_PREFIX} {MAX_REQUEUES + 1} times. Raise the time limit, or submit the sweep again."
        if reason:
            job.record_failure(reason)
            raise SystemExit(reason)


def make_slurm_parameters(job: Job, options: Mapping[str, Any], max_core_count: int) -> dict[str, Any]:
    """Return submitit's parameters for an array of jobs like `job`.

    Parameters
    ----------
    options : the result of `parse_slurm_options`, which overrides the defaults.
    max_core_count : the number of cores of the largest available node.
    """
    time_limit = DEFAULT_TIME_LIMIT
    if job.timeout:  # Slurm's signal must not precede job.timeout
        delay = options.get("signal_delay_s", _SIGNAL_DELAY_SECONDS)
        time_limit = str(math.ceil((job.timeout + delay + _SIGNAL_JITTER_SECONDS) / 60))
    time_limit = options.get("time", time_limit)
    minutes = parse_time_limit(time_limit)
    parameters: dict[str, Any] = {"job_name": "tasc", "signal_delay_s": _SIGNAL_DELAY_SECONDS}
    if "time" in options:  # with a short limit, the default delay would signal the job as it starts
        parameters["signal_delay_s"] = min(_SIGNAL_DELAY_SECONDS, minutes * 60 // 4)
    if "cpus_per_gpu" not in options:
        parameters["cpus_per_task"] = 1 if is_small_run(job.runs[0]) else min(LONG_JOB_CORE_COUNT, max_core_count)
    parameters |= options
    if core_count := parameters.get("cpus_per_task"):  # srun does not inherit it in Slurm 22.05 to 23.02
        parameters["srun_args"] = [f"--cpus-per-task={core_count}", *options.get("srun_args", ())]
    # submitit computes with `time` in minutes. The additional parameter replaces it in the script.
    additional_parameters = {"time": time_limit, "requeue": True} | options.get("additional_parameters", {})
    return parameters | {"time": minutes, "additional_parameters": additional_parameters}


def run_on_slurm(jobs: Sequence[Job], max_concurrent_jobs: int | None, options: Mapping[str, Any]) -> None:
    """Submit `jobs` in arrays within the cluster's size limit, and wait until all have left the queue.

    `options` is the result of `parse_slurm_options`.
    """
    log_directory = jobs[0].output_path.parent / "slurm"
    if "%" in str(log_directory):
        raise InputError(f"Slurm expands % in log paths, so it can't use {log_directory}. Use another --results-dir.")
    max_concurrent_jobs = options.get("array_parallelism", max_concurrent_jobs)
    max_array_size, max_core_count = _get_max_array_size(), _get_max_core_count(options.get("partition"))
    array_ids: list[str] = []
    submissions: list[submitit.Job[None]] = []
    for _, similar_jobs in groupby(jobs, lambda job: is_small_run(job.runs[0])):
        for array in batched(similar_jobs, max_array_size, strict=False):
            parameters = make_slurm_parameters(array[0], options, max_core_count)
            if max_concurrent_jobs:  # the limit applies to one array, so each array waits for the previous one
                parameters["array_parallelism"] = max_concurrent_jobs
                if array_ids:
                    parameters["dependency"] = f"afterany:{array_ids[-1]}"
            executor = submitit.SlurmExecutor(log_directory, max_num_timeout=MAX_REQUEUES)
            executor.update_parameters(**parameters)
            try:
                submissions += executor.map_array(SlurmTask(), array)
            except FailedJobError as error:
                queued = f" Slurm jobs {', '.join(array_ids)} remain queued." if array_ids else ""
                raise InputError(f"sbatch failed: {' '.join(str(error).split())}{queued}") from error
            array_ids.append(submissions[-1].job_id.split("_")[0])
            print(f"Submitted {len(array)} jobs as Slurm job {array_ids[-1]}.", flush=True)
    print("They continue if you stop waiting. `tasc status` shows their progress.", flush=True)
    interval = 1.0
    while _is_queued(array_ids):
        time.sleep(interval := min(_MAX_POLL_SECONDS, interval * 1.02))
    for job, submission in zip(jobs, submissions):
        job.record_failure(f"was cancelled or killed as Slurm job {submission.job_id}; see {submission.paths.stderr}")


def _query_slurm(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise InputError(f"--slurm needs Slurm's commands, and {command[0]} is not on PATH") from None
    except subprocess.CalledProcessError as error:
        raise InputError(f"{command[0]} failed: {' '.join(error.stderr.split())}") from None


def _get_max_array_size() -> int:
    """Return the lower of MaxArraySize and max_array_tasks. If arrays are disabled, jobs are submitted singly."""
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", _query_slurm("scontrol", "show", "config"))
    return max(1, min(map(int, limits)))


def _get_max_core_count(partition: str | None) -> int:
    """Return the core count of the largest node in `partition`, or else in the default partition."""
    lines = _query_slurm("sinfo", "--noheader", "--exact", "--format=%P %c").splitlines()
    counts = [
        int(count)
        for name, count in map(str.split, lines)
        if (name.rstrip("*") in partition.split(",") if partition else name.endswith("*"))
    ]
    return max(counts, default=LONG_JOB_CORE_COUNT)  # sbatch reports an invalid partition


def _is_queued(job_ids: Sequence[str]) -> bool:
    """Ask `squeue`. submitit asks `sacct`, which never reports a job's end on a cluster without accounting."""
    process = subprocess.run(["squeue", "--noheader", "--jobs", ",".join(job_ids)], capture_output=True, text=True)
    if process.returncode:
        return "Invalid job id" not in process.stderr  # any other error is transient, such as a busy controller
    return bool(process.stdout.strip())
