"""Notebook 5: a figure shows exactly the values and seeds of its parameters."""

import shutil
import subprocess
import sys

import pytest
from helpers import EXAMPLES, RESULTS, write_benchmark, write_fake_record
from report_helpers import run_cells, write_fake_sweep

from tasclib import InputError, load_results
from tasclib.utils.storage import NOTEBOOKS


def plot_sensitivity(directory, **parameters):
    """Return the first curve of the last figure as a dict, and that figure's title."""
    axis = run_cells("05_sensitivity", directory, **{"run_missing": False} | parameters)["figure"].axes[0]
    return dict(zip(*axis.lines[0].get_data())), axis.get_title()


def list_figures(directory):
    return sorted(path.stem for path in directory.glob("figures/*.png"))


@pytest.fixture(scope="module")
def results(tmp_path_factory, isolated_environment):
    """The score is K0 + 10 seed. K0=60 has seed 1 alone, and K0=150 lacks a task."""
    directory = tmp_path_factory.mktemp("results")
    for overrides in ({"K0": [40, 100]}, {"K0": 60, "seed": 1}, {"K0": 150, "pair": "amazon>dslr"}):
        write_fake_sweep(directory, lambda config: config.K0 + 10 * config.seed, "figure_3b", **overrides)
    return directory


def test_figure_has_exactly_the_listed_values_and_seeds(results):
    curve, title = plot_sensitivity(results, K0=[40, 100])
    assert curve == {40: 50, 100: 110} and "seeds 0, 1, 2" in title and "not run" not in title
    assert plot_sensitivity(results, K0=[40, 100], seeds=[0])[0] == {40: 40, 100: 100}
    assert plot_sensitivity(results, K0=40, seeds=2)[0] == {40: 60}
    assert plot_sensitivity(results, K0=[150], pair="amazon>dslr")[0] == {150: 160}
    assert list_figures(results) == ["figure_3b"]


def test_points_share_their_seeds(results):
    curve, title = plot_sensitivity(results, K0=[40, 60, 100, 150])
    assert curve == {40: 50, 100: 110} and "not run: 60, 150" in title
    curve, title = plot_sensitivity(results, K0=[40, 60, 100], seeds=[])
    assert curve == {40: 50, 60: 70, 100: 110} and "seed 1" in title


def test_figure_3_ignores_a_value_that_was_tried_once(results):
    mean_scores = run_cells("05_sensitivity", results, run_missing=False, seeds=[])["mean_scores"]
    assert {name: means.to_dict() for name, means in mean_scores.items()} == {"K0": {40: 50, 100: 110}}


def test_any_dataset_method_and_setting_can_be_swept(tmp_path):
    probe = {"dataset": "pacs", "method": "probe", "scenario": "ODA", "source_recall": [0.5, 0.9]}
    write_fake_sweep(tmp_path, lambda config: 100 * config.source_recall, **probe, seed=0, inverse_penalty=3)
    curve, title = plot_sensitivity(tmp_path, **probe, seeds=[0], inverse_penalty=3)
    assert curve == {0.5: 50, 0.9: 90} and "PACS" in title and "inverse_penalty=3" in title

    parts = {"dataset": "mnist", "method": "tasc_plus", "without": ["", "graph"]}
    write_fake_sweep(tmp_path, lambda config: len(config.without), **parts, scenario="OPDA", seed=0)
    assert list(plot_sensitivity(tmp_path, **parts, seeds=[0])[0].values()) == [0, 5]
    assert list_figures(tmp_path) == ["figure_source_recall_pacs_probe", "figure_without_mnist_tasc_plus"]


def test_figure_3_omits_default_values_of_K0_below_the_class_count(tmp_path):
    assert run_cells("05_sensitivity", tmp_path, dataset="cifar100", run_missing=False)["swept"]["K0"][0] == 70


def test_figure_without_current_runs_is_deleted(tmp_path):
    record = write_fake_record(tmp_path, 1, K0=50)
    parameters = {"K0": [50], "pair": "amazon>webcam", "seeds": [0], "run_missing": False}
    run_cells("05_sensitivity", tmp_path, **parameters)
    assert list_figures(tmp_path) == ["figure_3b"]
    record.path.unlink()
    run_cells("05_sensitivity", tmp_path, **parameters)
    assert not list(tmp_path.glob("figures/*"))


@pytest.mark.parametrize(
    ("parameters", "expected_message"),
    [
        ({"k0": [50]}, "K0"),
        ({"K0": [5]}, "K0=5"),
        ({"K0": []}, "K0"),
        ({"K0": "[50, 100]"}, "K0"),
        ({"seed": 1}, "seeds"),
        ({"seeds": ["a"]}, "seed"),
        ({"preset": "bogus"}, "bogus"),
        ({"dataset": "bogus"}, "bogus"),
        ({"method": "probe", "K0": [50]}, "K0"),
        ({"method": "probe"}, "source_recall"),
        ({"method": "probe", "splits": ["10/0/4"]}, "splits"),
        ({"pair": "amazon>dslr", "source": "dslr"}, "pair"),
    ],
)
def test_invalid_parameter_is_refused(tmp_path, parameters, expected_message):
    with pytest.raises(InputError, match=expected_message):
        run_cells("05_sensitivity", tmp_path, run_missing=False, **parameters)


@pytest.mark.slow
def test_method_file_is_swept_on_a_users_directory(tmp_path, small_encoder):
    dataset, method = str(write_benchmark(tmp_path / "farm", count=2)), str(EXAMPLES / "nearest_neighbours.py")
    parameters = {"dataset": dataset, "method": method, "model": small_encoder["model"], "seeds": [0]}
    curve, _ = plot_sensitivity(tmp_path / "runs", **parameters, neighbours=[1, 2], run_missing=True)
    assert curve == pytest.approx(load_results(tmp_path / "runs").groupby("neighbours").score.mean().to_dict())
    assert len(curve) == 2


@pytest.mark.slow
def test_plain_papermill_runs_a_new_value(tmp_path):
    shutil.copytree(RESULTS / "records/office31/tasc/fast", tmp_path / "runs/records/office31/tasc/fast")
    command = [sys.executable, "-m", "papermill", NOTEBOOKS / "05_sensitivity.ipynb", "out.ipynb"]
    command += ["-y", "K0: [22, 100]", "-p", "seeds", "0", "-p", "results_dir", tmp_path / "runs"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]
    scores = load_results(tmp_path / "runs").query("K0 == 22").score
    text = (tmp_path / "out.ipynb").read_text()
    assert len(scores) == 3 and f"{scores.mean():.1f}" in text.rpartition("**Result.**")[2]
    assert list_figures(tmp_path / "runs") == ["figure_3b"] and text.count('"image/png"') == 1
