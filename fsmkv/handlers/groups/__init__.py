"""The ranks of one server acting as one. `machines/group.py` explains the protocol."""
