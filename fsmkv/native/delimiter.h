/* A frame's header and its trailer are each a delimiter: three words, zeros, and at the end the CRC of all that. */
#pragma once

#include "crc.h"

#include <endian.h>
#include <stdbool.h>

/* A whole cache line keeps a socket's payload aligned, which the kernel copies much faster. */
enum { DELIMITER_BYTES = 64 };

typedef struct {
    uint64_t words[3]; /* little-endian, as is the CRC */
    unsigned char zeros[DELIMITER_BYTES - 28];
    uint32_t crc;
} Delimiter;

static inline uint32_t delimiter_crc(const Delimiter *delimiter) {
    return crc_extend(0, delimiter, offsetof(Delimiter, crc));
}

static inline bool delimiter_is_intact(const Delimiter *delimiter) {
    return le32toh(delimiter->crc) == delimiter_crc(delimiter);
}

static inline uint64_t delimiter_word(const Delimiter *delimiter, int index) {
    return le64toh(delimiter->words[index]);
}

static inline Delimiter delimiter_of(uint64_t first, uint64_t second, uint64_t third) {
    Delimiter delimiter = {.words = {htole64(first), htole64(second), htole64(third)}};
    delimiter.crc = htole32(delimiter_crc(&delimiter));
    return delimiter;
}
