"""Engines with the real API and core, on a simulated clock and network. Start at `simulation`."""
