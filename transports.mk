# The optional libraries, and the tests that need them. docs/transports.md describes these targets.
.PHONY: extras scenarios test-all

EVERY_CHECK = lint test scenarios test-long test-gpu-double test-gpu signals-race model churn properties explore \
	simulate mutants soak test-transformers test-connector test-install \
	test-asan test-tsan test-loaded
ALL_LOG = build/test-all.log
API_TESTS = tests/api/test_transfers.py tests/api/test_ready.py tests/api/test_many_sources.py

# The CUDA extra is among the tests' requirements, and the libraries are among the benchmark's peers.
extras: $(TEST_TOOLS) peers
	@for library in ucx nixl mpi; do \
		$(BIN)/python -c "import fsmkv; fsmkv.Engine(transport='$$library').close()" || exit; \
	done

# A killed rank ends an MPI job, so MPI takes only the tests whose engines share a process.
scenarios: extras
	FSMKV_TEST_TRANSPORTS=ucx $(BIN)/pytest $(SIDE_BY_SIDE) $(API_TESTS) tests/scenarios
	FSMKV_TEST_TRANSPORTS=nixl $(BIN)/pytest $(SIDE_BY_SIDE) $(API_TESTS) tests/scenarios
	FSMKV_TEST_TRANSPORTS=mpi $(BIN)/pytest $(SIDE_BY_SIDE) $(API_TESTS)

# It goes on after a failure, and takes a tenth of the transfers of `make simulate` and `make soak`.
# Of `make test-loaded` it runs one round.
test-all: SHELL := bash
test-all:
	-.ci/prepare spin
	@mkdir -p $(dir $(ALL_LOG))
	@set -o pipefail; $(MAKE) --keep-going TRANSFERS=100000 ROUNDS=1 SOAK_TRANSFERS=50000 SOAK_FAULTS=20 \
		extras $(EVERY_CHECK) 2>&1 | tee $(ALL_LOG); \
		status=$$?; \
		echo; echo "Skipped:"; grep '^SKIPPED' $(ALL_LOG) | sort --unique; \
		echo; echo "Failed:"; grep -E '^(FAILED|ERROR) |^make.*\*\*\*' $(ALL_LOG); \
		exit $$status
