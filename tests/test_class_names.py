"""Label normalisation, class order and `class_names`."""

import pandas as pd
import pytest

from tasclib import InputError
from tasclib.data.names import get_class_words, is_missing_label, normalize_label, sort_classes, unwrap_label


@pytest.mark.parametrize(
    "ordered",
    [
        ["1", "2", "10"],
        [-10, -2, 0, 3],
        ["-10", "-2", "0.25", "0.5", "1.0", "10"],
        ["class1", "class2", "class10"],
        ["grade-1", "grade-2", "grade-10"],
        ["at_-10", "at_-2", "at_0.25", "at_0.5"],
        ["2", "10", "Zebra", "ant"],
    ],
)
def test_numbers_sort_as_numbers(ordered):
    assert sort_classes(ordered[::-1] * 2) == ordered


@pytest.mark.parametrize("pattern", ["{}", "{:02}", "{}.0", "class_{}"])
@pytest.mark.parametrize("start", [0, 1, -1])
def test_name_list_follows_numeric_order(pattern, start):
    names = {pattern.format(start + index): letter for index, letter in enumerate("abcdefghijkl")}
    classes = sorted(names)
    assert get_class_words(classes, list(names.values())) == [names[label] for label in classes]


def test_longer_name_list_is_indexed_unless_ambiguous():
    assert get_class_words([0, 2], ["a", "b", "c"]) == ["a", "c"]
    assert get_class_words([1, 3], ["a", "b", "c"]) == ["a", "c"]
    with pytest.raises(InputError, match="'b' if labels count from 0, and 'a' if from 1.*mapping"):
        get_class_words([1, 2], ["a", "b", "c"])


def test_keys_match_by_value():
    assert get_class_words(["01", 2.0], {1: "a", "2": "b"}) == ["a", "b"]


def test_numeric_labels_are_words_when_names_are_optional():
    assert get_class_words([-1, 2], None, need_names=False) == ["-1", "2"]


@pytest.mark.parametrize(
    ("classes", "names", "expected_message"),
    [
        ([-1, 1], None, "numbers"),
        ([1.0, 2.0], None, "numbers"),
        ([1, 2], {1: "a"}, "class_names for 2"),
        ([1, 2], {"a", "b"}, "must map"),
        ([0, 5], ["a", "b", "c"], "must map"),
        ([1, 2], ["a", " "], "empty name for 2"),
        ([1, 2], {1: "a", "1": "b", 2: "c"}, "two names"),
    ],
)
def test_invalid_class_names_are_refused(classes, names, expected_message):
    with pytest.raises(InputError, match=expected_message):
        get_class_words(classes, names)


def test_spellings_of_one_label_share_a_key():
    groups = [
        ["Desk_Lamp", "desk lamp\N{ZERO WIDTH SPACE}", " desk  lamp. ", "ＤＥＳＫ\N{NO-BREAK SPACE}lamp"],
        ["caf\u00e9", "cafe\u0301"],
        [7, "007", "7.0", 7.0, "７", "7."],
        ["-7"],
        ["0.7", ".7"],
        ["A+"],
        ["A-"],
    ]
    keys = [set(map(normalize_label, group)) for group in groups]
    assert all(len(group) == 1 for group in keys) and len(set.union(*keys)) == len(groups)


def test_placeholders_are_missing_labels():
    missing = [None, float("nan"), pd.NA, pd.NaT, "", " ", "?", "???", "？", "-", "—", "n/a", "N.A.", "#N/A", "#NAME?"]
    assert [label for label in missing if not is_missing_label(label)] == []
    assert [label for label in ("none", "unknown", 0, "-1", "+", "nat", "Na+", False) if is_missing_label(label)] == []


@pytest.mark.parametrize(
    "cell",
    ["mug", ["mug"], {"choices": ["mug"]}, '{"choices": ["mug"]}', "{'choices': ['mug']}", '[{"choices":["mug"]}]'],
)
def test_single_choice_is_unwrapped(cell):
    assert unwrap_label(cell, "row 1") == "mug"


@pytest.mark.parametrize("cell", [["a", "b"], '{"choices": ["a", "b"]}', '{"choices": ["a"', '{"x": 1}'])
def test_several_choices_are_refused(cell):
    with pytest.raises(InputError, match="row 1: .* several values"):
        unwrap_label(cell, "row 1")


def test_empty_choices_and_bracketed_text():
    assert [unwrap_label(cell, "") for cell in ('{"choices": []}', "[]", "[misc]", 3)] == ["", "", "[misc]", 3]
