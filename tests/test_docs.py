"""The examples of the README and the docs, run as they are written, on a few Office-31 photos.

Sweeps are checked by a dry run. Downloads and papermill's commands are only parsed; other tests run their like.
"""

import re
import shlex
import shutil
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pandas as pd
import papermill
import pytest
import yaml
from helpers import EXAMPLES, RESULTS, write_benchmark, write_fake_record

import tasclib
from tasclib import Config
from tasclib.cli import main, parse_command

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
WITH_EXAMPLES = [page for page in PAGES if re.search(r"^```(python|sh)$", page.read_text("utf-8"), re.MULTILINE)]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def read_code_blocks(page):
    return BLOCK.findall(page.read_text("utf-8"))


@pytest.fixture
def example_directory(office, tmp_path, monkeypatch):
    """Create the files that the examples assume, in the working directory."""

    def list_photos(domain, name, count):
        return sorted(office.glob(f"{domain}/**/{name}/*.jpg"))[:count]

    files = {}
    for directory, name in (("mug", "mug"), ("bike", "bike"), ("n0209", "headphones")):
        files |= {f"photos/labelled/{directory}/{photo.name}": photo for photo in list_photos("amazon", name, 3)}
    target_photos = [
        *list_photos("webcam", "bike", 5),
        *list_photos("webcam", "mug", 5),
        *list_photos("amazon", "scissors", 8),
    ]
    files |= {f"photos/new/{number}.jpg": photo for number, photo in enumerate(target_photos)}
    files |= {"photos/later/0.jpg": target_photos[0], "one/more.jpg": target_photos[0]}
    monkeypatch.chdir(tmp_path)
    for name, photo in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, name)
    write_benchmark(tmp_path / "my" / "folder")
    Path("my/features").mkdir()
    Path("my_grid.yaml").write_text(dict(read_code_blocks(CHECKOUT / "docs" / "sweeps.md"))["yaml"])
    Path("examples").symlink_to(EXAMPLES)
    shutil.copytree(RESULTS / "records" / "mnist", "results/records/mnist")
    for K0, weight in product((100, 150), (0.4, 0.6)):
        write_fake_record(tmp_path / "runs", K0 * weight, K0=K0, lambda_div=weight)
    monkeypatch.setenv("TASC_DATA", str(office.parent))


def run_tasc(arguments):
    if arguments[0] == "data":
        parse_command(arguments)
        return
    assert (
        main([*arguments, "--dry-run"] if arguments[0] == "sweep" and "--dry-run" not in arguments else arguments) == 0
    )
    if arguments[0] == "review":  # the reader fills in the file
        file = arguments[arguments.index("--out") + 1]
        pd.read_csv(file).head(1).assign(label="unknown").to_csv(file, index=False)


def run_command(program, *arguments):
    if program == "make":
        assert f"\n{arguments[0]}:" in (CHECKOUT / "Makefile").read_text()
    elif Path(program).name == "pytest":
        assert (CHECKOUT / arguments[0]).exists()
    elif program == "papermill":
        options = list(pairwise(arguments))
        names = {value for flag, value in options if flag == "-p"}
        names |= {name for flag, value in options if flag == "-y" for name in yaml.safe_load(value)}
        method = next((value for name, value in options if name == "method"), "tasc")
        assert names <= {*Config(method=method).to_dict(), *papermill.inspect_notebook(str(CHECKOUT / arguments[0]))}
    else:
        assert Path(program).name == "tasc"
        run_tasc(list(arguments))


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_the_examples_run(page, example_directory):
    namespace = {"tasclib": tasclib, "numpy": np, "features": np.eye(2), "labels": [0, 1], "class_names": ["a", "b"]}
    for language, code in read_code_blocks(page):
        if "scissors" in code:  # it stands for whichever word the reader's model has found
            predictions = tasclib.TASC().fit("photos/labelled", "photos/new").target_predictions()
            code = code.replace("scissors", predictions[predictions.rejected].concept.mode()[0])
        if language == "python":
            exec(code, namespace)
        elif language == "sh":
            for line in code.splitlines():
                run_command(*shlex.split(line, comments=True))


@pytest.mark.parametrize(
    "page", [*PAGES, CHECKOUT / "CHANGELOG.md", CHECKOUT / "NOTICE.md"], ids=lambda page: page.stem
)
def test_links_resolve(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
