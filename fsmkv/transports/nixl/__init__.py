"""NIXL. The receiver READs: from cache to cache where it can, and otherwise chunks that the source packs.

`transport.py` is what the engine sees, and `agent.py` all that touches the library. A direct read is chosen
in `connection.py`, cut into windows in `pieces.py`, and carried out, or stopped, in `reader.py`.
"""

from fsmkv.transports.nixl.transport import DirectNixlTransport, NixlTransport

__all__ = ["DirectNixlTransport", "NixlTransport"]
