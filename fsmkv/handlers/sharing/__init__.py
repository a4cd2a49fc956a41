"""The cores of the processes that take turns on a device: `daemon.step` and, for a worker, `locking.step`."""
