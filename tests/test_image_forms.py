"""Images given as PIL images, DataFrames, torch datasets and Hugging Face datasets."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_image, write_source_and_target
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from tasclib import InputError
from tasclib.app.inputs import readers
from tasclib.data.pixels import open_rgb


@pytest.fixture
def source(tmp_path):
    return write_source_and_target(tmp_path)[0]


def decode_all(paths):
    return [open_rgb(path).tobytes() for path in paths]


def make_hugging_face_dataset(images, labels, **columns):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"photo": images, "animal": labels} | columns)
    return dataset.cast_column("photo", datasets.Image()).class_encode_column("animal")


FORMS = {
    "opened images": lambda paths, labels, _: ([Image.open(path) for path in paths], labels),
    "decoded images": lambda paths, labels, _: (list(map(open_rgb, paths)), labels),
    "series of images": lambda paths, labels, _: (pd.Series(map(open_rgb, paths)), labels),
    "frame of paths": lambda paths, labels, _: pd.DataFrame({"label": labels, "file": map(Path, paths)}, index=[3] * 8),
    "frame of images": lambda paths, labels, _: pd.DataFrame({"image": map(open_rgb, paths), "class": labels}),
    "image folder": lambda *arguments: ImageFolder(arguments[2], transforms.CenterCrop(4)),
    "nested subset": lambda *arguments: Subset(Subset(ImageFolder(arguments[2]), range(8)[::-1]), range(8)[::-1]),
    "pairs": lambda paths, labels, _: ConcatDataset([list(zip(map(open_rgb, paths), labels))]),
    "mappings": lambda paths, labels, _: ConcatDataset([[{"path": p, "label": y} for p, y in zip(paths, labels)]]),
    "hugging face files": lambda paths, labels, _: make_hugging_face_dataset(paths, labels),
    "hugging face bytes": lambda paths, labels, _: make_hugging_face_dataset(
        [{"bytes": Path(path).read_bytes(), "path": None} for path in paths], labels
    ).with_format("torch"),
    "hugging face stream": lambda paths, labels, _: make_hugging_face_dataset(paths, labels).to_iterable_dataset(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_pixels_and_labels_of_the_files(source, form):
    expected_paths, expected_labels = readers.read_source(source)
    images = FORMS[form](expected_paths, expected_labels, source)
    paths, labels = readers.read_source(images)
    assert decode_all(paths) == decode_all(expected_paths) and labels == expected_labels
    assert readers.read_images(images[0] if isinstance(images, tuple) else images) == paths


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGBA", "png"), ("P", "gif"), ("I;16", "png"), ("F", "tif"), ("CMYK", "jpg"), ("RGB", "jpg")]
)
def test_loaded_image_decodes_like_its_file(tmp_path, mode, suffix):
    exif = Image.Exif()
    exif[274] = 6
    image = make_image(0).convert("L" if mode == "I;16" else "RGB").convert(mode)
    image.save(path := tmp_path / f"a.{suffix}", exif=exif, **({"transparency": 3} if mode == "P" else {}))
    with Image.open(path) as image:
        image.load()
        assert decode_all(readers.read_images(image)) == decode_all([path])


def test_modified_image_is_not_read_from_its_file(source):
    with Image.open(path := source / "cat" / "0.png") as image:
        assert readers.read_images(image) == [str(path)]
        image.paste("red", (0, 0, 9, 9))
        assert decode_all(readers.read_images(image)) == [image.tobytes()]


def test_tensors_are_read_unless_normalized():
    images = [make_image(seed) for seed in range(2)]
    pixels = torch.stack([transforms.functional.pil_to_tensor(image) for image in images])
    for values in (pixels, pixels / 255):
        paths, labels = readers.read_source(TensorDataset(values, torch.tensor([7, 3])))
        assert decode_all(paths) == [image.tobytes() for image in images] and labels == [7, 3]
    with pytest.raises(InputError, match="Item 0 .* normalisation"):
        readers.read_images(TensorDataset(pixels / 128 - 1))
    with pytest.raises(InputError, match=r"\(image, label\) pairs"):
        readers.read_source(TensorDataset(pixels))


def test_frame_columns_and_label_types(source):
    frame = pd.DataFrame({"name": ["cat/0.png", "cat/1.png"], "breed": [4, 10], "age": [1, None]})
    assert readers.read_source(frame, root=source, label_column="breed")[1] == [4, 10]
    with pytest.raises(InputError, match="no label on line 1"):
        readers.read_source(frame, root=source, label_column="age")
    with pytest.raises(InputError, match="'breed', 'age'.*label_column"):
        readers.read_source(frame, root=source)
    assert np.array_equal(readers.read_images(pd.DataFrame(np.eye(3))), np.eye(3))


def test_hugging_face_labels(source):
    paths, labels = readers.read_source(source)
    dataset = make_hugging_face_dataset(paths, labels, site=list("abababab")).class_encode_column("site")
    with pytest.raises(InputError, match="label_column .* photo, animal, site"):
        readers.read_source(dataset)
    assert readers.read_source(dataset, label_column="site")[1] == list("abababab")
    assert readers.read_source(dataset, label_column="site", class_names={0: "lab", 1: "field"})[1] == [0, 1] * 4
    with pytest.raises(InputError, match="no label in row 0"):
        readers.read_source(dataset.map(lambda _: {"site": -1}), label_column="site")
    with pytest.raises(InputError, match="one split .* train, test"):
        readers.read_images(dataset.train_test_split(2, seed=0))
