"""`fsmkv replay`: what a person sees of a replay.

The `command` replays the traces and feeds the `exports`. It prints the `report`, one key's `story`, or the
same as a JSON `document`, all through the `screen`.
"""
