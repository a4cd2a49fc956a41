/* CRC-32C, the checksum of whatever crosses a network. It needs nothing of Python. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Extends the CRC of some earlier bytes, which is 0 for none. It may prefetch `size` bytes at `wanted` meanwhile. */
typedef uint32_t Crc(uint32_t crc, const void *bytes, size_t size, const void *wanted);

enum { CRC_METHODS = 4 };

/* `crc_init` lists those that this processor has, fastest first, and then NULL. All give the same value. */
extern Crc *crc_methods[CRC_METHODS + 1];
void crc_init(void);

/* Extends a CRC while it copies the bytes with streaming stores, in whose shadow the sum is nearly free.
 * It is NULL on a processor that cannot. */
extern uint32_t (*crc_stream)(uint32_t crc, char *target, const char *source, size_t size);

static inline uint32_t crc_extend(uint32_t crc, const void *bytes, size_t size) {
    return crc_methods[0](crc, bytes, size, bytes);
}

/* What a part adds to the CRC of a whole that goes on for `following` bytes. The whole's is the XOR of these. */
uint32_t crc_share(uint32_t crc_of_part, uint64_t following);
