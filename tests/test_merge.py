import shutil

from helpers import EXAMPLES
from sweep_helpers import write_grid, write_timed_record

from tasclib import load_results
from tasclib.cli import main
from tasclib.experiments.plan import plan_sweep
from tasclib.experiments.records import get_model_directory, read_records
from tasclib.experiments.results import Results
from tasclib.utils.storage import write_text


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def merge(source, destination):
    return main(["merge", str(source), "--results-dir", str(destination)])


def test_merge_completes_a_sweep_and_is_idempotent(tmp_path, capsys):
    laptop, cluster = tmp_path / "laptop", tmp_path / "cluster"
    for directory, seed, seconds in ((laptop, 0, 1), (laptop, 1, 1), (cluster, 1, 2), (cluster / "local", 2, 2)):
        write_timed_record(directory, seconds, seed=seed)
    lora_record = write_timed_record(cluster, 2, preset="short")
    write_text(get_model_directory(cluster, lora_record.config) / "lora" / "weights", "weights")
    write_text(cluster / "studies" / "shapes" / "part.csv", "rows")
    source_files = read_files(cluster)
    assert merge(cluster, laptop) == 0
    assert "Copied 2 records and 1 study files" in capsys.readouterr().out and read_files(cluster) == source_files
    plan = plan_sweep(write_grid(tmp_path, "[{seed: [0, 1, 2]}, {preset: short}]"), Results(laptop))
    assert len(plan.finished) == 4 and not plan.todo
    assert sorted(load_results(laptop).seconds) == [1, 1, 2, 2]
    assert all(record.load_scores() for record in read_records(laptop))
    assert (get_model_directory(laptop, lora_record.config) / "lora" / "weights").read_text() == "weights"
    merged_files = read_files(laptop)
    assert merge(cluster, laptop) == 0 and read_files(laptop) == merged_files


def test_merge_keeps_the_record_of_the_current_code(tmp_path, capsys):
    laptop, cluster, method_path = tmp_path / "laptop", tmp_path / "cluster", tmp_path / "custom.py"
    shutil.copy(EXAMPLES / "nearest_mean.py", method_path)
    write_timed_record(laptop, 1, method=str(method_path), seed=0)
    write_timed_record(cluster, 1, method=str(method_path), seed=1)
    method_path.write_text(method_path.read_text() + "\nEDITED = True\n")
    write_timed_record(cluster, 2, method=str(method_path), seed=0)
    write_timed_record(laptop, 2, method=str(method_path), seed=1)
    assert merge(cluster, laptop) == 0 and "Skipped 1 stale records" in capsys.readouterr().out
    assert [record.content["seconds"] for record in read_records(laptop)] == [2, 2]
    assert len(list(laptop.glob("superseded/**/*.json"))) == 1


def test_merge_refuses_a_directory_without_records_and_the_destination(tmp_path, capsys):
    assert merge(tmp_path, tmp_path / "results") == 2 and "not a results directory" in capsys.readouterr().err
    write_timed_record(tmp_path, 1)
    assert merge(tmp_path, tmp_path) == 2 and "destination itself" in capsys.readouterr().err
