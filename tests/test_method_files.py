"""A method file's parameters and helper modules."""

import sys
from pathlib import Path

import pytest
from helpers import EXAMPLES

from tasclib import Config, InputError
from tasclib.baselines import source_only
from tasclib.experiments.batch import run_once
from tasclib.experiments.records import read_records
from tasclib.experiments.results import Results
from tasclib.methods.model import load_method
from tasclib.settings.code_version import get_code_version
from tasclib.utils.storage import write_text


def write_method(directory, source, **helpers):
    """Write `source` as method.py, and each helper under its name, with "__" for a directory separator."""
    for name, text in helpers.items():
        write_text(directory / f"{name.replace('__', '/', 1)}.py", text)
    write_text(directory / "method.py", f"{source}\npredict = None\n")
    return str(directory / "method.py")


def test_a_method_file_declares_its_parameters(tmp_path):
    method = str(EXAMPLES / "nearest_neighbours.py")
    config = Config(method=method, neighbours=5)
    assert vars(config.parameters) == {"neighbours": 5, "rejected_share": 0.3} and config.get_changed_settings() == {
        "neighbours": 5
    }
    for settings, expected_message in (
        ({"neighbours": 0}, "range"),
        ({"neighbors": 2}, "neighbours"),
        ({"K0": 50}, "not use"),
    ):
        with pytest.raises(InputError, match=expected_message):
            Config(method=method, **settings)
    (tmp_path / "steps.py").write_text(
        Path(method).read_text().replace("neighbours: int = between(3", "steps: int = between(3")
    )
    assert Config(method=tmp_path / "steps.py").with_class_count(500).steps == 3


def test_a_file_that_declares_nothing_takes_what_it_uses(tmp_path):
    (tmp_path / "trained.py").write_text(
        Path(source_only.__file__).read_text() + "\ndef get_tau(config): return config.tau\n"
    )
    config = Config(method=tmp_path / "trained.py", preset="short", lr=0.1, tau=0.5)
    assert (config.steps, config.lr, config.tau) == (400, 0.1, 0.5)
    for method in (tmp_path / "trained.py", EXAMPLES / "nearest_mean.py"):
        with pytest.raises(InputError, match="does not use K0"):
            Config(method=method, K0=50)


@pytest.mark.parametrize(
    "source",
    [
        "def fit(problem, cfg): return cfg.tau",
        "def fit(problem, c):\n    alias = c\n    return alias . tau",
        "def fit(problem, c): return getattr(c, 'tau')",
        "from helper import fit",
        "from tasclib.methods.tasc import fit",
        "from tasclib.settings.groups import TascLossParameters\ndef fit(p, c): return c.select(TascLossParameters)",
    ],
)
def test_parameter_that_is_read_can_be_set(source, tmp_path):
    method = write_method(tmp_path, source, helper="def fit(problem, settings): return settings.tau")
    assert Config(method=method, tau=0.5).to_dict()["tau"] == 0.5
    with pytest.raises(InputError, match="outside its range"):
        Config(method=method, tau=-1)


def test_parameter_that_is_only_mentioned_is_refused(tmp_path):
    method = write_method(tmp_path, "def fit(self, config):\n    'As tasc.fit'\n    return self.tau  # config.tau")
    with pytest.raises(InputError, match="does not use tau"):
        Config(method=method, tau=0.5)


@pytest.mark.parametrize(
    ("source", "helper_name"),
    [
        ("import helper\ndef fit(): return helper.VALUE", "helper"),
        ("def fit():\n    from helper import VALUE\n    return VALUE", "helper"),
        ("from indirect import VALUE\ndef fit(): return VALUE", "helper"),
        ("from . import helper\ndef fit(): return helper.VALUE", "helper"),
        ("import parts.scale\ndef fit(): return parts.scale.VALUE", "parts__scale"),
        ("from parts.relative import VALUE\ndef fit(): return VALUE", "parts__scale"),
    ],
)
def test_helper_is_imported_versioned_and_reloaded(source, helper_name, tmp_path):
    helpers = {"indirect": "from helper import VALUE", "parts__relative": "from .scale import VALUE"}
    search_path, versions = list(sys.path), []
    for value, text in ((1, "VALUE = 1"), (2, "VALUE = 2"), (2, "'''Documented.'''\nVALUE = (2)  # commented")):
        method = write_method(tmp_path, source, **helpers, **{helper_name: text}, unused=f"X = {len(versions)}")
        assert load_method(method).fit() == value
        versions.append(get_code_version(method, "fast"))
    assert versions[0] != versions[1] == versions[2] and sys.path == search_path


def test_helpers_of_the_same_name_stay_apart(tmp_path):
    source = "def fit():\n    import helper\n    return helper.VALUE"
    modules = [load_method(write_method(tmp_path / name, source, helper=f"VALUE = {name!r}")) for name in "ab"]
    assert [module.fit() for module in modules] == ["a", "b"] and "helper" not in sys.modules


def test_helper_on_python_path_is_versioned(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "library"))
    method, versions = write_method(tmp_path / "project", "from shared_code import fit"), set()
    for value in (1, 2):
        write_text(tmp_path / "library" / "shared_code.py", f"def fit(): return {value}")
        assert load_method(method).fit() == value
        versions.add(get_code_version(method, "fast"))
    assert len(versions) == 2


def test_edit_during_a_run_writes_no_record(tmp_path):
    editing_fit = "def fit(*args, fit=fit):\n    open(__file__, 'a').write('\\nX = 1')\n    return fit(*args)\n"
    write_text(tmp_path / "method.py", (EXAMPLES / "nearest_mean.py").read_text() + editing_fit)
    with pytest.raises(InputError, match="changed during the run"):
        run_once(Config(method=tmp_path / "method.py"), Results(tmp_path))
    assert not read_records(tmp_path)


def test_loss_example_trains_with_its_own_term(tmp_path):
    settings = {"source": "dslr", "steps": 3, "K0": 25, "rounds": 1, "warm_rounds": 0, "candidates": 2}
    losses = [
        run_once(
            Config(method=EXAMPLES / "confidence_loss.py", min_confidence=limit, **settings), Results(tmp_path)
        ).load_scores()["loss/pseudo-labels"]
        for limit in (0.0, 1.0)
    ]
    assert losses[0].shape == (3,) and (losses[0] > 0).all() and (losses[1] == 0).all()
