import pytest
from helpers import EXAMPLES, write_benchmark
from sweep_helpers import write_grid, write_timed_record

from tasclib import Config, InputError
from tasclib.cli import main
from tasclib.experiments import grid
from tasclib.experiments.estimate import estimate_rate
from tasclib.experiments.plan import plan_sweep
from tasclib.experiments.results import Results


def test_grids_expand(tmp_path):
    runs = grid.expand_sweep(
        write_grid(tmp_path, "seed: [0, 1]\ngrid:\n  - {source: all, target: all}\n  - {K0: [100, 150], lr: 1e-3}")
    )
    assert len(runs) == 16 and runs[-1] == Config(seed=1, K0=150, lr=0.001)
    assert len(grid.expand_sweep("tasc", {"dataset": "office31"})) == 72
    assert {run.source for run in grid.expand_sweep("figure_3b", {"dataset": "officehome"})} == {"art"}
    assert all(grid.expand_sweep(name) for name in grid.load_named_sweeps())


def test_a_setting_applies_to_the_methods_that_accept_it(tmp_path):
    method_path = EXAMPLES / "nearest_neighbours.py"
    runs = grid.expand_sweep(
        write_grid(tmp_path, f"method: [tasc, tasc_plus, {method_path}]\nK0: [50, 70]\nneighbours: [1, 2, 5]")
    )
    assert [run.get_changed_settings() for run in runs] == [
        {"K0": 50},
        {"K0": 70},
        {},
        *({"neighbours": n} for n in (1, 2, 5)),
    ]
    with pytest.raises(InputError, match="does not use K0"):
        grid.expand_sweep("tasc_plus", {"K0": [50, 70]})


def test_the_suite_has_fifteen_methods_and_needs_no_images(tmp_path):
    plan = plan_sweep("suite", Results(tmp_path))
    assert len({run.config.method for run in plan.todo}) == 15 and len(plan.todo) == 1_620 and not plan.skipped
    assert {run.config.K0 for run in plan.todo if run.config.dataset == "cifar100"} == {100, 120, 200}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("lamda_div: [0.4]", "lamda_div"),
        ("K0: [100, 5]", "K0=5"),
        ("K0: 50\nK0: 60", "twice"),
        ("seed: []", "seed"),
        ("pair: amazon-webcam", "pair"),
        ("dataset: visda", "tasc data visda"),
        ("preset: short", "tasc data office31"),
        ("method: gone.py", "gone.py"),
        ("method: tasc_plus\nK0: [50, 70]", "tasc_plus does not use K0"),
        ("pair: amazon>dslr\nsource: webcam", "not both"),
        ("{", "YAML"),
        ("", "mapping"),
    ],
)
def test_the_whole_grid_is_validated_before_any_run(tmp_path, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        plan_sweep(write_grid(tmp_path, text), Results(tmp_path))


def test_pooled_source_is_paired_with_the_remaining_domains(tmp_path):
    plan = plan_sweep(write_grid(tmp_path, "source: [amazon+dslr, dslr+webcam]\ntarget: all"), Results(tmp_path))
    assert [run.config.target for run in plan.todo] == ["webcam", "amazon"]
    assert plan.image_counts["office31", "amazon+dslr"] == 2817 + 498


def test_leading_zeros_are_decimal(tmp_path, capsys):
    assert [config.seed for config in grid.expand_sweep(write_grid(tmp_path, "seed: 010"))] == [10]
    assert main(["status", "figure_A2", "-p", "seed", "[010]", "--list", "--results-dir", str(tmp_path)]) == 0
    assert "seed=10" in capsys.readouterr().out


def test_dry_run_groups_runs_and_estimates_hours_from_records(tmp_path, capsys):
    for seed, seconds in ((0, 1800), (1, 5400)):
        write_timed_record(tmp_path, seconds, seed=seed)
    grid_path = write_grid(tmp_path, f"method: [tasc, {EXAMPLES / 'nearest_mean.py'}]\nseed: [0, 1, 2, 3, 4]")
    assert main(["sweep", grid_path, "--dry-run", "--results-dir", str(tmp_path)]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "8 runs to do, 2 finished already" in output and "Config(" not in output
    # Each run takes 2,500 bytes, 25 for each of webcam's 795 images, and 12 for each of TASC's 600 steps.
    assert "office31 tasc fast 3 3 0.089 2 records on cpu/float32" in output
    assert "office31 nearest_mean.py fast 5 unknown 0.11 no timed record" in output
    assert "about 3, and 5 runs of unknown duration" in output and "Disk: about 0.2 MB" in output


def test_lora_rate_is_per_step_and_from_one_device(tmp_path):
    timings = [(400, "cuda/bfloat16"), (1200, "cuda/bfloat16"), (9000, "cpu/float32")]
    records = [write_timed_record(tmp_path, *timing, preset="short", seed=seed) for seed, timing in enumerate(timings)]
    assert estimate_rate(Config(preset="paper", method="dance"), records) == (2, "2 LoRA records on cuda/bfloat16")
    assert "other data sets" in estimate_rate(Config(preset="paper", dataset="visda"), records).basis
    assert estimate_rate(Config(), records) is None


def test_undecodable_image_is_named_in_the_terminal(tmp_path, capsys):
    benchmark_directory = write_benchmark(tmp_path / "photos")
    (benchmark_directory / "night" / "ant" / "empty.jpg").touch()
    grid_path = write_grid(tmp_path, "dataset: photos")
    assert main(["sweep", grid_path, "--results-dir", str(tmp_path / "results")]) == 2
    assert "empty.jpg" in capsys.readouterr().err
