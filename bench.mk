# `make bench` installs the peers and runs the benchmark. Options go in BENCH: make bench BENCH="-w A --json"
.PHONY: bench peers

# The benchmark names the versions, since its settings for each peer go with them.
LIST_PEERS := from fsmkv.cli.bench.contenders import PACKAGES; [print(*p.pip_arguments) for p in PACKAGES]

bench: peers
	@$(BIN)/fsmkv bench $(BENCH)

# Most go without their dependencies: NIXL alone asks for a PyTorch of several gigabytes that it does not need here.
peers: $(INSTALLED)
	@$(BIN)/python -c '$(LIST_PEERS)' | while read -r peer; do \
		$(BIN)/pip install --quiet --only-binary :all: $$peer >&2 \
			|| echo "$$peer could not be installed, for the reason above. The benchmark will skip it." >&2; \
	done
