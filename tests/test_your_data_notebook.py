"""Notebook 7, with its cells executed in this process. test_browser.py runs it in JupyterLab."""

from pathlib import Path

import nbformat
import pytest
from application_helpers import load_model, project, read_table  # noqa: F401
from helpers import write_images

from tasclib import InputError
from tasclib.panel import make_file_link
from tasclib.utils.storage import NOTEBOOKS

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("project")]


@pytest.fixture
def run_notebook(small_encoder):
    """Return a function that runs all cells with some parameters. Its calls share a namespace, as in a kernel."""
    namespace = {}

    def run_cells(**parameters):
        for cell in nbformat.read(NOTEBOOKS / "07_your_data.ipynb", 4).cells:
            if cell.cell_type == "code":
                exec(cell.source, namespace)
            if "parameters" in cell.metadata.get("tags", ()):
                namespace.update({"source": "labelled", "target": "new", "out": "out"} | small_encoder | parameters)
        return namespace

    return run_cells


def test_second_run_shows_new_images_and_keeps_corrections(run_notebook):
    run_notebook(target=str(Path("new").absolute()))["model"].correct({"new/00.png": "blob"}).save("out/model")
    write_images(Path("new"), 3, start=100)
    model = run_notebook(sort="copy")["model"]
    assert len(model.target_predictions()) == len(read_table()) == 63 and read_table().label[0] == "blob"
    assert load_model().corrections_.label.tolist() == ["blob"]
    assert Path("out/sorted/blob/00.png").is_file() and len(list(Path("out/sorted").rglob("*.png"))) == 63


def test_second_run_keeps_a_threshold_that_is_the_only_change(run_notebook):
    model = load_model()
    model.threshold_ = 0.125
    model.save("out/model")
    assert run_notebook()["model"].threshold_ == load_model().threshold_ == 0.125


@pytest.mark.parametrize(
    ("parameters", "expected_message"),
    [
        ({"sort": "move"}, "'copy' or 'link'"),
        ({"sort": "copy", "out": "new/out"}, "overlap"),
        ({"srot": "x"}, "srot"),
        ({"target": ""}, "both source and target"),
    ],
)
def test_invalid_parameter_is_refused_before_anything_is_written(run_notebook, parameters, expected_message):
    with pytest.raises(InputError, match=expected_message):
        run_notebook(**{"out": "other"} | parameters)
    assert not list(Path().glob("other/*")) and not Path("new/out").exists()


def test_link_is_relative_and_escaped():
    link = make_file_link(Path("a&b #1") / "report.html", "Open").data
    assert 'href="a%26b%20%231/report.html"' in link and "a&amp;b #1" in link
