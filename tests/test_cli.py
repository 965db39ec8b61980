import shlex
from pathlib import Path

import pytest
from helpers import write_fake_record

from tasclib.cli import COMMANDS, main, parse_command
from tasclib.cli.values import parse_filters


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            'sweep -p a "[1,3]" s --parameter b -0.5 -p c ""',
            {"parameter": [("a", "[1,3]"), ("b", "-0.5"), ("c", "")]},
        ),
        ("sweep s --slurm-option srun_args --cpu-bind=none", {"slurm_option": [("srun_args", "--cpu-bind=none")]}),
        ("compare --rows a b --columns c", {"rows": ["a", "b"], "columns": ["c"]}),
        ("compare --filter a=1 b=2 --where c 3", {"filters": ["a=1", "b=2", "c", "3"]}),
        ("predict m i --sort --out ~/o", {"sort": [], "out": Path.home() / "o"}),
        ("predict m i --out o --sort link", {"sort": ["link"], "out": Path("o")}),
        ("correct m --accept 01 b --threshold -0.5", {"accept": [("01", "b")], "threshold": -0.5}),
        ("review m --out o -n 5", {"out": Path("o"), "count": 5}),
        ("data visda --from x", {"copy": Path("x")}),
    ],
)
def test_options_are_parsed(line, expected):
    assert parse_command(shlex.split(line)).keywords == expected


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("", "command is required"),
        ("swep", "sweep"),
        ("sweep tasc --workers 0", "--workers"),
        ("sweep tasc --dry-run --results-dir a --results-dir b", "--results-dir"),
        ("sweep tasc --dry-run -p seed 0 -p seed 1", "seed is given twice"),
        ("sweep tasc --dry-run -p seed [", "YAML"),
        ("compare --metric score --metric auroc", "--metric"),
        ("compare --filter scenario", "NAME=VALUE"),
        ("predict m i --out o --sort move", "--sort"),
    ],
)
def test_invalid_command_line_gives_one_line_and_status_2(line, expected_message, capsys):
    assert main(shlex.split(line)) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("tasc: ") and expected_message in message


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    assert main([command, "--help"]) == 0 and f"Usage: tasc {command}" in capsys.readouterr().out


def test_filters_accumulate_in_both_forms():
    assert parse_filters(["a=1,2", "b", "x", "a=3"]) == {"a": ["1", "2", "3"], "b": ["x"]}


def test_compare_reads_every_results_directory(tmp_path, capsys):
    write_fake_record(tmp_path / "a", 11, K0=70)
    write_fake_record(tmp_path / "b", 22, K0=80)
    assert main(["compare", "--rows", "K0", *(f"--results-dir={tmp_path / name}" for name in "ab")]) == 0
    output = capsys.readouterr().out
    assert "11.0" in output and "22.0" in output
