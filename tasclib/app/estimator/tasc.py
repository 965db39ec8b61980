"""The estimator's public interface. Its state is one immutable `FittedModel`, which each change replaces."""

import math
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from tasclib.app.estimator import answers, correcting, fitting, scoring, storage
from tasclib.app.estimator.callers import check_caller
from tasclib.app.estimator.model import FittedModel
from tasclib.app.estimator.replay import check_compatible, replay_log
from tasclib.app.estimator.settings import build_config, restore_arguments
from tasclib.app.feedback.labels import encode_labels, get_unknown_label, parse_label
from tasclib.app.feedback.log import ThresholdChange, generate_id
from tasclib.app.inputs import readers
from tasclib.embeddings.clip import Clip
from tasclib.embeddings.image_encoder import ImageEncoder
from tasclib.errors import InputError
from tasclib.methods.serialization import StoredModel
from tasclib.refinement.merging import export_encoder
from tasclib.scores.breakdown import Evaluation
from tasclib.settings.groups import TEMPLATE_SETS


class TASC(BaseEstimator):
    """Classify a target's images into the source's classes, reject the others, and name those.

    Parameters
    ----------
    method, preset, seed, K0, lambda_div, gamma_ent, model, pretrained
        As in docs/settings.md; None takes the default. One that the method does not use is an error.
        `tasc_plus` encodes with SigLIP2 unless `model` or `pretrained` says otherwise. `model` can also be
        "timm:NAME", or "precomputed" for arrays of features from any other encoder.
    class_names
        Readable names for the prompts: {label: name}, or a list in the order of `classes_`.
    vocabulary, templates
        Words to name new classes with, and prompts such as "a scan of a {}.": lists, or text files.
    root
        The directory where the relative paths in list files start, if not beside the list.
    path_column, label_column
        The columns of a table to read, where their names don't tell.
    settings
        Any other settings, as a dict.
    """

    _fitted: FittedModel
    _action_id: str | None = None  # set inside `group_steps`

    def __init__(
        self,
        method: str = "tasc_plus",
        preset: str = "fast",
        *,
        seed: int = 0,
        K0: int | None = None,
        lambda_div: float | None = None,
        gamma_ent: float | None = None,
        class_names: Mapping[Any, str] | Sequence[str] | None = None,
        vocabulary: Sequence[str] | str | Path | None = None,
        templates: Sequence[str] | str | Path | None = None,
        model: str | None = None,
        pretrained: str | Path | None = None,
        root: str | Path | None = None,
        path_column: str | None = None,
        label_column: str | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.method, self.preset, self.seed = method, preset, seed
        self.K0, self.lambda_div, self.gamma_ent = K0, lambda_div, gamma_ent
        self.class_names, self.vocabulary, self.templates = class_names, vocabulary, templates
        self.model, self.pretrained, self.settings = model, pretrained, settings
        self.root, self.path_column, self.label_column = root, path_column, label_column

    @classmethod
    def from_settings(cls, **values: Any) -> Self:
        """Create an estimator from flat names. Those that are not arguments of `TASC` go into `settings`."""
        arguments = {name: values.pop(name) for name in cls._get_param_names() if name in values}
        if arguments.get("templates") in TEMPLATE_SETS:
            values["templates"] = arguments.pop("templates")
        if values:
            arguments["settings"] = (arguments.get("settings") or {}) | values
        return cls(**arguments)

    def fit(self, source: Any = None, target: Any = None, labels: Any = None, *, classes: Any = None) -> Self:
        """Fit the method, and start an empty log.

        Parameters
        ----------
        source
            Class directories, a `path label` list, a table, a torch or Hugging Face dataset, or paths, PIL images or
            embeddings [M, D] with `labels`.
        target
            A directory tree, a list, a table, a dataset, paths, PIL images or embeddings [N, D].
        labels
            The class of each source image, if `source` does not hold them.
        classes
            Instead of a source, the names of the classes, as a list or a text file.
        """
        check_caller(sys._getframe(1))
        if target is None or (source is None) == (classes is None) or (classes is not None and labels is not None):
            raise InputError("fit needs a target, and either a source or the names of the classes")
        self._fitted = fitting.fit_model(self.get_params(), source, target, labels, classes)
        return self

    def refit(self, target: Any) -> Self:
        """Fit the same settings and source to a new or changed `target`, and replay the log. No source file is read."""
        return self._set_replayed(replay_log(fitting.refit_model(self._model, self.get_params(), target), self._model))

    def replay(self, other: TASC) -> Self:
        """Add the steps in the log of `other`, which may have another source, target or encoder."""
        return self._set_replayed(replay_log(self._model, other._model))

    def predict(self, images: Any) -> pd.DataFrame:
        """Return one row per image, in the order given. docs/your_data.md describes the columns."""
        return self.predict_with_doubt(images)[0]

    def predict_with_doubt(self, images: Any) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the table of `predict`, and a value [N] that is higher for less certain rows."""
        table = self._model.predict(self._read_images(images))
        return table.drop(columns="doubt"), table.doubt.to_numpy()

    def predict_proba(self, images: Any) -> np.ndarray:
        """Return the probabilities [N, len(classes_) + 1] of each of `classes_` and, last, of "unknown"."""
        return self._model.predict_probabilities(self._read_images(images)).numpy()

    def decision_function(self, images: Any) -> np.ndarray:
        """Return the `score` [N] of `predict`, which is higher for images of known classes."""
        embedded = self._model.embed_all(self._read_images(images))
        return self._model.feedback.predict(
            self._model.compute_outputs(embedded.embeddings, embedded.keys)
        ).score.numpy()

    def transform(self, images: Any) -> np.ndarray:
        """Return the unit features [N, D] that the method classifies: the encoder's, after any adapter or LoRA."""
        return self._model.adapt(self._model.embed_all(self._read_images(images)).embeddings).float().numpy()

    def target_predictions(self) -> pd.DataFrame:
        """Return the table of `predict`, with `doubt`, for the readable target images. No file is read."""
        return self._model.predict_target()

    def evaluate(self, images: Any, labels: Any = None) -> Evaluation:
        """Compute the accuracy by class, confusions, H-score and AUROC. A label outside `classes_` counts as unknown.

        `images` and `labels` take any form that the source of `fit` does.
        """
        return scoring.evaluate_predictions(self._model, self._predict_labelled(images, labels))

    def score(self, images: Any, labels: Any = None) -> float:
        """Return the blind score, from 0 to 1: the H-score if some labels are unknown, else the accuracy."""
        return self.evaluate(images, labels).metrics["blind_score"] / 100

    def calibrate(self, images: Any = None, labels: Any = None, *, precision: float | None = None) -> Self:
        """Set `threshold_` to the value with the best blind score on these labelled images.

        With `precision`, set the lowest value at which that fraction of the accepted images has the correct class.
        Without images, the model's own probabilities on its target replace the labels.
        """
        if precision is not None and not 0 < precision <= 1:
            raise InputError(f"precision is a fraction from 0 to 1, such as 0.95, not {precision}")
        labelled = None if images is None else self._predict_labelled(images, labels)
        self.threshold_ = scoring.find_threshold(self._model, labelled, precision)
        return self

    def to_review(self, n: int = 20) -> pd.DataFrame:
        """Return the predictions for the `n` target images whose labels would be most informative, in that order."""
        target = self._model.require_feedback("to_review")
        if not isinstance(n, int | np.integer) or n < 0:
            raise InputError(f"n must be a whole number of images, not {n!r}")
        indices = self._model.feedback.select_for_review(target.outputs[target.fitted_indices], int(n))
        return self.target_predictions().iloc[target.fitted_indices].iloc[indices].reset_index(drop=True)

    def correct(self, labels: Any) -> Self:
        """Learn from {image: label}. A label is one of `classes_`, `unknown_label_`, or the name of a new class.

        An image is a path, the `content_key` of a target image, or a row index of the target's embeddings. `labels`
        can also be an edited predictions.csv or its DataFrame, a table of images and labels, a Label Studio export,
        a labelled dataset, or a pair of images and labels.
        """
        options = fitting.get_reader_options(self.get_params())
        self._fitted = correcting.add_corrections(self._model, labels, options, self._get_action_id())
        return self

    def accept(self, concept: str, name: Any = None) -> Self:
        """Turn a discovered `concept` into a class called `name`. The name of an existing class merges the two."""
        self._fitted = correcting.add_acceptance(self._model, concept, name, self._get_action_id())
        return self

    def is_new_class(self, label: Any) -> bool:
        """Return whether correcting an image to `label` would add a class. A placeholder raises `InputError`."""
        classes = self._model.feedback.classes
        return bool(encode_labels([parse_label(label, classes, "label")], classes)[1])

    @contextmanager
    def group_steps(self) -> Iterator[Self]:
        """Make the changes inside a `with` block one action for `undo`. If the block raises, they are discarded."""
        previous_model, previous_id = self._model, self._action_id
        self._action_id = self._get_action_id()
        try:
            yield self
        except BaseException:
            self._fitted = previous_model
            raise
        finally:
            self._action_id = previous_id

    def undo(self) -> Self:
        """Reverse the last action, and print its description. This works on a loaded model too."""
        if (description := self.last_action_) is None:
            raise InputError("There is no correction, accepted concept or threshold change to undo")
        self._fitted = replace(self._model, log=self._model.log.undo())
        print(f"Undid: {description}")
        return self

    def save(self, folder: str | Path, *, replay: bool = False) -> None:
        """Write the model to the directory `folder`, and take in any steps that another writer has saved there.

        If the directory holds an unrelated fit with steps, or a later refit of this model, saving is refused, unless
        `replay` is true: its steps are then applied to this model.
        """
        self._set_replayed(storage.save_model(self._model, self.get_params(), Path(folder).expanduser(), replay))

    def check_replay(self, folder: str | Path) -> None:
        """Raise `InputError` now, before a long fit, if this method can't apply the steps saved in `folder`."""
        if saved := storage.read_saved_model(Path(folder).expanduser()):
            check_compatible(build_config(self.get_params()), saved, saved.log.steps)

    @classmethod
    def load(cls, folder: str | Path, *, method: str | None = None, pretrained: str | Path | None = None) -> Self:
        """Read a saved model. `pretrained` locates weights that have moved, and `method` trusts a method file."""
        model, arguments = storage.load_model(Path(folder).expanduser(), str(method or ""), str(pretrained or ""))
        estimator = cls(**restore_arguments(arguments, model.stored.config))
        estimator._fitted = model
        return estimator

    def export_clip(self, folder: str | Path) -> None:
        """Write the encoder with its LoRA merged in. It loads again as `model=f"local-dir:{folder}"`."""
        if not self.fitted_.has_lora:
            raise InputError("This model leaves CLIP's weights as they are; only 'short' and 'paper' change them")
        export_encoder(cast(Clip, self.encoder()), Path(folder).expanduser())

    def encoder(self) -> ImageEncoder:
        """Return the encoder that embeds this model's images."""
        return self.fitted_.encoder()

    def source_files(self) -> list[tuple[str, Any]]:
        """Return the paths and labels of some source images of each class, for reports."""
        return list(zip(self._model.examples.paths.resolve_paths(), self._model.examples.labels))

    def source_embeddings(self) -> Tensor | None:
        """Return the unit embeddings [M, D] of `source_files()`, or None if the model does not store them."""
        return self._model.source.embeddings[self._model.examples.indices] if self._model.source else None

    @property
    def fitted_(self) -> StoredModel:
        """The method's settings and fitted tensors."""
        return self._model.stored

    @property
    def classes_(self) -> np.ndarray:
        """The source labels, sorted with numbers in numeric order, then the classes that the user added."""
        classes = self._model.feedback.classes
        return np.array(classes, dtype=None if len(set(map(type, classes))) == 1 else object)

    @property
    def unknown_label_(self) -> str:
        """The label of a rejected image: "unknown", or "<unknown>" if a class has that name."""
        return get_unknown_label(self._model.feedback.classes)

    @property
    def summary_(self) -> pd.DataFrame:
        """The classes found shared, absent and new, with image counts."""
        return self._model.summary

    @property
    def notices_(self) -> list[str]:
        """Sentences on the inputs, and on why the result may be unreliable. The serious ones are also warnings."""
        return [*self.fitted_.info.get("notices", []), *_describe_missing_images(self._model)]

    @property
    def reliability_(self) -> float | None:
        """The method's estimate of its own blind score, from 0 to 1, if it has one."""
        return self.fitted_.info.get("reliability")

    @property
    def unreadable_(self) -> dict[str, str]:
        """The reason for each file that fitting could not read."""
        return self._model.unreadable

    @property
    def supports_feedback_(self) -> bool:
        """Whether `correct`, `accept` and `to_review` are available."""
        return self._model.supports_feedback

    @property
    def corrections_(self) -> pd.DataFrame:
        """The corrections and accepted concepts in order: `step`, `path` or `concept`, `label` and `content_key`."""
        return correcting.tabulate_corrections(self._model)

    @property
    def history_(self) -> list[str]:
        """A description of each action in the log, in order."""
        return [", ".join(step.describe() for step in action) for action in self._model.log.get_actions()]

    @property
    def last_action_(self) -> str | None:
        """A description of the action that `undo` would reverse, or None."""
        return history[-1] if (history := self.history_) else None

    @property
    def threshold_(self) -> float | None:
        """The score below which an image is rejected, or None if the method has its own rule. Setting it is a step."""
        return self._model.feedback.threshold

    @threshold_.setter
    def threshold_(self, threshold: float) -> None:
        if not isinstance(threshold, Real) or math.isnan(threshold):
            raise InputError(f"threshold_ must be a number, not {threshold!r}")
        if self.supports_feedback_ and not 0 <= threshold <= 1:
            raise InputError(f"This model's score is a probability, so threshold_ is from 0 to 1, not {threshold}")
        step = ThresholdChange(action_id=self._get_action_id(), threshold=float(threshold))
        self._fitted = replace(self._model, log=self._model.log.append(step))

    @property
    def _model(self) -> FittedModel:
        check_is_fitted(self)
        return self._fitted

    def _get_action_id(self) -> str:
        return self._action_id or generate_id()

    def _set_replayed(self, model: FittedModel) -> Self:
        if model.log.get_missing_keys() - self._model.log.get_missing_keys():
            warnings.warn(_describe_missing_images(model)[0], stacklevel=3)
        self._fitted = model
        return self

    def _read_images(self, images: Any) -> readers.Images:
        return readers.read_images(images, self.root, self.path_column)

    def _predict_labelled(self, images: Any, labels: Any) -> scoring.LabelledPredictions:
        options = fitting.get_reader_options(self.get_params())
        return scoring.predict_labelled(self._model, *readers.read_labelled(images, labels, *options))

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        if not self.__sklearn_is_fitted__():
            return super()._repr_mimebundle_(**options)
        return {"text/plain": f"{self!r}\n{self.summary_.to_string(index=False)}", "text/html": self._render_summary()}

    def _render_summary(self) -> str:
        return answers.render_summary(self.summary_, len(self.unreadable_), self.notices_)

    @property
    def _repr_html_(self) -> Any:
        return self._render_summary if self.__sklearn_is_fitted__() else super()._repr_html_


def _describe_missing_images(model: FittedModel) -> list[str]:
    if not (count := len(model.log.get_missing_keys())):
        return []
    return [f"{count:,} images in the log were not found. Their labels apply again after a refit that includes them."]
