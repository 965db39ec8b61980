"""A project directory of drawn shapes, and the commands that act on it, for the application's tests."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from tasclib import TASC
from tasclib.app.example_dataset import draw_example_dataset
from tasclib.cli import main


def run_command(*arguments):
    """Run a `tasc` command in this process, and return its exit status."""
    return main([*map(str, arguments)])


def run_adapt(encoder, *arguments, target="new"):
    settings = [token for pair in encoder.items() for token in ("-p", *pair)]
    return run_command("adapt", "labelled", target, "--out", "out", *settings, *arguments)


def load_model():
    return TASC.load("out/model")


def read_table(path="out/predictions.csv"):
    read = pd.read_excel if Path(path).suffix == ".xlsx" else pd.read_csv
    return read(path, dtype=object, keep_default_na=False)


def get_largest_concept(model):
    return model.summary_.query("status == 'new'").name.iloc[0]


@pytest.fixture
def project(small_encoder, tmp_path_factory, monkeypatch):
    """Change to a directory with the source `labelled`, the target `new`, and `out` as `tasc adapt` wrote it.

    It is built once and then restored from a snapshot, at the same path because the model records that path.
    """
    directory = tmp_path_factory.getbasetemp() / "project"
    snapshot = directory.with_name("project-snapshot")
    shutil.rmtree(directory, ignore_errors=True)
    if snapshot.exists():
        monkeypatch.chdir(shutil.copytree(snapshot, directory))
        return
    draw_example_dataset(directory)
    monkeypatch.chdir(directory)
    assert run_adapt(small_encoder) == 0
    shutil.copytree(directory, snapshot)
