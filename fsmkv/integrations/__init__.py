"""Adapters for servers and model libraries, on the public API alone. Each imports its own library."""
