/* A socket cannot write to a GPU. So the frames of such a job wait in buffers of pinned memory, and Python
 * has a kernel carry them on. With none free a lane waits, but only for this host's own device. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { RECEIVE_BUFFER_BYTES = 512 << 10, MAX_RECEIVE_BUFFERS = 64 };

/* It holds consecutive bytes of one job, at `offset % RECEIVE_BUFFER_BYTES`, which keeps their alignment. */
typedef struct {
    enum { BUFFER_FREE, BUFFER_BUSY, BUFFER_FILLED, BUFFER_HANDED_OVER } state;
    uint64_t job, offset, length;
} ReceiveBuffer;

typedef struct {
    char *memory;
    int count;
    ReceiveBuffer all[MAX_RECEIVE_BUFFERS];
} ReceiveBuffers;

/* These need the lock. Entering gives the buffer that such bytes continue, or else a free one, or NULL. */
ReceiveBuffer *buffers_enter(ReceiveBuffers *buffers, uint64_t job, uint64_t offset);
void buffers_leave(ReceiveBuffer *buffer, uint64_t moved);

static inline uint64_t buffers_place(const ReceiveBuffers *buffers, const ReceiveBuffer *buffer, uint64_t offset) {
    return (uint64_t)(buffer - buffers->all) * RECEIVE_BUFFER_BYTES + offset % RECEIVE_BUFFER_BYTES;
}
