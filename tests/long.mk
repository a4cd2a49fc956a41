# The targets beyond the everyday ones. The Makefile includes this, so they run from the repository's root.
EXTRA_TOOLS := $(VENV)/.extra-tools
SEED ?= 0
FIND_HEADERS := import sysconfig; print(sysconfig.get_path("include"))

##@ Installing
.PHONY: rivals extras

LIST_RIVALS := from benchmarks.suite import PACKAGES; [print(*p.pip_arguments) for p in PACKAGES]

# Most go without their dependencies: NIXL alone asks for a PyTorch of several gigabytes that it does not need here.
rivals: $(INSTALLED) ## Install the benchmark's rivals
	@$(BIN)/python -c '$(LIST_RIVALS)' | while read -r rival; do \
		$(BIN)/pip install --quiet --only-binary :all: $$rival >&2 \
			|| echo "$$rival could not be installed, for the reason above. The benchmark will skip it." >&2; \
	done

extras: $(EXTRA_TOOLS) rivals ## Install every optional library, and see that the transports start
	@for library in ucx nixl mpi; do \
		$(BIN)/python -c "import fsmkv; fsmkv.Engine(transport='$$library').close()" || exit; \
	done

$(EXTRA_TOOLS): tests/requirements-extras.txt $(TEST_TOOLS)
	$(BIN)/pip install --quiet --requirement $<
	touch $@

##@ Longer tests (docs/testing.md)
.PHONY: test-slow test-extras test-long test-loaded scenarios signals-race churn test-install soak

test-slow: $(TEST_TOOLS) ## The tests that take several seconds each
	$(BIN)/pytest $(SIDE_BY_SIDE) -m 'slow and not needs and not long'

test-extras: extras ## The tests that need PyTorch, CuPy, Chromium, UCX, NIXL, MPI or a rival
	$(BIN)/pytest $(SIDE_BY_SIDE) -m 'needs and not long'

test-long: $(EXTRA_TOOLS) ## The tests that take too long for CI
	$(BIN)/pytest -m long --ignore tests/gpu

LOADED_TESTS ?= tests
ROUNDS ?= 20
BUSY_LOOPS ?= $(shell nproc)

# It goes on after a failure, and ends by counting the rounds in which each test failed.
# Each loop ends when the shell does, however that ends.
test-loaded: $(EXTRA_TOOLS) ## Rounds of CI's tests on a busy machine (ROUNDS, LOADED_TESTS)
	@rm -rf build/loaded && mkdir -p build/loaded
	@for loop in $$(seq $(BUSY_LOOPS)); do while kill -0 $$$$ 2>/dev/null; do :; done & done; \
	status=0; \
	for round in $$(seq $(ROUNDS)); do \
		$(BIN)/pytest $(SIDE_BY_SIDE) --timeout=600 $(LOADED_TESTS) >build/loaded/$$round.log 2>&1 || status=1; \
		echo "build/loaded/$$round.log: $$(tail -n 1 build/loaded/$$round.log)"; \
	done; \
	sed -nE 's/ - .*//; /^(FAILED|ERROR) tests/p' build/loaded/*.log | sort | uniq --count; \
	exit $$status

API_TESTS = tests/api/test_transfers.py tests/api/test_ready.py tests/api/test_many_sources.py

# A killed rank ends an MPI job, so MPI takes only the tests whose engines share a process.
scenarios: extras ## The scenarios over UCX, NIXL and MPI
	FSMKV_TEST_TRANSPORTS=ucx $(BIN)/pytest $(SIDE_BY_SIDE) $(API_TESTS) tests/scenarios
	FSMKV_TEST_TRANSPORTS=nixl $(BIN)/pytest $(SIDE_BY_SIDE) $(API_TESTS) tests/scenarios
	FSMKV_TEST_TRANSPORTS=nixl-direct $(BIN)/pytest $(SIDE_BY_SIDE) tests/scenarios
	FSMKV_TEST_TRANSPORTS=mpi $(BIN)/pytest $(SIDE_BY_SIDE) $(API_TESTS)

signals-race: $(TEST_TOOLS) ## Every one of the racing layer producer's million steps
	FSMKV_RACE_STRIDE=1 $(BIN)/pytest tests/signals/test_c_producer.py -k million --timeout=900

KILLS ?= 1000

churn: $(TEST_TOOLS) ## The node daemon, while its workers are killed (KILLS, SEED)
	PYTHONPATH=tests OPENBLAS_NUM_THREADS=1 $(BIN)/python -m support.churn --kills $(KILLS) --seed $(SEED)

# The CUDA, NIXL and PyTorch extras take gigabytes each. To go without them: make test-install INSTALL="-k 'not large'"
test-install: $(TEST_TOOLS) ## Every way to install, in new environments (INSTALL)
	-.ci/prepare
	$(BIN)/pip install --quiet 'build>=1.2' 'cibuildwheel>=3'
	$(BIN)/pytest tests/install --timeout=1800 $(INSTALL)

SOAK_TRANSFERS ?= 500000
SOAK_FAULTS ?= 200
SOAK_1 = --model tiny --transport shm --prefill tp=2 --layerwise
SOAK_2 = --model tiny --transport tcp --decode receivers=2 --layerwise --push
SOAK_3 = --model hybrid --transport shm --prefill pp=2 --decode cp=2 --chunk-tokens 512 --push
SOAK_4 = --model tiny --transport tcp --prefill cp=2 --decode pp=2,receivers=2
SOAKS = soak-1 soak-2 soak-3 soak-4
# The runs share the faults evenly. Of the requests, those in which one costs less take more, in percent.
SOAK_SHARES = 58 26 9 7

soak: $(SOAKS) ## Real processes under faults (SOAK_TRANSFERS, SOAK_FAULTS, SEED)

# `make -j2 soak` fills two cores. With more runs than cores, calm requests time out.
.PHONY: $(SOAKS)
$(SOAKS): soak-%: $(INSTALLED)
	$(BIN)/fsmkv run --pool-tokens 4096 $(SOAK_$*) --seed $$((4 * $(SEED) + $*)) \
		--requests $$(($(SOAK_TRANSFERS) * $(word $*,$(SOAK_SHARES)) / 100)) --faults $$((($(SOAK_FAULTS) + 3) / 4))

##@ Simulation and models (docs/testing.md)
.PHONY: properties simulate explore mutants model
TRANSFERS ?= 1000000

properties: $(TEST_TOOLS) ## The property tests, with many more examples and fresh seeds
	$(BIN)/pytest tests/core tests/fuzz --hypothesis-profile=long --timeout=0

simulate: $(INSTALLED) ## Simulated transfers under faults (TRANSFERS, SEED)
	$(BIN)/python -m fsmkv.testing.campaign --transfers $(TRANSFERS) --seed $(SEED)

explore: $(INSTALLED) ## Every interleaving of one P and one D
	$(BIN)/python -m fsmkv.testing.search

mutants: $(TEST_TOOLS) ## Plant bugs, and see that the checks find each (MUTANTS)
	$(BIN)/python tests/mutants/hunt.py $(MUTANTS)

model: ## The Spin model of the node daemon
	$(PYTHON) tests/models/check_daemon.py

##@ Sanitizers and fuzzing
.PHONY: test-asan test-tsan fuzz fuzz-compiler
# Python never frees all that it has, so leak reports are off; the fuzzers check for leaked pools themselves.
# The default quarantine fills with tiny allocations, and then takes over a gigabyte.
ASAN_SETTINGS := detect_leaks=0:allocator_may_return_null=1:malloc_context_size=8:quarantine_size_mb=32
ASAN_TESTS ?= tests
# Many other tests race on purpose: they watch a cache being filled, or fill the same blocks over and over.
# The burst starts no job in C, and its 320 MiB of messages crawl under this sanitizer.
TSAN_TESTS ?= tests/hardship/test_threads.py tests/node/test_atomics.py tests/node/test_workers.py tests/signals/test_word_producer.py \
	$(addprefix tests/api/test_,copies.py transfers.py unlinks.py outcomes.py) tests/transports/test_windows.py tests/board \
	tests/gpu/test_device_launches.py tests/gpu/test_device_events.py tests/scenarios/test_recorded_stalls.py \
	--deselect tests/api/test_transfers.py::test_a_burst_of_large_aux_keeps_its_link

test-asan: ## The tests under AddressSanitizer (ASAN_TESTS)
test-asan: SANITIZERS := address,undefined
test-asan: CHOICE = $(ASAN_TESTS)
test-tsan: ## The C threads under ThreadSanitizer (TSAN_TESTS)
test-tsan: SANITIZERS := thread
test-tsan: CHOICE = $(TSAN_TESTS)

# They run in a copy of the tree, so that every process that a test starts finds the sanitized extension.
# Reports go to files, since a test may kill the process that made one, or never read what it wrote.
# UCX's cma probes a peer by reading into the very iovec that describes the read, and ASan crashes on what it finds there.
test-asan test-tsan: test-%: $(EXTRA_TOOLS)
	rm -rf build/$* && mkdir -p build/$*/reports
	cp -R fsmkv benchmarks tests examples docs specs README.md CHANGELOG.md pyproject.toml Makefile .ci build/$*
	$(CC) -shared -fPIC -std=gnu11 -O1 -g -fno-omit-frame-pointer -fsanitize=$(SANITIZERS) \
		-fno-sanitize-recover=undefined -I"$$($(BIN)/python -c '$(FIND_HEADERS)')" \
		fsmkv/native/*.c -o build/$*/fsmkv/native/_native.abi3.so
	cd build/$* && reports=log_path=$$PWD/reports/$* && \
		LD_PRELOAD="$$($(CC) -print-file-name=lib$*.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		PYTHONPATH=$$PWD PYTHONMALLOC=malloc OPENBLAS_NUM_THREADS=1 \
		UCX_TLS=^cma ASAN_OPTIONS=$$reports:$(ASAN_SETTINGS) \
		UBSAN_OPTIONS=$$reports:print_stacktrace=1 \
		TSAN_OPTIONS=$$reports:die_after_fork=0 \
		$(abspath $(BIN))/pytest $(SIDE_BY_SIDE) --timeout=600 -m 'not long and not not_under_sanitizers' $(CHOICE); \
		status=$$?; ! grep -rh '' reports && exit $$status

# To replay a finding: make fuzz-native FUZZ_INPUT=build/fuzz/native-crash-...
FUZZ_SECONDS ?= 600
FUZZ_VENV ?= .venv-fuzz
FUZZ_DIR ?= build/fuzz
FUZZ_CC ?= clang

FUZZ_PYTHON := $(FUZZ_VENV)/bin/python
FUZZ_TOOLS := $(FUZZ_VENV)/.installed
FUZZ_EXTENSION := $(FUZZ_DIR)/_native.abi3.so
FUZZ_RUNS := fuzz-messages fuzz-native fuzz-board
FUZZ_SEARCH = -max_total_time=$(FUZZ_SECONDS) -max_len=1024 -len_control=0 $(FUZZ_DIR)/$*-corpus
FUZZ_ENVIRONMENT := PYTHONPATH=.:tests OPENBLAS_NUM_THREADS=1 UBSAN_OPTIONS=print_stacktrace=1 ASAN_OPTIONS=$(ASAN_SETTINGS)

LIST_DEPENDENCIES := import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")
FIND_SANITIZER := import atheris; print(atheris.path() + "/asan_with_fuzzer.so")

fuzz: $(FUZZ_EXTENSION) ## The decoder, the board and the C entry points under atheris (FUZZ_SECONDS)
	@$(MAKE) --no-print-directory --jobs=$(words $(FUZZ_RUNS)) --keep-going $(FUZZ_RUNS)

# With Python's own allocator, ASan would miss the extension's use of a freed object.
fuzz-native fuzz-board: FUZZ_ENVIRONMENT += PYTHONMALLOC=malloc

.PHONY: $(FUZZ_RUNS)
$(FUZZ_RUNS): fuzz-%: $(FUZZ_EXTENSION)
	@mkdir -p $(FUZZ_DIR)/$*-corpus
	@echo "Fuzzing $*. The log is $(FUZZ_DIR)/$*.log"
	@LD_PRELOAD="$$($(FUZZ_PYTHON) -c '$(FIND_SANITIZER)')" $(FUZZ_ENVIRONMENT) \
		$(FUZZ_PYTHON) tests/fuzz/run_atheris.py $* $(FUZZ_EXTENSION) \
		-timeout=60 -rss_limit_mb=4096 -artifact_prefix=$(FUZZ_DIR)/$*- $(or $(FUZZ_INPUT),$(FUZZ_SEARCH)) \
		>$(FUZZ_DIR)/$*.log 2>&1 || { grep -v '^#[0-9]' $(FUZZ_DIR)/$*.log | tail -n 120; exit 1; }
	@echo "No finding in $*: $$(grep -E 'DONE|^Executed' $(FUZZ_DIR)/$*.log)"

# The sanitizers' runtime comes with atheris, and is preloaded.
$(FUZZ_EXTENSION): $(wildcard fsmkv/native/*.[ch]) tests/long.mk $(FUZZ_TOOLS) | fuzz-compiler
	mkdir -p $(FUZZ_DIR)
	$(FUZZ_CC) -shared -fPIC -std=gnu11 -O1 -g -fno-omit-frame-pointer \
		-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all -fno-sanitize-link-runtime \
		-I"$$($(FUZZ_PYTHON) -c '$(FIND_HEADERS)')" fsmkv/native/*.c -o $@

# fsmkv itself is not installed here, since that would rebuild the extension in the source tree.
$(FUZZ_TOOLS): pyproject.toml | fuzz-compiler
	$(PYTHON) -m venv $(FUZZ_VENV)
	$(FUZZ_PYTHON) -c '$(LIST_DEPENDENCIES)' >$(FUZZ_VENV)/requirements.txt
	$(FUZZ_PYTHON) -m pip install --quiet --requirement $(FUZZ_VENV)/requirements.txt 'atheris>=2.3'
	touch $@

fuzz-compiler:
	@command -v $(FUZZ_CC) >/dev/null || { \
		echo "make fuzz needs clang (on Debian: apt-get install clang llvm libclang-rt-dev), or its path in FUZZ_CC." >&2; \
		exit 1; }

##@ Emulated machines (docs/testing.md)
.PHONY: test-rdma test-arm
RDMA_RIG ?= build/rdma
RDMA_TESTS ?= tests/rdma
ARM_RIG ?= build/arm
ARM_TESTS ?= tests/arm

# The UCX on PyPI has no verbs. Without micromamba to fetch one that has, the tests of `ucx` are skipped.
test-rdma: extras ## Real verbs between two emulated hosts, on Debian for x86-64 (RDMA_TESTS)
	[ -d $(RDMA_RIG)/ucx ] || ! command -v micromamba >/dev/null || \
		micromamba create --quiet --yes --prefix $(abspath $(RDMA_RIG))/ucx --channel conda-forge ucx=1.22 rdma-core
	FSMKV_TEST_RIG=$(RDMA_RIG) FSMKV_TEST_PATIENCE=180 $(BIN)/pytest --timeout=1200 $(RDMA_TESTS)

test-arm: $(TEST_TOOLS) ## The wheel for 64-bit Arm under qemu-user, on Debian for x86-64 (ARM_TESTS)
	FSMKV_TEST_RIG=$(ARM_RIG) FSMKV_TEST_PATIENCE=180 $(BIN)/pytest --timeout=1800 $(ARM_TESTS)

##@ GPUs (docs/transports.md)
.PHONY: test-gpu test-gpu-double
# The extra that suits this machine's driver.
CUDA ?= cuda13

test-gpu: $(EXTRA_TOOLS) ## The GPU tests on a real GPU, skipped without one (CUDA)
	[ $(CUDA) = cuda13 ] || $(BIN)/pip uninstall --quiet --yes cupy-cuda13x ucxx-cu13
	$(BIN)/pip install --quiet --editable '.[$(CUDA)]'
	FSMKV_TEST_GPU=1 $(BIN)/pytest tests/gpu -m ''

test-gpu-double: $(EXTRA_TOOLS) ## The slow GPU tests, on the test double of CuPy
	$(BIN)/pytest tests/gpu -m long

##@ Integrations
.PHONY: test-transformers test-connector test-vllm bench-vllm

test-transformers: $(EXTRA_TOOLS) ## Transformers, with a real model of 270 MB from the Hub (MODEL)
	$(BIN)/pip install --quiet 'transformers>=5.27'
	FSMKV_TEST_MODEL=$(MODEL) $(BIN)/pytest tests/huggingface --timeout=600

# vLLM has an environment of its own, which borrows PyTorch, pytest and fsmkv from the usual one.
VLLM ?= 0.36.0
VLLM_VENV ?= .venv-vllm-$(VLLM)
VLLM_TESTS := tests/vllm_connector
VLLM_PIP := $(VLLM_VENV)/bin/pip install --quiet --no-compile --no-warn-conflicts
VLLM_PYTHON := $(VLLM_VENV)/bin/python
VLLM_PYTEST := $(VLLM_PYTHON) -m pytest --confcutdir $(VLLM_TESTS)
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

test-connector: $(VLLM_VENV)/.importable ## The vLLM connector, against vLLM's own classes (VLLM)
	$(VLLM_PYTEST) $(SIDE_BY_SIDE) $(VLLM_TESTS) --ignore-glob '*/test_real_*'

test-vllm: test-connector $(VLLM_VENV)/.serving ## The same, and real vLLM servers
	$(VLLM_PYTEST) $(VLLM_TESTS)/test_real_*.py

bench-vllm: $(VLLM_VENV)/.serving ## Time to the first token on real vLLM servers, idle and under load (TURNS)
	@$(MEASURE) vllm $(if $(TURNS),--rounds $(TURNS))

# With their dependencies, these would bring gigabytes of CUDA.
$(VLLM_VENV)/.importable: $(VLLM_TESTS)/requirements.txt | $(EXTRA_TOOLS)
	$(BIN)/python -m venv $(VLLM_VENV)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(VLLM_PYTHON) $(SITE))/borrowed.pth"
	$(VLLM_PIP) --requirement $<
	$(VLLM_PIP) --no-deps vllm==$(VLLM) xgrammar==0.2.9
	touch $@

# vLLM lists what it needs on any device first, and then PyTorch and the CUDA packages.
$(VLLM_VENV)/.serving: $(VLLM_VENV)/.importable
	$(VLLM_PYTHON) -c 'from importlib.metadata import requires; print(*requires("vllm"), sep="\n")' \
		| sed '/^torch==/,$$d; /^xgrammar/d' > $@.txt
	$(VLLM_PIP) --requirement $@.txt torch==2.13.0 vllm-router==0.1.17
	$(VLLM_PIP) --no-deps nixl==1.5.1 nixl-cu12==1.5.1
	touch $@

# So has SGLang, whose Transformers is another.
.PHONY: test-sglang-classes test-sglang bench-sglang figures
SGLANG ?= 1.0.1
SGLANG_VENV ?= .venv-sglang-$(SGLANG)
SGLANG_TESTS := tests/sglang_backend
SGLANG_PYTHON := $(SGLANG_VENV)/bin/python
SGLANG_PIP := $(SGLANG_PYTHON) -m pip install --quiet --no-compile --no-warn-conflicts
# A borrowed package may name a plugin that this environment's older release of it lacks.
SGLANG_PYTEST := PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(SGLANG_PYTHON) -m pytest -p pytest_timeout --confcutdir $(SGLANG_TESTS)

test-sglang-classes: $(SGLANG_VENV)/.importable ## The SGLang backend, against SGLang's own classes (SGLANG)
	$(SGLANG_PYTEST) $(SGLANG_TESTS) --ignore-glob '*/test_real_*'

test-sglang: test-sglang-classes $(SGLANG_VENV)/.serving ## The same, and real SGLang servers
	$(SGLANG_PYTEST) $(SGLANG_TESTS)/test_real_*.py

bench-sglang: $(SGLANG_VENV)/.rivals ## Time to the first token on real SGLang servers, with three backends (TURNS)
	@$(MEASURE) sglang $(if $(TURNS),--rounds $(TURNS))

MEASURE := $(BIN)/python -m benchmarks.figures --vllm $(VLLM_PYTHON) --sglang $(SGLANG_PYTHON)

figures: rivals $(VLLM_VENV)/.serving $(SGLANG_VENV)/.rivals ## Every table of docs/benchmarks.md, from one run (FIGURES)
	@$(MEASURE) $(FIGURES)

$(SGLANG_VENV)/.importable: $(SGLANG_TESTS)/requirements.txt | $(EXTRA_TOOLS)
	$(BIN)/python -m venv --without-pip $(SGLANG_VENV)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(SGLANG_PYTHON) $(SITE))/borrowed.pth"
	$(SGLANG_PIP) --requirement $<
	$(SGLANG_PIP) --no-deps sglang==$(SGLANG)
	touch $@

$(SGLANG_VENV)/.serving: $(SGLANG_TESTS)/requirements-serving.txt $(SGLANG_VENV)/.importable
	-.ci/prepare
	$(SGLANG_PIP) --requirement $<
	$(SGLANG_PIP) --no-deps triton==3.9.0 xgrammar==0.2.9 compressed-tensors==0.18.0 sglang-router==0.3.2
	touch $@

$(SGLANG_VENV)/.rivals: $(SGLANG_VENV)/.serving
	$(SGLANG_PIP) --no-deps nixl==1.5.1 nixl-cu12==1.5.1 mooncake-transfer-engine-non-cuda==0.3.13.post1
	touch $@
