PYTHON ?= python3
BIN := .venv/bin
# Tests run in parallel with one thread each. Many wait for a server, so there is one more job than there are cores.
JOBS ?= $(shell $(PYTHON) -c 'import os; print(min(os.cpu_count() + 1, 8))')
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

.PHONY: demo test lint chaos bench

demo: .venv/product
	$(BIN)/plantwatch demo $(ARGS)

test: .venv/tools
	$(ONE_THREAD) $(BIN)/python deploy/with-services --if-installed $(BIN)/pytest -n $(JOBS) --dist worksteal $(ARGS)

lint: .venv/tools
	$(BIN)/ruff check . deploy/with-services
	$(BIN)/ruff format --check . deploy/with-services
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/tools
	$(ONE_THREAD) $(BIN)/python -m tests.chaos $(ARGS)

bench: .venv/peers .venv/frameworks/installed
	$(BIN)/python deploy/with-services $(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Python 3.15 or later is required: add PYTHON=/path/to/it")'
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	@touch $@ .venv/product

.venv/peers: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[bench]'
	@touch $@ .venv/tools .venv/product

# The libraries that Quix Streams pins have no builds for Python 3.15.
.venv/frameworks/installed: pyproject.toml | $(BIN)/pip
	python3.14 -m venv $(@D)
	$(@D)/bin/pip install --quiet --group frameworks
	@touch $@
