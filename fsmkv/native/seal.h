/* A frame's header and its trailer are each a seal: three words, zeros, and at the end the CRC of all that. */
#pragma once

#include "crc.h"

#include <endian.h>
#include <stdbool.h>

/* A whole cache line keeps a socket's payload aligned, which the kernel copies much faster. */
enum { SEAL_BYTES = 64 };

typedef struct {
    uint64_t words[3]; /* little-endian, as is the CRC */
    unsigned char zeros[SEAL_BYTES - 28];
    uint32_t crc;
} Seal;

static inline uint32_t seal_crc(const Seal *seal) { return crc_extend(0, seal, offsetof(Seal, crc)); }

static inline bool seal_is_intact(const Seal *seal) { return le32toh(seal->crc) == seal_crc(seal); }

static inline uint64_t seal_word(const Seal *seal, int index) { return le64toh(seal->words[index]); }

static inline Seal seal_of(uint64_t first, uint64_t second, uint64_t third) {
    Seal seal = {.words = {htole64(first), htole64(second), htole64(third)}};
    seal.crc = htole32(seal_crc(&seal));
    return seal;
}
