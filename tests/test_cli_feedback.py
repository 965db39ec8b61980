"""The feedback loop through commands, spreadsheets and Label Studio."""

import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import openpyxl
import pandas as pd
import pytest
from application_helpers import get_largest_concept, load_model, project, read_table, run_adapt, run_command  # noqa: F401
from helpers import write_images, write_source_and_target

from tasclib import TASC, InputError
from tasclib.app.outputs import sorting
from tasclib.utils.storage import compute_file_digest

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("project")]


def write_corrections(labels, path="fix.csv"):
    pd.DataFrame({"path": list(labels), "label": list(labels.values())}).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("file_name", ["semicolons.csv", "workbook.xlsx"])
def test_only_edited_rows_of_predictions_are_corrections(file_name, capsys):
    table = pd.read_csv("out/predictions.csv")
    table.loc[[3, 7], "label"] = "=odd one"
    table["rejected"] = table.rejected.map(str).str.upper()
    if file_name.endswith("csv"):
        table[::-1].to_csv(file_name, sep=";", decimal=",", index=False, encoding="utf-8-sig")
    else:
        table.replace("=odd one", "'=odd one").to_excel(file_name, index=False)
    for _ in range(2):  # the second time, the model's predictions differ from the table's
        assert run_command("correct", "out", file_name) == 0
    model = load_model()
    expected = {("new/03.png", "=odd one"), ("new/07.png", "=odd one")}
    assert set(zip(model.corrections_.path, model.corrections_.label)) == expected
    assert "New classes: =odd one" in capsys.readouterr().out
    with pytest.raises(InputError, match="rejected and likeliest"):
        model.correct(table.drop(columns="likeliest"))


def test_review_table_is_read_from_another_working_directory(monkeypatch):
    assert run_command("review", "out", "--out", "review.csv", "-n", "5") == 0
    read_table("review.csv").assign(label=["circle", "", "", "unknown", ""]).to_csv("review.csv", index=False)
    monkeypatch.chdir("out")
    assert run_command("correct", ".", "../review.csv", "--threshold", "0.25") == 0
    model = TASC.load("model")
    assert model.corrections_.label.tolist() == ["circle", "unknown"] and model.threshold_ == 0.25
    assert run_command("review", ".", "--out", "../review.csv") == 0 and Path("../review-edited-1.csv").exists()
    assert run_command("correct", ".", "--undo") == 0 and TASC.load("model").corrections_.empty


@pytest.mark.parametrize(
    ("path", "column", "command"),
    [
        ("out/predictions.csv", "notes", "predict out new --out out"),
        ("check.csv", "predicted", "review out --out check.csv"),
        ("check.xlsx", "predicted", "review out --out check.xlsx"),
    ],
)
def test_table_edited_in_any_column_is_kept(path, column, command):
    path = Path(path)
    for arguments in (command, "correct out --threshold 0.9", command):
        assert run_command(*arguments.split()) == 0
    assert not list(path.parent.glob("*edited*"))
    for number in (1, 2):
        table = read_table(path).assign(**{column: f"edit {number}"})
        (table.to_excel if path.suffix == ".xlsx" else table.to_csv)(path, index=False)
        content = path.read_bytes()
        assert run_command(*command.split()) == 0
        assert path.with_stem(f"{path.stem}-edited-{number}").read_bytes() == content != path.read_bytes()


def test_review_writes_a_workbook_of_text_cells():
    load_model().correct({"new/00.png": "=1+1"}).save("out/model")
    assert run_command("review", "out", "--out", "check.xlsx", "-n", "59") == 0
    workbook = openpyxl.load_workbook("check.xlsx")
    cells = [cell for row in workbook.active for cell in row if cell.value]
    assert "=1+1" in [cell.value for cell in cells] and {cell.data_type for cell in cells} == {"s"}
    workbook.active["B2"] = "arrow"
    workbook.save("check.xlsx")
    assert run_command("correct", "out", "check.xlsx") == 0
    assert load_model().corrections_[["path", "label"]].iloc[-1].tolist() == [workbook.active["A2"].value, "arrow"]


def test_review_refuses_a_path_that_is_not_a_table(capsys):
    content = Path("new/00.png").read_bytes()
    for path in ("new/00.png", "check.json", "new"):
        assert run_command("review", "out", "--out", path) == 2 and ".xlsx" in capsys.readouterr().err
    assert Path("new/00.png").read_bytes() == content


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that allows any byte in a name")
@pytest.mark.parametrize("path", ["out/predictions.csv", "check.csv", "check.tsv", "check.xlsx"])
def test_written_tables_are_read_back_with_any_file_name(small_encoder, path):
    stems = ["line\nbreak", "one.png\ntwo", "return\rhere", 'a,"b";\tc', "bell\a", "latin\udce9", " space"]
    for index, stem in enumerate(stems):
        write_images(Path("extra"), 1, index).joinpath(f"{index}.png").rename(f"new/{stem}.png")
    assert run_adapt(small_encoder) == 0
    if path.startswith("check"):
        assert run_command("review", "out", "--out", path, "-n", "99") == 0
    assert run_command("correct", "out", path) == 0 and load_model().corrections_.empty
    separator = "\t" if path.endswith("tsv") else ","
    table = read_table(path) if path.endswith("xlsx") else pd.read_csv(path, sep=separator, dtype=object)
    is_unusual = ~table.path.str.fullmatch(r"new/\d\d\.png")
    table.loc[is_unusual, "label"] = "noise"
    table.to_excel(path, index=False) if path.endswith("xlsx") else table.to_csv(path, sep=separator, index=False)
    assert run_command("correct", "out", path) == 0
    assert load_model().predict([f"new/{stem}.png" for stem in stems]).label.tolist() == ["noise"] * len(stems)
    assert len(load_model().corrections_) == len(stems)


def test_correct_command_is_one_action_and_undo_names_it(capsys):
    before = load_model()
    arguments = [write_corrections({"new/00.png": "blob"}), "--accept", get_largest_concept(before), "spiky"]
    assert run_command("correct", "out", *arguments, "--threshold", "0.3") == 0
    after = load_model()
    changed_count = (before.target_predictions().label != after.target_predictions().label).sum()
    assert f"{changed_count} images changed label" in capsys.readouterr().out and len(after.history_) == 1
    assert run_command("correct", "out", "--undo") == 0
    assert after.last_action_ in capsys.readouterr().out and "spiky" in after.last_action_
    assert load_model().target_predictions().equals(before.target_predictions())
    assert load_model().threshold_ == before.threshold_


def test_failed_correct_command_changes_nothing_and_reports_no_undo(capsys):
    assert run_command("correct", "out", "--threshold", "0.3") == 0
    capsys.readouterr()
    assert run_command("correct", "out", write_corrections({"new/00.png": "blob"}), "--accept", "x", "y", "--undo") == 2
    assert load_model().threshold_ == 0.3 and load_model().corrections_.empty and not capsys.readouterr().out


@pytest.mark.parametrize("target", ["new", "out/../new"])
def test_adapt_after_the_target_has_grown_keeps_the_log(small_encoder, target):
    assert run_command("correct", "out", "--accept", get_largest_concept(load_model()), "spiky") == 0
    assert run_command("correct", "out", write_corrections({"new/00.png": "arrow"})) == 0
    history = load_model().history_
    write_images(Path("new"), 3, start=100)
    assert run_adapt(small_encoder, target=target) == 0
    labels = {Path(path).name: label for path, label in read_table()[["path", "label"]].to_numpy()}
    assert len(labels) == 63 and labels["00.png"] == "arrow" and "spiky" in labels.values()
    assert load_model().history_ == history and len(load_model().target_predictions()) == 63


def test_adapt_keeps_a_threshold_that_is_the_only_change(small_encoder):
    assert run_command("correct", "out", "--threshold", "0.125") == 0
    assert run_adapt(small_encoder) == 0 and load_model().threshold_ == 0.125


def test_adapt_with_a_method_that_cannot_keep_corrections_is_refused(small_encoder, capsys):
    assert run_command("correct", "out", write_corrections({"new/00.png": "arrow"})) == 0
    assert run_adapt(small_encoder, "--method", "zero_shot") == 2 and "corrections" in capsys.readouterr().err
    assert load_model().corrections_.label.tolist() == ["arrow"]


def test_correction_saved_during_adapt_is_kept(small_encoder, monkeypatch):
    fit = TASC.fit

    def fit_and_correct(*arguments, **options):
        assert run_command("correct", "out", write_corrections({"new/00.png": "blob"})) == 0
        return fit(*arguments, **options)

    monkeypatch.setattr(TASC, "fit", fit_and_correct)
    assert run_adapt(small_encoder) == 0
    assert load_model().corrections_.label.tolist() == ["blob"] and read_table().label[0] == "blob"


def test_label_studio_tasks_and_exports():
    command = "predict out/model new --out . --label-studio"
    assert run_command(*command.split()) == 0
    tasks = json.loads(Path("label_studio.json").read_text())
    choices = [choice.get("value") for choice in ElementTree.parse("label_studio.xml").iter("Choice")]
    assert choices == ["arrow", "circle", "square", "triangle", "unknown"] and len(tasks) == 60
    assert tasks[0]["data"]["image"] == "/data/local-files/?d=new/00.png"
    result = [tasks[0]["predictions"][0]["result"][0] | {"value": {"choices": ["arrow"]}}]
    tasks[0]["annotations"], tasks[1]["annotations"] = [{"result": result}], [{"result": result, "was_cancelled": True}]
    Path("label_studio.json").write_text(json.dumps(tasks))
    assert run_command(*command.split()) == 0  # keeps the annotated file under another name
    short_export = [tasks[0]["data"] | {"id": 1, "choice": "arrow"}, tasks[1]["data"] | {"id": 2}]
    Path("short.json").write_text(json.dumps(short_export))
    pd.DataFrame(short_export).to_csv("export.csv", index=False)
    for name in ("label_studio-edited-1.json", "short.json", "export.csv"):
        model = load_model().correct(name)
        assert len(model.corrections_) == 1 and model.predict("new/00.png").label[0] == "arrow"


@pytest.mark.parametrize("mode", sorting.MODES)
def test_sorting_follows_the_predictions_and_leaves_the_originals(mode):
    digests = {path: compute_file_digest(path) for path in Path("new").iterdir()}
    command = f"predict out new --out work --sort {mode}"
    assert run_command(*command.split()) == 0
    user_file = write_images(Path("work/sorted/circle"), 1) / "0.png"
    load_model().correct({"new/00.png": "../up: a/b"}).save("out/model")
    assert run_command(*command.split()) == 0
    copies = {}
    for row in read_table("work/predictions.csv").itertuples():
        names = [row.label, row.concept] if row.label == "unknown" else [row.label]
        copies[Path(row.path)] = Path("work/sorted", *map(sorting.make_directory_name, names), Path(row.path).name)
    assert set(Path("work/sorted").rglob("*.png")) == {user_file, *copies.values()}
    assert copies[Path("new/00.png")].parent.name == "_up_ a_b" and len(list(Path().glob("work/sorted/unknown/*"))) > 1
    assert {copy.is_symlink() for copy in copies.values()} == {mode == "link"}
    assert digests == {path: compute_file_digest(copy) for path, copy in copies.items()}
    assert digests == {path: compute_file_digest(path) for path in Path("new").iterdir()}
    for images, output_directory in (("new", "new/out"), ("work/sorted/circle", "work")):
        assert run_command("predict", "out", images, "--out", output_directory, "--sort") == 2
    assert not Path("new/out").exists()


def test_sorting_a_second_batch_keeps_the_last_copies_of_the_first():
    assert run_command("predict", "out", "new", "--out", "library", "--sort") == 0
    digests = {compute_file_digest(path) for path in Path("new").iterdir()}
    shutil.rmtree("new")
    assert run_command("predict", "out", write_images(Path("later"), 2), "--out", "library", "--sort") == 0
    copies = list(Path("library/sorted").rglob("*.png"))
    assert len(copies) == 62 and digests < set(map(compute_file_digest, copies))


def test_adapt_refuses_the_log_of_an_unrelated_task(small_encoder, capsys):
    assert run_command("correct", "out", write_corrections({"new/00.png": "blob"})) == 0
    shutil.rmtree("labelled")
    source, target = write_source_and_target(Path("pets"))
    source.rename("labelled")
    assert run_adapt(small_encoder, target=target) == 2 and "another directory" in capsys.readouterr().err
    assert load_model().classes_.tolist() == ["arrow", "circle", "square", "triangle", "blob"]
