"""`fsmkv bench`: fsmkv's speed on this host, beside a plain copy.

A *workload* says what is moved, and a *contender* is one way to move it. A *trial* is what one contender does
for one measurement: `trials`, `scheduler` and `scale` have them. The `runner` gives each trial two processes,
and runs those that are compared in alternating rounds. `gpu` measures device caches, and `report` and `chart`
show the figures.

A checkout's `benchmarks/` adds other libraries as contenders, and the project's goals.
"""
