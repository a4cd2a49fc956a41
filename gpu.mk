# `make test` runs tests/gpu on a stand-in for CuPy. docs/gpu.md describes both of these.
# The extra that suits this machine's driver.
CUDA ?= cuda13

.PHONY: test-gpu test-gpu-double

# On a real GPU. Without one, each test that needs it is skipped with the reason.
test-gpu: $(TEST_TOOLS)
	[ $(CUDA) = cuda13 ] || $(BIN)/pip uninstall --quiet --yes cupy-cuda13x
	$(BIN)/pip install --quiet --editable '.[$(CUDA)]'
	FSMKV_TEST_GPU=1 $(BIN)/pytest tests/gpu -m ''

# Those on the stand-in that take too long for `make test`.
test-gpu-double: $(TEST_TOOLS)
	$(BIN)/pytest tests/gpu -m long
