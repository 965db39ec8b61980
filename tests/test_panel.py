"""The panel's behaviour, driven through its widgets without a browser."""

import html
import re
from pathlib import Path

import pytest
from application_helpers import get_largest_concept, load_model, project, run_adapt, run_command  # noqa: F401
from helpers import make_image, write_images

from tasclib import TASC
from tasclib.panel import CLASS, CONCEPT, CORRECTED, PAGE_SIZE, Panel

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("project")]


@pytest.fixture
def panel():
    return Panel(load_model(), "out/model")


def list_paths(panel):
    return [card.path for card in panel.cards if card.layout.display != "none"]


def get_status(panel):
    return html.unescape(re.sub("<.*?>", "", panel.status.value))


def get_labels(model):
    return model.target_predictions().set_index("path").label


def test_cards_stay_in_place_until_the_page_is_turned(panel):
    paths = list_paths(panel)
    panel.label.value = "arrow"
    for index in (0, 0, 1, 2):  # the first is a double click
        panel.cards[index].button.click()
        assert list_paths(panel) == paths and "✓ arrow" in panel.cards[index].content.value
    assert get_labels(load_model())[paths[:3]].tolist() == ["arrow"] * 3
    assert len(load_model().corrections_) == len(load_model().history_) == 3
    panel.slider.value = 0.2
    panel.undo.click()
    assert list_paths(panel) == paths
    panel.refresh.click()
    assert len(list_paths(panel)) == PAGE_SIZE and not set(paths[:3]) & set(list_paths(panel))
    panel.group.value = CORRECTED, ""
    assert set(list_paths(panel)) == set(paths[:3])


def test_paging_skips_no_member_after_corrections(panel, monkeypatch):
    monkeypatch.setattr("tasclib.panel.PAGE_SIZE", 3)
    panel.group.value = CLASS, "circle"
    first_page = list_paths(panel)
    panel.label.value = "unknown"
    panel.cards[0].button.click()
    shown = list(first_page)
    while not panel.next.disabled:
        panel.next.click()
        shown += list_paths(panel)
    labels = get_labels(panel.model)
    assert len(shown) == len(set(shown)) > 3 and set(labels.index[labels == "circle"]) <= set(shown)
    while not panel.previous.disabled:
        panel.previous.click()
    assert list_paths(panel) == first_page


def test_new_class_needs_confirmation(panel):
    paths = list_paths(panel)
    panel.label.value = "cirlce"
    for _ in range(2):
        panel.cards[0].button.click()
    assert "no class cirlce" in get_status(panel) and not panel.model.history_
    panel.cancel.click()
    panel.confirm.click()
    panel.cards[0].button.click()
    panel.label.value = "blob"  # also cancels
    panel.confirm.click()
    assert not panel.model.history_
    for button in (panel.cards[1].button, panel.cards[2].button, panel.confirm, panel.confirm):
        button.click()
    assert len(load_model().history_) == 1 and get_labels(load_model())[paths[1:3]].tolist() == ["blob"] * 2
    assert len(load_model().corrections_) == 2 and load_model().classes_[4:].tolist() == ["blob"]


def test_placeholder_label_is_refused(panel):
    panel.label.value = "?"
    panel.cards[0].button.click()
    assert "'?'" in get_status(panel) and panel.confirm.disabled and not panel.model.history_


def test_status_counts_every_image_that_moved(panel):
    before = get_labels(panel.model)
    panel.label.value = "blob"
    panel.cards[0].button.click()
    panel.confirm.click()
    changed_count = (get_labels(load_model()) != before).sum()
    assert changed_count > 1 and f"{changed_count} images changed label" in get_status(panel)


def test_undo_reverses_and_names_the_last_action(panel):
    assert panel.undo.disabled
    initial = panel.model.target_predictions()
    panel.group.value = CONCEPT, get_largest_concept(panel.model)
    paths = list_paths(panel)
    panel.class_name.value = "spiky"
    for _ in range(2):
        panel.accept.click()
    assert "is now the class spiky. Saved." in get_status(panel) and list_paths(panel) == paths
    accepted, threshold = panel.model.target_predictions(), panel.model.threshold_
    panel.slider.value = 0.1
    panel.undo.click()
    assert "threshold" in get_status(panel) and panel.slider.value == load_model().threshold_ == threshold
    assert load_model().target_predictions().equals(accepted)
    panel.undo.click()
    assert "spiky" in get_status(panel) and load_model().target_predictions().equals(initial) and panel.undo.disabled


def test_correction_by_command_survives_a_click(panel):
    clicked, other = list_paths(panel)[:2]
    Path("fix.csv").write_text(f"path,label\n{other},blob\n")
    assert run_command("correct", "out", "fix.csv") == 0
    panel.label.value = "arrow"
    panel.cards[0].button.click()
    assert get_labels(load_model())[[clicked, other]].tolist() == ["arrow", "blob"]
    assert "✓ blob" in panel.cards[1].content.value


def test_click_never_reverts_a_later_fit(panel, small_encoder):
    write_images(Path("new"), 3, start=100)
    assert run_adapt(small_encoder) == 0
    panel.cards[0].button.click()
    saved = load_model()
    assert len(saved.target_predictions()) == 63 and ("Saved." in get_status(panel)) == bool(saved.history_)


def test_click_corrects_the_contents_that_were_shown(panel):
    path = list_paths(panel)[0]
    Path(path).rename("shown.png")
    make_image(0).save(path)
    panel.label.value = "blob"
    panel.cards[0].button.click()
    panel.confirm.click()
    labels = load_model().predict(["shown.png", path]).label
    assert labels[0] == "blob" != labels[1]


def test_method_without_feedback_still_moves_and_undoes_its_threshold(small_encoder):
    panel = Panel(TASC.from_settings(method="zero_shot", **small_encoder).fit("labelled", "new"))
    initial_counts = panel.counts.value
    panel.cards[0].button.click()
    assert "tasc_plus" in get_status(panel)
    panel.slider.value = panel.slider.min
    assert panel.counts.value != initial_counts
    panel.undo.click()
    assert panel.counts.value == initial_counts
