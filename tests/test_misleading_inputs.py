"""Inputs that would mislead a fit: copies of the source, training sets and skipped files."""

import numpy as np
import pytest
from feedback_helpers import SOURCE_CLASSES, load_source, load_target
from helpers import CLIP, make_image, make_unit_vectors, write_source_and_target
from PIL import Image

from tasclib import TASC, InputError
from tasclib.data import shipped
from tasclib.data.near_duplicates import find_near_duplicates
from tasclib.data.training_sets import find_training_sets
from tasclib.settings.plus import PLUS_TRAINING_SETS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_near_duplicates_need_a_distinctive_match():
    references, noise = make_unit_vectors(20, 64).numpy(), make_unit_vectors(20, 64, seed=1).numpy()
    assert find_near_duplicates(references + 0.2 * noise, references).all()
    assert not find_near_duplicates(noise, references).any()
    cluster = 1 + 0.1 * references  # every pair is close, so only exact copies count
    assert not find_near_duplicates(1 + 0.1 * noise, cluster).any() and find_near_duplicates(cluster, cluster).all()


@pytest.mark.parametrize("method", ["tasc_plus", "probe"])
def test_source_embeddings_in_the_target_change_no_prediction(method):
    source, target = load_source(20), load_target()[0]
    expected = TASC(method, model=CLIP).fit(source, target)
    with pytest.warns(UserWarning, match="60 of the 100 target images are copies"):
        model = TASC(method, model=CLIP).fit(source, np.concatenate([target, source[0]]))
    assert model.predict(target).equals(expected.predict(target)) and model.summary_.images.sum() == 100
    if model.supports_feedback_:
        assert model.to_review(100).equals(expected.to_review(100))
        assert model.correct({0: "mug"}).predict(target).equals(expected.correct({0: "mug"}).predict(target))
    with pytest.raises(InputError, match="copies of source images"):
        TASC(method, model=CLIP).fit(source, source[0])


def test_resized_and_recompressed_copies_change_no_prediction(small_encoder, tmp_path):
    source, target = write_source_and_target(tmp_path)
    fitted = TASC(settings=small_encoder).fit(source, target)
    (tmp_path / "copies").mkdir()
    for index, path in enumerate(sorted(source.glob("*/*"))):
        Image.open(path).resize((24 + 8 * index, 30)).save(tmp_path / "copies" / f"{index}.jpg", quality=50)
    expected = fitted.predict(target)
    for model in (TASC(settings=small_encoder).fit(source, tmp_path), fitted.refit(tmp_path)):
        assert model.predict(target).equals(expected)
        assert any("16 of the 28 target images are copies" in notice for notice in model.notices_)


def test_training_set_is_recognised_from_a_subset_of_its_digests_or_embeddings():
    digests = shipped.load_catalogue("mnist").domains["a"].digests
    other_digests = [f"{index:032}" for index in range(500)]
    assert find_training_sets(PLUS_TRAINING_SETS, digests[:20] + other_digests) == ["mnist"]
    assert find_training_sets(PLUS_TRAINING_SETS, digests[:1] + other_digests) == []
    noisy = shipped.load_vectors("pacs", "photo")[:30] + 0.1 * make_unit_vectors(30, 512).numpy()
    assert find_training_sets(PLUS_TRAINING_SETS, [], noisy) == ["pacs"]
    assert find_training_sets(PLUS_TRAINING_SETS, [], shipped.load_vectors("blood_cells", "tecom")) == []


def test_estimator_leaves_out_a_training_set_unless_told_otherwise():
    default, left_out, included = (
        TASC(model=CLIP, settings=settings).fit(load_source(), load_target()[0])
        for settings in (None, {"left_out": "office31"}, {"left_out": ""})
    )
    assert default.target_predictions().equals(left_out.target_predictions()) and "office31" in default.notices_[-1]
    assert not default.target_predictions().score.equals(included.target_predictions().score)


def test_training_set_is_recognised_by_its_files_with_any_encoder(small_encoder, office, tmp_path):
    source = [path for name in SOURCE_CLASSES for path in sorted(office.glob(f"amazon/**/{name}/*.jpg"))[:2]]
    target = sorted(office.glob("webcam/**/mug/*.jpg"))[:10]
    model = TASC(settings=small_encoder).fit(source, target, [path.parent.name for path in source])
    assert model.fitted_.config.left_out == "office31"


def test_directory_name_is_no_training_set(small_encoder, tmp_path):
    assert TASC(settings=small_encoder).fit(*write_source_and_target(tmp_path / "mnist")).fitted_.config.left_out == ""


def test_undecodable_files_and_unread_pages_are_reported(small_encoder, tmp_path):
    source, target = write_source_and_target(tmp_path)
    (target / "raw.cr2").write_bytes(b"raw sensor data")
    make_image(1000).save(target / "pages.tif", save_all=True, append_images=[make_image(1001)])
    with pytest.warns(UserWarning, match="pages.tif"):
        model = TASC("probe", settings={"model": small_encoder["model"]}).fit(source, target)
    table = model.predict(target)
    assert len(table) == 14 and table.path[table.error != ""].tolist() == [str(target / "raw.cr2")] == [
        *model.unreadable_
    ]
    assert "pages.tif" in model.notices_[0] and "pages.tif" in model._repr_html_()
