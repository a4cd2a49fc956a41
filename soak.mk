# Four runs with faults, which share the transfers and the faults evenly. docs/run.md describes them.
SOAK_TRANSFERS ?= 500000
SOAK_FAULTS ?= 200
SEED ?= 0

SOAK_1 = --transport shm --prefill tp=2 --layerwise
SOAK_2 = --transport tcp --decode tp=2 --layerwise --push
SOAK_3 = --transport shm --prefill pp=2 --decode tp=2 --chunk-tokens 512 --push
SOAK_4 = --transport tcp --prefill tp=2 --decode pp=2
SOAKS = soak-1 soak-2 soak-3 soak-4

.PHONY: soak $(SOAKS)

soak: $(SOAKS)

$(SOAKS): soak-%: $(INSTALLED)
	$(BIN)/fsmkv run --model tiny --pool-tokens 4096 $(SOAK_$*) --seed $$((4 * $(SEED) + $*)) \
		--requests $$((($(SOAK_TRANSFERS) + 3) / 4)) --faults $$((($(SOAK_FAULTS) + 3) / 4))
