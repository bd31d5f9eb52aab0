BIN := .venv/bin
IS_RECENT := -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null
PYTHON ?= $(shell python3 $(IS_RECENT) && echo python3 || echo python3.15)

.PHONY: demo test lint bench devices

demo: .venv/has-product
	$(BIN)/analogsim demo

test: .venv/has-test
	$(BIN)/python -m pytest

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-torch
	$(BIN)/python benchmarks/products.py
	$(BIN)/python benchmarks/interfaces.py
	$(BIN)/python benchmarks/torch_training.py
	$(BIN)/python benchmarks/link.py
	$(BIN)/python benchmarks/ensembles.py
	$(BIN)/python benchmarks/wires.py
	$(BIN)/python benchmarks/aihwkit_pcm.py
	$(BIN)/python benchmarks/pulses_speed.py
	$(BIN)/python benchmarks/twins.py speed
	$(BIN)/python benchmarks/fit_files.py
	$(BIN)/python benchmarks/explain.py
	$(BIN)/python benchmarks/footprint.py

devices: .venv/has-product
	$(BIN)/python docs/devices/generate.py

$(BIN)/python:
	@$(PYTHON) $(IS_RECENT) || { echo "analogsim needs Python 3.15 or later; install it, or name it, as in: make demo PYTHON=/path/to/python" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/is-recent: | $(BIN)/python
	@$(BIN)/python $(IS_RECENT) || { echo "analogsim needs Python 3.15 or later, and .venv has an older one; delete .venv and run this again" >&2; exit 1; }
	@touch $@

.venv/has-product: pyproject.toml | .venv/is-recent
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/has-%: pyproject.toml | .venv/is-recent
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
