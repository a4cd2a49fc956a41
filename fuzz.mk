# `make fuzz` runs the targets in tests/fuzz side by side, under AddressSanitizer, and fails on any finding.
# To replay one: make fuzz-native FUZZ_INPUT=build/fuzz/native-crash-...
FUZZ_SECONDS ?= 600
FUZZ_VENV ?= .venv-fuzz
FUZZ_DIR ?= build/fuzz
FUZZ_CC ?= clang

FUZZ_PYTHON := $(FUZZ_VENV)/bin/python
FUZZ_TOOLS := $(FUZZ_VENV)/.installed
FUZZ_EXTENSION := $(FUZZ_DIR)/_native.abi3.so
FUZZ_RUNS := fuzz-messages fuzz-native
FUZZ_SEARCH = -max_total_time=$(FUZZ_SECONDS) -max_len=1024 -len_control=0 $(FUZZ_DIR)/$*-corpus
# Python never frees all that it has, so leak reports are off; the targets check for leaked pools themselves.
# The default quarantine fills with atheris's tiny allocations, and then takes over a gigabyte.
FUZZ_ENVIRONMENT := PYTHONPATH=.:tests OPENBLAS_NUM_THREADS=1 UBSAN_OPTIONS=print_stacktrace=1 \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=8:quarantine_size_mb=32

LIST_DEPENDENCIES := import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")
FIND_HEADERS := import sysconfig; print(sysconfig.get_path("include"))
FIND_SANITIZER := import atheris; print(atheris.path() + "/asan_with_fuzzer.so")

.PHONY: fuzz fuzz-compiler $(FUZZ_RUNS)

fuzz: $(FUZZ_EXTENSION)
	@$(MAKE) --no-print-directory --jobs=2 --keep-going $(FUZZ_RUNS)

# With Python's own allocator, ASan would miss the extension's use of a freed object.
fuzz-native: FUZZ_ENVIRONMENT += PYTHONMALLOC=malloc

$(FUZZ_RUNS): fuzz-%: $(FUZZ_EXTENSION)
	@mkdir -p $(FUZZ_DIR)/$*-corpus
	@echo "Fuzzing $*. The log is $(FUZZ_DIR)/$*.log"
	@LD_PRELOAD="$$($(FUZZ_PYTHON) -c '$(FIND_SANITIZER)')" $(FUZZ_ENVIRONMENT) \
		$(FUZZ_PYTHON) tests/fuzz/run_atheris.py $* $(FUZZ_EXTENSION) \
		-timeout=60 -rss_limit_mb=4096 -artifact_prefix=$(FUZZ_DIR)/$*- $(or $(FUZZ_INPUT),$(FUZZ_SEARCH)) \
		>$(FUZZ_DIR)/$*.log 2>&1 || { grep -v '^#[0-9]' $(FUZZ_DIR)/$*.log | tail -n 120; exit 1; }
	@echo "No finding in $*: $$(grep -E 'DONE|^Executed' $(FUZZ_DIR)/$*.log)"

# The sanitizers' runtime comes with atheris, and is preloaded.
$(FUZZ_EXTENSION): $(wildcard fsmkv/native/*.[ch]) fuzz.mk $(FUZZ_TOOLS) | fuzz-compiler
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
		echo "make fuzz needs clang (on Debian: apt-get install clang llvm), or its path in FUZZ_CC." >&2; \
		exit 1; }
