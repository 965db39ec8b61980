"""Corrections from tables, and their link to the contents that the user saw."""

import copy
import json
import shutil

import pandas as pd
import pytest
from feedback_helpers import fit_small_model, load_target
from helpers import make_image, write_images, write_source_and_target
from test_image_forms import FORMS

from tasclib import TASC, InputError
from tasclib.app.inputs import readers
from tasclib.data.pixels import open_rgb
from tasclib.utils.storage import compute_file_digest

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MUG = 16  # a row of the small target


@pytest.fixture(scope="module")
def fitted_model(isolated_environment):
    return fit_small_model()


@pytest.fixture
def model(fitted_model):
    return copy.copy(fitted_model)


@pytest.fixture
def file_model(small_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_source_and_target(tmp_path)
    return TASC(settings=small_encoder).fit("source", "target")


def edit_labels(table, labels):
    return table.assign(label=[labels.get(index, label) for index, label in enumerate(table.label)])


@pytest.mark.parametrize("form", ["same file", "another file", "DataFrame"])
def test_row_changed_back_reverts_its_correction(model, tmp_path, form):
    table = model.predict(load_target()[0])
    for label in ("bike", "mug"):
        edited, file = (
            edit_labels(table, {MUG: label}),
            tmp_path / f"{label if form == 'another file' else 'table'}.csv",
        )
        edited.to_csv(file, index=False)
        assert model.correct(edited if form == "DataFrame" else file).target_predictions().label[MUG] == label
    assert model.corrections_.label.tolist() == ["bike", "mug"]


def test_unedited_rows_do_not_revert_other_peoples_corrections(model, tmp_path):
    table = model.predict(load_target()[0])
    model.correct({0: "mug"})
    for name, index in (("first.csv", MUG), ("second.csv", MUG + 1)):
        edit_labels(table, {index: "bike"}).to_csv(tmp_path / name, index=False)
        with pytest.warns(UserWarning, match="earlier corrections of 0"):
            model.correct(tmp_path / name)
    assert model.target_predictions().label[[0, MUG, MUG + 1]].tolist() == ["mug", "bike", "bike"]


@pytest.mark.parametrize("label", ["?", "n/a", "-", "#N/A", '{"choices": ["mug", "bike"]}'])
def test_placeholder_is_refused(model, tmp_path, label):
    pd.DataFrame({"path": [MUG], "label": [label]}).to_csv(tmp_path / "table.csv", index=False)
    for operation in (
        lambda: model.correct(tmp_path / "table.csv"),
        lambda: model.correct({MUG: label}),
        lambda: model.accept(model.target_predictions().concept[24], label),
        lambda: model.is_new_class(label),
    ):
        with pytest.raises(InputError, match=r"not a label|several values"):
            operation()
    assert model.history_ == []


@pytest.mark.parametrize("label", ["mug.", " MUG ", '{"choices": ["mug"]}', "['mug']"])
def test_other_spelling_is_the_same_class(model, tmp_path, label):
    pd.DataFrame({"path": [0], "label": [label]}).to_csv(tmp_path / "table.csv", index=False)
    assert not model.is_new_class(label) and model.is_new_class("mgu")
    assert model.correct(tmp_path / "table.csv").corrections_.label.tolist() == ["mug"] and len(model.classes_) == 3


def test_table_of_other_embeddings_does_not_label_the_targets_rows(model):
    with pytest.raises(InputError, match="have changed"):
        model.correct(edit_labels(model.predict(load_target(2, start=8)[0]), {0: "mug"}))


def test_row_whose_path_and_key_name_different_images_is_refused(model):
    with pytest.raises(InputError, match="have changed"):
        model.correct(model.to_review(2).assign(path=lambda table: table.path[::-1].tolist(), label="gadget"))


@pytest.mark.parametrize("form", ["table", "Label Studio", "key"])
def test_correction_belongs_to_the_displayed_contents(file_model, tmp_path, form):
    table = file_model.predict("target")
    path, key = table.path[0], table.content_key[0]
    assert key == compute_file_digest(path)
    shutil.move(path, "original.png")
    make_image(999).save(path)
    (tmp_path / "export.json").write_text(json.dumps([{"path": path, "content_key": key, "choice": "teacup"}]))
    forms = {"table": edit_labels(table, {0: "teacup"}), "Label Studio": "export.json", "key": {key: "teacup"}}
    corrections = file_model.correct(forms[form]).corrections_
    assert corrections[["path", "content_key"]].to_numpy().tolist() == [[path, key]]
    labelled, replaced = file_model.predict(["original.png", path]).score
    assert file_model.predict("original.png").label[0] == "teacup" and labelled == 1 and replaced < 1


def test_replaced_file_is_refused_if_the_displayed_contents_are_unknown(file_model, tmp_path):
    old_table = edit_labels(file_model.predict("target"), {0: "teacup", 1: "teacup"}).drop(columns="content_key")
    later_table = edit_labels(file_model.predict(write_images(tmp_path / "later", 1, 500)), {0: "teacup"})
    for path in (old_table.path[0], later_table.path[0]):
        make_image(999).save(path)
    for corrections in (old_table, later_table, {old_table.path[0]: "teacup"}):
        with pytest.raises(InputError, match="have changed"):
            file_model.correct(corrections)
    assert file_model.correct(old_table[1:]).corrections_.path.tolist() == [old_table.path[1]]


@pytest.mark.parametrize("form", ["decoded images", "frame of images", "image folder", "hugging face bytes"])
def test_other_image_forms_fit_score_correct_and_save(file_model, small_encoder, tmp_path, form):
    images = FORMS[form](*readers.read_source(tmp_path / "source"), tmp_path / "source")
    target = [open_rgb(path) for path in file_model.target_predictions().path]
    model = TASC(settings=small_encoder).fit(images, target)
    assert model.decision_function(target).tolist() == file_model.decision_function("target").tolist()
    assert model.score(images) == file_model.score("source")
    model.correct(images).correct(([target[0]], ["teacup"])).save("model")
    loaded = TASC.load("model")
    assert loaded.score(images) == 1 and loaded.predict(target[0]).label.tolist() == ["teacup"]


def test_refit_needs_no_source_file_and_follows_renamed_images(file_model, tmp_path):
    file_model.correct({"target/100.png": "teacup"}).save("model")
    assert len(file_model.source_embeddings()) == len(file_model.source_files()) == 8
    write_images(tmp_path / "target", 3, 200)
    expected = TASC(**file_model.get_params()).fit("source", "target").fitted_.compute_key()
    shutil.rmtree("source")
    shutil.move("target/100.png", "target/renamed.png")
    model = TASC.load("model").refit("target")
    table = model.target_predictions().set_index("path")
    assert len(table) == 15 and table.label["target/renamed.png"] == "teacup"
    assert model.fitted_.compute_key() == expected


def test_replay_with_another_encoder_reads_files_and_retains_missing_images(file_model, small_encoder, tmp_path):
    write_images(tmp_path / "later", 2, 500)
    file_model.correct(dict.fromkeys(["target/100.png", "later/500.png", "later/501.png"], "teacup"))
    shutil.move("later/501.png", "moved.png")
    file_model.fitted_.weights_key = "another encoder"  # so that its stored features can't be used
    other = TASC(settings=small_encoder).fit("source", "target")
    with pytest.warns(UserWarning, match="1 images in the log were not found"):
        other.replay(file_model)
    assert other.predict(["target/100.png", "later/500.png"]).label.tolist() == ["teacup"] * 2
    assert "not found" in other.notices_[-1] and len(other.corrections_) == 3
    assert other.refit(["target", "moved.png"]).predict("moved.png").score[0] == 1
    assert "not found" not in " ".join(other.notices_)
