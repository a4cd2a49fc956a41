"""Two emulated hosts with Soft-RoCE, for `make test-rdma`. The tests run outside, and command them."""
