"""Simulated engines, and the conformance tests that run on them."""
