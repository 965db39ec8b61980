# The version in .python-version, if it is installed: every dependency has a build for it.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
IN_PARALLEL := --numprocesses auto --maxprocesses 4 --dist worksteal
SHOWN := 01_data_prep 02_search 03_refinement 08_tasc_plus 09_suite

.PHONY: install demo test test-all test-lowest lock lint lab results bench

install: $(VENV)/.installed

# The environment counts as installed only once pip has succeeded, so a failed one is made again.
$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || { \
		echo "tasclib needs Python 3.14 or later, and $(PYTHON) is $$($(PYTHON) --version 2>&1)." \
			"Name a newer one, as in: make PYTHON=python3.14" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/tasc demo

test: install
	$(BIN)/pytest $(IN_PARALLEL) -m "not slow"

# Adds the tests that need a real encoder, a kernel, a browser or Slurm.
test-all: test
	$(BIN)/pytest $(IN_PARALLEL) -m slow

# The tests with the lowest version of each dependency that pyproject.toml allows.
test-lowest: install
	$(BIN)/uv venv --clear --python $(BIN)/python $(VENV)/lowest
	$(BIN)/uv pip install --python $(VENV)/lowest --resolution lowest-direct --editable ".[test]"
	$(VENV)/lowest/bin/pytest $(IN_PARALLEL)

# Pin the versions that are installed now, with what other systems need besides.
lock: install
	$(BIN)/uv pip freeze --python $(VENV) --exclude-editable > $(VENV)/installed.txt
	$(BIN)/uv pip compile pyproject.toml --extra test --universal --python-version 3.14 --quiet \
		--constraint $(VENV)/installed.txt --no-annotate --custom-compile-command "make lock" -o requirements.lock

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/nbstripout --verify notebooks/*.ipynb
	$(BIN)/lint-imports
	$(BIN)/mypy tasclib

lab: install
	$(BIN)/jupyter lab --config=$(CURDIR)/.jupyter/jupyter_lab_config.py

# Every unfinished fast run that the data allow, the seven short LoRA runs, and executed notebooks for readers.
results: install
	$(BIN)/tasc study shapes --no-tables --results-dir results
	$(BIN)/tasc study review --no-tables --results-dir results
	$(BIN)/tasc sweep all --results-dir results
	mkdir -p results/notebooks
	for name in $(SHOWN); do \
		TASC_BATCH=1 $(BIN)/papermill --no-progress-bar notebooks/$$name.ipynb results/notebooks/$$name.ipynb || exit 1; \
	done

bench: install
	$(BIN)/tasc bench --results-dir results
