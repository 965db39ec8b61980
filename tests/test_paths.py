"""Resolving a list's paths to files, and recognising class directories."""

import os
import re
import warnings
from pathlib import Path

import pytest
from PIL import Image

from tasclib import InputError
from tasclib.app.inputs import readers
from tasclib.data import directories


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Change to an empty working directory that is also `~`."""
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    return home


def write_files(paths):
    for path in map(Path, paths.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(path)


def locate_listed(file, listed, root=None):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("\n".join(["path", *listed.split()]), encoding="utf-8")
    paths = readers.read_images(file, root)
    return " ".join(Path(path).absolute().relative_to(Path.cwd()).as_posix() for path in paths)


@pytest.mark.parametrize(
    ("file", "listed", "expected", "others"),
    [
        ("set/l.csv", "a.jpg b.jpg", "set/a.jpg set/b.jpg", "a.jpg b.jpg"),
        ("set/lists/l.csv", "cat/a.jpg", "set/cat/a.jpg", ""),
        ("x/y/l.csv", "cat/a.jpg", "cat/a.jpg", ""),
        ("train.csv", "1 2", "train/1.jpg train/2.png", "test/1.jpg test/2.jpg"),
        ("train.csv", "1", "train_images/1.jpg", "test_images/1.jpg train_masks/1.png"),
        ("ISIC_Training_GroundTruth.csv", "i.1", "ISIC_Training_Input/i.1.jpg", "ISIC_Test_Input/i.1.jpg"),
        ("labels.csv", "1", "images/1.jpg", "labels/1.png"),
        ("l.csv", "/data/upload/1/a.jpg", "upload/1/a.jpg", ""),
        ("l.csv", r"C:\me\photo\cat\a.jpg C:\me\photo\dog\a.jpg", "photo/cat/a.jpg photo/dog/a.jpg", "cat/a.jpg"),
        ("photo/l.csv", "/x/photo/cat/a.jpg /x/photo/dog/a.jpg", "photo/cat/a.jpg photo/dog/a.jpg", ""),
        ("l.csv", "/home/me/shots/a.jpg", "shots/a.jpg", ""),
        ("l.csv", "../input/pets/train/a.jpg", "train/a.jpg", ""),
        ("l.csv", "photo/cat/a.jpg", "photo/images/cat/a.jpg", ""),
        ("l.csv", "photo/images/cat/a.jpg", "photo/cat/a.jpg", ""),
        ("x/l.csv", "~/cat/a.jpg", "cat/a.jpg", ""),
        ("l.csv", "caf\u00e9.jpg", "cafe\u0301.jpg", ""),
    ],
)
def test_paths_resolve(file, listed, expected, others):
    write_files(f"{expected} {others}")
    assert [*map(os.stat, locate_listed(file, listed).split())] == [*map(os.stat, expected.split())]


@pytest.mark.parametrize(
    ("file", "listed", "present", "expected_message"),
    [
        ("set/l.csv", "a.jpg b.jpg", "set/a.jpg a.jpg b.jpg", r"exist: b.jpg \(line 3\)\."),
        ("amazon.csv", "c/a.jpg c/b.jpg", "amazon/c/a.jpg dslr/c/a.jpg dslr/c/b.jpg", r"exist: c/b.jpg"),
        ("photo/l.csv", "sketch/cat/0.jpg sketch/dog/0.jpg", "photo/cat/0.jpg photo/dog/0.jpg", "don't exist"),
        ("photo/l.csv", "sketch/cat/0.jpg", "photo/cat/0.jpg", "don't exist"),
        ("photo/l.csv", "/x/sketch/cat/0.jpg", "photo/cat/0.jpg photo/dog/0.jpg", "don't exist"),
        ("photo/l.csv", "sketch/0.jpg", "photo/0.jpg", "don't exist"),
        ("photo/l.csv", "sketch/train/cat/0.jpg", "photo/train/cat/0.jpg", "don't exist"),
        ("p/l.csv", "/s/images/c/0.jpg /s/images/d/0.jpg", "p/images/c/0.jpg p/images/d/0.jpg", "don't exist"),
        ("l.csv", "/x/p/c/0.jpg /x/p/d/0.jpg", "p/c/0.jpg", r"exist: /x/p/d/0.jpg \(line 3\)\."),
        ("train.csv", "1 2", "test/1.jpg test/2.jpg", "don't exist"),
        ("l.csv", "1 2", "day/1.jpg day/2.jpg night/1.jpg night/2.jpg", "day.1.jpg, .*night.1.jpg.*`root`"),
        ("x/y/l.csv", "a.jpg", "x/a.jpg a.jpg", "more than one directory"),
        ("l.csv", "1", "1.jpg 1.png", "line 2: 1 could be 1.jpg or 1.png"),
    ],
)
def test_missing_or_ambiguous_path_is_refused(file, listed, present, expected_message):
    write_files(present)
    with pytest.raises(InputError, match=expected_message):
        locate_listed(file, listed)


def test_root_resolves_ambiguity(home):
    write_files("day/1.jpg night/1.jpg")
    assert locate_listed("l.csv", "1", root="~/night") == "night/1.jpg"
    assert readers.read_images(["1.jpg"], root="~/day") == [str(home / "day" / "1.jpg")]
    write_files("1.jpg")
    with pytest.raises(InputError, match="could be"):
        readers.read_images(["1.jpg"], root="day")


def test_home_is_expanded_in_directories(home):
    write_files("pets/cat/a.jpg")
    assert directories.list_images_by_class(Path("~/pets")) == {"cat": [str(home / "pets" / "cat" / "a.jpg")]}


@pytest.mark.parametrize(
    ("names", "suggestion"),
    [
        ("train val test", "train"),
        ("Test training valid", "training"),
        ("seg_train seg_test seg_pred", "seg_train"),
        ("train2017 val2017 annotations", "train2017"),
        ("TrainingSet test_set", "TrainingSet"),
        ("train", "train"),
        ("fold0 fold1", "fold0"),
        ("images masks", "images"),
        ("Images labels", "Images"),
        ("JPEGImages Annotations SegmentationClass", "JPEGImages"),
        ("train train_masks", "train"),
    ],
)
def test_split_and_mask_directories_are_refused(names, suggestion):
    write_files(" ".join(f"set/{name}/cat/a.png" for name in names.split()))
    with pytest.raises(InputError, match=f"not classes. Give {re.escape(str(Path('set', suggestion)))}. instead"):
        readers.read_source("set")


def test_masks_inside_class_directories_are_refused():
    write_files("set/cat/images/a.png set/cat/masks/a.png set/dog/images/a.png")
    with pytest.raises(InputError, match="cat holds images .* beside masks"):
        readers.read_source("set")


@pytest.mark.filterwarnings("ignore:.*denotes a missing label")
@pytest.mark.parametrize("names", ["bus train", "test_tube train", "mask no_mask", "NA None", "invalid valid"])
def test_classes_resembling_split_or_mask_names_are_accepted(names):
    write_files(" ".join(f"set/{name}/a.png" for name in names.split()))
    assert readers.read_source("set")[1] == names.split()


def test_id_prefers_the_decodable_file():
    write_files("1.jpg")
    Path("1.dng").touch()
    assert locate_listed("l.csv", "1") == "1.jpg"


@pytest.mark.parametrize(
    ("files", "expected_directories"),
    [
        ("outdoor/bike/a.png outdoor/car/a.png indoor/mug/a.png", "indoor/mug, outdoor/bike, outdoor/car"),
        ("mug/a.png outdoor/cover.png outdoor/bike/a.png outdoor/car/a.png", "directories outdoor/bike, outdoor/car"),
        ("amazon/images/bike/a.png webcam/images/bike/a.png", "amazon/images/bike, webcam/images/bike"),
    ],
)
def test_nested_class_directories_are_reported(files, expected_directories):
    write_files(" ".join(f"set/{file}" for file in files.split()))
    with pytest.warns(UserWarning, match=expected_directories):
        readers.read_source("set")


def test_layout_levels_inside_classes_are_not_reported():
    write_files("set/cat/images/a.png set/dog/train/a.png set/dog/test/a.png set/hen/a.png set/hen/extra/a.png")
    with warnings.catch_warnings(action="error"):
        assert readers.read_source("set")[1] == ["cat", "dog", "dog", "hen", "hen"]


def test_placeholder_class_directories():
    write_files("set/cat/a.png set/dog/a.png set/Unlabeled/a.png")
    with pytest.raises(InputError, match="Unlabeled denotes a missing label"):
        readers.read_source("set")
    assert "Unlabeled" in readers.read_source("set", class_names={"Unlabeled": "plain bottle"})[1]
    Path("set/Unlabeled").rename("set/TBD")
    with pytest.warns(UserWarning, match="TBD denotes a missing label"):
        readers.read_source("set")
