"""The offer machine's handlers: `offers` for the caller, and `readers` for the peers."""
