"""Reads traces, runs their events through the core again, and sums up. Start at `together.replay`."""
