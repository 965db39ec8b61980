"""The estimator's array outputs, and its use with scikit-learn's tools."""

import numpy as np
import pytest
from feedback_helpers import fit_small_model, load_source, load_target
from helpers import CLIP, write_source_and_target
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, StandardScaler

from tasclib import TASC, InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_probabilities_agree_with_predictions_after_each_step():
    model, images = fit_small_model(), load_target(12)[0]
    for operation in (
        lambda: None,
        lambda: model.accept(model.target_predictions().concept[24], "shears"),
        lambda: model.correct({0: "unknown", 32: "gadget", 8: "shears"}),
    ):
        operation()
        probabilities, table = model.predict_proba(images), model.predict(images)
        assert probabilities.shape == (60, len(model.classes_) + 1) and (probabilities >= 0).all()
        np.testing.assert_allclose(probabilities.sum(1), 1)
        np.testing.assert_allclose(1 - probabilities[:, -1], table.score, atol=1e-6)
        assert (model.classes_[probabilities[:, :-1].argmax(1)] == table.label)[~table.rejected].all()
        assert model.decision_function(images).tolist() == table.score.tolist()


def test_transform_applies_the_adapter_and_other_scores_are_no_probabilities():
    images = load_target()[0]
    embeddings = images / np.linalg.norm(images, axis=1, keepdims=True)
    np.testing.assert_allclose(fit_small_model(method="probe").transform(images), embeddings, atol=1e-6)
    model = fit_small_model(method="source_only", settings={"steps": 20, "warmup_steps": 0})
    features, adapter = model.transform(images), model.fitted_.adapter
    expected = embeddings + embeddings @ adapter["down"].numpy() @ adapter["up"].numpy()
    np.testing.assert_allclose(features, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-6)
    assert not np.allclose(features, embeddings, atol=1e-6)
    assert model.decision_function(images).tolist() == model.predict(images).score.tolist()
    with pytest.raises(InputError, match="not a probability"):
        model.predict_proba(images)


def test_array_outputs_refuse_unreadable_files(small_encoder, tmp_path):
    source, target = write_source_and_target(tmp_path)
    model = TASC(settings=small_encoder).fit(source, target)
    (target / "empty.jpg").touch()
    for operation in (model.predict_proba, model.decision_function, model.transform):
        with pytest.raises(InputError, match=r"empty\.jpg"):
            operation(target)


@pytest.mark.parametrize(
    "steps", [(StandardScaler(), TASC("probe")), (MaxAbsScaler(), TASC("probe")), (TASC("probe"), LogisticRegression())]
)
def test_pipeline_with_other_steps_is_refused(steps):
    (source, labels), target = load_source(), load_target()[0]
    with pytest.raises(InputError, match="Pipeline"):
        make_pipeline(*steps).fit(source, target, tasc__labels=labels)


def test_pipeline_of_one_step_gives_the_same_predictions():
    (source, labels), target = load_source(), load_target()[0]
    expected = TASC("probe").fit(source, target, labels).predict(target)
    assert make_pipeline(TASC("probe")).fit(source, target, tasc__labels=labels).predict(target).equals(expected)


def test_search_and_cross_validation_are_refused():
    (source, labels), target, model = load_source(10), load_target(6)[0], TASC(model=CLIP)
    for operation in (
        lambda: GridSearchCV(model, {"seed": [0, 1]}, cv=2).fit(source, target, labels=labels),
        lambda: cross_val_score(model, source, labels, cv=2),
    ):
        with pytest.raises(ValueError, match="not X and y"):
            operation()
