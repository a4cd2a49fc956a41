/* Gives a TUN device back each IPv4 packet that it sends, later, and with its two addresses exchanged.
   That leaves the checksums right, since they are sums. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/virtio_net.h>
#include <netinet/ip.h>
#include <poll.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { RING_BYTES = 128 << 20, NANOSECONDS = 1000000000 };

typedef struct {
    int64_t due;
    ssize_t size;
    char unused[6]; /* Aligns the IP header. */
    struct virtio_net_hdr offloads;
    struct iphdr ip;
} Packet;

enum { READ_BYTES = sizeof(struct virtio_net_hdr) + IP_MAXPACKET, ROOM_BYTES = sizeof(Packet) + READ_BYTES };

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * NANOSECONDS + time.tv_nsec;
}

/* Positions only grow, and a packet may run over the end of the ring into its margin. */
static Packet *at(char *ring, uint64_t position) { return (Packet *)(ring + position % RING_BYTES); }

static uint64_t room_of(const Packet *packet) { return (sizeof *packet + (size_t)packet->size + 63) / 64 * 64; }

/* `device` must not block. Returns only on a fault, with its errno. */
int mirror(int device, int64_t delay_nanoseconds) {
    char *ring = malloc(RING_BYTES + ROOM_BYTES);
    for (uint64_t oldest = 0, newest = 0; ring;) {
        for (; oldest < newest && at(ring, oldest)->due <= now(); oldest += room_of(at(ring, oldest)))
            if (write(device, &at(ring, oldest)->offloads, (size_t)at(ring, oldest)->size) < 0) goto fault;

        const int has_room = newest - oldest < RING_BYTES - 2 * ROOM_BYTES;
        Packet *packet = at(ring, newest);
        if (has_room && (packet->size = read(device, &packet->offloads, READ_BYTES)) > 0) {
            if (packet->ip.version != IPVERSION) continue;
            const uint32_t source = packet->ip.saddr;
            packet->ip.saddr = packet->ip.daddr;
            packet->ip.daddr = source;
            packet->due = now() + delay_nanoseconds;
            newest += room_of(packet);
            continue;
        }
        if (has_room && errno != EAGAIN) goto fault;

        const int64_t wait = oldest < newest ? at(ring, oldest)->due - now() : NANOSECONDS;
        const struct timespec timeout = {wait / NANOSECONDS, wait % NANOSECONDS};
        if (wait > 0) ppoll(&(struct pollfd){device, has_room ? POLLIN : 0, 0}, 1, &timeout, NULL);
    }
fault:
    free(ring);
    return errno;
}
