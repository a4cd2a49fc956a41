"""The pull machine's handlers. Start at `pulls`."""
