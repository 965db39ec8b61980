"""Reading sources and targets from lists and directories."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import make_image, write_images, write_source_and_target
from PIL import Image

from tasclib import InputError
from tasclib.app.inputs import readers
from tasclib.data.image_formats import is_image
from tasclib.data.names import get_class_words
from tasclib.data.pixels import open_rgb

ROWS = [("a b/é 1.PNG", "desk lamp"), ("a b/2.png", "desk lamp"), ("c/3.png", "mug")]


@pytest.fixture
def directory(tmp_path):
    for seed, (path, _) in enumerate(ROWS):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        make_image(seed).save(tmp_path / path)
    return tmp_path


def format_lines(template):
    return "".join(template.format(*row) for row in ROWS)


@pytest.mark.parametrize(
    "text",
    [
        format_lines("{} {}\n"),
        "\ufeff" + format_lines("{}\t{}  \r\n\r\n"),
        "My photos\n# a note\n" + format_lines("{} {}\n").replace("/", "\\"),
        "path,label\n" + format_lines("{},{}\n"),
        "\ufeffSpring 2024;;\r\n;;\r\nID;Label;File name\r\n" + format_lines('7;{1};"{0}"\r\n;;\r\n'),
        "path, label\n" + format_lines("./{}, {}\n").replace("2.png, desk lamp", "2.png, Desk Lamp"),
        format_lines("{};{}\n"),
    ],
)
def test_common_list_forms(directory, text):
    (directory / "list.csv").write_text(text, encoding="utf-8", newline="")
    assert readers.read_source(directory / "list.csv") == (
        [str(directory / path) for path, _ in ROWS],
        [row[1] for row in ROWS],
    )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("c/3.png mug\nc/4.png mug\n", r"c/4.png \(line 2\)"),
        ("c/3.png mug\nwhat is this\n", "line 2"),
        ("path,label\nc/3.png,\n", "no label on line 2"),
        ("path,label\nc/3.png,mug,red\n", "line 2: more cells"),
        ("c/3.png mug\n", "only one class"),
        ("\n\n", "no images"),
        ("c/3.png café".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_list_error_names_cause(directory, text, expected_message):
    (directory / "list.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(InputError, match=expected_message):
        readers.read_source(directory / "list.txt")


@pytest.mark.parametrize("name", ["office31/webcam", *(f"other-styles/{s}_webcam" for s in ("cdan", "glc", "uniood"))])
def test_other_repositories_lists(office, lists, name):
    paths, labels = readers.read_source(lists / f"{name}.txt", root=office)
    assert len(paths) >= 794 and {Path(path).parents[2] for path in paths} == {office / "webcam"}
    assert labels == [Path(path).parent.name for path in paths]


def test_system_files_are_skipped_and_links_followed(tmp_path):
    source, _ = write_source_and_target(tmp_path)
    clean = readers.read_source(source)
    for ignored in (".DS_Store", "cat/Thumbs.db", "cat/._0.png", "notes.txt", "dog/list.txt"):
        (source / ignored).write_text("x")
    for ignored in ("__MACOSX/cat", ".ipynb_checkpoints", "cat/.ipynb_checkpoints"):
        write_images(source / ignored, 1)
    shutil.move(source / "dog", tmp_path / "elsewhere")
    (source / "dog").symlink_to(tmp_path / "elsewhere")
    (source / "cat" / "loop").symlink_to(source)
    assert readers.read_source(source) == clean


def test_invalid_directory_error_names_cause(tmp_path):
    source, target = write_source_and_target(tmp_path)
    (source / "hen").mkdir()
    for path, expected_message in (
        (source, "hen.*empty"),
        (target, "no class directories"),
        (tmp_path / "gone", "gone"),
    ):
        with pytest.raises(InputError, match=expected_message):
            readers.read_source(path)


def test_class_words():
    assert get_class_words(["desk_lamp", "n01"], {"n01": "beagle"}) == ["desk lamp", "beagle"]
    assert get_class_words([0, 2], ["a", "b", "c"]) == ["a", "c"]
    for classes, names, expected_message in (
        (["Dog", "dog"], None, "same"),
        ([0, 1], None, "numbers"),
        (["a"], {"b": "c"}, "'b'"),
    ):
        with pytest.raises(InputError, match=expected_message):
            get_class_words(classes, names)


def test_every_image_file_is_listed(tmp_path):
    decodable = [tmp_path / f"a.{suffix}" for suffix in ("TGA", "j2k", "pnm", "pcx", "qoi", "sgi", "ico", "dds")]
    unsupported = [tmp_path / f"b.{suffix}" for suffix in ("dng", "CR2", "nef", "dcm", "svg", "jxl", "exr", "nii.gz")]
    for path in decodable:
        make_image(0).save(path)
    for path in unsupported:  # a raw file's first page is a TIFF thumbnail
        make_image(0).save(path, "TIFF")
    for name in ("features.h5", "clip.mpg", "notes.pdf", "a.json"):
        (tmp_path / name).write_text("x")
    assert set(readers.read_images(tmp_path)) == set(map(str, decodable + unsupported))
    assert all(open_rgb(path).mode == "RGB" for path in decodable)
    for path in unsupported:
        with pytest.raises(InputError, match="unsupported .* format .*convert it"):
            open_rgb(path)


def test_suffixes_cover_pillow():
    readable = {suffix for suffix, name in Image.registered_extensions().items() if name in Image.OPEN}
    assert {suffix for suffix in readable if not is_image(suffix)} == {".bufr", ".grib", ".h5", ".hdf", ".mpg", ".mpeg"}


def test_unread_pages_are_reported(tmp_path):
    for suffix in ("tif", "gif", "png", "webp"):
        make_image(0).save(tmp_path / f"pages.{suffix}", save_all=True, append_images=[make_image(1)])
        make_image(0).save(tmp_path / f"single.{suffix}")
    tifffile.imwrite(tmp_path / "pages_deep.tif", np.ones((5, 8, 8), np.float64), photometric="minisblack")
    with tifffile.TiffWriter(tmp_path / "single_with_thumbnail.tif") as writer:
        writer.write(np.ones((16, 16), np.uint8))
        writer.write(np.ones((8, 8), np.uint8), subfiletype=1)
    with pytest.warns(UserWarning, match="first page or frame is read from 5 of the files") as caught:
        assert len(readers.read_images(tmp_path)) == 10
    assert "single" not in str(caught[0].message)
