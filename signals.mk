# `make test` follows one step in twenty of the racing producer's million. This follows them all.
.PHONY: signals-race

signals-race: $(TEST_TOOLS)
	FSMKV_RACE_STRIDE=1 $(BIN)/pytest tests/signals/test_c_producer.py -k million --timeout=900
