"""Helpers for the tests of sweeps."""

import time

from tasclib import Config
from tasclib.experiments.identity import identify_run, resolve_config
from tasclib.experiments.plan import plan_sweep
from tasclib.experiments.records import write_record
from tasclib.experiments.results import Results
from tasclib.experiments.status import get_lock_path
from tasclib.utils.storage import acquire_file_lock

TIMEOUT_SECONDS = 300


def write_grid(directory, text):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "grid.yaml").write_text(text)
    return str(directory / "grid.yaml")


def make_run(directory, **settings):
    return identify_run(resolve_config(Config(**settings)), Results(directory))


def write_timed_record(directory, seconds, device="cpu/float32", **settings):
    body = {"metrics": {"score": 50, "blind_score": 50}, "info": {}, "seconds": seconds, "device": device}
    return write_record(directory, make_run(directory, **settings), body, {"score": [0.5]})


def lock_run(grid_path, directory, index):
    """Hold the lock of a sweep's run, so that a job which reaches that run blocks there."""
    results = Results(directory)
    return acquire_file_lock(get_lock_path(results, plan_sweep(grid_path, results).todo[index]))


def wait_until(condition, process=None):
    """Wait for `condition`, and fail if `process` exits first."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert (process is None or process.poll() is None) and time.monotonic() < deadline
        time.sleep(0.25)
