"""One file a machine: its states, its triggers and its transition table."""
