"""The `tasc` command. Each subcommand imports what it needs, so that help and dry runs stay quick."""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter

from tasclib.cli import application, research, sweeps
from tasclib.errors import InputError

COMMANDS: dict[str, Callable[..., int | None]] = {
    "demo": research.run_demo,
    "adapt": application.adapt_model,
    "predict": application.predict_images,
    "review": application.write_review_table,
    "correct": application.correct_model,
    "sweep": sweeps.run_sweep,
    "status": sweeps.show_status,
    "merge": sweeps.merge_directory,
    "study": research.run_study,
    "tables": research.build_tables,
    "compare": research.compare_runs,
    "data": research.prepare_dataset,
    "bench": research.run_benchmarks,
}


def parse_command(argv: Sequence[str] | None = None) -> Callable[[], int | None]:
    """Parse a command line without running it, and return the command bound to its arguments.

    A command's signature defines its arguments, and its docstring is its help.
    """
    app = App(
        name="tasc",
        help="Universal domain adaptation with CLIP.",
        help_format="plaintext",
        version=lambda: f"tasclib {version('tasclib')}",
        default_parameter=Parameter(negative=(), allow_repeating=False, json_list=False, json_dict=False),
    )
    for index, (name, function) in enumerate(COMMANDS.items()):
        app.command(function, name=name, sort_key=index)
    tokens = sys.argv[1:] if argv is None else list(argv)
    if not tokens:
        raise InputError(f"A command is required: {', '.join(COMMANDS)}. See `tasc --help`.")
    try:
        command, arguments, _ = app.parse_args(tokens, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        raise InputError(" ".join(str(error).split())) from None
    return partial(command, *arguments.args, **arguments.kwargs)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 1 if runs failed, 2 for invalid input, 130 if interrupted."""
    warnings.formatwarning = lambda message, *_, **__: f"tasc: warning: {message}\n"
    try:
        return parse_command(argv)() or 0
    except BrokenPipeError:
        return 0
    except (InputError, FloatingPointError, OSError) as error:
        print(f"tasc: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
