"""Execute notebooks through papermill in a child process.

papermill changes its process's working directory, and a timeout must be able to terminate it.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tasclib.utils.progress import BATCH_VARIABLE
from tasclib.utils.storage import NOTEBOOKS, translate_write_errors

TIMEOUT_PREFIX = "timed out"
_PARENT_POLL_SECONDS = 0.2


class Execution(NamedTuple):
    """A notebook's name, the path of its executed copy, and its parameters."""

    notebook: str
    output_path: Path
    parameters: Mapping[str, Any]


def execute_notebook(
    notebook: str,
    output_path: Path,
    parameters: Mapping[str, Any],
    timeout: float | None = None,
    environment: Mapping[str, str] | None = None,
) -> str | None:
    """Call `execute_notebooks_sequentially` for one notebook."""
    return execute_notebooks_sequentially([Execution(notebook, output_path, parameters)], timeout, environment)


def execute_notebooks_sequentially(
    executions: Sequence[Execution], timeout: float | None = None, environment: Mapping[str, str] | None = None
) -> str | None:
    """Execute notebooks up to the first that fails, and return the reason for that failure, or None.

    They share a kernel, whose variables are cleared between them, because importing the libraries takes longer than
    most notebooks do. The log is written next to the first executed copy.

    Parameters
    ----------
    timeout : the limit for all `executions` together, in seconds.
    environment : additional environment variables of the kernel.
    """
    for execution in executions:
        with translate_write_errors(execution.output_path.parent):
            execution.output_path.unlink(missing_ok=True)
    requests = [(str(NOTEBOOKS / f"{name}.ipynb"), str(path), parameters) for name, path, parameters in executions]
    command = [sys.executable, "-m", __name__]
    variables = {**os.environ, BATCH_VARIABLE: "1", **(environment or {})}
    log_path = executions[0].output_path.with_suffix(".log")
    with (
        open(log_path, "wb") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=variables) as child,
    ):
        assert child.stdin
        child.stdin.write(json.dumps(requests).encode() + b"\n")
        child.stdin.flush()
        try:
            exit_status = child.wait(timeout)
        except subprocess.TimeoutExpired:
            return f"{TIMEOUT_PREFIX} after {timeout:g} s"
    if exit_status == 0:
        return None
    last_line = log_path.read_text("utf-8", errors="replace").strip().rpartition("\n")[2]
    cause = f"killed by signal {-exit_status}" if exit_status < 0 else last_line
    started_paths = [execution.output_path for execution in executions if execution.output_path.exists()]
    return f"failed ({cause}): see {started_paths[-1] if started_paths else log_path}"


def _exit_with_parent() -> None:
    """Exit once standard input closes, as it does when the parent times out or dies. The kernel then exits too.

    The read must not block: on Windows, a pending read of standard input deadlocks imports of extension modules.
    """
    os.set_blocking(0, False)
    while True:
        with suppress(BlockingIOError):
            os.read(0, 1)
            os._exit(1)
        time.sleep(_PARENT_POLL_SECONDS)


def _create_kernel_manager(socket_directory: str) -> Any:
    """Create a manager whose kernel runs this interpreter: without kernel directories, "python3" can be no other.

    Kernels that start together race for TCP ports, so sockets in a private directory are used on POSIX.
    """
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager

    options: dict[str, Any] = {"transport": "ipc", "ip": f"{socket_directory}/kernel"} if os.name == "posix" else {}
    return AsyncKernelManager(**options, kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))


def _escape_braces(path: str) -> str:
    """Escape a path for papermill, which treats it as a format string."""
    return path.replace("{", "{{").replace("}", "}}")


def _execute_requests() -> None:
    requests = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    import nbclient
    import papermill
    from jupyter_core.utils import run_sync
    from nbformat.v4 import new_code_cell, new_notebook

    # The length of a socket's path is limited, and TMPDIR may be long.
    with tempfile.TemporaryDirectory(dir="/tmp" if os.name == "posix" else None) as socket_directory:
        manager = _create_kernel_manager(socket_directory)
        options = {"kernel_name": "python3", "km": manager, "progress_bar": False, "stderr_file": sys.stderr}
        try:
            for input_path, output_path, parameters in requests:
                if manager.has_kernel:
                    nbclient.execute(new_notebook(cells=[new_code_cell("get_ipython().reset()")]), km=manager)
                papermill.execute_notebook(
                    _escape_braces(input_path), _escape_braces(output_path), parameters, **options
                )
        except papermill.PapermillExecutionError as error:
            sys.exit(f"\n{error.ename}: {' '.join(error.evalue.split())}")  # the parent reads the log's last line
        finally:
            if manager.has_kernel:
                run_sync(manager.shutdown_kernel)(now=True)


if __name__ == "__main__":
    _execute_requests()
