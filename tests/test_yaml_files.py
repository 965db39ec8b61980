"""Scalars in users' YAML files and on the command line."""

import pytest

from tasclib import InputError
from tasclib.data.yaml_files import parse_yaml_value, read_yaml


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("010", 10),
        ("09", 9),
        ("-007", -7),
        ("10_000", 10_000),
        ("1e-4", 1e-4),
        ("01.50", 1.5),
        (".5", 0.5),
        ("[010, 1.0e-4]", [10, 1e-4]),
        ("12:00:00", "12:00:00"),
        ("1:30.5", "1:30.5"),
        ("0x10", "0x10"),
        ("2024-01-02", "2024-01-02"),
        ("10/5/8", "10/5/8"),
        ("'010'", "010"),
        ("true", True),
        ("null", None),
    ],
)
def test_numbers_are_decimal(tmp_path, text, expected):
    (tmp_path / "grid.yaml").write_text(f"seed: {text}")
    for value in (read_yaml(tmp_path / "grid.yaml")["seed"], parse_yaml_value(text)):
        assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    ("text", "expected_message"), [("[1, 2", "not valid YAML"), ("{a: 1, a: 2}", "a is given twice")]
)
def test_invalid_yaml_is_refused(text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_yaml_value(text)
