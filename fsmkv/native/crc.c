/* A CRC is the remainder of a polynomial. Here bit 31 of a word is x^0, and bit 0 is x^31. */
#include "crc.h"

#include <endian.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

static const uint32_t POLYNOMIAL = 0x82F63B78, ONE = 1u << 31;

Crc *crc_methods[CRC_METHODS + 1];
uint32_t (*crc_stream)(uint32_t crc, char *target, const char *source, size_t size);
static uint32_t tables[8][256]; /* the remainder of each byte, followed by so many zeros */

static uint32_t times_x(uint32_t value) { return value >> 1 ^ (value & 1 ? POLYNOMIAL : 0); }

static uint32_t multiply(uint32_t left, uint32_t right) {
    uint32_t product = 0;
    for (; left; left <<= 1, right = times_x(right))
        if (left & ONE) product ^= right;
    return product;
}

static uint32_t power_of_x(uint64_t exponent) {
    uint32_t power = ONE;
    for (uint32_t square = times_x(ONE); exponent; exponent >>= 1, square = multiply(square, square))
        if (exponent & 1) power = multiply(power, square);
    return power;
}

uint32_t crc_share(uint32_t crc_of_part, uint64_t following) {
    return multiply(crc_of_part, power_of_x(8 * following));
}

static inline uint64_t word_at(const unsigned char *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return le64toh(word);
}

static uint32_t by_tables(uint32_t crc, const void *bytes, size_t size, const void *wanted) {
    const unsigned char *at = bytes;
    uint32_t state = ~crc;
    (void)wanted;
    for (; size >= 8; at += 8, size -= 8) {
        uint64_t word = word_at(at) ^ state;
        state = 0;
#pragma GCC unroll 8
        for (int index = 0; index < 8; index++) state ^= tables[7 - index][word >> 8 * index & 0xFF];
    }
    while (size--) state = state >> 8 ^ tables[0][(state ^ *at++) & 0xFF];
    return ~state;
}

#if defined(__x86_64__)

#define NEEDS_CRC __attribute__((target("sse4.2")))
#define add_word _mm_crc32_u64
#define add_byte _mm_crc32_u8

#elif defined(__aarch64__)

/* GCC and Clang spell the target and the intrinsics differently, but share an assembly language. */
#define NEEDS_CRC

static inline uint64_t add_word(uint64_t state, uint64_t word) {
    __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(state) : "r"(word));
    return state;
}

static inline uint32_t add_byte(uint32_t state, uint32_t byte) {
    __asm__(".arch_extension crc\n\tcrc32cb %w0, %w0, %w1" : "+r"(state) : "r"(byte));
    return state;
}

#endif

#ifdef NEEDS_CRC

enum { LINE = 64 };

NEEDS_CRC static inline uint32_t add_line(uint64_t state, const unsigned char *at) {
#pragma GCC unroll 8
    for (int index = 0; index < LINE; index += 8) state = add_word(state, word_at(at + index));
    return (uint32_t)state;
}

NEEDS_CRC static uint32_t by_instruction(uint32_t crc, const void *bytes, size_t size, const void *wanted) {
    const unsigned char *at = bytes;
    uint32_t state = ~crc;
    for (size_t done = 0; size >= LINE; at += LINE, size -= LINE, done += LINE) {
        __builtin_prefetch((const char *)wanted + done);
        state = add_line(state, at);
    }
    for (; size >= 8; at += 8, size -= 8) state = (uint32_t)add_word(state, word_at(at));
    while (size--) state = add_byte(state, *at++);
    return ~state;
}

#endif

#if defined(__x86_64__)

/* The CRC instruction and the carry-less multiplier each take 8 bytes a cycle, and can work at once. So of each pair
 * of lines, the instruction reduces the first to a word, which is added to the second. The multiplier carries that
 * line on to the next pair. No line waits for the instruction's work on another, which hides its latency. */
enum { PAIR = 2 * LINE, STREAM_LEAD_BYTES = 2048 };

static __m128i to_next_pair; /* a multiplier for each half of 16 bytes */

__attribute__((target("sse4.2,pclmul"))) static uint32_t by_folding(uint32_t crc, const void *bytes, size_t size,
                                                                    const void *wanted) {
    if (size < 2 * PAIR) return by_instruction(crc, bytes, size, wanted);
    const unsigned char *at = bytes, *ahead = wanted;
    __m128i line[4] = {0};
    for (uint32_t state = ~crc; size >= PAIR; at += PAIR, ahead += PAIR, size -= PAIR, state = 0) {
        __builtin_prefetch(ahead);
        __builtin_prefetch(ahead + LINE);
#pragma GCC unroll 4
        for (int index = 0; index < 4; index++)
            line[index] = _mm_clmulepi64_si128(line[index], to_next_pair, 0x00) ^
                          _mm_clmulepi64_si128(line[index], to_next_pair, 0x11) ^
                          _mm_loadu_si128((const __m128i *)(at + LINE) + index);
        line[0] ^= _mm_cvtsi32_si128((int)add_line(state, at));
    }
    const __m128i last[] = {line[0], line[1], line[2], line[3]};
    return by_instruction(~add_line(0, (const unsigned char *)last), at, size, ahead);
}

#define NEEDS_WIDTH __attribute__((target("avx2,vpclmulqdq")))

/* The same in wider registers, without which some multipliers cannot keep up. It takes whole pairs, at least one. */
NEEDS_WIDTH __attribute__((always_inline)) static inline uint32_t fold_wide(uint32_t crc, const unsigned char *bytes,
                                                                            size_t size, const char *wanted,
                                                                            char *streamed) {
    __m256i line[2] = {0}, onward = _mm256_broadcastsi128_si256(to_next_pair);
    uint32_t state = ~crc;
    for (size_t at = 0; at < size; at += PAIR, state = 0) {
        const __m256i *pair = (const __m256i *)(bytes + at);
        __builtin_prefetch(wanted + at);
        __builtin_prefetch(wanted + at + LINE);
        if (streamed) {
#pragma GCC unroll 4
            for (int index = 0; index < 4; index++)
                _mm256_stream_si256((__m256i *)(streamed + at) + index, _mm256_loadu_si256(pair + index));
        }
#pragma GCC unroll 2
        for (int index = 0; index < 2; index++)
            line[index] = _mm256_clmulepi64_epi128(line[index], onward, 0x00) ^
                          _mm256_clmulepi64_epi128(line[index], onward, 0x11) ^ _mm256_loadu_si256(pair + 2 + index);
        line[0] ^= _mm256_setr_epi32((int)add_line(state, bytes + at), 0, 0, 0, 0, 0, 0, 0);
    }
    const __m256i last[] = {line[0], line[1]};
    return ~add_line(0, (const unsigned char *)last);
}

NEEDS_WIDTH static uint32_t by_wide_folding(uint32_t crc, const void *bytes, size_t size, const void *wanted) {
    size_t pairs = size < 2 * PAIR ? 0 : size / PAIR * PAIR;
    if (pairs) crc = fold_wide(crc, bytes, pairs, wanted, NULL);
    return by_instruction(crc, (const char *)bytes + pairs, size - pairs, (const char *)wanted + pairs);
}

NEEDS_CRC static uint32_t copy_odd_bytes(uint32_t crc, char *target, const char *source, size_t size) {
    if (!size) return crc;
    memcpy(target, source, size);
    return by_instruction(crc, source, size, source);
}

NEEDS_WIDTH static uint32_t stream_by_wide_folding(uint32_t crc, char *target, const char *source, size_t size) {
    size_t head = -(uintptr_t)target % LINE;
    if (size < head + PAIR) return copy_odd_bytes(crc, target, source, size);
    size_t pairs = (size - head) / PAIR * PAIR, done = head + pairs;
    crc = copy_odd_bytes(crc, target, source, head);
    crc = fold_wide(crc, (const unsigned char *)source + head, pairs, source + STREAM_LEAD_BYTES, target + head);
    return copy_odd_bytes(crc, target + done, source + done, size - done);
}

#endif

void crc_init(void) {
    if (crc_methods[0]) return;
    for (int zeros = 0; zeros < 8; zeros++) {
        uint32_t shift = power_of_x(8 * (uint64_t)(zeros + 1));
        for (uint32_t byte = 0; byte < 256; byte++) tables[zeros][byte] = multiply(byte, shift);
    }
    Crc **next = crc_methods;
#if defined(__x86_64__)
    /* A word in the low half of 64 bits is worth x^32 more, and a product in this order of bits x more again. */
    to_next_pair = _mm_set_epi64x(power_of_x(8 * PAIR - 33), power_of_x(8 * PAIR + 64 - 33));
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq")) {
        *next++ = by_wide_folding;
        crc_stream = stream_by_wide_folding;
    }
    if (__builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul")) *next++ = by_folding;
    if (__builtin_cpu_supports("sse4.2")) *next++ = by_instruction;
#elif defined(__aarch64__)
    if (getauxval(AT_HWCAP) & HWCAP_CRC32) *next++ = by_instruction;
#endif
    *next = by_tables;
}
