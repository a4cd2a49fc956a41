# vLLM has an environment of its own, which borrows PyTorch, pytest and fsmkv from the usual one.
.PHONY: test-connector test-vllm bench-vllm

VLLM_VENV ?= .venv-vllm
VLLM_TESTS := tests/vllm_connector
VLLM_PIP := $(VLLM_VENV)/bin/pip install --quiet --no-compile --no-warn-conflicts
VLLM_PYTHON := PYTHONDONTWRITEBYTECODE= $(VLLM_VENV)/bin/python
VLLM_PYTEST := $(VLLM_PYTHON) -m pytest --confcutdir $(VLLM_TESTS)
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

test-connector: $(VLLM_VENV)/.importable
	$(VLLM_PYTEST) $(VLLM_TESTS) --ignore $(VLLM_TESTS)/test_real_servers.py

test-vllm: test-connector $(VLLM_VENV)/.serving
	$(VLLM_PYTEST) $(VLLM_TESTS)/test_real_servers.py

bench-vllm: $(VLLM_VENV)/.serving
	$(VLLM_PYTHON) $(VLLM_TESTS)/first_token.py

# With their dependencies, these would bring gigabytes of CUDA.
$(VLLM_VENV)/.importable: $(VLLM_TESTS)/requirements.txt | $(TEST_TOOLS)
	$(BIN)/python -m venv $(VLLM_VENV)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(VLLM_PYTHON) $(SITE))/borrowed.pth"
	$(VLLM_PIP) --requirement $<
	$(VLLM_PIP) --no-deps vllm==0.35.0 xgrammar==0.2.9
	touch $@

# vLLM lists what it needs on any device first, and then PyTorch and the CUDA packages.
$(VLLM_VENV)/.serving: $(VLLM_VENV)/.importable
	$(VLLM_PYTHON) -c 'from importlib.metadata import requires; print(*requires("vllm"), sep="\n")' \
		| sed '/^torch==/,$$d; /^xgrammar/d' > $@.txt
	$(VLLM_PIP) --requirement $@.txt torch==2.13.0 vllm-router==0.1.17
	$(VLLM_PIP) --no-deps nixl==1.5.1 nixl-cu12==1.5.1
	touch $@
