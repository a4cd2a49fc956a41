/* Every touch of a cache by this process's own code. A caller can unmap or protect memory that it has registered,
 * and that must fail a job, as it does in a system call, and not end the process. */
#pragma once

#include "plan.h"

enum { UNCACHED_JOB_BYTES = 128 << 10 }; /* a larger job would only push everything else out of the core's cache */

/* Until this is first called, a fault is a crash. */
PyObject *catch_faults(PyObject *module, PyObject *unused);

/* These return false on a fault. */
bool guarded_copy(Cursor *to, Cursor *from, uint64_t bytes, bool uncached);
bool guarded_unpack(Cursor *to, char *buffer, uint64_t bytes, bool uncached, uint32_t *crc); /* `crc` may be NULL */
bool guarded_sum(const struct iovec *pieces, uint64_t skipped, uint64_t bytes, uint32_t *crc);
