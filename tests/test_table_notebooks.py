"""Notebooks 4, 6, 9, 10 and 13, on records with known scores, and `tasc tables` on the committed records."""

import pandas as pd
import pytest
from helpers import RESULTS, write_benchmark, write_fake_record
from report_helpers import read_caption, read_table, run_cells, write_fake_sweep

from tasclib import Config, InputError, compare, load_results
from tasclib.cli import main
from tasclib.experiments.batch import run_once
from tasclib.experiments.execute import execute_notebook
from tasclib.experiments.grid import expand_sweep, load_named_sweeps
from tasclib.experiments.records import read_records
from tasclib.experiments.results import Results
from tasclib.reports.index import OUTPUTS

OUTPUT_NAMES = {name for names in OUTPUTS.values() for name in names}


def get_ablation_score(config):
    return 50 + 10 * config.target_weight + config.seed


def test_cells_from_fixed_records(tmp_path):
    for index, config in enumerate(expand_sweep("table_A10", {"method": "tasc"})):
        write_fake_record(tmp_path, 80 + index // 3 + 2 * config.seed, **config.get_explicit_settings())
    write_fake_record(tmp_path, 1, K0=150)
    write_fake_record(tmp_path, 1, method="dance")
    write_fake_record(tmp_path, 1, method="dance", source="dslr", model="ViT-B-16-SigLIP2")
    write_fake_record(tmp_path, 1, method="dance", target="dslr", precision="int8")
    run_cells("06_tables", tmp_path)
    run_cells("04_ablations", tmp_path, run_missing=False)

    table = read_table(tmp_path, "table_A2").set_index(["Method", "Preset"])[["AD", "AW", "Avg"]]
    assert table.loc["TASC", "fast"].tolist() == ["82.0 ± 2.0", "83.0 ± 2.0", "84.5 ± 2.0"]
    assert table.loc["DANCE", "fast"].tolist() == ["not run", "1.0 (1 seed)", "not run (1 of 6 tasks done)"]
    assert ("TASC", "paper") not in table.index
    assert table.loc["TASC", "quoted from the paper"].Avg == "91.33"
    assert len(pd.read_csv(tmp_path / "summary.csv")) == 19
    assert read_table(tmp_path, "table_3").iloc[-1].tolist()[1:] == ["fast", "84.5 ± 2.0", "not run"]
    assert "Office-Home is left out" in read_caption(tmp_path, "table_3")
    assert all(heading.startswith("Office ") for heading in read_table(tmp_path, "table_1").columns[2:])
    assert "no runs on them: Office-Home, DomainNet, VisDA" in read_caption(tmp_path, "table_1")
    office = read_table(tmp_path, "table_1_office31")
    assert office.shape[1] == 8 and office.index[office.Method.str.startswith("DANCE")].tolist() == [3, 4, 5]
    assert office.set_index("Method").loc["UniAM", ["Preset", "OPDA"]].tolist() == [
        "quoted from Papers with Code",
        "95.95",
    ]


def test_tables_gain_a_benchmark_and_resnet_rows_once_they_have_runs(tmp_path, monkeypatch):
    write_fake_sweep(tmp_path, lambda config: 80, scenario="OPDA", seed=0)
    runs = load_results(tmp_path)
    resnet = runs.assign(method="glc", model="timm:resnet50.a1_in1k", changed=[("model",)] * len(runs), score=70)
    office_home = runs.head(1).assign(dataset="officehome", source="art", target="clipart")
    monkeypatch.setattr(
        "tasclib.load_results", lambda *_, **__: pd.concat([runs, resnet, office_home]).assign(record=runs.record[0])
    )
    run_cells("06_tables", tmp_path)
    run_cells("04_ablations", tmp_path, run_missing=False)
    assert read_table(tmp_path, "table_3").Avg.iloc[-1] == "not run (7 of 36 tasks done)"
    assert read_table(tmp_path, "table_1")["Office-Home OPDA"].iloc[-1] == "not run (1 of 12 tasks done)"
    glc = read_table(tmp_path, "table_1_office31").query("Method == 'GLC'")
    assert dict(zip(glc.Preset, glc.OPDA)) == {
        "quoted from the paper": "87.8",
        "fast, timm:resnet50.a1_in1k": "70.0 (1 seed)",
    }


def test_suite_table_and_compare_weigh_datasets_equally(tmp_path):
    for config in expand_sweep("suite", {"method": "probe"}):  # photoart50 has twice the tasks of the others
        write_fake_record(tmp_path, 80 if config.dataset == "photoart50" else 0, **config.get_explicit_settings())
    run_cells("09_suite", tmp_path)
    row, comparison = read_table(tmp_path, "table_suite").iloc[0], compare(tmp_path)
    assert (row.Encoder, row.Seeds, row.photoart50, row.Mean) == ("ViT-B-16/openai", "1", "80.0", "10.0")
    assert comparison.cells["mean"].item() == pytest.approx(10)
    for caption in (comparison.caption, read_caption(tmp_path, "table_suite")):
        assert "Each data set has the same weight" in caption


def test_ablations_follow_dataset_seeds_preset_and_settings(tmp_path):
    write_fake_sweep(tmp_path, get_ablation_score, "table_2", dataset="pacs", seed=[0, 1])
    write_fake_sweep(tmp_path, lambda config: 7, "table_2", dataset="pacs", seed=0, tau=0.05)

    def get_averages(**parameters):
        run_cells("04_ablations", tmp_path, dataset="pacs", run_missing=False, **parameters)
        table = read_table(tmp_path, "table_2_pacs")
        return dict(zip(table.Preset, table.Avg))  # the last row of each preset

    assert get_averages() == {"fast": "60.5 ± 0.7 (2 seeds)"}
    assert get_averages(seeds=[1], preset="fast") == {"fast": "61.0 (1 seed)"}
    assert get_averages(preset="short") == {"short": "not run"}
    assert get_averages(tau=0.05, seeds=0)["fast"] == "7.0 (1 seed)"
    caption = read_caption(tmp_path, "table_2_pacs")
    assert "PACS" in caption and "tau=0.05" in caption and "Seeds: 0." in caption
    assert not (tmp_path / "tables" / "table_2.md").exists()


@pytest.mark.parametrize(
    ("notebook", "parameters", "expected_message"),
    [
        ("04_ablations", {"preset": "bogus"}, "bogus"),
        ("04_ablations", {"dataset": "bogus"}, "bogus"),
        ("04_ablations", {"seeds": [-1]}, "seed"),
        ("04_ablations", {"seed": 1}, "seeds"),
        ("04_ablations", {"target_weight": 2}, "target_weight"),
        ("04_ablations", {"k0": 50}, "K0"),
        ("04_ablations", {"run_missing": "false"}, "run_missing"),
        ("06_tables", {"dataset": "pacs"}, "officehome"),
        ("06_tables", {"preset": "bogus"}, "bogus"),
        ("09_suite", {"seeds": [0]}, "seeds"),
        ("10_errors", {"record": "a.json", "seed": 1}, "not both"),
        ("13_analysis", {"scenario": "CDA"}, "no unknown classes"),
        ("13_analysis", {"unknown_counts": [12]}, "1 to 11"),
        ("13_analysis", {"seed": 1}, "seeds"),
        ("11_studies", {"run_missing": "no"}, "run_missing"),
    ],
)
def test_invalid_parameter_is_refused(tmp_path, notebook, parameters, expected_message):
    defaults = {"run_missing": False} if notebook == "04_ablations" else {}
    with pytest.raises(InputError, match=expected_message):
        run_cells(notebook, tmp_path, **defaults | parameters)


def test_every_table_and_figure_has_a_sweep():
    expected = {"table_A1", "table_shapes", "table_review", "figure_trust", "figure_review"}
    assert OUTPUT_NAMES - load_named_sweeps().keys() == expected


@pytest.mark.slow
def test_committed_tables_are_rebuilt_from_the_committed_records(tmp_path):
    for name in ("records", "studies"):
        (tmp_path / name).symlink_to(RESULTS / name)
    assert main(["tables", "--results-dir", str(tmp_path)]) == 0
    assert len(read_records(tmp_path)) == len(read_records(RESULTS))
    paths = [*tmp_path.glob("tables/*"), tmp_path / "summary.csv", tmp_path / "README.md"]
    assert [
        path.name for path in paths if path.read_bytes() != (RESULTS / path.relative_to(tmp_path)).read_bytes()
    ] == []
    assert {path.name for path in tmp_path.glob("tables/*")} == {path.name for path in RESULTS.glob("tables/*")}
    assert {path.stem for path in (*paths, *tmp_path.glob("figures/*.pdf"))} >= OUTPUT_NAMES
    assert all("**Result.**" in path.read_text() for path in tmp_path.glob("executed/*.ipynb"))


@pytest.mark.slow
def test_table_2_is_built_from_a_directory_with_only_its_runs(tmp_path):
    write_fake_sweep(tmp_path, get_ablation_score, "table_2")
    assert main(["sweep", "table_2", "--results-dir", str(tmp_path)]) == 0
    assert read_table(tmp_path, "table_2").query("Preset == 'fast'").Avg.tolist()[1:] == ["51.0 ± 1.0", "61.0 ± 1.0"]
    assert not list(tmp_path.glob("figures/figure_3*"))


@pytest.mark.slow
def test_ablations_run_on_a_users_directory(tmp_path, small_encoder):
    dataset = write_benchmark(tmp_path / "my $farm_1", count=2)
    settings = {"steps": 2, "rounds": 6, "K0": 8, "candidates": 4, **small_encoder}
    run_cells("04_ablations", tmp_path / "runs", dataset=str(dataset), preset="fast", seeds=[0], **settings)
    paths = sorted((tmp_path / "runs" / "tables").glob("*.md"))
    assert len(paths) == 4 and not any("not run" in path.read_text() for path in paths)
    expected = load_results(tmp_path / "runs").query("target_weight == 0").score.mean()
    assert read_table(tmp_path / "runs", paths[0].stem).Avg[1] == f"{expected:.1f} (1 seed)"


@pytest.mark.slow
def test_error_analysis_of_a_users_directory_from_a_record_without_scores(tmp_path, small_encoder):
    dataset = str(write_benchmark(tmp_path / "farm", count=2))
    record = run_once(
        Config(dataset=dataset, method="probe", source_recall=1, model=small_encoder["model"]), Results(tmp_path)
    )
    record.path.with_suffix(".npz").unlink()
    parameters = {"record": str(record.path), "results_dir": str(tmp_path)}
    assert execute_notebook("10_errors", tmp_path / "out.ipynb", parameters) is None
    text = (tmp_path / "out.ipynb").read_text()
    assert "fitted again" in text and f"The blind score is {record.metrics['blind_score']:.1f}" in text
    assert "data:image/jpeg" in text and text.count('"image/png"') == 2 and "TqdmWarning" not in text
    assert len(read_records(tmp_path)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "panel_count", "figure_count"),
    [({"method": "probe"}, 1, 2), ({"steps": 20, "rounds": 6, "candidates": 4}, 2, 3)],
)
def test_analysis_plots_the_requested_splits_features_and_losses(tmp_path, settings, panel_count, figure_count):
    counts = {"unknown_counts": [1, 2], "shared_counts": 1}
    variables = run_cells("13_analysis", tmp_path, dataset="pacs", **counts, **settings)
    scores = load_results(tmp_path).set_index("scenario").h_score
    assert variables["points"].h_score.tolist() == scores[["3/2/1", "3/2/2", "1/4/2"]].tolist()
    assert len(scores) == 3 and scores.nunique() > 1
    assert len(variables["figure"].axes) == panel_count and len(list(tmp_path.glob("figures/*.png"))) == figure_count
