PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
LOWEST_VENV ?= .venv-lowest
# Byte-compiling every installed module takes most of pip's time, and few are ever imported.
PIP_INSTALL = -m pip install -q --no-compile

.PHONY: demo test test-slow test-lowest lint benchmark

demo: $(VENV)/.installed
	$(BIN)/acritic train sac Pendulum-v1 --steps 20000

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -m "not slow"

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 -m slow

# Train, resume and export with the lowest version of each dependency that pyproject.toml allows.
test-lowest: $(LOWEST_VENV)/.installed-lowest
	$(LOWEST_VENV)/bin/pytest -q tests/test_smoke.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# acritic and its peers doing the same work. It takes about ten minutes, on a quiet machine.
benchmark: $(VENV)/.installed-dev .venv-peers/.installed
	$(BIN)/python benchmarks/throughput.py

.venv-peers/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install -q torch==2.13.0
	.venv-peers/bin/python -m pip install -q -r benchmarks/peers.txt
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python $(PIP_INSTALL) -e ".[dev]"
	touch $@ $(VENV)/.installed

$(LOWEST_VENV)/.installed-lowest: pyproject.toml
	$(PYTHON) -m venv $(LOWEST_VENV)
	$(LOWEST_VENV)/bin/python .ci/lowest_versions.py > $(LOWEST_VENV)/lowest.txt
	$(LOWEST_VENV)/bin/python $(PIP_INSTALL) -r $(LOWEST_VENV)/lowest.txt -e . pytest
	touch $@
