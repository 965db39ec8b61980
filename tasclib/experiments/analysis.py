"""Analyze one run's errors, image by image. This is evaluation: it uses the target's labels throughout."""

from dataclasses import dataclass
from pathlib import Path

from tasclib.config import Config
from tasclib.errors import InputError
from tasclib.experiments.batch import run_once
from tasclib.experiments.evaluation import evaluate_model
from tasclib.experiments.identity import identify_run, resolve_config, restore_local_paths
from tasclib.experiments.records import Record, read_record
from tasclib.experiments.results import Results
from tasclib.experiments.task import load_task
from tasclib.methods.model import fit
from tasclib.scores import thresholds
from tasclib.scores.breakdown import Evaluation


@dataclass(frozen=True, repr=False)
class Analysis(Evaluation):
    """A run's evaluation, with its record and the oracle threshold, which maximizes the blind score on its labels."""

    record: Record
    oracle_threshold: float
    oracle_score: float
    was_recomputed: bool  # the record had no per-image scores


def load_record_settings(record: str | Path, results: Results) -> Config:
    """Load the settings of the run whose JSON file is `record`. Raises `InputError` if that record is stale."""
    path = Path(record).expanduser()
    if not path.is_file():
        raise InputError(f"record: there is no file {path}")
    stored = read_record(path)
    config = restore_local_paths(stored.config, results)
    if identify_run(config, results).key != stored.key:
        raise InputError(f"{path} is stale: its data, weights or method have changed. Name the run by its settings.")
    return config


def analyze_run(config: Config, results: Results) -> Analysis:
    """Analyze the run of `config`, executing it if it has no record, and refitting it if that has no scores."""
    config = resolve_config(config)
    record, task = run_once(config, results), load_task(config)
    scores = record.load_scores()
    was_recomputed = scores is None
    if scores is None:
        _, scores = evaluate_model(task, fit(task.problem, config), config)
    class_count, closed, score = len(task.problem.classes), scores["closed"], scores["score"]
    evaluation = Evaluation.from_predictions(
        task.names, class_count, task.truth, (closed, scores["rejected"], score), task.target_paths
    )
    oracle = thresholds.find_best_threshold(task.truth, class_count, closed, score)
    return Analysis(evaluation.images, evaluation.metrics, record, *oracle, was_recomputed)
