/* Within a host, a lane's payload can go through shared memory, which spares the kernel's two copies.
 *
 * Each direction has a few slots, used in turn. A frame's header lends the next, and an empty header gives the
 * oldest back. So few headers are ever on their way that the socket always has room for one more.
 *
 * The two ends share no counter. The socket's own lock in the kernel orders a slot's accesses on any processor:
 * what one end did before sending a header comes before what the other does after receiving it. */
#pragma once

#include "delimiter.h"

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

enum { SLOT_BYTES = 256 << 10, SLOTS = 4, RING_BYTES = SLOTS * SLOT_BYTES };

typedef struct {
    char *slots, *peers_slots; /* NULL on a lane with no ring */
    uint64_t lent, returned;   /* of our slots, ever */
    uint64_t emptied, read;    /* of the peer's slots, ever; and bytes of the next */
} Ring;

static inline int send_header(int socket, const Delimiter *header) {
    ssize_t sent = send(socket, header, DELIMITER_BYTES, MSG_DONTWAIT | MSG_NOSIGNAL);
    return sent == DELIMITER_BYTES ? 0 : sent >= 0 || errno == EAGAIN ? EPROTO : errno;
}

static inline bool ring_is_full(const Ring *ring) { return ring->lent - ring->returned == SLOTS; }

static inline char *ring_vacant(const Ring *ring) { return ring->slots + ring->lent % SLOTS * SLOT_BYTES; }

/* These two return 0 or an errno. */
static inline int ring_lend(Ring *ring, int socket, const Delimiter *header) {
    ring->lent++;
    return send_header(socket, header);
}

static inline int ring_take_back(Ring *ring) { return ring->returned++ < ring->lent ? 0 : EPROTO; }

static inline char *ring_unread(const Ring *ring) {
    return ring->peers_slots + ring->emptied % SLOTS * SLOT_BYTES + ring->read;
}

/* Notes that `bytes` of the `left` in the peer's slot have been read. Returns them, or a negative errno. */
static inline ssize_t ring_read(Ring *ring, int socket, uint64_t bytes, uint64_t left) {
    ring->read += bytes;
    if (bytes < left) return (ssize_t)bytes;
    ring->emptied++;
    ring->read = 0;
    Delimiter empty = delimiter_of(0, 0, 0);
    int error = send_header(socket, &empty);
    /* A peer that has hung up needs no slot, and what it sent before is still good. */
    return error && error != EPIPE ? -error : (ssize_t)bytes;
}
