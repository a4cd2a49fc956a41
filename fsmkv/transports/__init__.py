"""One file a transport, behind the interface in `base`."""

from fsmkv.transports import shm, tcp
from fsmkv.transports.base import Transport

# In the order in which `auto` tries them.
TRANSPORTS: dict[str, Transport] = {"shm": shm.open_path, "tcp": tcp.open_path}
