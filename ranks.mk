.PHONY: ranks

# The tests of many ranks and several hosts that take too long for `make test`.
ranks: $(TEST_TOOLS)
	$(BIN)/pytest -m long --ignore tests/gpu
