PYTHON ?= python3
BIN := .venv/bin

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

bench: .venv/has-product
	$(BIN)/python benchmarks/products.py
	$(BIN)/python benchmarks/interfaces.py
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
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "analogsim needs Python 3.11 or later; name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/has-product: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
