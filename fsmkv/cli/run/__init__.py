"""`fsmkv run`: real prefill and decode processes serve a workload, and every byte is checked.

One process makes a `plan`, and as the `router` hands requests to the `ranks`. Each rank is a `worker`: a
loop round one engine and one scheduler, `prefill` or `decode`. The schedulers take blocks from a `pool`, and
write or check the `contents` that stand in for a model's keys and values.

The ranks may be on `one_host` or on `two_hosts`, or be those of an `mpi_job`. These differ only in who starts
a rank, and in how it comes by its `channel` to the router. On one host, a run can be a `soak`.
"""
