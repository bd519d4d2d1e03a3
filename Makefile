PYTHON ?= python3
PORT ?= 9092
FAULTS ?= 200
SEED ?= 1
BIN := .venv/bin
KERNEL_TESTS := $(addprefix tests/test_,scanners.py mqtt_packets.py join_properties.py window_properties.py)

.PHONY: demo test bounds lint broker servers faults bench

demo: .venv/installed
	@$(BIN)/streamjoin demo

# More processes than two cores, since the tests on Kafka mostly wait.
# Many tests start a process, and where Python may write no bytecode, each would compile it anew.
test: .venv/installed
	$(BIN)/python -m compileall -q streamjoin
	$(BIN)/pytest -n 3 --dist loadfile

# A cached kernel has no checks, so these are compiled into a cache of their own.
bounds: .venv/installed
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=.cache/bounds $(BIN)/pytest -n 2 --dist loadfile $(KERNEL_TESTS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

broker:
	@exec $(PYTHON) -m tools.broker $(PORT)

servers:
	@exec $(PYTHON) -m tools.servers

faults: .venv/installed
	$(BIN)/python -m tests.faults $(FAULTS) $(SEED)
	$(BIN)/python -m tests.connector_faults $(FAULTS) $(SEED)

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
