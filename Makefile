# Aesara needs Python 3.10, 3.11 or 3.12. Choose one with `make PYTHON=python3.12 ...`.
SUPPORTED = import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))
PYTHON ?= $(shell for python in python3 python3.12 python3.11 python3.10; do \
	$$python -c '$(SUPPORTED)' 2>/dev/null && echo $$python && break; done)
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint format notebooks notebooks-check bench gpu clean

demo: $(VENV)/.core
	$(BIN)/python examples/eight_schools.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.lint
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

notebooks: $(VENV)/.notebooks
	$(BIN)/python notebooks/run.py

notebooks-check: $(VENV)/.notebooks
	$(BIN)/python notebooks/run.py --check

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks

gpu: $(VENV)/.test
	$(BIN)/python -m pytest -q -rs -m gpu
	$(BIN)/python -m benchmarks gpu

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "Python 3.10, 3.11 or 3.12 is needed."; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e .
	@touch $@

$(VENV)/.%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e '.[$*]'
	@touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache
