"""Benchmarks of .npz files, and sources that pool several domains."""

import numpy as np
import pytest
from helpers import write_benchmark

from tasclib import InputError
from tasclib.data import shipped
from tasclib.data.datasets import find_benchmark, read_catalogue

NAMES = ["zebra", "ant", "desk_lamp"]


def write_domain(path, labels=(0, 0, 1, 2), **arrays):
    """Write features whose first column is the row's index plus one."""
    features = np.random.default_rng(list(path.stem.encode())).normal(size=(np.size(labels), 5)) * 40
    features[:, 0] = np.arange(np.size(labels)) + 1
    np.savez(path, **{"features": features, "labels": labels} | arrays)


def read_row_classes(directory, name):
    """Return the class of each of the domain's rows, in the file's order."""
    catalogue = read_catalogue(str(directory), ())
    domain = catalogue.get_domain(name)
    return [catalogue.classes[domain.labels[row]] for row in np.argsort(domain.features[:, 0], kind="stable")]


@pytest.mark.parametrize(
    "arrays",
    [
        {"labels": [1, 2, 0]},
        {"labels": [1, 2, 0], "class_names": NAMES},
        {"labels": [[1.0], [2.0], [0.0]], "class_names": np.array(NAMES, "S")},
        {"labels": [0, 1, 2], "class_names": ["Ant", "desk lamp", "zebra"]},
        {"labels": [1, 2, 3], "class_names": ["ant", "desk_lamp", "zebra"]},
        {"labels": ["ant", "desk_lamp", "zebra"], "class_names": NAMES[::-1]},
    ],
)
def test_classes_match_across_files(tmp_path, arrays):
    write_domain(tmp_path / "a.npz", class_names=NAMES)
    write_domain(tmp_path / "b.npz", **arrays)
    assert read_catalogue(str(tmp_path), ()).classes == NAMES
    assert read_row_classes(tmp_path, "b") == ["ant", "desk_lamp", "zebra"]


def test_key_follows_contents_and_not_row_order(tmp_path):
    write_domain(tmp_path / "test.npz", range(12))
    write_domain(tmp_path / "train.npz", range(12))
    catalogue = read_catalogue(str(tmp_path), ())
    assert catalogue.benchmark == find_benchmark(str(tmp_path)) and catalogue.benchmark.has_features
    assert catalogue.classes == list(map(str, range(12))) and list(catalogue.domains) == ["train", "test"]
    features = np.load(tmp_path / "test.npz")["features"]
    write_domain(tmp_path / "test.npz", range(12)[::-1], features=features[::-1, :, None, None])
    assert read_catalogue(str(tmp_path), ()).contents_key == catalogue.contents_key
    write_domain(tmp_path / "test.npz", range(12), features=features + 1)
    assert read_catalogue(str(tmp_path), ()).contents_key != catalogue.contents_key


@pytest.mark.parametrize(
    ("arrays", "expected_message"),
    [
        ({"features": np.ones((4, 6))}, "differ in width"),
        ({"features": np.ones((5, 4))}, r"shape \(4, width\)"),
        ({"features": np.eye(4, 5) * [[1], [0], [np.nan], [1]]}, "not finite in row 1, 2"),
        ({"labels": [0, -1, 0.5, np.nan]}, "no valid label in row 1, 2, 3"),
        ({"labels": ["ant", "?"]}, "no valid label in row 1"),
        ({"labels": np.eye(4)}, "must be a non-empty vector"),
        ({"class_names": np.array(NAMES, object)}, "class_names.*dtype=str"),
        ({"class_names": NAMES[:2]}, "one name for each"),
        ({"class_names": ["ant", "Ant", "bee"]}, "same class name"),
    ],
)
def test_invalid_file_is_refused(tmp_path, arrays, expected_message):
    write_domain(tmp_path / "a.npz")
    write_domain(tmp_path / "b.npz", **arrays)
    with pytest.raises(InputError, match=expected_message):
        read_catalogue(str(tmp_path), ())


def test_incomplete_directory_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", X=np.eye(2), y=[0, 1])
    with pytest.raises(InputError, match="only a.npz"):
        find_benchmark(str(tmp_path))
    (tmp_path / "b.npz").write_text("truncated")
    with pytest.raises(InputError, match="`features` and `labels`. It has: X, y"):
        find_benchmark(str(tmp_path))
    write_domain(tmp_path / "a.npz")
    with pytest.raises(InputError, match="Can't read .*b.npz"):
        find_benchmark(str(tmp_path))


def test_npz_files_beside_image_domains_are_ignored(tmp_path):
    expected = read_catalogue(str(write_benchmark(tmp_path)), ()).contents_key
    write_domain(tmp_path / "day.npz")
    write_domain(tmp_path / "night.npz")
    assert read_catalogue(str(tmp_path), ()).contents_key == expected


def test_pooled_features_keep_their_labels(tmp_path):
    for name, labels in (("a", [0, 1]), ("b", [2, 0]), ("c++", [1, 2])):
        write_domain(tmp_path / f"{name}.npz", labels)
    (tmp_path / "benchmark.yaml").write_text("tasks: [a+b>c++]")
    assert read_row_classes(tmp_path, "b+a") == ["0", "2", "1", "0"]
    assert [find_benchmark(str(tmp_path)).resolve_source(name) for name in ("b + a", "c++")] == ["a+b", "c++"]


def test_pooled_shipped_embeddings_follow_the_catalogue():
    catalogue = read_catalogue("office31", ("dslr+amazon", "webcam"))
    vector_by_digest = dict(
        zip(catalogue.get_domain("dslr+amazon").digests, shipped.load_vectors("office31", "amazon+dslr"))
    )
    assert np.array_equal(
        vector_by_digest[catalogue.domains["dslr"].digests[7]], shipped.load_vectors("office31", "dslr")[7]
    )
    assert len(catalogue.get_domain("amazon+dslr").labels) == 2817 + 498
    assert catalogue.get_data_key("amazon+dslr", "webcam") != catalogue.get_data_key("amazon", "webcam")
    for source, expected_message in (("amazon+dlsr", "Did you mean 'dslr'"), ("dslr+dslr", "twice")):
        with pytest.raises(InputError, match=expected_message):
            catalogue.benchmark.resolve_source(source)
