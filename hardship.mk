# The tests under sanitizers, and on a loaded machine. docs/testing.md describes these targets.
ASAN_TESTS ?= tests
# Many other tests race on purpose: they watch a cache being filled, or fill the same blocks over and over.
# The burst starts no job in C, and its 320 MiB of messages crawl under this sanitizer.
TSAN_TESTS ?= tests/hardship/test_threads.py tests/node tests/sharing/test_workers.py tests/signals/test_word_producer.py \
	$(addprefix tests/api/test_,copies.py transfers.py unlinks.py outcomes.py) tests/transports/test_windows.py \
	--deselect tests/api/test_transfers.py::test_a_burst_of_large_aux_keeps_its_link
LOADED_TESTS ?= tests
ROUNDS ?= 20
BUSY_LOOPS ?= $(shell nproc)

.PHONY: test-asan test-tsan test-loaded

test-asan: SANITIZERS := address,undefined
test-asan: CHOICE = $(ASAN_TESTS)
test-tsan: SANITIZERS := thread
test-tsan: CHOICE = $(TSAN_TESTS)

# They run in a copy of the tree, so that every process that a test starts finds the sanitized extension.
# Reports go to files, since a test may kill the process that made one, or never read what it wrote.
test-asan test-tsan: test-%: $(TEST_TOOLS)
	rm -rf build/$* && mkdir -p build/$*/reports
	cp -R fsmkv tests examples docs specs README.md pyproject.toml build/$*
	$(CC) -shared -fPIC -std=gnu11 -O1 -g -fno-omit-frame-pointer -fsanitize=$(SANITIZERS) \
		-fno-sanitize-recover=undefined -I"$$($(BIN)/python -c '$(FIND_HEADERS)')" \
		fsmkv/native/*.c -o build/$*/fsmkv/native/_native.abi3.so
	cd build/$* && reports=log_path=$$PWD/reports/$* && \
		LD_PRELOAD="$$($(CC) -print-file-name=lib$*.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		PYTHONPATH=$$PWD PYTHONDONTWRITEBYTECODE= PYTHONMALLOC=malloc OPENBLAS_NUM_THREADS=1 \
		ASAN_OPTIONS=$$reports:detect_leaks=0:allocator_may_return_null=1:malloc_context_size=8:quarantine_size_mb=32 \
		UBSAN_OPTIONS=$$reports:print_stacktrace=1 \
		TSAN_OPTIONS=$$reports:die_after_fork=0 \
		$(abspath $(BIN))/pytest $(SIDE_BY_SIDE) --timeout=600 -m 'not long and not measures_memory' $(CHOICE); \
		status=$$?; ! grep -rh '' reports && exit $$status

# It goes on after a failure, and ends by counting the rounds in which each test failed.
# Each loop ends when the shell does, however that ends.
test-loaded: $(TEST_TOOLS)
	@rm -rf build/loaded && mkdir -p build/loaded
	@for loop in $$(seq $(BUSY_LOOPS)); do while kill -0 $$$$ 2>/dev/null; do :; done & done; \
	status=0; \
	for round in $$(seq $(ROUNDS)); do \
		$(BIN)/pytest $(SIDE_BY_SIDE) --timeout=600 $(LOADED_TESTS) >build/loaded/$$round.log 2>&1 || status=1; \
		echo "build/loaded/$$round.log: $$(tail -n 1 build/loaded/$$round.log)"; \
	done; \
	sed -nE 's/ - .*//; /^(FAILED|ERROR) tests/p' build/loaded/*.log | sort | uniq --count; \
	exit $$status
