"""Benchmarks defined by a user's directory."""

import random
import shutil

import pytest
from helpers import EXAMPLES, write_benchmark, write_images
from hypothesis import given
from hypothesis import strategies as st

from tasclib import Config, InputError, load_results
from tasclib.data import shipped
from tasclib.data.benchmarks import SAMPLES, Benchmark, get_default_scenarios
from tasclib.data.custom_benchmark import check_images
from tasclib.data.datasets import find_benchmark, read_catalogue
from tasclib.experiments.analysis import analyze_run
from tasclib.experiments.batch import run_once
from tasclib.experiments.grid import expand_sweep
from tasclib.experiments.plan import plan_sweep
from tasclib.experiments.results import Results
from tasclib.experiments.task import load_task


@pytest.fixture
def benchmark_directory(tmp_path):
    return write_benchmark(tmp_path / "farm")


@given(st.integers(4, 120), st.integers(1, 9))
def test_splits_follow_the_rule(n, class_order):
    order = list(range(n))
    random.Random(class_order).shuffle(order)
    h, s, p = (n + 1) // 2, max(2, round(0.4 * n)), max(1, n // 5)
    expected = {
        "OPDA": (order[: s + p], order[:s] + order[s + p :]),
        "ODA": (order[:h], order),
        "PDA": (order, order[:h]),
        "CDA": (order, order),
    }
    benchmark = Benchmark("", n, {}, get_default_scenarios(n))
    splits = {name: benchmark.get_split(name, class_order) for name in benchmark.scenarios}
    assert {name: (list(split.source), list(split.target)) for name, split in splits.items()} == expected


def test_directory_is_identified_by_name_and_contents(benchmark_directory, tiny, tmp_path, monkeypatch):
    results, settings = Results(tmp_path / "results"), tiny | {"method": "probe"}
    record = run_once(Config(dataset=benchmark_directory, **settings), results)
    assert (record.config.dataset, record.config.source, record.info["images"]) == ("farm", "day", [9, 12])
    assert str(tmp_path) not in record.path.read_text() and tiny["pretrained"] not in record.path.read_text()
    monkeypatch.setenv("TASC_DATA", str(tmp_path))
    assert run_once(Config(dataset="farm", **settings), results).content == record.content

    other = write_benchmark(tmp_path / "elsewhere" / "farm", count=2)
    assert run_once(Config(dataset=other, **settings), results).config.dataset == "farm~2"
    write_images(benchmark_directory / "night" / "ant", 1, 900)
    assert load_results(results.directory).dataset.tolist() == ["farm~2"]


def test_grid_resolves_relative_directory_and_scales_k0(tmp_path):
    write_benchmark(tmp_path / "many", [f"class {number}" for number in range(60)], ("test", "train"), count=1)
    (tmp_path / "grid.yaml").write_text("dataset: many\nscenario: all")
    runs = expand_sweep(str(tmp_path / "grid.yaml"))
    assert [(run.scenario, run.source, run.K0) for run in runs] == [
        ("OPDA", "train", 100),
        ("ODA", "train", 100),
        ("PDA", "train", 120),
        ("CDA", "train", 120),
    ]
    assert not any(run.get_changed_settings() for run in runs)


def test_yaml_file_defines_splits_tasks_and_names(tiny, tmp_path):
    directory = write_benchmark(tmp_path / "codes", ("010", "02", "3", "no"))
    (directory / "benchmark.yaml").write_text(
        "tasks: [night>day]\nclass_names: {010: owl, no: fox}\n"
        "splits:\n  few: 2/0/1\n  hard: {shared: [no], source_private: [010], target_private: [3]}\n"
    )
    assert find_benchmark(str(directory)).get_tasks() == [("night", "day")]
    task = load_task(Config(dataset=directory, scenario="hard", **tiny))
    assert (task.problem.classes, task.target_classes) == (["fox", "owl"], ["fox", "3"])
    assert load_task(Config(dataset=directory, scenario="few", **tiny)).names == ["owl", "02", "3"]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("split: {a: 2/1/1}", "splits"),
        ("tasks: [day>noon]", "noon"),
        ("tasks: day>night", "list"),
        ("splits: {a: 9/9/9}", "at most 5"),
        ("splits: {a: {shared: [ant, cow]}}", "cow"),
        ("splits: {a: {shared: [ant], target_private: [ant]}}", "one role"),
        ("class_names: {cow: cattle}", "cow"),
        ("class_names: {ant: bee}", "same class name"),
    ],
)
def test_invalid_yaml_error_names_cause(benchmark_directory, text, expected_message):
    (benchmark_directory / "benchmark.yaml").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        find_benchmark(str(benchmark_directory))


def test_invalid_layout_error_names_cause(benchmark_directory, tmp_path):
    splits = write_benchmark(tmp_path / "splits", ("train", "val", "test"))
    for directory, expected_message in (
        (benchmark_directory / "day", "no class directories"),
        (splits, "splits"),
        (tmp_path / "gone", "no directory"),
    ):
        with pytest.raises(InputError, match=expected_message):
            find_benchmark(str(directory))
    numbered = write_benchmark(tmp_path / "numbered", "12345")
    (tmp_path / "grid.yaml").write_text(f"dataset: {numbered}")
    with pytest.raises(InputError, match="class_names"):
        plan_sweep(str(tmp_path / "grid.yaml"), Results(tmp_path))


def test_shared_images_and_missing_classes_are_reported(benchmark_directory, tiny):
    shutil.copy(benchmark_directory / "day" / "ant" / "0.png", benchmark_directory / "night" / "ant" / "copy.png")
    shutil.rmtree(benchmark_directory / "day" / "bee")
    (benchmark_directory / "night" / "cat").rename(benchmark_directory / "night" / "Cat")
    with pytest.warns(UserWarning) as caught:
        task = load_task(Config(dataset=benchmark_directory, scenario="CDA", **tiny))
    lacking, copied = (str(warning.message) for warning in caught)
    assert "day has no images of bee" in lacking and "1 images are in both day and night" in copied
    assert task.names == task.target_classes == ["ant", "cat", "dog", "eel"]


@pytest.mark.parametrize("name", SAMPLES)
def test_shipped_catalogues_match_the_images(office, name):
    catalogue = read_catalogue(str(office.parent / name), ())
    assert catalogue.contents_key == shipped.load_catalogue(name).contents_key and catalogue.benchmark == SAMPLES[name]


@pytest.mark.slow
def test_int8_storage_preserves_embeddings(office, monkeypatch):
    monkeypatch.setenv("TASC_DATA", str(office.parent))
    assert float(load_task(Config(dataset="seedlings")).describe_origin().split()[-1].rstrip(".")) > 0.999


@pytest.mark.slow
def test_custom_score_changes_only_the_score(tmp_path):
    published, changed = (
        run_once(Config(method=method, steps=20), Results(tmp_path))
        for method in ("tasc", EXAMPLES / "margin_score.py")
    )
    assert changed.metrics["known_accuracy_closed"] == published.metrics["known_accuracy_closed"]
    assert changed.info["nouns"] == published.info["nouns"] and changed.metrics["auroc"] != published.metrics["auroc"]
    assert (changed.load_scores()["score"] >= 0).all() and 0 < changed.metrics["rejected"] < 100


def test_analysis_agrees_with_record(tmp_path):
    analysis = analyze_run(Config(dataset="mnist", method="probe"), Results(tmp_path))
    metrics, by_class = analysis.record.metrics, analysis.by_class()
    assert by_class.right[by_class.is_known].mean() == pytest.approx(metrics["known_accuracy"], abs=1e-3)
    accepted = analysis.accepted_unknowns(99).images.sum() / (~analysis.images.is_known).sum()
    assert 100 * (1 - accepted) == pytest.approx(metrics["unknown_accuracy"], abs=1e-3)
    assert analysis.oracle_score > analysis.metrics["blind_score"] == pytest.approx(metrics["blind_score"], abs=1e-3)
    assert ((analysis.images.score < analysis.threshold) == analysis.images.rejected).all()


def test_undecodable_images_are_named(benchmark_directory):
    check_images(read_catalogue(str(benchmark_directory), ()), ("day", "night"))
    (benchmark_directory / "night" / "ant" / "empty.jpg").touch()
    truncated = next((benchmark_directory / "night" / "bee").iterdir())
    truncated.write_bytes(truncated.read_bytes()[:200])
    with pytest.raises(InputError, match=r"empty\.jpg \(not an image") as caught:
        check_images(read_catalogue(str(benchmark_directory), ()), ("day", "night"))
    assert f"{truncated} (damaged" in str(caught.value)


def test_sweep_plan_names_an_empty_image(benchmark_directory, tiny, tmp_path):
    (benchmark_directory / "night" / "ant" / "empty.jpg").touch()
    (tmp_path / "grid.yaml").write_text(f"dataset: {benchmark_directory}\nmethod: probe")
    with pytest.raises(InputError, match=r"empty\.jpg"):
        plan_sweep(str(tmp_path / "grid.yaml"), Results(tmp_path / "results"), tiny)


def test_side_files_do_not_change_the_catalogue(benchmark_directory):
    expected = read_catalogue(str(benchmark_directory), ()).contents_key
    for name in ("day/ant/0.dng", "day/ant/folder.ico", "day/ant/features.h5", "figures/plot.svg"):
        (benchmark_directory / name).parent.mkdir(exist_ok=True)
        (benchmark_directory / name).write_text("x")
    with pytest.warns(UserWarning, match=r"not used: .*0\.dng, .*folder\.ico$"):
        assert read_catalogue(str(benchmark_directory), ()).contents_key == expected


def test_classes_match_across_domains_by_normalized_label(tmp_path):
    write_benchmark(tmp_path / "padded", ("01", "mug"), ("day",))
    write_benchmark(tmp_path / "padded", ("1", "Mug."), ("night",))
    assert find_benchmark(str(tmp_path / "padded")).class_count == 2
    assert find_benchmark(str(write_benchmark(tmp_path / "sections", ("1.1", "1.10")))).class_count == 2


def test_nested_classes_are_reported(tmp_path):
    directory = write_benchmark(tmp_path / "nested", ("indoor/mug", "outdoor/bike"))
    with pytest.warns(UserWarning, match="deeper directories indoor/mug, outdoor/bike"):
        read_catalogue(str(directory), ())
