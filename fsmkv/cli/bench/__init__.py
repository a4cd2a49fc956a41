"""`fsmkv bench`: fsmkv's speed beside `memcpy` and whichever peers are installed.

A *contender* is one way to move a cache, carried out by a pair of `drivers`. Each of the `trials` is what one
contender does for one measurement. The `plan` puts those that are compared in one *heat*, where they take
turns. `running` gives each two processes of its own, and `reporting` shows what they found.
"""
