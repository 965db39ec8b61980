"""The HTML report: its contents, its independence of other files, and its cost."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from application_helpers import load_model, project, run_command  # noqa: F401
from helpers import write_images

from tasclib.app.outputs import html_report
from tasclib.embeddings.images import get_image_store
from tasclib.utils.storage import compute_file_digest

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("project")]


def read_report():
    return Path("out/report.html").read_text()


def find_thumbnails(page, fragment):
    """Map the path of each thumbnail in `fragment` to the URL that the style sheet of `page` gives it."""
    urls = dict(re.findall(r'\.(t\d+) \{ background-image: url\("(.*?)"\)', page))
    return {path: urls[name] for name, path in re.findall(r'class="thumbnail (t\d+)"[^>]* title="(.*?)"', fragment)}


def test_report_lists_every_image_by_decreasing_doubt():
    page, table = read_report(), load_model().target_predictions()
    cards = page.split('<div class="card">')[1:]
    thumbnails = dict(find_thumbnails(page, card).popitem() for card in cards)
    assert len(thumbnails) == 60 and table.set_index("path").doubt[list(thumbnails)].is_monotonic_decreasing
    assert all(url == html_report.make_thumbnail_urls([path])[0] for path, url in thumbnails.items())
    assert all(url.startswith("data:image/jpeg") for url in thumbnails.values())
    assert all(card.count('title="labelled/') == 2 for card in cards)


def test_report_has_every_member_of_each_group():
    page, table = read_report(), load_model().target_predictions()
    sections = re.findall(r"<h3>(.*?)</h3>(.*?)</section>", page, re.DOTALL)
    expected = table.groupby(table.concept.where(table.rejected, table.label)).path.agg(set)
    assert {name: set(find_thumbnails(page, section)) for name, section in sections} == expected.to_dict()
    assert expected.map(len).max() > html_report.PREVIEW_COUNT


def test_histogram_counts_every_image():
    counts = [(int(a), int(b)) for a, b in re.findall(r": (\d+) accepted, (\d+) rejected</title>", read_report())]
    rejected_count = load_model().target_predictions().rejected.sum()
    assert [sum(column) for column in zip(*counts)] == [60 - rejected_count, rejected_count]


def test_report_has_no_script_and_no_external_url():
    page = re.sub(r"data:image/jpeg;base64,[\w+/=]+", "", read_report())
    assert not re.search(r'<script|https?:|//|\bsrc=|\bhref=|url\("[^"]', page)


def test_images_past_the_limit_are_shown_from_their_files(monkeypatch):
    monkeypatch.setattr(html_report, "MAX_EMBEDDED_THUMBNAILS", 10)
    assert run_command("predict", "out", "new", "--out", "out") == 0
    thumbnails = find_thumbnails(read_report(), read_report())
    assert sum(url == Path(path).absolute().as_uri() for path, url in thumbnails.items()) == 50


def test_report_on_unreadable_files_only():
    Path("broken.jpg").write_text("not an image")
    assert run_command("predict", "out", "broken.jpg", "--out", "out", "--sort") == 0
    assert "<li>broken.jpg: " in read_report()


def test_report_encodes_no_source_image(tmp_path, monkeypatch):
    monkeypatch.setenv("TASC_CACHE", str(tmp_path / "empty-cache"))
    assert run_command("predict", "out", write_images(Path("later"), 1), "--out", "out") == 0
    digests = [compute_file_digest(path) for path in ("later/0.png", *Path().glob("labelled/*/*"))]
    assert list(get_image_store(load_model().encoder()).read(digests)) == digests[:1]
    assert read_report().count('title="labelled/') == 2
    shutil.rmtree("labelled")
    assert run_command("predict", "out", "later", "--out", "out") == 0 and "labelled/" not in read_report()


@pytest.mark.slow
def test_predict_imports_no_plotting_library():
    program = "import sys, tasclib.cli; tasclib.cli.main('predict out new --out out'.split()); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "Wrote predictions.csv" in output and not {"matplotlib", "seaborn"} & set(output.split())
