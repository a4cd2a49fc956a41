"""Requests to serve, in `fsmkv run` or in a scheduler's tests, and the bytes that stand in for a model's."""
