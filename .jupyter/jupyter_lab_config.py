"""For `make lab`: open on the overview, and save the project's own notebooks without their outputs."""

import subprocess

c = get_config()  # noqa: F821 (Jupyter defines it)
c.LabApp.default_url = "/lab/tree/notebooks/00_overview.ipynb"

_listing = subprocess.run(["git", "ls-files", "notebooks"], capture_output=True, text=True)
TRACKED = set(_listing.stdout.splitlines())


def strip_outputs(model: dict, path: str, **_: object) -> None:
    """Keep `git status` clean after a tracked notebook is run. A copy under another name retains its outputs."""
    if model["type"] != "notebook" or path.strip("/") not in TRACKED:
        return
    notebook = model["content"]
    notebook["metadata"] = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    for cell in notebook["cells"]:
        tags = cell["metadata"].get("tags")
        cell["metadata"] = {"tags": tags} if tags else {}
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)


c.FileContentsManager.pre_save_hook = strip_outputs
