# Longer runs of the conformance checks. docs/testing.md describes them.
TRANSFERS ?= 1000000
SEED ?= 0

.PHONY: simulate mutants

simulate: $(INSTALLED)
	$(BIN)/python -m fsmkv.testing.campaign --transfers $(TRANSFERS) --seed $(SEED)

mutants: $(TEST_TOOLS)
	$(BIN)/python tests/mutants/hunt.py $(MUTANTS)
