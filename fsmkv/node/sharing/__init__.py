"""Servers that take turns on one device's memory, and the daemon that owns it. See `docs/daemon.md`."""
