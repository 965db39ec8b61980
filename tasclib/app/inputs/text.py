"""Reading a user's text file, within a size limit."""

from pathlib import Path

from tasclib.errors import InputError

MAX_BYTES = 256 * 2**20


def check_size(file: Path) -> None:
    """Raise InputError if a list or table is larger than `MAX_BYTES`."""
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_BYTES // 2**20} MB for a list or table")


def read_lines(file: Path) -> list[str]:
    """Read the lines of a UTF-8 file. Each keeps its line ending, which may be part of a quoted CSV cell."""
    message = f"{file} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, 'CSV UTF-8' or .xlsx)."
    try:
        check_size(file)
        with file.open(encoding="utf-8-sig", newline="") as stream:
            lines = stream.readlines()
    except UnicodeDecodeError as error:
        raise InputError(message) from error
    except OSError as error:
        raise InputError(f"Can't read {file}: {error.strerror}") from error
    if any("\0" in line for line in lines):  # as in UTF-16
        raise InputError(message)
    return lines
