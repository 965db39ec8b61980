import math

import pandas as pd
import pytest
from helpers import RESULTS, write_fake_record
from hypothesis import given
from hypothesis import strategies as st

from tasclib import Config, InputError, load_results
from tasclib.experiments.evaluation import rescore
from tasclib.experiments.records import get_record_path, read_record
from tasclib.reports.aggregation import aggregate, list_tasks
from tasclib.reports.cells import tabulate
from tasclib.reports.frames import load_quoted, select_runs

TASKS = pd.concat([list_tasks("pacs", "OPDA"), list_tasks("mnist", "OPDA")])  # two tasks, and one


def make_runs(scores_by_seed):
    return pd.concat(TASKS.assign(method="m", seed=seed, score=scores) for seed, scores in scores_by_seed.items())


def test_datasets_have_equal_weight_and_incomplete_seeds_are_excluded():
    runs = make_runs({0: [10, 30, 60], 1: [20, 40, 70], 2: [99, None, 99]})
    assert aggregate(runs, ["method"], "score").loc["m"].tolist() == pytest.approx([45, math.sqrt(50), 2, 3, 3])


@given(st.lists(st.lists(st.floats(0, 100), min_size=3, max_size=3), min_size=1, max_size=3))
def test_aggregate_equals_nested_pandas_means(scores):
    runs = make_runs(dict(enumerate(scores)))
    expected = runs.groupby(["seed", "dataset"]).score.mean().groupby("seed").mean()
    cell = aggregate(runs[::-1], ["method"], "score", TASKS).loc["m"]
    assert [cell["mean"], cell.sd] == pytest.approx([expected.mean(), expected.std()], nan_ok=True, abs=1e-9)


def test_cells_state_seed_counts_and_missing_tasks():
    runs = make_runs({0: [10, 30, 60]})
    columns = {
        "complete": aggregate(runs, ["method"], "score", TASKS),
        "partial": aggregate(runs, ["method"], "score", list_tasks("pacs")),
        "no metric": aggregate(runs, ["method"], "auroc", TASKS),
    }
    assert tabulate(columns, ["other"]).map(str).to_numpy().tolist() == [
        ["other", "not run", "not run", "not run"],
        ["m", "40.0 (1 seed)", "not run (2 of 8 tasks done)", "not run"],
    ]


def test_runs_with_different_settings_are_never_averaged(tmp_path):
    for score, settings in enumerate([{}, {"precision": "int8"}, {"K0": 50}, {"K0": 50, "tau": 0.1}]):
        write_fake_record(tmp_path, score, **settings)
    runs = load_results(tmp_path)
    assert select_runs(runs).score.tolist() == [0] and select_runs(runs, precision="int8").score.tolist() == [1]
    assert select_runs(runs, K0=50).score.tolist() == [2] and sorted(select_runs(runs, "K0").score) == [0, 2]
    with pytest.raises(InputError, match="a mean would mix them"):
        aggregate(select_runs(runs, "precision"), ["method"], "score")


def test_quoted_cells_have_the_papers_headings_and_decimals():
    assert load_quoted("table_A2").loc["TASC", "AW"].mean == 86.48
    assert str(load_quoted("table_A2").loc["UniOT*", "AD"]) == "90.10"
    assert load_quoted("table_1").loc["UniOT", "Office ODA"] is None


def test_per_image_scores_reproduce_a_record():
    record = read_record(get_record_path(RESULTS, Config()))
    metrics = rescore(record.load_scores(), "UniMS", record.load_scores()["mixture"][0])
    assert metrics["score"] == pytest.approx(record.metrics["score"], abs=1e-3)


@pytest.mark.parametrize(("text", "expected_message"), [("{", "not a run record"), ('{"format": 99}', "format 99")])
def test_unreadable_record_is_refused(tmp_path, text, expected_message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        read_record(tmp_path / "a.json")
