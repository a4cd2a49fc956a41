# Every target sets up what it needs in .venv. They need Python 3.11 or newer and a C compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TEST_TOOLS := $(VENV)/.test-tools
# Many tests only wait on timers, so there are more workers than cores. JOBS=0 runs them one by one.
JOBS ?= 4
SIDE_BY_SIDE = --numprocesses $(JOBS) --dist worksteal

.PHONY: demo test properties lint

demo: $(INSTALLED)
	$(BIN)/fsmkv run

test: $(TEST_TOOLS)
	$(BIN)/pytest $(SIDE_BY_SIDE)

properties: $(TEST_TOOLS)
	$(BIN)/pytest tests/core tests/fuzz --hypothesis-profile=long --timeout=0

lint: $(TEST_TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml $(shell find fsmkv -name '*.[ch]') | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(TEST_TOOLS): $(INSTALLED)
	$(BIN)/pip install --quiet --requirement tests/requirements.txt
	touch $@

-include bench.mk conformance.mk daemon.mk explore.mk fuzz.mk gpu.mk hardship.mk install.mk long.mk signals.mk soak.mk transformers.mk transports.mk vllm.mk
