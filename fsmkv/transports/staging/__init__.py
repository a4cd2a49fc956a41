"""What `ucx`, `nixl` and `mpi` share: jobs cross in parcels, through one bounded pool an engine.

    source:   cache ──pack──> slot ──┐                 ┌──> slot ──unpack──> cache   :receiver
                                     ├─── library ─────┤
                  "parcel ready" ──> └─ notes, by TCP ─┘ <── "parcel taken"

No library can abort a transfer without its peer, so none is given a cache: stopping a job waits only for
this host's own copies, and leaves the library with a slot. All of it runs on the engine's progress thread.
"""
