/* CLOCK_MONOTONIC, which all of a host's processes share. */
#pragma once

#include <stdint.h>
#include <time.h>

static inline uint64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

static inline double monotonic_seconds(void) { return (double)microseconds() * 1e-6; }

static inline struct timespec as_timespec(double seconds) {
    return (struct timespec){(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
}
