/* As much of MessagePack as the board reads. It never reads past the end, whatever a peer has sent.
 *
 * At anything unexpected the unpacker fails, and from then on gives zeros. So callers check it once, at the end. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum {
    FIXED_ARRAY = 0x90, FIXED_TEXT = 0xa0, NIL = 0xc0, FALSE_BYTE = 0xc2, TRUE_BYTE = 0xc3,
    BINARY_8 = 0xc4, BINARY_32 = 0xc6, NUMBER_8 = 0xcc, NUMBER_64 = 0xcf, TEXT_8 = 0xd9, TEXT_32 = 0xdb,
    ARRAY_16 = 0xdc, ARRAY_32 = 0xdd,
};

typedef struct {
    const char *at;
    size_t size;
} Span;

typedef struct {
    Span rest;
    bool has_failed;
} Unpacker;

static inline uint64_t unpack_nothing(Unpacker *from) {
    *from = (Unpacker){.rest = {from->rest.at, 0}, .has_failed = true};
    return 0;
}

static inline Span unpack_raw(Unpacker *from, uint64_t size) {
    if (size > from->rest.size) size = unpack_nothing(from);
    Span taken = {from->rest.at, size};
    from->rest = (Span){taken.at + size, from->rest.size - size};
    return taken;
}

static inline uint64_t unpack_big_endian(Unpacker *from, unsigned bytes) {
    Span raw = unpack_raw(from, bytes);
    uint64_t value = 0;
    for (size_t index = 0; index < raw.size; index++) value = value << 8 | (uint8_t)raw.at[index];
    return value;
}

/* The value after a lead byte that is one of `count` from `first`, each with twice the bytes of the one before. */
static inline uint64_t unpack_sized(Unpacker *from, uint64_t lead, unsigned first, unsigned count, unsigned bytes) {
    return lead - first < count ? unpack_big_endian(from, bytes << (lead - first)) : unpack_nothing(from);
}

static inline uint64_t unpack_number(Unpacker *from, uint64_t least, uint64_t most) {
    uint64_t lead = unpack_big_endian(from, 1), value = lead < 0x80 ? lead : unpack_sized(from, lead, NUMBER_8, 4, 1);
    return least <= value && value <= most ? value : unpack_nothing(from);
}

/* Gives the count of its items. */
static inline uint64_t unpack_array(Unpacker *from, uint64_t least, uint64_t most) {
    uint64_t lead = unpack_big_endian(from, 1);
    uint64_t count = lead - FIXED_ARRAY < 16 ? lead - FIXED_ARRAY : unpack_sized(from, lead, ARRAY_16, 2, 2);
    return least <= count && count <= most ? count : unpack_nothing(from);
}

static inline Span unpack_text(Unpacker *from) {
    uint64_t lead = unpack_big_endian(from, 1);
    return unpack_raw(from, lead - FIXED_TEXT < 32 ? lead - FIXED_TEXT : unpack_sized(from, lead, TEXT_8, 3, 1));
}

static inline Span unpack_binary(Unpacker *from) {
    return unpack_raw(from, unpack_sized(from, unpack_big_endian(from, 1), BINARY_8, 3, 1));
}

static inline bool unpack_flag(Unpacker *from) {
    uint64_t lead = unpack_big_endian(from, 1);
    return lead == TRUE_BYTE || (lead != FALSE_BYTE && unpack_nothing(from));
}

/* Takes nothing unless it is nil. */
static inline bool unpack_nil(Unpacker *from) {
    return from->rest.size && (uint8_t)*from->rest.at == NIL && unpack_raw(from, 1).size;
}

static inline bool spans_are_equal(Span one, Span other) {
    return one.size == other.size && !memcmp(one.at, other.at, one.size);
}

static inline Span span_of(const char *text) { return (Span){text, strlen(text)}; }
