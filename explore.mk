# `make explore` visits every interleaving of one P and one D, in each configuration of the full search.
.PHONY: explore

explore: $(INSTALLED)
	$(BIN)/python -m fsmkv.testing.search
