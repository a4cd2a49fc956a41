"""`fsmkv run`: real prefill and decode processes serve a workload, and every byte is checked.

The parent process makes a `plan`, starts the `ranks`, and as the `router` hands them requests. Each rank
is a `worker`: a loop round one engine and one scheduler, `prefill` or `decode`. The schedulers take
blocks from a `pool`, and write or check the `contents` that stand in for a model's keys and values.
"""
