"""`fsmkv run --faults`: the run harms its own ranks, and holds the engine to its promises meanwhile.

The `schedule` divides the workload into rounds, each with one process fault. The `conductor` serves them, and
has the `fleet` do the harm. After each round comes an `audit` of what the ranks hold, and a replay of their
`traces`. The `verdict` keeps the score. A rank's own part in all this is in `accomplice`.
"""
