/* A socket cannot write to a GPU. So the frames of such a job land in berths of pinned memory, and Python
 * has a kernel carry them on. With no berth free a lane waits, but only for this host's own device. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { BERTH_BYTES = 512 << 10, MAX_BERTHS = 64 };

/* It holds consecutive bytes of one job, at `offset % BERTH_BYTES`, which keeps their alignment. */
typedef struct {
    enum { BERTH_FREE, BERTH_BUSY, BERTH_LANDED, BERTH_HANDED_OVER } state;
    uint64_t job, offset, length;
} Berth;

typedef struct {
    char *memory;
    int count;
    Berth berths[MAX_BERTHS];
} Landing;

/* These need the lock. Entering gives the berth that such bytes continue, or else a free one, or NULL. */
Berth *landing_enter(Landing *landing, uint64_t job, uint64_t offset);
void landing_leave(Berth *berth, uint64_t moved);

static inline uint64_t landing_place(const Landing *landing, const Berth *berth, uint64_t offset) {
    return (uint64_t)(berth - landing->berths) * BERTH_BYTES + offset % BERTH_BYTES;
}
