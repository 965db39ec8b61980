"""The feedback log: undo, concurrent writers, refits and earlier model formats."""

import copy
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch.nn.functional as F
from feedback_helpers import fit_small_model, load_embeddings, load_source, load_target
from helpers import CLIP

from tasclib import TASC, InputError
from tasclib.app.estimator import fitting
from tasclib.embeddings.vocabulary import Vocabulary

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FORMAT_3 = Path(__file__).parent / "data" / "format_3"


@pytest.fixture(scope="module")
def fitted_model(isolated_environment):
    return fit_small_model()


@pytest.fixture
def model(fitted_model):
    return copy.copy(fitted_model)


def get_concepts(model):
    return model.summary_.name[model.summary_.status == "new"].tolist()


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))])
def test_random_operations_lose_no_step_and_undo_is_exact(model, tmp_path, seed):
    rng, images = random.Random(seed), load_target(12)[0]
    target = load_target()[0]
    undo_stack = []  # the model before each action
    expected_labels, expected_threshold = [{}], [None]  # after each action
    for _ in range(30):
        operation = rng.choice(["correct", "correct", "accept", "threshold", "undo", "undo", "save", "load", "refit"])
        previous, labels, threshold = copy.copy(model), dict(expected_labels[-1]), expected_threshold[-1]
        if operation == "correct":
            corrections = {
                index: rng.choice(["mug", "bike", "unknown", "gadget"]) for index in rng.sample(range(25), 2)
            }
            model.correct(corrections)
            labels |= {target[index].tobytes(): (target[index], label) for index, label in corrections.items()}
        elif operation == "accept":
            before = model.target_predictions()
            candidates = before[before.rejected & (before.concept != "") & (before.score > 0)]
            if candidates.empty:
                continue
            concept, name = rng.choice(candidates.concept.tolist()), rng.choice(["tool", "mug", "gadget"])
            is_member = before.index.isin(candidates.index[candidates.concept == concept])
            after = model.accept(concept, name).target_predictions()
            assert after.label[~is_member].equals(before.label[~is_member]) and (after.label[is_member] == name).all()
        elif operation == "threshold":
            model.threshold_ = threshold = rng.uniform(0.05, 0.95)
        elif operation == "undo" and undo_stack:
            expected = undo_stack.pop()
            if expected.fitted_.compute_key() != model.fitted_.compute_key():
                expected.refit(target)
            assert model.undo().predict(images).equals(expected.predict(images))
            assert model.history_ == expected.history_ and model.classes_.tolist() == expected.classes_.tolist()
            del expected_labels[-1], expected_threshold[-1]
        elif operation in ("save", "load"):
            model.save(tmp_path)
            model = TASC.load(tmp_path) if operation == "load" else model
            assert model.predict(images).equals(previous.predict(images)) and model.history_ == previous.history_
        elif operation == "refit":
            target = images[rng.sample(range(len(images)), rng.randrange(25, 45))]
            assert model.refit(target).corrections_.equals(previous.corrections_)
        if operation in ("correct", "accept", "threshold"):
            undo_stack.append(previous)
            expected_labels.append(labels)
            expected_threshold.append(threshold)

        assert len(model.history_) == len(undo_stack) and expected_threshold[-1] in (None, model.threshold_)
        if expected_labels[-1]:
            embeddings, labels = zip(*expected_labels[-1].values())
            assert model.predict(embeddings).label.tolist() == list(labels)


def test_undo_reverses_and_names_a_whole_action(model, capsys):
    original, concept = model.target_predictions(), get_concepts(model)[0]
    with model.group_steps():
        model.correct({0: "mug"}).accept(concept, "tool")
    grouped, threshold = model.target_predictions(), model.threshold_
    model.threshold_ = 0.25
    assert model.undo().target_predictions().equals(grouped) and model.threshold_ == threshold
    assert model.undo().target_predictions().equals(original) and model.last_action_ is None
    assert capsys.readouterr().out.splitlines() == [
        "Undid: setting the threshold to 0.25",
        f"Undid: correcting row 0 to mug, accepting the concept {concept} as tool",
    ]


def test_failed_group_changes_nothing(model):
    with pytest.raises(InputError, match="Unknown concept"), model.group_steps():
        model.correct({0: "mug"}).accept("no such concept")
    assert model.history_ == [] and len(model.correct({0: "mug"}).correct({1: "mug"}).history_) == 2


def test_accepting_moves_only_members_despite_an_outlier():
    source = load_embeddings("pacs", "sketch", ["dog", "elephant", "giraffe", "horse"])
    target, labels = load_embeddings("pacs", "photo", ["dog", "elephant", "giraffe", "horse", "guitar"], 28)
    new_images, new_labels = load_embeddings("pacs", "photo", ["dog", "guitar"], start=28)
    fitted = TASC(model=CLIP).fit(source, target)
    for horse in (labels == "horse").nonzero()[0][:6].tolist():
        model = copy.copy(fitted).correct({horse: "unknown"})
        before = model.target_predictions()
        after = model.accept(before.concept[labels == "guitar"].mode()[0], "guitar").target_predictions()
        assert after.label[~before.rejected].equals(before.label[~before.rejected]) and after.label[horse] == "unknown"
        assert (after.label[labels == "guitar"] == "guitar").mean() > 0.9
        is_guitar = model.predict(new_images).label == "guitar"
        assert is_guitar[new_labels == "guitar"].mean() > 0.9 and not is_guitar[new_labels == "dog"].any()


def test_later_corrections_split_an_accepted_concept(model):
    concept = model.target_predictions().concept[24]
    table = model.accept(concept, "tool").correct(dict.fromkeys([24, 25, 26], "shears")).target_predictions()
    assert (table.label[27:32] == "shears").mean() > 0.5


def test_concurrent_writers_keep_all_steps(model, tmp_path):
    model.save(tmp_path)
    writers = [TASC.load(tmp_path).correct({index: ["Gadget", "gadget."][index % 2]}) for index in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda writer: writer.save(tmp_path), writers))
    saved = TASC.load(tmp_path)
    assert sorted(saved.corrections_.path) == list(range(6)) and len(saved.classes_) == 4
    assert saved.target_predictions().label[:6].nunique() == 1


def test_stale_writer_does_not_restore_an_undone_step(model, tmp_path):
    model.correct({0: "mug"}).save(tmp_path)
    TASC.load(tmp_path).undo().save(tmp_path)
    model.correct({1: "calculator"}).save(tmp_path)
    assert model.corrections_.path.tolist() == TASC.load(tmp_path).corrections_.path.tolist() == [1]


def test_step_saved_during_a_refit_is_kept_and_a_later_stale_writer_is_refused(model, tmp_path):
    model.save(tmp_path)
    refitted = TASC.load(tmp_path).refit(load_target(10)[0])
    model.correct({0: "mug"}).save(tmp_path)
    refitted.save(tmp_path)
    with pytest.raises(InputError, match="refitted after"):
        model.correct({1: "calculator"}).save(tmp_path)
    TASC.load(tmp_path).replay(model).save(tmp_path)
    table = TASC.load(tmp_path).target_predictions()
    assert len(table) == 50 and table.label[:2].tolist() == ["mug", "calculator"]


def test_fresh_fit_never_overwrites_a_saved_log(model, tmp_path):
    model.threshold_ = 0.25
    model.save(tmp_path)
    fit_small_model().save(tmp_path)
    other = TASC(model=CLIP).fit(load_source(8), load_target()[0])
    with pytest.raises(InputError, match="replay=True"):
        other.save(tmp_path)
    other.save(tmp_path, replay=True)
    assert TASC.load(tmp_path).threshold_ == other.threshold_ == 0.25


def test_log_of_another_task_is_not_replayed_on_saving(model, tmp_path):
    model.correct({0: "gadget"}).save(tmp_path)
    source, target = (load_embeddings("pacs", domain, ["dog", "horse"], 8) for domain in ("sketch", "photo"))
    with pytest.raises(InputError, match="other classes"):
        TASC(model=CLIP).fit(source, target[0]).save(tmp_path, replay=True)


def test_refit_equals_a_fresh_fit_and_replays_the_log(model, tmp_path):
    target, labels = load_target(12)
    model.save(tmp_path)
    expected = TASC(model=CLIP).fit(load_source(), target).target_predictions()
    assert TASC.load(tmp_path).refit(target).target_predictions().equals(expected)
    model.accept(model.target_predictions().concept[24], "shears").correct({0: "gadget"}).save(tmp_path)
    refitted = TASC.load(tmp_path).refit(target[:0:-1])
    assert (refitted.predict(target[labels == "scissors"]).label == "shears").all()
    assert refitted.predict(target[0]).label[0] == "gadget" and refitted.history_ == model.history_


def test_replay_matches_labels_to_a_changed_source(model):
    model.correct({0: "mug", 24: "Scissors"})
    source = load_embeddings("office31", "amazon", ["bike", "scissors"], 6)
    other = TASC(model=CLIP).fit(source, load_target()[0]).replay(model)
    assert other.classes_.tolist() == ["bike", "scissors", "mug"]
    assert other.target_predictions().label[[0, 24]].tolist() == ["mug", "scissors"]


def test_method_without_feedback_keeps_its_threshold_and_refuses_other_steps(model, tmp_path):
    probe = fit_small_model(method="probe")
    probe.threshold_ = 0.4
    assert probe.refit(load_target(10)[0]).threshold_ == 0.4
    with pytest.raises(InputError, match="holds a threshold"):
        model.replay(probe)
    model.correct({0: "mug"}).save(tmp_path)
    for operation in (lambda: probe.replay(model), lambda: TASC("probe").check_replay(tmp_path)):
        with pytest.raises(InputError, match="can't learn"):
            operation()


def test_unreadable_model_file_is_not_overwritten(model, tmp_path):
    (tmp_path / "tasc.safetensors").write_bytes(b"damaged")
    with pytest.raises(InputError, match="Delete that model"):
        model.save(tmp_path)


def test_format_3_predicts_as_it_did_and_keeps_its_log(tmp_path):
    """The fixture was fitted on every fourth coordinate of the embeddings, which keeps it small."""
    expected = json.loads((FORMAT_3 / "expected.json").read_text())
    shutil.copytree(FORMAT_3, tmp_path, dirs_exist_ok=True)
    TASC.load(tmp_path).save(tmp_path)
    for model in (TASC.load(FORMAT_3), TASC.load(tmp_path)):
        table = model.predict(load_target(4, start=6)[0][:, ::4])[list(expected["predictions"])]
        pd.testing.assert_frame_equal(table, pd.DataFrame(expected["predictions"]), atol=1e-5)
        assert model.corrections_.drop(columns="content_key").to_dict("list") == expected["corrections"]
        assert model.target_predictions().label.tolist() == expected["target_labels"] and model.threshold_ == 0.3
        with pytest.raises(InputError, match="replay"):
            model.refit(load_target()[0][:, ::4])
        edited = model.predict(load_target()[0][:, ::4]).assign(label=["mug", *[""] * 39])
        assert model.correct(edited).target_predictions().label[0] == "mug"
        while model.last_action_:
            model.undo()
        assert model.target_predictions().label.tolist() == expected["fitted_labels"]


def test_fresh_fit_replays_a_format_3_log(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "check_feature_origin", lambda *_: None)
    embed, get_bank = Vocabulary.embed, Vocabulary.bank.func
    monkeypatch.setattr(Vocabulary, "embed", lambda self, names: F.normalize(embed(self, names)[:, ::4]))
    monkeypatch.setattr(Vocabulary, "bank", property(lambda self: F.normalize(get_bank(self)[:, ::4])))
    shutil.copytree(FORMAT_3, tmp_path, dirs_exist_ok=True)
    source, labels = load_source()
    model = TASC(model=CLIP, settings={"left_out": ""}).fit(source[:, ::4], load_target(10)[0][:, ::4], labels)
    model.save(tmp_path, replay=True)
    model = TASC.load(tmp_path).refit(load_target()[0][:, ::4])
    assert model.history_ == TASC.load(FORMAT_3).history_ and model.threshold_ == 0.3
    assert model.target_predictions().label[[0, 3, 9, 39]].tolist() == ["unknown", "shears", "bike", "mug"]
