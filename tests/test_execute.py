import json
import subprocess
import sys

import nbformat
import pytest

from tasclib.experiments import execute
from tasclib.experiments.execute import Execution, execute_notebook, execute_notebooks_sequentially

pytestmark = pytest.mark.slow


def test_notebooks_run_in_this_interpreter_whatever_python3_means(tmp_path, monkeypatch):
    (kernel_directory := tmp_path / "jupyter" / "kernels" / "python3").mkdir(parents=True)
    kernel_spec = {"argv": ["false"], "display_name": "Other", "language": "python"}
    (kernel_directory / "kernel.json").write_text(json.dumps(kernel_spec))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    assert execute_notebook("batch", tmp_path / "out.ipynb", {"runs": [], "results_dir": str(tmp_path)}, 120) is None


def test_notebooks_in_one_kernel_share_no_variables_and_stop_at_the_first_failure(tmp_path, monkeypatch):
    (directory := tmp_path / "{braces}").mkdir()
    sources = {"first": "variable = 1", "second": "variable", "third": "pass"}
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    for name, source in sources.items():
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)], metadata=metadata)
        nbformat.write(notebook, directory / f"{name}.ipynb")
    monkeypatch.setattr(execute, "NOTEBOOKS", directory)
    executions = [Execution(name, directory / "out" / f"{name}.ipynb", {}) for name in sources]
    _, second_path, third_path = (execution.output_path for execution in executions)
    expected = f"failed (NameError: name 'variable' is not defined): see {second_path}"
    assert execute_notebooks_sequentially(executions) == expected
    assert "NameError" in second_path.read_text() and not third_path.exists()


def test_child_process_never_blocks_on_standard_input():
    program = (
        "import os, runpy\n"
        "read = os.read\n"
        "def log_read(descriptor, size):\n"
        "    if descriptor == 0: print(os.get_blocking(0), flush=True)\n"
        "    return read(descriptor, size)\n"
        "os.read = log_read\n"
        f"runpy.run_module({execute.__name__!r}, run_name='__main__')\n"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdin.write(b"[]\n")
        child.stdin.flush()
        assert child.stdout.readline().strip() == b"False"
