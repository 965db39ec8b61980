"""Tasks with a pooled source, and tasks of precomputed features."""

import numpy as np
import pytest
import torch
from helpers import write_benchmark

from tasclib import Config, InputError, load_results
from tasclib.experiments.batch import run_once
from tasclib.experiments.identity import resolve_config
from tasclib.experiments.results import Results
from tasclib.experiments.task import load_task

LABELS = np.arange(120) % 6


def write_features(directory, scale=50.0):
    """Write three domains of six separate classes, with unnormalised features of width 19."""
    directory.mkdir(exist_ok=True)
    for seed, domain in enumerate("abc"):
        features = np.eye(19)[LABELS] + np.random.default_rng(seed).normal(0, 0.05, (len(LABELS), 19))
        np.savez(directory / f"{domain}.npz", features=scale * features, labels=LABELS)
    return directory


def test_pooled_source_concatenates_its_domains():
    pooled, *parts = (load_task(Config(source=name, target="webcam")) for name in ("dslr+amazon", "amazon", "dslr"))
    assert torch.equal(pooled.problem.source, torch.cat([part.problem.source for part in parts]))
    assert torch.equal(pooled.problem.labels, torch.cat([part.problem.labels for part in parts]))
    assert torch.equal(pooled.problem.target, parts[0].problem.target)


def test_pooled_source_is_one_current_run_in_any_order(tmp_path):
    sources = ("webcam+amazon", "amazon+webcam")
    records = [run_once(Config(method="probe", source=source, target="dslr"), Results(tmp_path)) for source in sources]
    assert records[0] == records[1]
    assert load_results(tmp_path)[["source", "target"]].to_numpy().tolist() == [["amazon+webcam", "dslr"]]


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"source": "amazon+webcam", "target": "webcam"}, "both have the domain webcam"),
        ({"dataset": "mnist", "source": "a+b"}, "leaves no domain"),
        ({"source": "amazon+dlsr"}, "Did you mean 'dslr'"),
        ({"target": "dslr+webcam"}, "Unknown target domain"),
        ({"method": "probe", "model": "precomputed"}, "can't take the images of Office-31"),
    ],
)
def test_impossible_task_is_refused(settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        resolve_config(Config(**settings))


@pytest.mark.parametrize("settings", [{"method": "probe"}, {"method": "tasc_plus"}, {"method": "ovanet", "steps": 100}])
def test_text_free_method_runs_on_features(settings, tmp_path):
    dataset, results = write_features(tmp_path / "features"), Results(tmp_path / "results")
    record = run_once(Config(dataset=dataset, source="a+b", **settings), results)
    assert record.config.model == "precomputed" and record.metrics["known_accuracy_closed"] == 100
    assert len(load_results(results.directory)) == 1
    write_features(dataset, scale=2.0)
    assert load_results(results.directory).empty


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_scale_of_features_does_not_matter(scale, tmp_path):
    problem = load_task(Config(dataset=write_features(tmp_path, scale), method="probe")).problem
    assert not problem.has_text_encoder and problem.target_pixels is None
    torch.testing.assert_close(problem.target.norm(dim=1), torch.ones(len(problem.target)))


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"method": "tasc"}, "needs a text encoder"),
        ({"method": "probe", "model": "ViT-B-16-quickgelu"}, "can't take the precomputed features"),
        ({"method": "tasc_plus", "templates": "single"}, "needs a text encoder"),
    ],
)
def test_features_refuse_settings_that_need_an_encoder(settings, expected_message, tmp_path):
    with pytest.raises(InputError, match=expected_message):
        resolve_config(Config(dataset=write_features(tmp_path), **settings))


def test_pooled_source_has_the_pixels_of_all_its_domains(tiny, tmp_path):
    dataset = write_benchmark(tmp_path / "farm", domains=("dawn", "day", "night"))
    problem = load_task(Config(dataset=dataset, source="day+dawn", scenario="CDA", **tiny)).problem
    assert len(problem.source) == len(problem.source_pixels) == 30 and len(problem.target) == 15
