"""Fitting, predicting, saving and loading with the estimator."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import CLIP, EXAMPLES, NOUNS, make_unit_vectors, write_images, write_source_and_target
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from tasclib import TASC, Config, InputError
from tasclib.app.estimator.settings import build_config
from tasclib.cli import main
from tasclib.config import method_accepts_parameter
from tasclib.embeddings.clip import Clip
from tasclib.experiments.task import load_task
from tasclib.settings.methods import METHODS

FORMAT_1 = Path(__file__).parent / "data" / "format_1"
FAST_METHODS = ("tasc_plus", "names_only", "probe", "source_only", "zero_shot")


@pytest.fixture(scope="module")
def arrays(task):
    problem = task.problem
    return (problem.source.numpy(), [problem.classes[label] for label in problem.labels]), problem.target.numpy()


@pytest.mark.parametrize(
    "method", [name if name in FAST_METHODS else pytest.param(name, marks=pytest.mark.slow) for name in METHODS]
)
def test_saved_model_predicts_identically_alone_and_in_a_batch(arrays, tmp_path, method):
    source, target = arrays
    settings = {"steps": 20} if method_accepts_parameter(method, "steps") else None
    model = TASC(method, model=CLIP, settings=settings).fit(source, target)
    model.save(tmp_path)
    loaded, table = TASC.load(tmp_path), model.predict(target)
    assert loaded.get_params() == model.get_params() and loaded.summary_.equals(model.summary_)
    assert loaded.predict(target).equals(table)
    singles = pd.concat([loaded.predict(target[index]) for index in range(0, 60, 7)], ignore_index=True)
    assert singles.drop(columns="path").equals(table[:60:7].drop(columns="path").reset_index(drop=True))


@pytest.mark.parametrize("method", ["tasc", "tasc_plus"])
def test_format_1_model_predicts_as_it_did(method):
    expected = json.loads((FORMAT_1 / "predictions.json").read_text())[method]
    table = TASC.load(FORMAT_1 / method).predict(make_unit_vectors(6, 16))
    assert table.label.tolist() == expected["label"] and table.concept.tolist() == expected["concept"]
    assert table.score.tolist() == pytest.approx(expected["score"], abs=1e-4)


def test_scikit_learn_conventions_and_summary(arrays, task):
    model = clone(TASC(seed=3, model=CLIP))
    with pytest.raises(NotFittedError):
        model.predict(arrays[1])
    assert "TASC" in model._repr_html_()
    summary = model.fit(*arrays).summary_
    assert set(summary.name[summary.status == "shared"]) >= set(task.names[:10])
    assert summary.images.sum() == len(arrays[1]) and "scissors" in set(summary.name[summary.status == "new"])
    assert "scissors" in model._repr_mimebundle_()["text/html"] and not hasattr(clone(model), "classes_")


@pytest.mark.parametrize("method", [pytest.param("tasc", marks=pytest.mark.slow), "tasc_plus"])
def test_input_order_does_not_affect_predictions(arrays, method):
    (source, labels), target = arrays
    first = TASC(method, model=CLIP).fit((source, labels), target)
    second = TASC(method, model=CLIP).fit(source[::-1], target[::-1], labels[::-1])
    assert first.predict(target).equals(second.predict(target))


def test_custom_images_get_no_benchmark_defaults():
    assert build_config(TASC().get_params()).left_out == ""
    config = build_config(TASC("tasc").get_params()).with_class_count(150)
    assert (config.K0, config.steps) == (300, 2_000)


@pytest.mark.slow
def test_class_named_unknown_with_custom_vocabulary(arrays):
    (source, labels), target = arrays
    labels = ["unknown" if label == "mug" else label for label in labels]
    table = (
        TASC(model=CLIP, class_names={"unknown": "mug"}, vocabulary=["scissors", "gadget"])
        .fit((source, labels), target)
        .predict(target)
    )
    assert (
        set(table.concept[table.label == "unknown"]) == {"mug"} and not table.rejected[table.label == "unknown"].any()
    )
    assert set(table.label[table.rejected]) == {"<unknown>"} and set(table.concept[table.rejected]) - {"new 1"} == {
        "scissors",
        "gadget",
    }


@pytest.mark.slow
def test_summary_counts_match_predictions(arrays):
    model = TASC("tasc", model=CLIP, settings={"steps": 0}).fit(*arrays)
    table, summary = model.predict(arrays[1]), model.summary_
    shared = summary[summary.status == "shared"]
    assert dict(zip(shared.name, shared.images)) == table.label[~table.rejected].value_counts().to_dict()
    assert not summary.images[summary.status == "absent"].any()


@pytest.mark.slow
def test_tasc_warns_when_its_search_drops_source_classes():
    problem = load_task(Config(dataset="trashnet", scenario="CDA")).problem
    source = problem.source, [problem.classes[label] for label in problem.labels]
    with pytest.warns(UserWarning, match=r"kept only [01] of the 6 source classes"):
        model = TASC("tasc", K0=40).fit(source, problem.target)  # each noun that it finds has to be encoded
    assert "kept only" in model._repr_html_()


def test_numbered_classes_take_their_names_in_numeric_order(arrays, task):
    (source, labels), target = arrays
    numbers = [str(task.names.index(label) + 1) for label in labels]
    model = TASC("zero_shot", class_names=task.problem.classes).fit((source, numbers), target)
    known = task.truth < 10
    assert model.classes_.tolist() == [str(number) for number in range(1, 21)]
    assert (model.predict(target).label.astype(int) == task.truth + 1)[known].mean() > 0.8


@pytest.mark.parametrize("method", ["zero_shot", str(EXAMPLES / "nearest_neighbours.py")])
def test_pickles_and_copies_work_after_predict_and_home_works_in_paths(tiny, tmp_path, monkeypatch, method):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_source_and_target(tmp_path)
    shutil.copy(tiny["pretrained"], tmp_path / "w.safetensors")
    model = TASC(method, settings=tiny | {"pretrained": "~/w.safetensors"}).fit("~/source", "~/target")
    table = model.predict("~/target")
    model.save("~/model")
    for duplicate in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), TASC.load("~/model", method=method)):
        assert duplicate.predict("~/target").equals(table)


def test_closed_set_model_rejects_unknown_class(arrays, task):
    source, target = arrays
    model = TASC(model=CLIP).fit(source, target[task.truth < 10])
    assert model.predict(target[task.truth == task.names.index("scissors")]).rejected.mean() > 0.8


def test_bad_input_is_refused_before_any_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr(Clip, "extract_file_features", lambda *_: pytest.fail("encoded"))
    source, target = write_source_and_target(tmp_path)
    for model, images, expected_message in (
        (TASC(), write_images(tmp_path / "few", 3), "too few"),
        (TASC(), tmp_path / "missing", "missing"),
        (TASC("tasc+"), target, "tasc"),
        (TASC(templates=["a photo"]), target, "a photo"),
        (TASC(), np.full((12, 512), np.nan), "not finite"),
    ):
        with pytest.raises(InputError, match=expected_message):
            model.fit(source, images)
    with pytest.raises(InputError, match="7 dimensions"):
        TASC(model=CLIP).fit((np.ones((2, 7)), ["cat", "dog"]), np.ones((12, 7)))
    with pytest.raises(InputError, match="saved model"):
        TASC.load(tmp_path)


def test_load_refuses_changed_weights_and_untrusted_method_file(tiny, tiny_weights, tmp_path):
    method = str(EXAMPLES / "nearest_mean.py")
    source, target = write_source_and_target(tmp_path)
    TASC(method, settings=tiny).fit(source, target).save(tmp_path / "model")
    with pytest.raises(InputError, match="trust"):
        TASC.load(tmp_path / "model")
    with pytest.raises(InputError, match="other CLIP weights"):
        TASC.load(tmp_path / "model", method=method, pretrained=tiny_weights["tiny-resnet"]["pretrained"])
    assert len(TASC.load(tmp_path / "model", method=method).predict(target)) == 12


@pytest.mark.filterwarnings("ignore:Fitting without unreadable")
def test_adapt_keeps_unreadable_rows_and_escapes_text(tiny, tmp_path):
    source, target = write_source_and_target(tmp_path, ("=1+1", "<b>dog"))
    (target / "<script>.jpg").write_text("not an image")
    (target / "dangling.png").symlink_to(tmp_path / "missing")
    (tmp_path / "nouns.txt").write_text("\n".join(NOUNS))
    settings = [word for pair in (tiny | {"K0": 3, "gamma_ent": 9}).items() for word in ("-p", *map(str, pair))]
    arguments = [source, target, "--out", tmp_path / "out", "--method", "tasc", "--vocabulary", tmp_path / "nouns.txt"]
    assert main(["adapt", *map(str, arguments), *settings]) == 0
    table = pd.read_csv(tmp_path / "out" / "predictions.csv", keep_default_na=False)
    assert (
        len(table) == 14 and (table.label == "").tolist() == (table.error != "").tolist() == [False] * 12 + [True] * 2
    )
    assert not table.label.str.startswith("=").any()
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<script>" not in page and "<b>dog" not in page and "&lt;script&gt;.jpg" in page
    assert page.count("data:image/jpeg") >= 12 and "://" not in page


@pytest.mark.slow
def test_mixed_file_formats_give_the_predictions_of_the_originals(office, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    rewrites = [
        lambda old, new: shutil.copy(old, f"{new}.JPG"),
        lambda old, new: Path(f"{new}.jpeg").symlink_to(old),
        lambda old, new: Image.open(old).save(f"{new}.webp", lossless=True),
        lambda old, new: Image.open(old).rotate(90, expand=True).save(f"{new}.png", exif=exif),
        lambda old, new: Image.open(old).convert("CMYK").save(f"{new}.tif"),
    ]
    originals = {"source": [], "target": []}
    for role, domain, classes in (("source", "amazon", "bike mug"), ("target", "webcam", "bike mug scissors")):
        for name in classes.split():
            for index, old in enumerate(sorted(office.glob(f"{domain}/**/{name}/*.jpg"))[:5]):
                directory = tmp_path / role / (name if role == "source" else "写真 é")
                directory.mkdir(parents=True, exist_ok=True)
                (directory / "Thumbs.db").touch()
                rewrites[index](old, directory / f"{len(originals[role]):02} ü")
                originals[role].append(old)
    expected = (
        TASC(model=CLIP)
        .fit(originals["source"], originals["target"], [p.parent.name for p in originals["source"]])
        .predict(originals["target"])
    )
    table = TASC(model=CLIP).fit(tmp_path / "source", tmp_path / "target").predict(tmp_path / "target")
    assert table.drop(columns=["path", "content_key"]).equals(expected.drop(columns=["path", "content_key"]))
    assert table.label.tolist() == ["bike"] * 5 + ["mug"] * 5 + ["unknown"] * 5
