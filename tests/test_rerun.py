"""Rerun every built-in method, and compare its metrics with earlier results in the same arithmetic.

If a test fails after a deliberate change to a method, raise the method's version, run its sweeps again, and replace
its entries in tests/data/rerun_references.json with the metrics that the failure prints.
"""

import json
from pathlib import Path

import pytest
from helpers import RESULTS

from tasclib import Config
from tasclib.experiments.batch import run_once
from tasclib.experiments.records import read_records
from tasclib.experiments.results import Results
from tasclib.settings.methods import METHODS
from tasclib.utils import runtime

# Each has `settings` and `metrics`, from a CPU in float32 on one thread. The schedules are short enough that the
# instruction set does not change the path of training.
REFERENCES = json.loads((Path(__file__).parent / "data" / "rerun_references.json").read_text())
TOLERANCE = 0.5  # in points
COMPARED_METRICS = ("known_accuracy_closed", "known_accuracy", "unknown_accuracy", "blind_score", "auroc", "rejected")


@pytest.fixture
def rerun(tmp_path, monkeypatch):
    """Return a function that runs a Config on the CPU in float32, on one thread."""
    monkeypatch.setenv("TASC_DEVICE", "cpu")
    monkeypatch.setattr(runtime, "cpu_has_bfloat16", lambda: False)
    with runtime.limit_to_one_thread():
        yield lambda config: run_once(config, Results(tmp_path))


@pytest.fixture(scope="module")
def comparable_records():
    """The committed records that were made in float32 from the shipped embeddings, and that have all the metrics."""
    return [
        record
        for record in read_records(RESULTS)
        if record.content["device"] == "cpu/float32"
        and record.config.preset == "fast"
        and record.config.get_changed_settings().keys() <= {"class_order"}
        and record.metrics.keys() >= set(COMPARED_METRICS)
    ]


def assert_same_metrics(record, expected_metrics):
    assert record.content["device"] == "cpu/float32"
    actual, expected = ({name: row[name] for name in COMPARED_METRICS} for row in (record.metrics, expected_metrics))
    assert actual == pytest.approx(expected, abs=TOLERANCE), json.dumps(actual)


def test_every_method_has_references():
    assert {reference["settings"]["method"] for reference in REFERENCES} == set(METHODS)


@pytest.mark.slow
@pytest.mark.parametrize("reference", REFERENCES, ids=lambda row: "{method}-{dataset}".format(**row["settings"]))
def test_rerun_matches_reference(reference, rerun):
    assert_same_metrics(rerun(Config(**reference["settings"])), reference["metrics"])


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_rerun_matches_committed_record(method, comparable_records, rerun):
    records = [record for record in comparable_records if record.config.method == method]
    if not records:
        pytest.skip(f"no committed record of {method} was made in float32 on a CPU")
    committed = min(records, key=lambda record: (sum(record.content["info"].get("images", [10**6])), record.path))
    record = rerun(Config(**committed.config.get_explicit_settings()))
    assert record.config == committed.config and record.sources[:2] == committed.sources[:2]
    assert_same_metrics(record, committed.metrics)
