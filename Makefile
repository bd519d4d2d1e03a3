PYTHON ?= python3
PORT ?= 9092
MQTT_PORT ?= 1883
POSTGRES_PORT ?= 5432
FAULTS ?= 200
SEED ?= 1
BIN := .venv/bin
KERNEL_TESTS := $(addprefix tests/test_,scanners.py mqtt_packets.py join_properties.py window_properties.py)

.PHONY: demo ci test bounds lint broker servers faults bench

demo: .venv/installed
	@$(BIN)/streamjoin demo

# The kernels' tests run once, under `bounds`.
ci: lint bounds
	$(MAKE) test ARGS='$(addprefix --ignore=,$(KERNEL_TESTS))'

# Bytecode and kernels are compiled first, or several of the tests' processes would each do it.
# Three processes suit two cores, since the tests on Kafka mostly wait.
# Reordered, the files with fewest tests would start last, and those take longest.
test: .venv/installed
	$(BIN)/python -m compileall -q streamjoin
	$(BIN)/python -m streamjoin.kernels
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

bounds: .venv/installed
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -n 2 --dist loadfile $(KERNEL_TESTS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

broker:
	@exec $(PYTHON) -m tools.broker $(PORT)

servers:
	@exec $(PYTHON) -m tools.servers $(MQTT_PORT) $(POSTGRES_PORT)

faults: .venv/installed
	$(BIN)/python -m tests.faults $(FAULTS) $(SEED)
	$(BIN)/python -m tests.connector_faults $(FAULTS) $(SEED)

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
