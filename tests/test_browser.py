"""Notebook 7 in JupyterLab in a real browser: the whole feedback loop by clicks."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from helpers import write_images
from playwright.sync_api import expect, sync_playwright

from tasclib import TASC

CHECKOUT = Path(__file__).parents[1]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
TIMEOUT_MS = 180_000
LAB_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]


@contextmanager
def open_jupyter_lab(project, theme="JupyterLab Light", parameters=None):
    """Yield a page on JupyterLab as `make lab` starts it, over a git copy of the notebooks in `project`.

    `parameters` are appended to the parameters cell of notebook 7.
    """
    shutil.copytree(CHECKOUT / "notebooks", project / "notebooks")
    append_parameters(project / "notebooks" / "07_your_data.ipynb", parameters or {})
    subprocess.run("git init -q && git add notebooks", shell=True, cwd=project, check=True)
    for name, values in (LAB_SETTINGS | {"apputils-extension/themes": {"theme": theme}}).items():
        path = project / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "jupyterlab", f"--config={CHECKOUT}/.jupyter/jupyter_lab_config.py"]
    command += ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--IdentityProvider.token=test"]
    command += ["--LabApp.extension_manager=readonly", "--LabApp.expose_app_in_browser=True"]
    variables = {f"JUPYTERLAB_{name.upper()}_DIR": str(project / name) for name in ("settings", "workspaces")}
    with subprocess.Popen(command, cwd=project, env=os.environ | variables) as server, sync_playwright() as playwright:
        try:
            while server.poll() is None and not is_listening(port):
                time.sleep(0.2)
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            page.set_default_timeout(TIMEOUT_MS)
            page.goto(f"http://127.0.0.1:{port}/?token=test")
            yield page
        finally:
            server.terminate()


def append_parameters(path, parameters):
    notebook = json.loads(path.read_text())
    cell = next(cell for cell in notebook["cells"] if "parameters" in cell["metadata"].get("tags", ()))
    lines = [f"\n{name} = {value!r}" for name, value in parameters.items()]
    cell["source"] = "".join(cell["source"] + lines).splitlines(keepends=True)
    path.write_text(json.dumps(notebook, indent=1, ensure_ascii=False) + "\n")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def run_all_cells(page):
    """Run the open notebook, and wait until it shows its conclusion. Fail if it shows an error."""
    page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.session?.kernel?.status == 'idle'")
    page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    notebook = page.locator(".jp-Notebook:visible")
    expect(notebook).to_contain_text(re.compile(r"Result\. |Traceback"), timeout=TIMEOUT_MS)
    assert "Traceback" not in notebook.inner_text()


def get_card_layout(cards):
    """Return each card's path and its position within the panel."""
    return cards.evaluate_all(
        """cards => cards.map(card => {
            const box = card.getBoundingClientRect(), panel = card.closest(".widget-vbox").getBoundingClientRect();
            return [card.querySelector("button").title, Math.round(box.x - panel.x), Math.round(box.y - panel.y)];
        })"""
    )


def test_corrections_by_clicks_survive_a_restart_and_a_larger_target(tmp_path, small_encoder):
    expect.set_options(timeout=60_000)
    output_directory = tmp_path / "notebooks" / "results" / "local" / "your_data"
    with open_jupyter_lab(tmp_path, parameters=small_encoder) as page:
        page.get_by_role("link", name="7. Your own images").click()  # on the overview
        page.get_by_role("heading", name="Look, and correct").wait_for()
        run_all_cells(page)
        cards, group = page.locator(".tasc-card:visible"), page.get_by_label("Show", exact=True)
        status = page.locator(".tasc-status")
        expect(cards).to_have_count(24)
        assert len(pd.read_csv(output_directory / "predictions.csv")) == 60

        layout = get_card_layout(cards)
        names = [Path(path).name for path, *_ in layout]
        page.get_by_label("A click labels an image as").fill("arrow")
        cards.nth(0).dblclick()
        cards.nth(1).click()
        expect(status).to_contain_text(f"{names[1]} is arrow. Saved.")
        page.get_by_label("A click labels an image as").fill("a new class with a long name")
        cards.nth(2).dblclick()
        expect(status).to_contain_text("There is no class")
        assert get_card_layout(cards) == layout
        page.get_by_role("button", name="Add class").click()
        expect(status).to_contain_text(f"{names[2]} is a new class with a long name. Saved.")
        assert get_card_layout(cards) == layout
        page.get_by_role("button", name="Undo").click()
        expect(status).to_contain_text(re.compile("Undid: .*a new class"))

        concept = next(text for text in group.locator("option").all_text_contents() if text.startswith("new:"))
        group.select_option(label=concept)
        expect(page.get_by_role("button", name="Accept")).to_be_enabled()
        page.get_by_label("Make this concept the class").fill("<b>spiky</b>")
        page.get_by_role("button", name="Accept").click()
        expect(status).to_contain_text("is now the class <b>spiky</b>. Saved.")

        page.locator(".widget-readout").fill("0")
        page.keyboard.press("Enter")
        expect(page.get_by_text("60 accepted, 0 unknown")).to_be_visible()
        model = TASC.load(output_directory / "model")
        assert model.corrections_.label.tolist() == ["arrow", "arrow", "<b>spiky</b>"] and model.threshold_ == 0
        assert [Path(path).name for path in model.corrections_.path[:2]] == names[:2]

        write_images(output_directory / "example" / "new", 3, start=100)
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        run_all_cells(page)
        expect(page.get_by_text("63 accepted, 0 unknown")).to_be_visible()
        expect(group).to_contain_text(re.compile(r"Corrected\s\(2\)"))
        page.get_by_role("button", name="Undo").click()
        expect(status).to_contain_text(re.compile("Undid: .*threshold.* Saved."))
        model = TASC.load(output_directory / "model")
        assert model.corrections_.label.tolist() == ["arrow", "arrow", "<b>spiky</b>"] and model.threshold_ > 0
        page.evaluate("jupyterapp.commands.execute('docmanager:save')")

        page.get_by_role("link", name="Open the report").click()
        section = page.frame_locator(".jp-HTMLViewer iframe").locator("section:has(summary)").first
        member_count = int(section.locator("summary").inner_text().split()[-1])
        expect(section.get_by_role("img")).to_have_count(8)
        section.locator("summary").click()
        expect(section.get_by_role("img")).to_have_count(member_count)
    assert subprocess.check_output(["git", "diff"], cwd=tmp_path, text=True) == ""
