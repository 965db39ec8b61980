"""Reading a notebook's parameters from the kernel's variables."""

import ast

import nbformat
import pytest

from tasclib import Config, InputError, notebook
from tasclib.utils.storage import NOTEBOOKS

RESET = "from tasclib import notebook\nnotebook.reset_parameters(globals())"
CONFIGURE = "config = notebook.configure(globals(), 'results_dir')"
LATER_CELL = "import os\nscratch = 1\nthreshold = 0.5"
WITH_PARAMETERS = [path for path in sorted(NOTEBOOKS.glob("*.ipynb")) if path.stem != "00_overview"]


def read_code_cells(path):
    """Return the source of each code cell, and the index of the parameters cell."""
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    (index,) = (index for index, cell in enumerate(cells) if "parameters" in cell.metadata.get("tags", ()))
    return [cell.source for cell in cells], index


@pytest.fixture(scope="module")
def parameters_cell():
    cells, index = read_code_cells(NOTEBOOKS / "03_refinement.ipynb")
    return "\n".join(line for line in cells[index].splitlines() if not line.startswith("#"))


def run_cells(*cells, namespace=None):
    namespace = {} if namespace is None else namespace
    for cell in cells:
        exec(cell, namespace)
    return namespace["config"].get_changed_settings()


@pytest.mark.parametrize("is_injected", [False, True])
def test_typed_and_injected_parameters_act_and_fail_alike(parameters_cell, is_injected):
    def configure(text):
        cells = (parameters_cell, text) if is_injected else (f"{parameters_cell}\n{text}",)
        return run_cells(RESET, *cells, CONFIGURE)

    assert configure("rounds = 7\ntau = 0.05") == {"rounds": 7, "tau": 0.05}
    assert configure("method = 'tasc_plus'") == {}
    for text, expected_message in (("k0 = 30", "k0.*K0"), ("method = 'tasc_plus'\nK0 = 100", "does not use K0")):
        with pytest.raises(InputError, match=expected_message):
            configure(text)


def test_running_all_cells_again_forgets_deleted_parameters(parameters_cell):
    namespace = {}
    with pytest.raises(InputError, match="k0"):
        run_cells(RESET, f"{parameters_cell}\nk0 = 30\nrounds = 7", CONFIGURE, namespace=namespace)
    assert run_cells(LATER_CELL, RESET, parameters_cell, CONFIGURE, LATER_CELL, namespace=namespace) == {}
    assert namespace["scratch"] == 1


def test_running_the_parameters_cell_again_applies_new_settings_and_refuses_typos(parameters_cell):
    namespace = {}
    run_cells(RESET, parameters_cell, CONFIGURE, LATER_CELL, namespace=namespace)
    assert run_cells(f"{parameters_cell}\ntau = 0.05", CONFIGURE, namespace=namespace) == {"tau": 0.05}
    with pytest.raises(InputError, match="lamda_div.*lambda_div"):
        run_cells("lamda_div = 0.4", CONFIGURE, namespace=namespace)


def test_unknown_parameter_is_refused():
    with pytest.raises(InputError, match="seed.*seeds"):
        notebook.check_parameters({"seed": 1}, "seeds", "results_dir")


@pytest.mark.parametrize("path", WITH_PARAMETERS, ids=lambda path: path.stem)
def test_parameters_are_literals_that_follow_a_reset_and_are_not_shadowed(path):
    cells, index = read_code_cells(path)
    assert "notebook.reset_parameters(globals())" in cells[index - 1]
    for statement in ast.parse(cells[index]).body:
        ast.literal_eval(statement.value)
    assignments = [node for cell in cells[index + 1 :] for node in ast.parse(cell).body if isinstance(node, ast.Assign)]
    literal_names = {ast.unparse(node.targets[0]) for node in assignments if isinstance(node.value, ast.Constant)}
    assert not literal_names & Config().to_dict().keys()
