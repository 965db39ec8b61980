"""The benchmarks' plumbing. Their ratios are reported, never asserted."""

import pandas as pd
import pytest
from refinement_helpers import make_problem

from tasclib import Config, InputError
from tasclib.bench import speed
from tasclib.embeddings.vocabulary import load_vocabulary
from tasclib.experiments.task import Task
from tasclib.problem import Problem


def test_rows_agree_with_baselines_and_replace_rows_of_the_same_name(tiny, tmp_path):
    task = Task(Problem(["cat", "dog"], None, None, None, load_vocabulary(Config(**tiny))), None, [])
    for name in ("bank_exact", "lora_step", "bank_exact"):
        speed.save_rows([{"name": name} | speed.BENCHMARKS[name](task)], tmp_path / "benchmarks.csv")
    table = pd.read_csv(tmp_path / "benchmarks.csv")
    assert table.name.tolist() == ["lora_step", "bank_exact"] and (table.agreement > 0.999).all()


@pytest.mark.slow
def test_text_benchmark_agrees_with_its_baseline(tiny):
    task = Task(Problem(["cat", "dog"], None, None, None, load_vocabulary(Config(**tiny))), None, [])
    assert speed.BENCHMARKS["text"](task)["agreement"] > 0.999


@pytest.mark.parametrize("name", ["augmentation", "augmentation_strong", "lora_step_loading"])
def test_loading_benchmarks_agree_with_baselines(tiny, tmp_path, name):
    assert speed.BENCHMARKS[name](Task(make_problem(tiny, tmp_path), None, []))["agreement"] == 1


def test_unknown_benchmark_is_refused(tmp_path):
    with pytest.raises(InputError, match="lora_step"):
        speed.measure(tmp_path, ["lora_stpe"])
