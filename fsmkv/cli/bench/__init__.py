"""`fsmkv bench`: fsmkv's speed beside `memcpy` and whichever peers are installed.

A *contender* is one way to move a cache, carried out by a pair of `drivers`. A *trial* is what one
contender does for one measurement (such as `speed`, or one of those in `responsiveness`), in a `pair` of
processes of its own. Trials that are compared run together in a `heat`, taking turns.
"""
