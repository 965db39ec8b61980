"""Declare the present code of the built-in methods as released: `python -m tasclib.experiments.released_code`.

The stored records of each method's version then count as this code's. Run it only after tests/test_rerun.py has
passed, or after raising the version of each method whose results changed.
"""

import json
from typing import Any

from tasclib.settings.code_version import RELEASED_CODE_FILE, read_method_code
from tasclib.settings.methods import METHODS
from tasclib.utils.storage import compute_digest, write_text


def describe_present_code() -> dict[str, Any]:
    """Return the contents of `released_code.json` for the code on disk.

    "methods" has each method's version with the digest of its import closure, and "modules" each module's digest.
    """
    methods = {}
    modules: dict[str, str] = {}
    for name, spec in METHODS.items():
        digests = read_method_code(name, spec.presets[-1]).digests
        methods[name] = {"version": spec.version, "digest": compute_digest(digests)}
        modules |= digests
    return {"methods": methods, "modules": modules}


if __name__ == "__main__":
    write_text(RELEASED_CODE_FILE, json.dumps(describe_present_code(), indent=1, sort_keys=True) + "\n")
    print(f"Wrote {RELEASED_CODE_FILE}")
