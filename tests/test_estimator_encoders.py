"""The estimator on precomputed features and on encoders without text."""

import numpy as np
import pytest
from feedback_helpers import fit_small_model, load_source, load_target
from helpers import CLIP, write_source_and_target

from tasclib import TASC, InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def convert_to_foreign(embeddings, width=700, seed=0):
    """Return unnormalized features of another encoder, whose first 40 coordinates are zero."""
    features = 7 * embeddings @ np.random.default_rng(seed).normal(size=(embeddings.shape[1], width))
    features[:, :40] = 0
    return features


def fit_precomputed(method="tasc_plus", **options):
    source, labels = load_source(12)
    source, target = (convert_to_foreign(embeddings, **options) for embeddings in (source, load_target(12)[0]))
    return TASC(method, model="precomputed").fit(source, target, labels), target


@pytest.mark.parametrize("method", ["tasc_plus", "probe"])
def test_precomputed_features_are_classified_and_saved(tmp_path, method):
    model, target = fit_precomputed(method)
    table, labels = model.predict(target), load_target(12)[1]
    assert (table.likeliest == labels)[:36].mean() > 0.9 and model.evaluate(target, labels).metrics["auroc"] > 90
    model.save(tmp_path)
    assert TASC.load(tmp_path).predict(target).equals(table)
    assert TASC.load(tmp_path).refit(target[::-1]).predict(target).equals(table)
    with pytest.raises(InputError, match="512 dimensions"):
        model.predict(load_target()[0])
    with pytest.raises(InputError, match="can't encode images"):
        model.predict(write_source_and_target(tmp_path)[1])


def test_precomputed_model_numbers_its_concepts_and_learns():
    model, target = fit_precomputed()
    concept = model.target_predictions().concept[36]
    model.accept(concept, "shears").correct({0: "gadget"}).refit(target[1:])
    assert concept.startswith("new ") and model.predict(target[[0, 36]]).label.tolist() == ["gadget", "shears"]
    assert model.predict(target[0]).score[0] == 1


def test_log_of_other_precomputed_features_labels_no_image():
    model, _ = fit_precomputed(seed=1)
    expected = model.target_predictions()
    with pytest.warns(UserWarning, match="not found"):
        model.replay(fit_precomputed()[0].correct({0: "mug"}))
    assert model.target_predictions().equals(expected)


@pytest.mark.parametrize(
    "arguments", [{"method": "tasc"}, {"method": "zero_shot"}, {"vocabulary": ["cup"]}, {"templates": ["a {}."]}]
)
@pytest.mark.parametrize("model", ["precomputed", "timm:resnet50.a1_in1k"])
def test_what_needs_text_is_refused(model, arguments):
    with pytest.raises(InputError, match="needs a text encoder"):
        TASC(model=model, **arguments).fit(load_source(), load_target()[0])


def test_foreign_features_of_the_right_width_are_refused():
    (source, labels), target = load_source(), load_target()[0]
    foreign_source, foreign_target = convert_to_foreign(source, 512), convert_to_foreign(target, 512)
    for operation in (
        lambda: TASC(model=CLIP).fit(foreign_source, foreign_target, labels),
        lambda: TASC(model=CLIP).fit(source, target - target.mean(0), labels),
        lambda: fit_small_model().predict(foreign_target),
    ):
        with pytest.raises(InputError, match="precomputed"):
            operation()


@pytest.mark.slow
def test_timm_model_fits_corrects_and_loads(tmp_path):
    source, target = write_source_and_target(tmp_path)
    model = TASC(model="timm:vit_small_patch14_dinov2.lvd142m").fit(source, target)
    model.correct({target / "100.png": "gadget"}).save(tmp_path / "model")
    table = TASC.load(tmp_path / "model").predict(target)
    assert table.equals(model.predict(target)) and table.label[0] == "gadget"
    assert model.predict(model.transform(target)).label.equals(table.label)
