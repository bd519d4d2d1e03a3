PYTHON ?= python3
PORT ?= 9092
FAULTS ?= 200
SEED ?= 1
BIN := .venv/bin

.PHONY: demo test lint broker faults bench

demo: .venv/installed
	@$(BIN)/streamjoin demo

test: .venv/installed
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

broker:
	@exec $(PYTHON) -m tools.broker $(PORT)

faults: .venv/installed
	$(BIN)/python -m tests.faults $(FAULTS) $(SEED)

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
