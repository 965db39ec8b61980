"""Group a plan's remaining runs into jobs, each one execution of the batch notebook, and run them on this machine."""

import math
import os
import queue
import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from tasclib.errors import InputError
from tasclib.experiments import status
from tasclib.experiments.execute import execute_notebook
from tasclib.experiments.identity import Run
from tasclib.experiments.records import find_record
from tasclib.experiments.results import Results
from tasclib.utils import machine, progress

MAX_RUNS_PER_JOB = 48
MAX_WORKERS_PER_DEVICE = 4  # applies when every run is small
_POLL_SECONDS = 0.5
_BLAS_THREAD_VARIABLES = ("MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")  # they take precedence over OMP_NUM_THREADS


@dataclass(frozen=True)
class Job:
    """One execution of the batch notebook, whose executed copy is written to `output_path`."""

    runs: list[Run]
    results: Results
    output_path: Path
    timeout: float | None  # seconds

    def execute(self, environment: Mapping[str, str] | None = None) -> str | None:
        """Execute the notebook with these additional environment variables. Return why it failed, or None."""
        parameters = {
            "runs": [run.config.get_explicit_settings() for run in self.runs],
            "results_dir": str(self.results.directory),
        }
        return execute_notebook("batch", self.output_path, parameters, self.timeout, environment)

    def list_unfinished_runs(self) -> list[Run]:
        """Return the runs without a current record, which is the only criterion of success."""
        return [run for run in self.runs if not find_record(self.results, run)]

    def record_failure(self, reason: str) -> None:
        """Store the job's `reason` for each unfinished run that stored no error itself."""
        for run in self.list_unfinished_runs():
            if not status.read_failure(self.results, run):
                status.write_failure(self.results, run, f"{self.output_path.stem} {reason}")


def is_small_run(run: Run) -> bool:
    """Return whether `run` takes seconds on one core, so that it can share a job."""
    return run.config.preset == "fast" and run.config.dataset not in ("visda", "domainnet")


def _get_locality_key(run: Run) -> tuple[object, ...]:
    """Sort together the runs that share an encoder, then their target's noun logits, then a cached search."""
    config = run.config
    return config.model, config.dataset, config.target, config.scenario, config.class_order, config.seed


def make_jobs(runs: Sequence[Run], sweep: str, results: Results, worker_count: int, timeout: float | None) -> list[Job]:
    """Give each long run a job, and divide the small runs evenly into a multiple of `worker_count` jobs."""
    small_runs = sorted(filter(is_small_run, runs), key=_get_locality_key)
    run_count = len(small_runs)
    job_count = min(run_count, worker_count * math.ceil(run_count / MAX_RUNS_PER_JOB / worker_count))
    batches = [[run] for run in runs if not is_small_run(run)]
    for index in range(job_count):
        batches.append(small_runs[run_count * index // job_count : run_count * (index + 1) // job_count])
    suffix = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    directory = results.directory / "executed" / f"{Path(sweep).stem}-{suffix}"
    return [Job(batch, results, directory / f"job-{number}.ipynb", timeout) for number, batch in enumerate(batches, 1)]


def make_thread_limits(core_count: int) -> dict[str, str]:
    """Return the environment variables that limit a job to `core_count` threads, or to the user's lower limit."""

    def get_limit(name: str) -> str:
        value = os.environ.get(name, "").split(",")[0].strip()  # OpenMP allows one count for each nesting level
        return str(min(core_count, int(value) or core_count) if value.isdecimal() else core_count)

    names = ["OMP_NUM_THREADS", *(name for name in _BLAS_THREAD_VARIABLES if name in os.environ)]
    return {name: get_limit(name) for name in names}


def _list_gpus() -> list[str]:
    """Return the GPUs to use, as CUDA_VISIBLE_DEVICES names them. `TASC_DEVICE=cuda:1` selects one."""
    import torch

    from tasclib.utils import runtime

    device = runtime.get_device()
    if device.type != "cuda":
        return []
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = (visible.split(",") if visible else [*map(str, range(count))])[:count]
    if (device.index or 0) >= len(names):
        raise InputError(f"TASC_DEVICE={device}, but this machine has {len(names)} GPUs")
    return names if device.index is None else [names[device.index]]


def make_worker_environments(runs: Sequence[Run], worker_count: int | None) -> list[dict[str, str]]:
    """Return each worker's environment variables. By default only small runs share the CPU or a GPU."""
    gpus, core_count = _list_gpus(), machine.get_core_count()
    device_count = max(1, len(gpus))
    shared_count = max(device_count, min(MAX_WORKERS_PER_DEVICE * device_count, core_count))
    worker_count = min(len(runs), worker_count or (shared_count if all(map(is_small_run, runs)) else device_count))
    limits = make_thread_limits(max(1, core_count // worker_count))
    if not gpus:
        return [limits] * worker_count
    # A worker sees only its GPU, which is then "cuda" whatever its index here.
    return [
        limits | {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)], "TASC_DEVICE": "cuda"}
        for index in range(worker_count)
    ]


def describe_workers(runs: Sequence[Run], worker_count: int) -> str:
    """Return one line that names the device, the precision and `worker_count`."""
    from tasclib.embeddings import precision
    from tasclib.utils import runtime

    encoders = {run.config.encoder for run in runs}
    devices = sorted({f"{runtime.get_device()}/{precision.resolve_float_precision(encoder)}" for encoder in encoders})
    line = f"Running on {' and '.join(devices)}, with {worker_count} worker{'s' * (worker_count > 1)}"
    return line + ". Any new images are encoded in int8" * any(run.config.precision == "int8" for run in runs)


def run_locally(jobs: Sequence[Job], environments: Sequence[Mapping[str, str]]) -> None:
    """Run one job at a time for each environment, with a progress bar over the runs."""
    idle_environments: queue.SimpleQueue[Mapping[str, str]] = queue.SimpleQueue()
    for environment in environments:
        idle_environments.put(environment)

    def run_job(job: Job) -> str | None:
        environment = idle_environments.get()
        try:
            return job.execute(environment)
        finally:
            idle_environments.put(environment)

    pool = ThreadPoolExecutor(len(environments))
    try:
        with progress.create_progress_bar("Runs", sum(len(job.runs) for job in jobs)) as bar:
            pending, ended_count = {pool.submit(run_job, job): job for job in jobs}, 0
            while pending:
                for future in wait(pending, _POLL_SECONDS).done:
                    job = pending.pop(future)
                    ended_count += len(job.runs)
                    if reason := future.result():
                        print(f"{job.output_path.stem} of {len(jobs)} {reason}", flush=True)
                        job.record_failure(reason)
                running = [job for future, job in pending.items() if future.running()]
                finished_count = sum(len(job.runs) - len(job.list_unfinished_runs()) for job in running)
                bar.update(ended_count + finished_count - bar.n)
    finally:
        pool.shutdown(cancel_futures=True)
