"""SGLang's transfer backend `fsmkv`. SGLang makes these four classes, and names their methods.

A request reaches a prefill and a decode server with the same *room*, a number. Each rank of prefill opens an
offer under it, and each rank of decode a pull, both without pages, so either side hears at once if the other
gives up or dies. When decode has allocated, it pushes a *claim*. Prefill then computes, and declares each
chunk to its offer.
"""

from fsmkv.integrations.sglang.directory import Directory
from fsmkv.integrations.sglang.manager import Manager
from fsmkv.integrations.sglang.receiver import Receiver
from fsmkv.integrations.sglang.sender import Sender

__all__ = ["Directory", "Manager", "Receiver", "Sender"]
