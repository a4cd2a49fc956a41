# The Transformers integration, and its example on a real model of 270 MB from the Hub. MODEL names another.
.PHONY: test-transformers

test-transformers: $(TEST_TOOLS)
	$(BIN)/pip install --quiet 'transformers>=5.27'
	FSMKV_TEST_MODEL=$(MODEL) $(BIN)/pytest tests/huggingface --timeout=600
