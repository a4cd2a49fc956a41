/* The innermost loops of a copy and of a checksum, which only `guard.c` runs.
 *
 * The processor's own prefetcher stops at each page and cannot guess the next piece. So a scout, which is a
 * second cursor on the source, runs a fixed distance ahead, and a line is asked for as each one is copied. */
#pragma once

#include "crc.h"
#include "plan.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

enum {
    LINE = 64,
    LEAD_BYTES = 4096,
    UNALIGNED_STREAM_BYTES = 256, /* a shorter piece that shares lines with others is mostly head and tail */
    FUSED_PIECE_BYTES = 1024,     /* each piece ends with a reduction, so shorter ones are best summed together */
    PAGE = 4096,
};

static inline void scout_ahead(Cursor *scout, uint64_t bytes) {
    while (bytes && scout->left) {
        uint64_t stretch = least(bytes, scout->left);
        for (uint64_t at = 0; at < stretch; at += LINE) __builtin_prefetch(scout->at + at);
        cursor_advance(scout, stretch);
        bytes -= stretch;
    }
}

static inline void copy_portably(char *target, const char *source, uint64_t bytes, Cursor *scout) {
    while (bytes) {
        uint64_t stretch = least(bytes, LEAD_BYTES / 4);
        scout_ahead(scout, stretch);
        memmove(target, source, stretch);
        target += stretch, source += stretch, bytes -= stretch;
    }
}

#if defined(__x86_64__)

/* Streaming stores spare the read of each line that is about to be overwritten. */
__attribute__((target("avx2"))) static inline void copy_lines(char *target, const char *source, uint64_t bytes,
                                                              Cursor *scout, bool streaming) {
    while (bytes) {
        if (scout->left && scout->left < LINE) scout_ahead(scout, scout->left);
        uint64_t stretch = scout->left >= LINE ? least(bytes, scout->left / LINE * LINE) : LINE;
        const char *wanted = scout->at;
        for (uint64_t at = 0; at < stretch; at += LINE) {
            __builtin_prefetch(wanted + at);
            __m256i low = _mm256_loadu_si256((const __m256i *)(source + at));
            __m256i high = _mm256_loadu_si256((const __m256i *)(source + at + LINE / 2));
            if (streaming) {
                _mm256_stream_si256((__m256i *)(target + at), low);
                _mm256_stream_si256((__m256i *)(target + at + LINE / 2), high);
            } else {
                _mm256_storeu_si256((__m256i *)(target + at), low);
                _mm256_storeu_si256((__m256i *)(target + at + LINE / 2), high);
            }
        }
        if (scout->left >= LINE) cursor_advance(scout, stretch);
        target += stretch, source += stretch, bytes -= stretch;
    }
}

static inline void copy_piece(char *target, const char *source, uint64_t bytes, Cursor *scout, bool uncached) {
    bool is_aligned = ((uintptr_t)target | bytes) % LINE == 0;
    if (!(is_aligned || bytes >= UNALIGNED_STREAM_BYTES) || !__builtin_cpu_supports("avx2")) {
        copy_portably(target, source, bytes, scout);
        return;
    }
    uint64_t head = -(uintptr_t)target % LINE, lines = (bytes - head) / LINE * LINE;
    copy_portably(target, source, head, scout);
    copy_lines(target + head, source + head, lines, scout, uncached);
    copy_portably(target + head + lines, source + head + lines, bytes - head - lines, scout);
}

/* Streaming stores are not ordered by the lock that follows them. */
static inline void finish_copying(bool uncached) {
    if (uncached) _mm_sfence();
}

#else

static inline void copy_piece(char *target, const char *source, uint64_t bytes, Cursor *scout, bool uncached) {
    (void)uncached;
    copy_portably(target, source, bytes, scout);
}

static inline void finish_copying(bool uncached) { (void)uncached; }

#endif

static inline void copy_along(Cursor *to, Cursor *from, uint64_t bytes, bool uncached) {
    Cursor scout = *from;
    scout_ahead(&scout, LEAD_BYTES);
    while (bytes) {
        uint64_t piece = least(bytes, least(from->left, to->left));
        copy_piece(to->at, from->at, piece, &scout, uncached);
        cursor_advance(from, piece);
        cursor_advance(to, piece);
        bytes -= piece;
    }
    finish_copying(uncached);
}

/* Each scattered page costs a walk of the page tables. Asked for together, those walks overlap. */
static inline void scout_pages(const char *start, uint64_t bytes) {
    for (uint64_t at = 0; at < bytes; at += PAGE) __builtin_prefetch(start + at);
}

/* Copies from a plain buffer, and sums that. */
static inline uint32_t unpack_along(uint32_t crc, Cursor *to, Cursor *from, uint64_t bytes, bool uncached) {
    if (!(crc_stream && uncached && to->piece >= FUSED_PIECE_BYTES)) {
        crc = crc_methods[0](crc, from->at, bytes, from->at + LEAD_BYTES);
        copy_along(to, from, bytes, uncached);
        return crc;
    }
    Cursor scout = *to;
    for (uint64_t left = bytes, piece; left; left -= piece) {
        scout_pages(scout.at, piece = least(left, scout.left));
        cursor_advance(&scout, piece);
    }
    for (uint64_t piece; bytes; bytes -= piece) {
        crc = crc_stream(crc, to->at, from->at, piece = least(bytes, to->left));
        cursor_advance(from, piece);
        cursor_advance(to, piece);
    }
    finish_copying(uncached);
    return crc;
}

/* Sums `bytes` of a list's pieces, after the first `skipped`. Here the scout is a place in the same list. */
static inline uint32_t sum_along(uint32_t crc, const struct iovec *piece, uint64_t skipped, uint64_t bytes) {
    const struct iovec *scouted = piece;
    uint64_t at = skipped, scout_at = skipped + LEAD_BYTES;
    for (uint64_t index = 0, seen = 0; seen < skipped + bytes; seen += piece[index++].iov_len)
        if (seen >= skipped) scout_pages(piece[index].iov_base, piece[index].iov_len);
    while (bytes) {
        while (at >= piece->iov_len) at -= piece++->iov_len;
        uint64_t stretch = least(bytes, piece->iov_len - at);
        const char *here = (const char *)piece->iov_base + at, *wanted = here;
        if (bytes > LEAD_BYTES) {
            while (scout_at >= scouted->iov_len) scout_at -= scouted++->iov_len;
            stretch = least(stretch, scouted->iov_len - scout_at);
            wanted = (const char *)scouted->iov_base + scout_at;
        }
        crc = crc_methods[0](crc, here, stretch, wanted);
        at += stretch, scout_at += stretch, bytes -= stretch;
    }
    return crc;
}
