# The newest Python gets the newest packages. Choose another with `make PYTHON=python3.12 ...`.
PYTHON ?= $(shell for python in python3.14 python3.13 python3.12 python3.11 python3.10 python3; do \
	$$python -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null \
	&& echo $$python && break; done)
VENV ?= .venv
BIN = $(VENV)/bin
LINT = $(VENV)/lint/bin
PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile
PIP = $(BIN)/python -m pip install -q --disable-pip-version-check

.PHONY: demo test test-oldest lint format notebooks notebooks-check bench gpu clean

demo: $(VENV)/.core
	$(BIN)/python examples/eight_schools.py

test: $(VENV)/.test
	$(PYTEST)

# A quick subset on the oldest packages, which need `PYTHON=python3.10` and a `VENV` of their own.
test-oldest: | $(BIN)/python
	$(PIP) -c .ci/oldest.txt -e '.[test]'
	$(PYTEST) tests/backend/test_importing.py tests/backend/test_numpy2.py tests/io tests/views tests/test_docs.py

lint: $(LINT)/ruff
	$(LINT)/ruff check .
	$(LINT)/ruff format --check .
	$(LINT)/mypy
	$(LINT)/lint-imports

format: $(LINT)/ruff
	$(LINT)/ruff check --fix .
	$(LINT)/ruff format .

# The linters have an environment of their own, as they hold NumPy back.
$(LINT)/ruff: setup.cfg
	$(MAKE) VENV=$(VENV)/lint $(VENV)/lint/.lint
	@touch $@

notebooks: $(VENV)/.notebooks
	$(BIN)/python notebooks/run.py

notebooks-check: $(VENV)/.notebooks
	$(BIN)/python notebooks/run.py --check

# PGMax is installed bare, as it would bring TensorFlow for its examples.
bench: $(VENV)/.bench
	$(PIP) --no-deps pgmax
	$(BIN)/python -m benchmarks

# The benchmark comes first and runs alone, so that a failed test costs no figures.
gpu: $(VENV)/.test
	@if command -v nvidia-smi >/dev/null; then $(PIP) -e '.[cuda]' numpyro; fi
	$(BIN)/python -m benchmarks gpu; timed=$$?; \
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTEST) -rs -m gpu && exit $$timed

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "Python 3.10 or later is needed, with its venv module."; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: setup.cfg | $(BIN)/python
	$(PIP) -e .
	@touch $@

$(VENV)/.%: setup.cfg | $(BIN)/python
	$(PIP) -e '.[$*]'
	@touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache
