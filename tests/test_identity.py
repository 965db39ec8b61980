"""Which records are current, where they are written, and that those of every released format open."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import EXAMPLES, RESULTS, write_benchmark, write_fake_record

from tasclib import Config, InputError, load_results
from tasclib.data import shipped
from tasclib.data.datasets import read_catalogue
from tasclib.embeddings import precision
from tasclib.experiments import task as task_module
from tasclib.experiments.batch import run_once
from tasclib.experiments.identity import identify_run, resolve_config
from tasclib.experiments.records import find_record, get_model_directory, read_records, split_by_freshness, write_record
from tasclib.experiments.results import Results
from tasclib.methods.tasc import search
from tasclib.settings.methods import METHODS
from tasclib.utils import stopwatch, storage

EXAMPLE = (EXAMPLES / "nearest_mean.py").read_text()
FORMAT_1 = Path(__file__).parent / "data" / "format_1" / "results"


def write_method(path, text=EXAMPLE):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """An empty stand-in for a clone, which is the working directory."""
    (tmp_path / "notebooks").mkdir()
    monkeypatch.setattr(storage, "CHECKOUT", tmp_path)
    monkeypatch.setattr(storage, "NOTEBOOKS", tmp_path / "notebooks")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_edited_method_is_stale_and_its_old_record_is_retained(tmp_path):
    method, results = write_method(tmp_path / "mine.py"), Results(tmp_path / "results")
    first = run_once(Config(method=method), results)
    write_fake_record(results.directory, 1, method=method, source="dslr")
    assert run_once(Config(method=method), results).content == first.content
    method.write_text(EXAMPLE.replace("median", "min"))
    assert load_results(results.directory).empty and len(read_records(results.directory)) == 2

    record = run_once(Config(method=method), results)
    assert record.metrics["rejected"] < 1 and str(tmp_path) not in record.path.read_text()
    assert len(list(results.directory.glob("superseded/**/*.json"))) == 1
    method.unlink()  # its newest record now stands for it
    assert load_results(results.directory, include_stale=True)[["source", "stale"]].to_numpy().tolist() == [
        ["amazon", False],
        ["dslr", True],
    ]


def test_method_files_of_one_name_stay_apart_and_a_moved_one_keeps_its_runs(tmp_path):
    results = Results(tmp_path / "results")
    first = write_method(tmp_path / "a" / "mine.py")
    second = write_method(tmp_path / "b" / "mine.py", EXAMPLE.replace("median", "min"))
    records = [run_once(Config(method=method), results) for method in (first, second)]
    assert dict(load_results(results.directory)[["method", "rejected"]].round().to_numpy()) == {
        "mine.py": 50,
        "mine~2.py": 0,
    }
    (tmp_path / "b").rename(tmp_path / "c")
    assert run_once(Config(method=tmp_path / "c" / "mine.py"), results).content == records[1].content


def test_reverting_an_edit_restores_the_superseded_record_and_its_model(tmp_path):
    method, results = write_method(tmp_path / "mine.py"), Results(tmp_path / "results")
    first = write_fake_record(results.directory, 1, method=method)
    storage.write_text(get_model_directory(results.directory, first.config) / "weights", "first")
    method.write_text(EXAMPLE.replace("median", "min"))
    write_fake_record(results.directory, 2, method=method)
    assert load_results(results.directory).score.tolist() == [2]
    method.write_text(EXAMPLE)
    assert load_results(results.directory).score.tolist() == [1]
    assert run_once(Config(method=method), results).content == first.content
    assert [path.read_text() for path in results.directory.glob("superseded/*/models/**/weights")] == ["first"]


def test_record_versioned_by_file_bytes_stays_current_until_an_edit(tmp_path):
    method, results = write_method(tmp_path / "mine.py"), Results(tmp_path / "results")
    run = identify_run(resolve_config(Config(method=method)), results)
    old_run = replace(run, sources=run.sources._replace(method=storage.compute_file_digest(method)))
    record = write_record(results.directory, old_run, {"metrics": {"score": 1}, "info": {}}, {})
    assert find_record(results, run) == record and len(load_results(results.directory)) == 1
    method.write_text(EXAMPLE.replace("median", "min"))
    assert load_results(results.directory).empty


def test_raised_version_makes_a_methods_records_stale(tmp_path, monkeypatch):
    write_fake_record(tmp_path, 50, method="dance")
    write_fake_record(tmp_path, 60, method="ovanet")
    monkeypatch.setitem(METHODS, "dance", replace(METHODS["dance"], version=99))
    assert load_results(tmp_path).method.tolist() == ["ovanet"]


def test_changed_default_needs_a_new_run(tmp_path, monkeypatch):
    write_fake_record(tmp_path, 50, method="dance")
    monkeypatch.setitem(METHODS, "dance", replace(METHODS["dance"], fast={**METHODS["dance"].fast, "steps": 7}))
    assert not find_record(Results(tmp_path), identify_run(resolve_config(Config(method="dance")), Results(tmp_path)))
    assert load_results(tmp_path).changed.tolist() == [("steps",)]


def test_auto_precision_is_floating_point_in_benchmark_runs(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(
        precision, "resolve_precision", lambda encoder: {"auto": "int8"}.get(encoder.precision, "float32")
    )
    config = Config(dataset=write_benchmark(tmp_path / "farm"), method="probe", **tiny | {"precision": "auto"})
    assert task_module.load_task(config).problem.image_encoder.encoder.precision == "float"


def test_auto_record_made_in_int8_is_read_as_int8(tmp_path):
    config, results = resolve_config(Config(method="probe", model="ViT-B-16-SigLIP2")), Results(tmp_path)
    run = identify_run(config, results)
    write_record(tmp_path, run, {"metrics": {"score": 1}, "info": {}, "device": "cpu/int8"}, {})
    assert find_record(results, run) is None
    write_record(tmp_path, run, {"metrics": {"score": 2}, "info": {}, "device": "cpu/float32"}, {})
    assert dict(load_results(tmp_path)[["precision", "score"]].to_numpy()) == {"auto": 2, "int8": 1}


def test_seconds_include_a_cached_search(tiny, tmp_path, monkeypatch):
    clock = [0.0]

    def run_slow_search(*arguments, **options):
        clock[0] += 100
        return search.SearchResult([True] * 3, [0], [])

    monkeypatch.setattr(stopwatch, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    monkeypatch.setattr(search, "run_greedy_search", run_slow_search)
    load_vocabulary = task_module.load_vocabulary
    monkeypatch.setattr(task_module, "load_vocabulary", lambda config: load_vocabulary(config, ["boat", "drum"]))
    config = Config(dataset=write_benchmark(tmp_path / "farm"), steps=2, templates="single", **tiny)
    records = [run_once(config, Results(tmp_path / name)) for name in ("first", "second")]
    assert clock == [100] and [record.content["seconds"] for record in records] == [100, 100]
    assert records[1].load_scores()["loss/source"].shape == (2,)


def test_left_out_follows_contents_and_not_the_directory_name(tmp_path, monkeypatch):
    config = resolve_config(Config(method="tasc_plus", dataset=write_benchmark(tmp_path / "mnist")))
    assert config.left_out == "" and resolve_config(Config(method="tasc_plus", dataset="mnist")).left_out == "mnist"
    record = write_fake_record(tmp_path / "results", 1, **config.get_explicit_settings())
    assert record.config.left_out == "" and not record.config.get_changed_settings()

    # The same files, as if they had the bytes of the sample "seedlings".
    catalogue, sample = read_catalogue(config.dataset, ()), shipped.load_catalogue("seedlings")
    domains = {
        name: replace(domain, digests=sample.domains["a"].digests[:15]) for name, domain in catalogue.domains.items()
    }
    run = identify_run(config, Results(tmp_path / "results"), replace(catalogue, domains=domains))
    assert run.config.left_out == run.config.without_task().left_out == "seedlings"
    assert not run.portable.get_changed_settings()


def test_clone_reads_published_results_and_writes_local_ones(checkout):
    published = write_fake_record(checkout / "results", 1, method="probe")
    results = Results.for_command()
    assert results == Results.for_notebook() == Results.for_notebook(str(results.directory))
    assert run_once(Config(method="probe"), results).path == published.path
    assert Results.for_tables().is_published
    assert run_once(Config(method="probe", seed=7), results).path.is_relative_to(checkout / "results" / "local")
    assert Results.for_tables() == results and len(read_records(checkout / "results")) == 1


def test_published_results_refuse_user_files(checkout):
    for settings in ({"method": write_method(checkout / "mine.py")}, {"dataset": write_benchmark(checkout / "farm")}):
        with pytest.raises(InputError, match="holds the published results"):
            run_once(Config(**settings), Results.for_command("results"))
    assert not (checkout / "results").exists()


def test_relative_paths_are_the_same_from_notebooks(checkout, monkeypatch):
    write_benchmark(checkout / "my" / "farm")
    write_method(checkout / "examples" / "mine.py")
    monkeypatch.chdir(checkout / "notebooks")
    assert Results.for_notebook("runs") == Results.for_notebook("../runs") == Results(checkout / "runs")
    config = resolve_config(Config(dataset="my/farm", method="examples/mine.py"))
    assert (Path(config.dataset), Path(config.method)) == (checkout / "my" / "farm", checkout / "examples" / "mine.py")
    for directory in (checkout, checkout / "notebooks"):
        (directory / "runs").mkdir()
    with pytest.raises(InputError, match="runs could be"):
        Results.for_notebook("runs")


def test_several_directories_are_all_read_and_conflicts_are_refused(tmp_path):
    for name, seeds in (("a", (0, 1)), ("b", (1, 2))):
        for seed in seeds:
            write_fake_record(tmp_path / name, 1, method="probe", seed=seed)
    results = Results.for_command([tmp_path / "a", tmp_path / "b"])
    assert [record.config.seed for record in split_by_freshness(results)[0]] == [0, 1, 2]
    for name, text in (("a", EXAMPLE), ("b", EXAMPLE.replace("median", "min"))):
        write_fake_record(tmp_path / name, 1, method=write_method(tmp_path / name / "mine.py", text))
    with pytest.raises(InputError, match="same settings, but different data, weights or code"):
        split_by_freshness(results)


def test_no_committed_record_is_stale():
    current, stale = split_by_freshness(Results(RESULTS))
    assert len(current) >= 3_704 and not stale


@pytest.mark.slow
def test_no_committed_record_is_stale_with_the_images(office, monkeypatch):
    monkeypatch.setenv("TASC_DATA", str(office.parent))
    assert not split_by_freshness(Results(RESULTS))[1]


def test_format_1_records_open_whole_and_count_once(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    records = {record.config.method: record for record in read_records(tmp_path)}
    assert all(record.content == json.loads(record.path.read_text()) for record in records.values())
    assert records["tasc"].config == Config(K0=150)
    assert records["zero_shot"].config == Config(method="zero_shot")  # it was given a K0, which it ignored
    assert records["nearest_mean.py"].config.get_changed_settings() == {"tau": 0.5}
    assert run_once(Config(K0=150), Results(tmp_path)).path == records["tasc"].path
    write_fake_record(tmp_path, 1, method="zero_shot")
    assert sorted(load_results(tmp_path).method) == ["nearest_mean.py", "tasc", "zero_shot"]
