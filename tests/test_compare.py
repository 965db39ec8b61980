from itertools import product

import numpy as np
import pandas as pd
import pytest
from helpers import write_fake_record
from PIL import Image
from scipy import stats

from tasclib import InputError, compare, load_results
from tasclib.cli import main
from tasclib.reports.comparison import compare_sweep
from tasclib.reports.differences import compute_interval

SOURCES = {"amazon": 0, "dslr": 10}


@pytest.fixture(scope="module")
def results(tmp_path_factory, isolated_environment):
    """TASC scores K0 / 10 + 10 lambda_div + seed, and 10 more from dslr. The probe scores 5 and 19."""
    directory = tmp_path_factory.mktemp("results")
    for K0, weight, source, seed in product((50, 100), (0.2, 0.6), SOURCES, (0, 1)):
        score = K0 / 10 + 10 * weight + SOURCES[source] + seed
        write_fake_record(directory, score, K0=K0, lambda_div=weight, source=source, seed=seed)
    for source, score in zip(SOURCES, (5, 19)):
        write_fake_record(directory, score, method="probe", source=source)
    return directory


def test_load_results_has_a_row_per_run_and_a_column_per_setting(results):
    frame = load_results(results)
    assert len(frame) == 18 and set(frame.encoder) == {"ViT-B-16/openai"} and frame.score.max() == 27
    assert frame.K0.isna().tolist() == (frame.method == "probe").tolist() and set(frame.K0.dropna()) == {50, 100}


def test_pivot_is_written_in_every_format(results, tmp_path, capsys):
    arguments = [
        argument
        for suffix in ("tex", "md", "csv", "png", "pdf")
        for argument in ("--out", str(tmp_path / f"t.{suffix}"))
    ]
    assert main(["compare", "--results-dir", str(results), "--rows", "K0", "--columns", "lambda_div", *arguments]) == 0
    numbers = pd.read_csv(tmp_path / "t.csv")
    assert numbers[["K0", "0.2", "0.6"]].to_numpy().tolist() == [[50, 12.5, 16.5], [100, 17.5, 21.5]]
    assert numbers["0.6 sd"].tolist() == [0.7071, 0.7071]
    latex = (tmp_path / "t.tex").read_text()
    assert (
        latex.count(r"\textbf") == 2 and r"\textbf{21} & \textbf{.5}{\tiny$\pm$0.7}" in latex and r"\toprule" in latex
    )
    assert "**21.5 ± 0.7**" in (tmp_path / "t.md").read_text() and Image.open(tmp_path / "t.png").width > 400
    assert "ViT-B-16/openai" in latex and "do not take these settings: probe" in capsys.readouterr().out.replace(
        "\n", " "
    )


def test_other_settings_are_held_at_their_defaults_or_filtered(results):
    comparison = compare(results, "K0")
    assert (
        comparison.cells["mean"].tolist() == [16.5, 21.5] and "Held at their defaults: lambda_div" in comparison.caption
    )
    assert comparison.plot().axes[0].lines[0].get_ydata().tolist() == [16.5, 21.5]
    assert compare(results, "K0", filters={"lambda_div": "0.2", "source": "dslr"}).cells["mean"].tolist() == [
        17.5,
        22.5,
    ]
    with pytest.raises(InputError, match="differ in lambda_div"):
        compare(results, "K0", filters={"lambda_div": [0.2, 0.6]})


def test_cells_share_their_tasks_and_seeds(results, tmp_path):
    comparison = compare(results, "method")
    assert (
        comparison.cells[["mean", "seeds"]].to_numpy().tolist() == [[12, 1], [21, 1]]
        and "2 of 6 runs" in comparison.caption
    )
    write_fake_record(tmp_path, 1, K0=50)
    write_fake_record(tmp_path, 2, K0=100, source="dslr")
    with pytest.raises(InputError, match="no task and seed in common.*source"):
        compare(tmp_path, "K0")
    by_task = compare(tmp_path, "K0", "source").to_table()
    assert (
        by_task.frame.map(str).to_numpy().tolist() == [["50", "1.0", "not run"], ["100", "not run", "2.0"]]
        and not by_task.bold
    )


def test_paired_differences_have_t_intervals(results):
    # The differences are 11 and 7, whose standard error is 2; t is 12.706 with one degree of freedom.
    cell = compare(results, "method", against="probe").cells.iloc[1]
    assert [cell.difference, cell.low, cell.high] == pytest.approx([9, 9 - 25.412, 9 + 25.412], abs=1e-3)
    assert "+9.0 [-16.4, +34.4], p = 0.139" in str(compare(results, "method", against="probe"))
    grid = compare(results, "K0", "lambda_div", against="K0=50")
    assert grid.pivot("difference").to_numpy().tolist() == [[0, 0], [5, 5]]
    assert compare(results, ["method", "K0"], against="probe").cells.difference.tolist() == [0, 4, 9]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"rows": "k0"}, "K0"),
        ({"metric": "scor"}, "score"),
        ({"filters": {"K0": 7}}, "50, 100"),
        ({"against": "nothing"}, "NAME=VALUE"),
        ({"rows": "source", "against": "dslr", "filters": {"method": "tasc"}}, "can't be paired"),
        ({"rows": "source"}, "differ in method"),
    ],
)
def test_invalid_request_is_refused(results, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        compare(results, **options)


def test_paired_difference_is_bold_only_if_its_interval_excludes_zero(results):
    assert not compare(results, "method", against="probe").to_table().bold
    assert not compare(results, "method", against="tasc").to_table().bold
    assert compare(results, "K0", against="50").to_table().bold == {(1, 1)}


def test_paired_difference_has_the_weights_of_the_means(tmp_path):
    for score, task in ((10, {"source": "amazon"}), (20, {"source": "dslr"}), (45, {"dataset": "pacs"})):
        write_fake_record(tmp_path, score, **task)
        write_fake_record(tmp_path, 0, method="probe", **task)
    cell = compare(tmp_path, against="probe").cells.iloc[1]
    assert cell["mean"] == cell.difference == 30
    # Weights 1, 1, 2: the weighted variance is 950 / 4, and 16 / 6 effective samples leave 5 / 3 degrees of freedom.
    assert cell.high - 30 == pytest.approx(stats.t.ppf(0.975, 5 / 3) * np.sqrt(950 / 4 / (5 / 3)))


def test_equal_weights_give_students_interval():
    samples = np.random.default_rng(0).normal(size=7)
    mean, margin, p_value = compute_interval(samples, np.full(7, 3.0))
    assert (mean - margin, mean + margin) == pytest.approx(stats.ttest_1samp(samples, 0).confidence_interval())
    assert p_value == pytest.approx(stats.ttest_1samp(samples, 0).pvalue)


def test_seed_that_lacks_a_task_is_excluded(tmp_path):
    write_fake_record(tmp_path, 10)
    write_fake_record(tmp_path, 20, source="dslr", seed=1)
    with pytest.raises(InputError, match="No seed has run every task.*source, seed"):
        compare(tmp_path)
    assert compare(tmp_path, "source").cells["mean"].tolist() == [10, 20]
    write_fake_record(tmp_path, 30, source="dslr")
    assert compare(tmp_path).cells["mean"].item() == 20 and "1 of 3 runs" in compare(tmp_path).caption


def test_class_counts_are_in_numeric_order(tmp_path):
    for count in (0, 4, 8, 11, 16, 21):
        write_fake_record(tmp_path, count, scenario=f"10/0/{count}")
    assert compare(tmp_path, "scenario").plot("curve").axes[0].lines[0].get_ydata().tolist() == [0, 4, 8, 11, 16, 21]
    assert compare(tmp_path, "method", "scenario").pivot().iloc[0].tolist() == [0, 4, 8, 11, 16, 21]


def test_several_results_directories_are_all_read(tmp_path, capsys):
    write_fake_record(tmp_path / "a", 11)
    write_fake_record(tmp_path / "b", 22, method="probe")
    assert main(["compare", "--results-dir", str(tmp_path / "a"), "--results-dir", str(tmp_path / "b")]) == 0
    assert {"11.0", "22.0"} <= set(capsys.readouterr().out.split())
    with pytest.raises(InputError, match="no directory.*absent"):
        load_results([tmp_path / "a", tmp_path / "absent"])


def test_int8_runs_are_compared_only_on_request(tmp_path):
    write_fake_record(tmp_path, 10)
    write_fake_record(tmp_path, 90, source="dslr", precision="int8")
    comparison = compare(tmp_path)
    assert comparison.cells["mean"].item() == 10 and "Held at their defaults: precision" in comparison.caption
    assert "precision=int8" in compare(tmp_path, filters={"precision": "int8"}).caption


def test_sweep_without_records_raises_input_error():
    with pytest.raises(InputError, match="no current runs"):
        compare_sweep([])
