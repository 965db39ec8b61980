"""The `paper` preset from image files to table cells, on small stand-ins for the paper's larger benchmarks."""

import pytest
from helpers import make_image

from tasclib import Config, load_results
from tasclib.data.benchmarks import BENCHMARKS
from tasclib.experiments.batch import run_once
from tasclib.experiments.results import Results
from tasclib.reports.aggregation import aggregate, list_tasks
from tasclib.reports.frames import select_runs

# Each benchmark's directory and its domains' directories, as they are distributed.
LAYOUTS = {
    "officehome": ("OfficeHomeDataset_10072016", ["Art", "Clipart", "Product", "Real World"]),
    "visda": ("visda-2017", ["train", "validation"]),
    "domainnet": ("domainnet", ["painting", "real", "sketch"]),
}


def write_benchmark_tree(data_directory, dataset, class_count):
    """Write one distinct image for each domain and class, and DomainNet's training lists."""
    name, domains = LAYOUTS[dataset]
    for domain_index, domain in enumerate(domains):
        paths = [f"{domain}/kind_{label:03}/0.png" for label in range(class_count)]
        for label, path in enumerate(paths):
            (data_directory / name / path).parent.mkdir(parents=True)
            make_image(domain_index * class_count + label).save(data_directory / name / path)
        if dataset == "domainnet":
            lines = [f"{path} {label}\n" for label, path in enumerate(paths)]
            (data_directory / name / f"{domain}_train.txt").write_text("".join(lines))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*not the published")
@pytest.mark.parametrize(
    ("dataset", "class_count", "default_steps", "image_counts"),
    [("officehome", 65, 10_000, [15, 60]), ("visda", 12, 20_000, [9, 9]), ("domainnet", 345, 20_000, [200, 295])],
)
def test_paper_preset_reaches_its_table_cell(
    small_encoder, tmp_path, monkeypatch, dataset, class_count, default_steps, image_counts
):
    monkeypatch.setenv("TASC_DATA", str(tmp_path / "data"))
    write_benchmark_tree(tmp_path / "data", dataset, class_count)
    config = Config(dataset=dataset, preset="paper", **small_encoder)
    assert (config.steps, config.bank, config.source_augmentation) == (default_steps, "exact", "strong")
    overrides = {"steps": 3, "rounds": 2, "warm_rounds": 1}
    record = run_once(config.replace(**overrides), Results(tmp_path / "results"))
    assert record.info["images"] == image_counts and 0 <= record.metrics["score"] <= 100

    runs = select_runs(load_results(tmp_path / "results"), "model", "pretrained", "templates", **overrides)
    tasks = list_tasks(dataset, "OPDA")
    task = tasks[(tasks.source == record.config.source) & (tasks.target == record.config.target)]
    cell = aggregate(runs, ["method", "preset"], "score", task).loc["tasc", "paper"]
    assert cell["mean"] == pytest.approx(record.metrics["score"])
    mean_cell = aggregate(runs, ["method", "preset"], "score", tasks).loc["tasc", "paper"]
    assert (mean_cell.tasks, mean_cell.expected_tasks) == (1, len(BENCHMARKS[dataset].get_tasks()))
