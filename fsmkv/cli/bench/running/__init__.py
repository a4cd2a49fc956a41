"""Runs trials, each in a `pair` of processes, and those that are compared in one `heat`."""
