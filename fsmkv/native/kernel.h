/* The innermost loop of a copy. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { LINE = 64, HEAD_START_BYTES = 512 };

/* The start of the next piece is on its way while this one is copied. */
static inline void copy_through_cache(char *target, const char *source, uint64_t bytes, const char *next_source) {
    for (uint64_t ahead = 0; ahead < HEAD_START_BYTES && ahead < bytes; ahead += LINE)
        __builtin_prefetch((const char *)((uintptr_t)next_source + ahead), 0, 2);
    memmove(target, source, bytes);
}

#if defined(__x86_64__)
#include <immintrin.h>

enum { PREFETCH_BYTES = 4096, STREAMED_PIECE_BYTES = 2048 };

/* The processor's own prefetcher stops at each page and cannot guess the next piece, so this one runs
 * ahead into it. Streaming stores spare the read of each line that is about to be overwritten. */
__attribute__((target("avx2"))) static inline void stream_piece(char *target, const char *source,
                                                                uint64_t bytes, const char *next_source) {
    uint64_t done = -(uintptr_t)target % LINE;
    uint64_t lead = bytes < PREFETCH_BYTES ? bytes : PREFETCH_BYTES;
    if (done) memmove(target, source, done);
    for (; done + LINE <= bytes; done += LINE) {
        uint64_t ahead = done + lead;
        uintptr_t wanted = ahead < bytes ? (uintptr_t)source + ahead : (uintptr_t)next_source + ahead - bytes;
        _mm_prefetch((const char *)wanted, _MM_HINT_T0);
        __m256i low = _mm256_loadu_si256((const __m256i *)(source + done));
        __m256i high = _mm256_loadu_si256((const __m256i *)(source + done + LINE / 2));
        _mm256_stream_si256((__m256i *)(target + done), low);
        _mm256_stream_si256((__m256i *)(target + done + LINE / 2), high);
    }
    if (done < bytes) memmove(target + done, source + done, bytes - done);
}

static inline void copy_piece(char *target, const char *source, uint64_t bytes, const char *next_source,
                              bool uncached) {
    if (uncached && bytes >= STREAMED_PIECE_BYTES && __builtin_cpu_supports("avx2"))
        stream_piece(target, source, bytes, next_source);
    else
        copy_through_cache(target, source, bytes, next_source);
}

/* Streaming stores are not ordered by the lock that follows them. */
static inline void finish_copying(bool uncached) {
    if (uncached) _mm_sfence();
}

#else

static inline void copy_piece(char *target, const char *source, uint64_t bytes, const char *next_source,
                              bool uncached) {
    (void)uncached;
    copy_through_cache(target, source, bytes, next_source);
}

static inline void finish_copying(bool uncached) { (void)uncached; }

#endif
