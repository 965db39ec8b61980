"""Which runs an edit to the library makes stale. The edits are made in a copy of the package."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import EXAMPLES, write_fake_record

from tasclib.experiments.released_code import describe_present_code
from tasclib.settings import code_version
from tasclib.settings.methods import METHODS
from tasclib.utils import imports, storage

EDIT = "\nEDITED = True\n"
FILE_METHODS = {name: str(EXAMPLES / f"{name}.py") for name in ("margin_score", "nearest_mean")}
TRAINED_METHODS = {"tasc", "source_only", "dance", "ovanet", "uniot", "dcc", "glc", "clip_distillation", "margin_score"}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A clone with a copy of the library's source, whose edits `get_code_version` sees."""
    copy = tmp_path / "tasclib"
    shutil.copytree(storage.PACKAGE, copy, ignore=shutil.ignore_patterns("assets", "__pycache__"))
    (copy / "assets").symlink_to(storage.ASSETS)
    storage.write_text(tmp_path / "notebooks" / "01_data_prep.ipynb", "")
    monkeypatch.setattr(imports, "PACKAGE", copy)
    monkeypatch.setattr(code_version, "_CODE_CACHE", {})
    return copy


def get_versions(preset="fast"):
    return {
        name: code_version.get_code_version(FILE_METHODS.get(name, name), preset) for name in (*METHODS, *FILE_METHODS)
    }


def find_affected_methods(file, text=EDIT, preset="fast"):
    """Append `text` to `file`, revert it, and return the methods whose version differed in between."""
    source, versions = file.read_text(), get_versions(preset)
    file.write_text(source + text)
    affected_methods = {name for name, version in get_versions(preset).items() if version != versions[name]}
    file.write_text(source)
    assert get_versions(preset) == versions
    return affected_methods


def run_in_copy(package, script):
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=package.parent, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


def test_released_code_is_in_step():
    """After tests/test_rerun.py has passed, update the file with `python -m tasclib.experiments.released_code`."""
    assert describe_present_code() == json.loads(code_version.RELEASED_CODE_FILE.read_text())


def test_edit_changes_the_version_of_affected_methods_only(package):
    expected_methods = {
        "methods/tasc/loss.py": {"tasc", "margin_score"},
        "methods/tasc/search.py": {"tasc", "margin_score"},
        "methods/tasc_plus/reliability.py": {"tasc_plus"},
        "methods/tasc_plus/graph.py": {"tasc_plus", "names_only"},
        "baselines/dance.py": {"dance"},
        "refinement/loop.py": TRAINED_METHODS,
        "refinement/lora.py": set(),
        "scores/metrics.py": {*METHODS, *FILE_METHODS},
        "data/intensity.py": {*METHODS, *FILE_METHODS},
        "data/download.py": set(),
        "settings/methods.py": set(),
        "methods/serialization.py": set(),
        "experiments/records.py": set(),
    }
    assert {name: find_affected_methods(package / name) for name in expected_methods} == expected_methods
    objective_users = find_affected_methods(package / "refinement" / "objective.py")
    assert objective_users >= TRAINED_METHODS and objective_users.isdisjoint({"probe", "tasc_plus", "nearest_mean"})
    assert "tasc" in find_affected_methods(package / "refinement" / "augment.py", preset="short")
    assert not find_affected_methods(package / "methods" / "tasc" / "loss.py", '\n\n# A comment\n"""A note."""\n')


def test_new_import_is_followed(package):
    loss = package / "methods" / "tasc" / "loss.py"
    loss.write_text(loss.read_text() + "\ndef compute_term():\n    from . import term\n")
    loss.with_name("term.py").write_text("WEIGHT = 1")
    assert find_affected_methods(loss.with_name("term.py")) == {"tasc", "margin_score"}


def test_published_records_survive_an_edit_and_its_reversal(package):
    for method in ("tasc", "dance"):
        write_fake_record(package.parent / "results", 1, method=method)
    script = f"""
import sys
from pathlib import Path
from tasclib import Config, InputError
from tasclib.experiments.identity import identify_run, resolve_config
from tasclib.experiments.records import split_by_freshness, write_record
from tasclib.experiments.results import Results

def print_scores():
    print(sorted((record.config.method, record.metrics["score"]) for record in split_by_freshness(results)[0]))

loss, results, config = Path("tasclib/methods/tasc/loss.py"), Results.for_command(), resolve_config(Config())
source = loss.read_text()
loss.write_text(source + {EDIT!r})
print_scores()
print(Results.for_tables().is_published)
write_record(results.directory, identify_run(config, results), dict(metrics=dict(score=2)), dict())
print_scores()
try:
    identify_run(config, Results.for_command("results"))
except InputError as error:
    print("only released code" in str(error))
loss.write_text(source)
print_scores()
print("torch" in sys.modules)
"""
    assert run_in_copy(package, script) == [
        "[('dance', 1)]",
        "False",
        "[('dance', 1), ('tasc', 2)]",
        "True",
        "[('dance', 1), ('tasc', 1)]",
        "False",
    ]


@pytest.mark.slow
def test_live_process_refuses_outdated_code_and_a_new_one_searches_again(package, monkeypatch):
    monkeypatch.setenv("TASC_CACHE", str(package.parent / "cache"))
    header = """
from pathlib import Path
from tasclib import Config, InputError
from tasclib.experiments.batch import run_once
from tasclib.experiments.results import Results

config = Config(source="dslr", K0=25, rounds=1, warm_rounds=0, candidates=2, steps=1)
results, search = Results.for_command("runs"), Path("tasclib/methods/tasc/search.py")
first = run_once(config, results)
print(first.info["nouns"] == [])
"""
    edits = """
search.write_text(search.read_text() + "# A comment\\n")
print(run_once(config, results) == first)
search.write_text(search.read_text() + "def run_greedy_search(*_, **__): return SearchResult([True] * 20, [], [])")
try:
    run_once(config, results)
except InputError as error:
    print("search.py was edited after this process imported it" in str(error))
"""
    assert run_in_copy(package, header + edits) == ["False", "True", "True"]
    assert run_in_copy(package, header) == ["True"]
