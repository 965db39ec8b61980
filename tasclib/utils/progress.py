"""Progress bars and log lines, for a terminal, a log file or a notebook."""

import os
import sys
from functools import cache
from typing import Any

BATCH_VARIABLE = "TASC_BATCH"  # set in non-interactive kernels, where a widget would show nothing
_DELAY_SECONDS = 2
_MAX_LOG_REDRAWS = 20


def _is_interactive_notebook() -> bool:
    return "ipykernel" in sys.modules and BATCH_VARIABLE not in os.environ


def create_progress_bar(description: str, total: int, initial: int = 0) -> Any:
    """Create a tqdm bar of `total` steps, starting at `initial`. It appears only after two seconds."""
    options: dict[str, Any] = {"desc": description, "total": total, "initial": initial, "delay": _DELAY_SECONDS}
    if _is_interactive_notebook():
        from tqdm.auto import tqdm as notebook_bar

        return notebook_bar(**options)
    from tqdm import tqdm

    if not sys.stderr.isatty():
        options |= {"miniters": max(1, total // _MAX_LOG_REDRAWS), "mininterval": 2, "maxinterval": 1800}
    return tqdm(**options)


@cache
def log_once(text: str) -> None:
    """Print a line, the first time only. In Jupyter it goes to standard output, since standard error is red."""
    print(text, file=sys.stdout if _is_interactive_notebook() else sys.stderr, flush=True)
