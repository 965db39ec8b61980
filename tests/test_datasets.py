"""The published benchmarks' layouts, label orders and counts, on stub trees built from their official lists."""

import os
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import make_image

from tasclib import Config, InputError
from tasclib.data.benchmarks import BENCHMARKS
from tasclib.data.datasets import read_catalogue
from tasclib.data.download import install_dataset
from tasclib.experiments.batch import run_once
from tasclib.experiments.results import Results


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TASC_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


def sample_list(list_file, max_per_class=2):
    """Return the first lines of each class in a `path label` list."""
    counts, lines = Counter(), []
    for line in list_file.read_text().splitlines():
        label = line.rsplit(" ", 1)[1]
        counts[label] += 1
        if counts[label] <= max_per_class:
            lines.append(line)
    return lines


def write_stub_domain(lines, directory):
    """Link each listed path to one of a few small images, and return the class names in label order."""
    directory.mkdir(parents=True)
    for seed in range(7):
        make_image(seed).save(directory / f".{seed}.jpg")
    labels = {}
    for index, line in enumerate(lines):
        path, label = line.rsplit(" ", 1)
        file = directory.joinpath(*path.split("/")[-2:])
        file.parent.mkdir(exist_ok=True)
        os.link(directory / f".{index % 7}.jpg", file)
        labels[file.parent.name] = int(label)
    return sorted(labels, key=labels.get)


def patch_benchmark(monkeypatch, dataset, **changes):
    monkeypatch.setitem(BENCHMARKS, dataset, replace(BENCHMARKS[dataset], **changes))


@pytest.mark.parametrize(
    ("dataset", "domain", "list_name", "expected"),
    [
        ("officehome", "real_world", "RealWorld", 4357),
        ("visda", "validation", "Real", 55_388),
        ("domainnet", "painting", "painting_train", 50_416),
        ("domainnet", "sketch", "sketch_train", 48_212),
    ],
)
def test_published_counts_match_official_lists(lists, dataset, domain, list_name, expected):
    lines = (lists / dataset / f"{list_name}.txt").read_text().splitlines()
    assert BENCHMARKS[dataset].domains[domain] == len(set(lines)) == expected


def test_office31_has_the_published_order(office, lists):
    assert install_dataset("office31", office) == {"amazon": 2817, "dslr": 498, "webcam": 795}
    listed = dict(line.rsplit(" ", 1) for line in (lists / "office31" / "dslr.txt").read_text().splitlines())
    domain = read_catalogue("office31", ("dslr",)).domains["dslr"]
    assert {"/".join(Path(path).parts[-4:]): str(label) for path, label in zip(domain.paths, domain.labels)} == listed


@pytest.mark.slow
def test_office_home_in_another_layout_runs_and_missing_files_are_named(lists, tmp_path, tiny):
    copy = tmp_path / "copy" / "OfficeHomeDataset_10072016"
    for name in ("Art", "Clipart", "Product", "Real World"):
        lines = (lists / "officehome" / f"{name.replace(' ', '')}.txt").read_text().splitlines()
        classes = write_stub_domain(lines, copy / name)
    assert install_dataset("officehome", copy.parent)["real_world"] == 4357
    assert read_catalogue("officehome", ()).classes == classes
    config = Config(dataset="officehome", target="real_world", method="zero_shot", templates="openai", **tiny)
    assert run_once(config, Results(tmp_path / "results")).info["images"][1] == 3983
    shutil.rmtree(copy / "Art" / "Fork")
    with pytest.raises(InputError, match="art has .* not the published 2,427; art lacks Fork"):
        install_dataset("officehome")


def test_visda_needs_both_domains(lists, data_directory, monkeypatch):
    lines = sample_list(lists / "visda" / "Real.txt")
    patch_benchmark(monkeypatch, "visda", domains={"train": None, "validation": len(lines)})
    classes = write_stub_domain(lines, data_directory / "visda-2017" / "validation")
    with pytest.raises(InputError, match="train"):
        install_dataset("visda")
    write_stub_domain(lines, data_directory / "visda-2017" / "train")
    assert install_dataset("visda")["validation"] == len(lines)
    assert read_catalogue("visda", ()).classes == classes


def test_domainnet_follows_its_official_lists_and_ids(lists, data_directory, monkeypatch):
    root = data_directory / "DomainNet"
    lines = {name: sample_list(lists / "domainnet" / f"{name}_train.txt", 1) for name in ("painting", "sketch")}
    patch_benchmark(monkeypatch, "domainnet", domains={name: len(lines[name]) for name in lines})
    for name in lines:
        classes = write_stub_domain(lines[name], root / name)
    with pytest.raises(InputError, match="painting_train.txt"):
        read_catalogue("domainnet", ("painting",))
    (root / "txt").mkdir()
    (root / "txt" / "painting_train.txt").write_text("\n".join(lines["painting"]))
    make_image(0).save(root / "painting" / "zebra" / "from_the_test_list.jpg")
    catalogue = read_catalogue("domainnet", ("painting",))
    assert catalogue.classes == classes and catalogue.classes[327] == "t-shirt"
    assert len(catalogue.domains["painting"].paths) == len(lines["painting"])


@pytest.mark.parametrize("can_link", [True, False])
def test_adopted_domainnet_with_separate_lists(tmp_path, monkeypatch, can_link):
    counts, copy = {"painting": 2, "real": 2}, tmp_path / "copy"
    patch_benchmark(monkeypatch, "domainnet", class_count=2, domains=counts)
    for name in counts:
        lines = [f"{name}/ant/a.jpg 0", f"{name}/bee/a.jpg 1"]
        write_stub_domain(lines, copy / "images" / name)
        (copy / "txt").mkdir(exist_ok=True)
        (copy / "txt" / f"{name}_train.txt").write_text("\n".join(lines))

    def refuse_link(*_, **__):
        raise OSError(1314, "A required privilege is not held by the client")

    if not can_link:
        monkeypatch.setattr(os, "symlink", refuse_link)
    assert (
        install_dataset("domainnet", copy)
        == install_dataset("domainnet", copy)
        == install_dataset("domainnet")
        == counts
    )
    assert sorted(read_catalogue("domainnet", ("real",)).domains["real"].labels) == [0, 1]
    with pytest.raises(InputError, match="exists already"):
        install_dataset("domainnet", shutil.copytree(copy, tmp_path / "second"))
