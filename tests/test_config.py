"""Validation of settings, and the layers of their defaults."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from helpers import NOUNS, write_benchmark, write_source_and_target

from tasclib import TASC, Config, InputError, Parameters, between, one_of
from tasclib.data.benchmarks import BENCHMARKS
from tasclib.experiments.identity import resolve_config
from tasclib.experiments.task import load_task
from tasclib.methods.model import fit
from tasclib.settings.fields import validate_field
from tasclib.settings.groups import Search, TascLossParameters


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"lamda_div": 0.4}, "lamda_div.*lambda_div"),
        ({"K0": 19}, "K0=19.*20"),
        ({"K0": 1.5}, "K0"),
        ({"seed": True}, "seed"),
        ({"lambda_div": float("nan")}, "lambda_div"),
        ({"gamma_ent": "high"}, "gamma_ent"),
        ({"scenario": "20/20/20"}, "scenario"),
        ({"dataset": "visda", "scenario": "PDA"}, "PDA"),
        ({"target": "amazon"}, "both"),
        ({"method": "dcc", "preset": "paper"}, "preset"),
        ({"method": "tasc_plus", "without": "graf"}, "graph"),
        ({"method": "tasc_plus", "K0": 150}, "tasc_plus does not use K0"),
        ({"method": "dcc", "rank": 4}, "dcc does not use rank"),
        ({"method": "dance", "bank": "exact"}, "dance does not use bank"),
        ({"model": "local-dir:x", "pretrained": "openai"}, "own weights"),
        ({"seed": -1}, "seed=-1 is outside its range, 0 to 2147483647"),
        ({"K0": "100"}, "K0 must be a whole number, not '100'"),
        ({"tau": True}, "tau must be a number"),
        ({"tau": "inf"}, "tau must be a finite number"),
        ({"normalise_loss": 1}, "must be True or False"),
        ({"source": 3}, "source must be text"),
        ({"preset": "papr"}, "Did you mean 'paper'"),
        ({"rounds": 5}, "rounds=5 must exceed warm_rounds=5"),
        ({"warm_rounds": 25}, "rounds=20 must exceed warm_rounds=25"),
        ({"source_augmentation": "strong"}, "no effect under preset='fast'"),
        ({"method": "dance", "source_augmentation": "strong"}, "no effect under preset='fast'"),
        ({"model": "timm:resnet50"}, "method='tasc' needs a text encoder.*tasc_plus, probe"),
        ({"model": "timm:resnet50", "method": "probe", "pretrained": "openai"}, "own weights"),
        ({"model": "timm:resnet50", "method": "dance", "preset": "short"}, "Use preset='fast'"),
        ({"model": "timm:resnet50", "method": "tasc_plus", "bank": "exact"}, "bank='exact' needs a text encoder"),
        ({"model": "timm:resnet50", "method": "tasc_plus", "without": "graph+names"}, "without='names' has no effect"),
        ({"model": "precomputed", "method": "probe", "precision": "int8"}, "precision='int8' has no effect"),
    ],
)
def test_invalid_setting_is_named_in_error(settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        resolve_config(Config(**settings))


def test_values_are_converted_to_declared_types():
    class Settings(Parameters):
        count: int = between(2, 0.5, 3.5)
        rate: float = 1
        mode: str = one_of("first", "second")

    assert vars(Settings()) == {"count": 2, "rate": 1, "mode": "first"}
    values = [validate_field(Settings, *item) for item in (("count", np.int64(3)), ("rate", 2), ("rate", "1e-4"))]
    assert [(type(value), value) for value in values] == [(int, 3), (float, 2.0), (float, 1e-4)]
    with pytest.raises(InputError, match=r"count=0 is outside its range, 0\.5 to 3\.5"):
        validate_field(Settings, "count", 0)


def test_default_without_annotation_is_refused():
    with pytest.raises(InputError, match=r"Settings\.K0 needs a type annotation"):
        type("Settings", (Search,), {"K0": 50})


def test_scenario_ignores_case():
    assert resolve_config(Config(scenario="opda")) == resolve_config(Config())
    assert resolve_config(Config(dataset="mnist", scenario="Cda")).scenario == "CDA"


def test_select_returns_only_the_groups_settings():
    config = Config(tau=0.05, lambda_div=0.2)
    expected = {"tau": 0.05, "lambda_div": 0.2, "target_weight": 1.0, "label_smoothing": 0.1}
    assert vars(config.select(TascLossParameters)) == expected and config.select(Search).lambda_div == 0.2


def test_class_count_above_the_methods_limit_is_refused():
    assert Config(method="tasc_plus").with_class_count(2_000).class_count == 2_000
    with pytest.raises(InputError, match=r"2,001 classes; the limit of tasc_plus is 2,000.*tasc, .*probe"):
        Config(method="tasc_plus").with_class_count(2_001)


def test_config_survives_pickling_and_its_own_dictionary():
    config = resolve_config(Config(method="tasc_plus", dataset="mnist", without="graph"))
    assert pickle.loads(pickle.dumps(config)).get_changed_settings() == {"without": "graph"}
    assert Config(**Config().to_dict()) == Config()


def test_defaults_are_layered():
    paper = Config(dataset="domainnet", preset="paper", lr="1e-3")
    assert (paper.K0, paper.candidates, paper.steps, paper.rank, paper.bank) == (400, 100, 20_000, 8, "exact")
    assert paper.get_changed_settings() == {"lr": 0.001}
    assert paper.replace(preset="fast").steps == Config(dataset="domainnet").steps
    assert Config(K0=100, target_weight=1) == Config()
    assert (Config(model="ViT-B-16-SigLIP2").pretrained, Config(dataset="visda").source) == ("webli", "train")


def test_defaults_scale_with_class_count_and_explicit_values_stay():
    assert [Config().with_class_count(count).K0 for count in (20, 50, 81)] == [100, 100, 162]
    assert [Config().with_class_count(count).steps for count in (100, 101)] == [600, 2_000]
    assert [resolve_config(Config(dataset="domainnet", scenario=split)).steps for split in ("OPDA", "9/1/1")] == [
        2_000,
        600,
    ]
    assert resolve_config(Config(dataset="officehome", scenario="CDA")).K0 == 100  # as published
    config = Config(K0=110, steps=600).with_class_count(110)
    assert (config.K0, config.steps, config.batch_size, config.get_changed_settings()) == (
        110,
        600,
        256,
        {"K0": 110, "steps": 600},
    )


def test_the_estimator_has_no_task_and_replaces_no_value(tiny, tmp_path):
    source, target = write_source_and_target(tmp_path, ("a", "b", "c"))
    config = TASC("tasc", vocabulary=NOUNS, settings=tiny | {"K0": 4, "steps": 1}).fit(source, target).fitted_.config
    assert config.K0 == 4 and config.task is None and not hasattr(config, "dataset")
    with pytest.raises(InputError, match="K0=2 is below"):
        TASC("tasc", K0=2, settings=tiny).fit(source, target)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"K0": 150}, "tasc_plus does not use K0"),
        ({"settings": {"scenario": "PDA"}}, "scenario selects a benchmark"),
        ({"method": "tasc", "K0": 50, "settings": {"K0": 60}}, "K0 is given twice"),
        ({"method": "dance", "vocabulary": NOUNS}, "vocabulary"),
        ({"method": "probe", "templates": ["a {}"]}, "templates"),
    ],
)
def test_the_estimator_ignores_no_setting(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        TASC(**arguments).fit("source", "target")


def find_public_strings(value, depth=5):
    """Yield the strings and paths that containers, public attributes and properties of tasclib's objects reach."""
    if isinstance(value, str | os.PathLike):
        yield str(value)
        return
    if isinstance(value, dict):
        children = value.values()
    elif isinstance(value, list | tuple | set):
        children = value
    elif type(value).__name__ in ("Task", "Problem", "Pixels") or isinstance(value, Parameters):
        children = [getattr(value, name) for name in dir(value) if not name.startswith("_")]
    else:
        children = []
    for child in children if depth else ():
        yield from find_public_strings(child, depth - 1)


def test_method_receives_no_path(tiny, tmp_path):
    (tmp_path / "spy.py").write_text("def fit(problem, config): raise KeyError(problem, config)\npredict = None")
    config = resolve_config(Config(dataset=write_benchmark(tmp_path / "secret"), method=tmp_path / "spy.py", **tiny))
    with pytest.raises(KeyError) as caught:
        fit(load_task(config).problem, config)
    problem, received_config = caught.value.args
    assert any("secret" in text for text in find_public_strings(load_task(config)))
    assert not any("secret" in text for text in find_public_strings([problem, vars(received_config)]))
    assert problem.target_pixels.open(0, 32).size == (48, 40)


def test_splits_follow_table_a1():
    office = BENCHMARKS["office31"]
    assert office.get_split("ODA").target_private == office.get_split("OPDA").target_private == tuple(range(20, 31))
    assert office.get_split("PDA").source_private == tuple(range(10, 31))
    assert BENCHMARKS["officehome"].get_split("ODA").target_private == tuple(range(25, 65))
    assert office.get_split("3/0/2").target == (0, 1, 2, 3, 4)
    assert sorted(office.get_split("CDA", 1).source) == list(range(31)) != list(office.get_split("CDA", 1).source)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import tasclib", "pydantic"),
        ("from tasclib.cli import main; main(['sweep', 'table_1', '--dry-run', '--results-dir', '.'])", "torch"),
        pytest.param(
            "import tasclib.app.estimator, tasclib.methods.tasc, tasclib.methods.tasc_plus",
            "tasclib.baselines",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_module_is_not_imported(code, absent, tmp_path):
    script = f"import sys; {code}; print({absent!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path).endswith("False\n")
