"""The commit and the package versions that a record stores."""

import json
import platform
import subprocess
from functools import cache
from importlib import metadata

from tasclib.utils.storage import CHECKOUT

_PACKAGES = ("tasclib", "torch", "torchvision", "open_clip_torch", "peft", "numpy", "scikit-learn", "pillow")


@cache
def get_commit() -> str | None:
    """Return the checkout's commit, marked if the library has changes, or the commit that pip installed."""
    if CHECKOUT is None:
        origin = json.loads(metadata.distribution("tasclib").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    try:
        head, changes = (
            subprocess.check_output(["git", *arguments], cwd=CHECKOUT, text=True, stderr=subprocess.DEVNULL).strip()
            for arguments in (["rev-parse", "HEAD"], ["status", "--porcelain", "--untracked-files=no", "tasclib"])
        )
    except OSError, subprocess.CalledProcessError:
        return None
    return head + ("-dirty" if changes else "")


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that affect results."""
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in _PACKAGES}
