"""One host's shared-memory protocols. `Engine` does not need them."""
