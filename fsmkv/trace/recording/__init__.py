"""Writes a core's events to a trace. It is the only part of `fsmkv.trace` that a running core loads."""
