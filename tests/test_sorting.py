"""Sorting gives one copy of each image, and never deletes a file that it can't recreate."""

import json
import shutil
from collections import Counter

import pandas as pd
import pytest
from helpers import write_images
from hypothesis import given
from hypothesis import strategies as st

from tasclib import InputError
from tasclib.app.outputs import sorting


def sort_files(paths, labels, directory, mode="copy", concepts=""):
    table = pd.DataFrame({"path": [*map(str, paths)], "label": labels, "concept": concepts, "error": ""})
    sorting.sort_images(table.assign(rejected=table.label == "unknown"), directory, mode)


def list_files(directory):
    """Return the relative paths of all files, hidden ones included, except the manifest and the lock."""
    paths = (parent / name for parent, _, names in directory.walk() for name in names)
    return {path.relative_to(directory).as_posix() for path in paths} - {".made-by-tasc.json", ".lock"}


@pytest.fixture
def originals(tmp_path):
    return sorted(write_images(tmp_path / "batch", 4).iterdir())


@pytest.fixture
def library(tmp_path):
    return tmp_path / "library"


@pytest.mark.parametrize("mode", sorting.MODES)
def test_last_copies_survive_a_later_batch_with_the_same_file_names(originals, library, mode):
    first_contents = [path.read_bytes() for path in originals]
    sort_files(originals, "cat", library)
    for path in originals:
        path.write_bytes(path.read_bytes()[::-1])  # same name and size
    for _ in range(2):
        sort_files(originals, "cat", library, mode)
        assert [(library / "cat" / path.name).read_bytes() for path in originals] == first_contents
        assert len(list_files(library)) == 8


@pytest.mark.parametrize("completed_count", range(4))
def test_sort_after_a_kill_leaves_one_copy_of_each(originals, library, monkeypatch, completed_count):
    sort_files(originals[:2], "cat", library)
    copy_file, snapshot, destinations = shutil.copyfile, library.with_name("killed"), []

    def copy_and_snapshot(source, destination):
        """Save the directory as a kill would leave it: during a copy, with no cleanup handler run."""
        copy_file(source, destination)
        if source in originals:
            destinations.append(destination)
            if len(destinations) == completed_count + 1:
                shutil.copytree(library, snapshot, copy_function=copy_file)

    monkeypatch.setattr(shutil, "copyfile", copy_and_snapshot)
    sort_files(originals, "dog", library)
    sort_files(originals, "eel", snapshot)
    assert list_files(snapshot) == {f"eel/{path.name}" for path in originals}


@pytest.mark.parametrize("mode", sorting.MODES)
def test_sort_into_a_recursive_copy_leaves_one_copy_of_each(originals, library, tmp_path, mode):
    sort_files(originals, "cat", library, mode)
    clone = shutil.copytree(library, tmp_path / "clone", copy_function=shutil.copyfile)
    sort_files(originals, ["cat", "cat", "cat", "dog"], clone, mode)
    assert list_files(clone) == {"cat/0.png", "cat/1.png", "cat/2.png", "dog/3.png"}
    assert (clone / "cat" / "0.png").is_symlink() == (mode == "link")


@pytest.mark.parametrize("manifest", [None, "{", "[1]"])
def test_copies_are_reused_without_a_valid_manifest(originals, library, manifest):
    sort_files(originals, "cat", library)
    path = library / ".made-by-tasc.json"
    path.unlink() if manifest is None else path.write_text(manifest)
    sort_files(originals, "cat", library)
    assert len(list_files(library)) == 4


def test_manifest_with_sizes_and_times_still_identifies_copies(originals, library):
    shutil.copytree(originals[0].parent, library / "unknown")
    (library / ".made-by-tasc.json").write_text(json.dumps({f"unknown/{path.name}": [1, 2] for path in originals}))
    sort_files(originals[:3], "unknown", library, concepts="harp")
    assert list_files(library) == {"unknown/3.png", *(f"unknown/harp/{index}.png" for index in range(3))}


def test_files_that_the_user_added_moved_or_changed_are_kept(originals, library):
    sort_files(originals, "cat", library)
    (library / "cat" / "0.png").write_bytes(b"retouched")
    (library / "cat" / "1.png").rename(library / "cat" / "favourite.png")
    (library / "cat" / "notes.txt").write_text("notes")
    sort_files(originals, "dog", library)
    expected = {"cat/0.png", "cat/favourite.png", "cat/notes.txt", *(f"dog/{path.name}" for path in originals)}
    assert list_files(library) == expected


def test_links_follow_originals_that_have_moved(originals, library, tmp_path):
    sort_files(originals, "cat", library, "link")
    moved = sorted(originals[0].parent.rename(tmp_path / "moved").iterdir())
    sort_files(moved, "cat", library, "link")
    assert sorted(path.resolve() for path in library.glob("cat/*")) == moved


def test_class_directory_that_links_to_the_originals_is_not_written_to(originals, library):
    library.mkdir()
    (library / "cat").symlink_to(originals[0].parent)
    sort_files(originals, "cat", library, "link")
    assert sorted(originals[0].parent.iterdir()) == originals and not any(path.is_symlink() for path in originals)


def test_each_concept_has_a_directory(originals, library):
    sort_files(originals, ["harp", *["unknown"] * 3], library, concepts=["lyre", "harp", "../drum", ""])
    assert list_files(library) == {"harp/0.png", "unknown/harp/1.png", "unknown/_drum/2.png", "unknown/3.png"}


def test_colliding_names_get_distinct_and_stable_paths(tmp_path, library):
    paths = [write_images(tmp_path / name, 1) / "0.png" for name in "abcd"]
    sort_files(paths, ["a/b", "A:b", "CON", "CON"], library)
    expected = {"a_b/0.png", "A_b (2)/0.png", "CON_/0.png", "CON_/0 (2).png"}
    assert list_files(library) == expected
    sort_files([write_images(tmp_path / "e", 1, start=1) / "1.png"], "A:b", library)
    assert list_files(library) == expected | {"A_b (2)/1.png"}


@pytest.mark.parametrize("label", ["", "..", " . ", ".hidden", "é" * 300, "a\nb", "\udcff", "/", 7])
def test_any_label_gives_one_visible_directory(originals, library, label):
    sort_files(originals[:1], label, library)
    ((directory_name, file_name),) = (name.split("/") for name in list_files(library))
    assert file_name == "0.png" and not directory_name.startswith(".")


def test_invalid_mode_is_refused(originals, library):
    with pytest.raises(InputError, match="'copy' or 'link'"):
        sort_files(originals, "cat", library, "move")


@given(
    st.lists(st.dictionaries(st.sampled_from("abc"), st.tuples(st.integers(0, 4), st.sampled_from("xy"))), min_size=2)
)
def test_no_sequence_of_batches_loses_an_image(tmp_path_factory, batches):
    root, all_contents = tmp_path_factory.mktemp("batches"), set()
    for batch in filter(None, batches):
        paths = [root / f"{name}.png" for name in batch]
        for path, (content, _) in zip(paths, batch.values()):
            path.write_text(str(content))
        sort_files(paths, [label for _, label in batch.values()], root / "library")
        batch_contents = {content for content, _ in batch.values()}
        all_contents |= batch_contents
        stored = [(int(path.read_text()), path.parent.name) for path in root.glob("library/*/*")]
        assert {content for content, _ in stored} == all_contents
        assert Counter(pair for pair in stored if pair[0] in batch_contents) == Counter(batch.values())
