# The node daemon's longer checks. docs/daemon.md describes them.
KILLS ?= 1000
SEED ?= 0

.PHONY: model churn

model:
	$(PYTHON) tests/models/check_daemon.py

churn: $(TEST_TOOLS)
	PYTHONPATH=tests OPENBLAS_NUM_THREADS=1 $(BIN)/python -m support.churn --kills $(KILLS) --seed $(SEED)
