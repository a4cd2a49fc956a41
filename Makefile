# Every target sets up what it needs in .venv. They need Python 3.11 or newer and a C compiler.
# `make help` lists them, with those of tests/long.mk, from the comments that begin with ##.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TEST_TOOLS := $(VENV)/.test-tools
LINT_TOOLS := $(VENV)/.lint-tools
# Many tests only wait on timers, so there are more workers than cores. JOBS=0 runs them one by one.
JOBS ?= 4
SIDE_BY_SIDE = --numprocesses $(JOBS) --dist worksteal
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

##@ Every day
.PHONY: demo help test lint bench test-all

demo: $(INSTALLED) ## Run real prefill and decode processes (the default)
	$(BIN)/fsmkv run

help: ## List the targets
	@awk -F ':.* ## ' '/^##@/ { print "\n" substr($$0, 5) } /^[a-z].* ## / { printf "  %-19s%s\n", $$1, $$2 }' $(MAKEFILE_LIST)

test: JOBS = 6
test: $(TEST_TOOLS) ## The tests that are quick and need nothing large (JOBS)
	$(BIN)/pytest $(SIDE_BY_SIDE) -m 'not (needs or slow or long)'

lint: $(LINT_TOOLS) ## ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: rivals ## The benchmark beside its rivals (BENCH="-w A --json")
	@$(BIN)/python -m benchmarks $(BENCH)

EVERY_CHECK = lint test test-slow test-extras scenarios test-long test-gpu-double test-gpu signals-race model \
	churn properties explore simulate mutants soak test-transformers test-connector test-sglang-classes test-install \
	test-rdma test-arm test-asan test-tsan test-loaded
ALL_LOG = build/test-all.log

# It goes on after a failure, and takes a tenth of the transfers of `make simulate` and `make soak`.
# Of `make test-loaded` it runs one round.
test-all: SHELL := bash
test-all: ## Every check that this machine can run
	-.ci/prepare spin
	@mkdir -p $(dir $(ALL_LOG))
	@set -o pipefail; $(MAKE) --keep-going TRANSFERS=100000 ROUNDS=1 SOAK_TRANSFERS=50000 SOAK_FAULTS=20 \
		$(EVERY_CHECK) 2>&1 | tee $(ALL_LOG); \
		status=$$?; \
		echo; echo "Skipped:"; grep '^SKIPPED' $(ALL_LOG) | sort --unique; \
		echo; echo "Failed:"; grep -E '^(FAILED|ERROR) |^make.*\*\*\*' $(ALL_LOG); \
		exit $$status

# pip is the last thing that venv makes, so an attempt that failed is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("$(PYTHON) is older than 3.11. Name another: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml $(shell find fsmkv -name '*.[ch]') | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(TEST_TOOLS): tests/requirements.txt $(INSTALLED)
	$(BIN)/pip install --quiet --requirement $<
	touch $@

# mypy reads pytest and Hypothesis too, for fsmkv.testing.
$(LINT_TOOLS): tests/requirements-lint.txt $(TEST_TOOLS)
	$(BIN)/pip install --quiet --requirement $<
	touch $@

include tests/long.mk
