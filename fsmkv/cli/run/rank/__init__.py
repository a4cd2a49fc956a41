"""One process of either side: the `worker`'s loop, its scheduler, and the blocks that it checks."""
