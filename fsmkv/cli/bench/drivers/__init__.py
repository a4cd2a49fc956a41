"""How each library is driven: one file a library, with a `Sender` and a `Receiver`.

A peer's package is imported only when one of these is made, which happens in a trial's own processes.
"""
