"""FastDeploy's layer-completion signals: prefill says that a layer is written, and a sender's offers follow.

`LayerWords` and `LayerQueue` name the two ways to signal, and give each end. See `docs/node.md`.
"""

from fsmkv.node.signals.queue import LayerQueue, QueueProducer, QueueRelay
from fsmkv.node.signals.words import LayerWords, WordProducer, WordRelay

__all__ = ["LayerQueue", "LayerWords", "QueueProducer", "QueueRelay", "WordProducer", "WordRelay"]
