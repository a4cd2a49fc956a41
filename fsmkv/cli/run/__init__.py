"""`fsmkv run`: real prefill and decode processes serve a workload, and every byte is checked.

The `command` makes a `plan`, and one of the ways to `launch` brings the processes together. The `router`
hands out requests by `messages`, and what comes back adds up to the `report`. Each other process is a `rank`,
which writes or checks `blocks`. On one host, a run can have `faults`.
"""
