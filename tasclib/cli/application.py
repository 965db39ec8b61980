"""The commands that fit, apply, review and correct a model of the user's images."""

import gc
import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from tasclib.cli.values import Pairs, PositiveInt, SettingPairs, UserPath, collect_pairs, parse_settings
from tasclib.errors import InputError
from tasclib.utils.storage import check_writable

if TYPE_CHECKING:
    from tasclib.app.estimator import TASC

_GC_THRESHOLD = 200_000  # net allocations between collections
ModelPath = Annotated[UserPath, Parameter(help="A saved model's directory.")]
MethodFile = Annotated[str | None, Parameter(help="The model's method, if that is a file that you trust.")]
WeightsPath = Annotated[str | None, Parameter(help="The path of the model's custom weights, if they have moved.")]


def adapt_model(
    source: str,
    target: str,
    /,
    *,
    out: UserPath,
    names_only: bool = False,
    method: str = "tasc_plus",
    preset: str = "fast",
    name: Pairs = (),
    vocabulary: str | None = None,
    templates: str | None = None,
    root: str | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    parameter: SettingPairs = (),
) -> None:
    """Fit on your images, and write predictions, the model and a report.

    Parameters
    ----------
    source
        A directory of class directories, a `path label` list or a table.
    target
        A directory tree or a list of unlabelled images.
    out
        The output directory. The corrections and threshold of a model that is already there carry over.
    names_only
        The source is a text file with one class name per line.
    method
        A built-in method, or a method file.
    preset
        The training schedule.
    name
        A class's label, then a readable name for it. May be repeated.
    vocabulary
        A file of words to name new classes with, one per line.
    templates
        A file of prompts with {} for the name, one per line.
    root
        The base directory of the paths in list files.
    path_column
        The table column that holds the images.
    label_column
        The table column that holds the labels.
    parameter
        Any other setting. May be repeated.
    """
    from tasclib.app.estimator import TASC
    from tasclib.app.outputs import writers

    check_writable(out)
    model = TASC(
        method=method,
        preset=preset,
        vocabulary=vocabulary,
        templates=templates,
        root=root,
        path_column=path_column,
        label_column=label_column,
        class_names=collect_pairs(name) or None,
        settings=parse_settings(parameter),
    )
    model.check_replay(out / "model")
    model.fit(target=target, **{"classes" if names_only else "source": source})
    model.save(out / "model", replay=True)
    writers.write_predictions(model, target, out)
    print(model.summary_.to_string(index=False), *model.notices_, sep="\n")
    if model.history_:
        print(f"Earlier actions kept: {len(model.history_)}. The latest: {model.last_action_}")
    print(f"Wrote predictions.csv, model and report.html to {out}")


def predict_images(
    model_path: Annotated[ModelPath, Parameter(name="MODEL")],
    images: str,
    /,
    *,
    out: UserPath,
    sort: Annotated[list[Literal["copy", "link"]] | None, Parameter(consume_multiple=(0, 1))] = None,
    label_studio: bool = False,
    root: str | None = None,
    path_column: str | None = None,
    method: MethodFile = None,
    pretrained: WeightsPath = None,
) -> None:
    """Apply a saved model to images, and write predictions and a report.

    Parameters
    ----------
    images
        A directory tree, a list or one image.
    out
        The output directory.
    sort
        Also copy (without a value) or link the images into OUT/sorted, one directory per class and concept.
    label_studio
        Also write the predictions as tasks for Label Studio.
    root
        The base directory of the paths in a list file.
    path_column
        The table column that holds the images.
    """
    gc.set_threshold(_GC_THRESHOLD)  # the imports create many live objects, which each collection would scan
    from tasclib.app.outputs import sorting, writers
    from tasclib.app.outputs.label_studio import INTERFACE_FILE_NAME, TASKS_FILE_NAME, write_tasks

    sort_mode = None if sort is None else next(iter(sort), "copy")
    if sort_mode:
        sorting.check_options(images, out / sorting.DIRECTORY_NAME, sort_mode)
    check_writable(out)
    model = _load_model(model_path, method, pretrained).set_params(root=root, path_column=path_column)
    predictions = writers.write_predictions(model, images, out)
    written = ["predictions.csv", "report.html"]
    if sort_mode:
        sorting.sort_images(predictions, out / sorting.DIRECTORY_NAME, sort_mode)
        written.append(f"{sorting.DIRECTORY_NAME}/")
    if label_studio:
        document_root = write_tasks(predictions, [*model.classes_.tolist(), model.unknown_label_], out)
        written += [TASKS_FILE_NAME, INTERFACE_FILE_NAME]
        print(f"For Label Studio, set LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT to {document_root}")
    counts = predictions.label.replace("", "(unreadable)").value_counts()
    print(f"{counts.to_string(header=False)}\nWrote {', '.join(written)} to {out}")


def write_review_table(
    model_path: Annotated[ModelPath, Parameter(name="MODEL")],
    /,
    *,
    out: UserPath,
    count: Annotated[PositiveInt, Parameter(alias="-n")] = 20,
    method: MethodFile = None,
    pretrained: WeightsPath = None,
) -> None:
    """List the images whose labels would teach a saved model most, in a table to fill in.

    Parameters
    ----------
    out
        The table to write: a .csv, .tsv or .xlsx file.
    count
        The number of images.
    """
    from tasclib.app.outputs import writers

    row_count = writers.write_review(_load_model(model_path, method, pretrained), count, out)
    print(f"Fill in the label of the {row_count} images in {out}, then give that file to `tasc correct`.")


def correct_model(
    model_path: Annotated[ModelPath, Parameter(name="MODEL")],
    corrections: str | None = None,
    /,
    *,
    accept: Annotated[Pairs, Parameter(metavar="CONCEPT NAME")] = (),
    threshold: float | None = None,
    undo: bool = False,
    method: MethodFile = None,
    pretrained: WeightsPath = None,
) -> None:
    """Correct a saved model, and save it again. The file, concepts and threshold of one command are one action.

    Parameters
    ----------
    corrections
        An edited predictions.csv, a table, or an export of Label Studio.
    accept
        Turn a concept into a class. May be repeated.
    threshold
        Reject the images whose score is below this.
    undo
        First undo the latest action.
    """
    from tasclib.app.outputs.changes import describe_label_changes

    if not (corrections or accept or undo or threshold is not None):
        raise InputError("Give a file of corrections, --accept, --threshold or --undo")
    model = _load_model(model_path, method, pretrained)
    predictions_before = model.target_predictions() if model.supports_feedback_ else None
    with redirect_stdout(io.StringIO()) as undo_message:  # printed only once the model is saved
        if undo:
            model.undo()
    correction_count, class_count = len(model.corrections_), len(model.classes_)
    with model.group_steps():
        if corrections:
            model.correct(corrections)
        for concept, name in accept:
            model.accept(concept, name)
        if threshold is not None:
            model.threshold_ = threshold
    added_count, new_classes = len(model.corrections_) - correction_count, model.classes_[class_count:].tolist()
    model.save(_find_model_directory(model_path))
    print(undo_message.getvalue() + model.summary_.to_string(index=False))
    if predictions_before is not None:
        print(describe_label_changes(predictions_before, model.target_predictions()))
    print(f"Corrections: {added_count} new, {len(model.corrections_)} in all. The model is saved.")
    if new_classes:
        print(f"New classes: {', '.join(map(str, new_classes))}. If one is a typo, use --undo.")


def _find_model_directory(path: Path) -> Path:
    """Return the model's directory, given that directory, a file in it, or the output directory of `tasc adapt`."""
    return path / "model" if (path / "model").is_dir() else path.parent if path.is_file() else path


def _load_model(path: Path, method: str | None, pretrained: str | None) -> TASC:
    from tasclib.app.estimator import TASC

    return TASC.load(_find_model_directory(path), method=method, pretrained=pretrained)
