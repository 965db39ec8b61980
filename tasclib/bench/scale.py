"""`tasc bench --scale`: whole `fast` tasks with DomainNet's classes, on synthetic embeddings."""

import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import pandas as pd
import torch

from tasclib.bench import synthetic
from tasclib.bench.speed import save_rows
from tasclib.bench.timing import Row
from tasclib.config import Config
from tasclib.embeddings.vocabulary import load_vocabulary
from tasclib.errors import make_unknown_name_error
from tasclib.experiments.evaluation import evaluate_model
from tasclib.experiments.task import Task
from tasclib.methods.model import fit
from tasclib.problem import Problem
from tasclib.utils import machine

CASES = {f"{method}_{size}": (method, size) for method in ("tasc", "tasc_plus") for size in (12_000, 120_000)}


def make_synthetic_task(config: Config, size: int) -> Task:
    """Build a task with `size` images per domain, and 150 shared, 50 source-private and 145 target-private classes."""
    vocabulary, rng = load_vocabulary(config), torch.Generator().manual_seed(0)
    rows = list(synthetic.select_class_rows(vocabulary.bank, 345))
    names, embeddings = [vocabulary.nouns[row] for row in rows], vocabulary.bank[rows]
    labels, truth = torch.arange(size) % 200, torch.randint(295, (size,), generator=rng)
    truth += 50 * (truth >= 150)
    source = synthetic.generate_image_embeddings(embeddings, labels, 1)
    target = synthetic.generate_image_embeddings(embeddings, truth, 2)
    problem = Problem(names[:200], source, labels, target, vocabulary)
    vocabulary.embed(names)
    return Task(problem, truth.numpy(), names)


def _run_case(name: str) -> Row:
    method, size = CASES[name]
    config = Config(dataset="domainnet", method=method, seed=time.time_ns() % 2**31)  # so that no search is cached
    task, start_time = make_synthetic_task(config, size), time.perf_counter()
    model = fit(task.problem, config)
    fit_end_time = time.perf_counter()
    metrics, _ = evaluate_model(task, model, config)
    row: Row = {
        "name": name,
        "fit_seconds": round(fit_end_time - start_time),
        "total_seconds": round(time.perf_counter() - start_time),
    }
    row |= {"peak_gb": round(machine.get_peak_memory_gb(), 1), "score": round(metrics["score"], 1), "K": metrics["K"]}
    if model.refined:
        losses = [*map(sum, zip(*model.refined.history.values()))]
        tenth = len(losses) // 10
        row["loss_by_tenth"] = " ".join(
            f"{fmean(losses[start : start + tenth]):.2f}" for start in range(0, len(losses), tenth)
        )
    return row


def measure(results_directory: Path, names: Sequence[str]) -> pd.DataFrame:
    """Run the cases `names`, or all if it is empty, and update scale.csv in `results_directory`."""
    if unknown_names := [name for name in names if name not in CASES]:
        raise make_unknown_name_error("case", unknown_names[0], CASES)
    for name in names or CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # for a separate peak memory
            table = save_rows([pool.submit(_run_case, name).result()], results_directory / "scale.csv")
    return table
