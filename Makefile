# `make demo` and `make test` need only Python 3.11 or later: they set up .venv themselves.

PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2

BIN := $(VENV)/bin
DEMO := examples/models.py:classifier

.PHONY: demo test test-all lint clean

demo: export MLIRPIPE_CACHE_DIR := build/demo-cache
demo: $(VENV)/installed-cuda
	@rm -rf build/demo-cache && mkdir -p build
	@printf '\n== Compile a small image classifier, check it, and time it beside eager PyTorch\n\n'
	$(BIN)/mlirpipe run $(DEMO)
	@printf '\n== See where the time goes\n\n'
	$(BIN)/mlirpipe profile $(DEMO) --depth 2 --html build/demo.html
	@printf '\n== Compile it for an A100, and check those kernels in the emulator\n\n'
	$(BIN)/mlirpipe run $(DEMO) --target sm_80 --emulate
	@printf '\n== Find the fastest precision of each of its layers, within an error of 2%%\n\n'
	$(BIN)/mlirpipe tune $(DEMO) --tolerance 0.02 -o build/demo-precisions.json
	@printf '\nThe report is build/demo.html. To try your own model: $(BIN)/mlirpipe run --help\n'

test: SELECTION := -m 'not slow'
test test-all: $(VENV)/installed-test
	@# Tests start hundreds of processes, each of which would otherwise compile the source again.
	$(BIN)/python -m compileall -q mlirpipe
	$(BIN)/lit --succinct --verbose --workers $(WORKERS) test/lit
	$(BIN)/pytest --quiet --numprocesses $(WORKERS) --dist worksteal --durations 10 $(SELECTION)

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

# torch goes first, at the version that the project is developed on. Otherwise pip takes the newest.
$(VENV)/installed-torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --disable-pip-version-check torch==2.13.0
	@touch $@

$(VENV)/installed-cuda $(VENV)/installed-test: $(VENV)/installed-%: pyproject.toml | $(VENV)/installed-torch
	$(BIN)/pip install --disable-pip-version-check --editable '.[$*]'
	@touch $@
