"""`fsmkv run`: real prefill and decode processes serve a workload, and every byte is checked.

One process makes a `plan`, and does the `routing` of requests to the others. Each of those is a `rank`: a
loop round one engine and one scheduler, which writes or checks what stands in for a model's keys and values.

The ways of `launching` differ only in who starts a rank, and in how it comes by its `channel` to the router.
On one host, a run can be a `soak`.
"""
