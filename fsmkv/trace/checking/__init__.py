"""Judges runs, recorded or simulated, by `specs/invariants.md`.

A check sees only what goes into a core and what comes out, and keeps books of its own. It never consults a
table or a record, since those always agree with themselves.
"""
