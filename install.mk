# Installs fsmkv as users do, in new environments outside the checkout. docs/install.md describes the checks.
# The CUDA, NIXL and PyTorch extras take gigabytes each. To go without them: make test-install INSTALL="-k 'not large'"
.PHONY: test-install

test-install: $(TEST_TOOLS)
	-.ci/prepare $(if $(filter aarch64,$(shell uname -m)),,gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
	$(BIN)/pip install --quiet 'build>=1.2' 'cibuildwheel>=3'
	$(BIN)/pytest tests/install --timeout=1800 $(INSTALL)
