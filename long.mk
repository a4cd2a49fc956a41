.PHONY: test-long

# The tests that take too long for `make test`.
test-long: $(TEST_TOOLS)
	$(BIN)/pytest -m long --ignore tests/gpu
