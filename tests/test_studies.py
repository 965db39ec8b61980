import numpy as np
import pandas as pd
import pytest
from helpers import CLIP, RESULTS
from report_helpers import read_table, run_cells

from tasclib.app.review_study import measure_review
from tasclib.errors import MissingDataError
from tasclib.experiments.results import Results
from tasclib.experiments.studies import files
from tasclib.experiments.studies.running import run_study
from tasclib.experiments.studies.shapes import measure_shapes


def measure_fake_shapes(dataset, model):
    rows = {"shape": ["Balanced", "Odd"] * 2, "class_order": [1, 1, 2, 2], "blind_score": [90, 88, 80, 60]}
    return pd.DataFrame(rows | {"notices": [0, 0, 0, 1], "dataset": dataset, "encoder": "E"})


def test_study_resumes_and_counts_once_complete_until_its_version_changes(tmp_path, monkeypatch):
    def measure_without_mnist(dataset, model):
        if dataset == "mnist":
            raise MissingDataError(dataset)
        return measure_fake_shapes(dataset, model)

    results, measured = Results(tmp_path), []
    run_study("shapes", measure_without_mnist, results, [CLIP])
    run_cells("11_studies", tmp_path, run_missing=False)
    assert read_table(tmp_path, "table_shapes").to_numpy().tolist() == [["not run"]]

    run_study("shapes", lambda *part: measured.append(part) or measure_fake_shapes(*part), results, [CLIP])
    run_cells("11_studies", tmp_path, run_missing=False)
    assert measured == [("mnist", CLIP)]
    assert read_table(tmp_path, "table_shapes").iloc[1].tolist() == [
        "Odd",
        "E",
        "74.0",
        "-11.0",
        "20",
        "10",
        "-2.0",
        "-2.0",
    ]

    monkeypatch.setitem(files.VERSIONS, "shapes", 99)
    assert not files.read_study(results, "shapes") and not files.is_part_complete(results, "shapes", "mnist", CLIP)


def test_study_is_stale_while_the_code_of_tasc_plus_differs(tmp_path, monkeypatch):
    results = Results(tmp_path)
    run_study("shapes", measure_fake_shapes, results, [CLIP])
    with monkeypatch.context() as patch:
        patch.setattr(files, "get_code_version", lambda *_: "2+digest")
        assert not files.read_study(results, "shapes")
    assert list(files.read_study(results, "shapes")) == ["E"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study", "measure", "column"), [("shapes", measure_shapes, "blind_score"), ("review", measure_review, "percent")]
)
def test_rerun_reproduces_the_committed_study(study, measure, column):
    committed = files.read_study(Results(RESULTS), study)["ViT-B-16/openai"].query("dataset == 'neu_defects'")
    assert np.abs(measure("neu_defects", CLIP)[column].to_numpy() - committed[column].to_numpy()).mean() < 0.5
