/* A stream carries the jobs of one link, in both directions, as frames over a few sockets: its lanes. */
#pragma once

#include "jobs.h"
#include "receive_buffers.h"
#include "ring.h"

enum { MAX_LANES = 8, FRAME_BYTES = RECEIVE_BUFFER_BYTES, BOUNCE_BYTES = 128 << 10 };

typedef struct {
    Delimiter header;  /* tag, offset and length. For a receiver it is the next frame's, which follows the trailer. */
    Delimiter trailer; /* the sum, and whether the frame is void */
    size_t header_left, trailer_left;
    uint64_t job, offset, left;
    uint64_t length;    /* for a receiver, until the frame has ended */
    uint64_t summed_to; /* for a sender */
    uint32_t sum;       /* the CRC of the header, and on a checked stream of the payload too */
    bool is_void;
} Frame;

typedef struct Lane {
    struct Stream *stream;
    struct SocketThread *thread;
    int socket;
    bool busy, sending;
    List in_waiting; /* for a buffer */
    Frame in, out;
    Ring ring;
} Lane;

typedef struct Stream {
    uint64_t number;
    int error;
    bool is_checked;
    List jobs, sends;
    List in_broken;
    int lane_count, next_lane;
    Lane lanes[MAX_LANES];
    char *rings;
    size_t rings_bytes;
} Stream;

/* A thread that serves some lanes. */
typedef struct SocketThread {
    struct Streams *streams;
    pthread_t id;
    int epoll;
    char *bounce;
} SocketThread;

typedef struct Streams {
    Jobs *jobs;
    Lane **by_socket;
    size_t socket_slots;
    List broken;
    ReceiveBuffers buffers;
    List waiting_lanes;
    pthread_cond_t lane_idle;
    int exit_event; /* an eventfd that ends the threads */
    int wanted, started, next_thread;
    SocketThread threads[MAX_THREADS];
} Streams;

/* It opens every descriptor that its threads will need, so that no link fails for want of one after its handshake. */
int streams_init(Streams *streams, Jobs *jobs, int threads);
void streams_join(Streams *streams); /* without the lock, once the jobs are closing */
void streams_close_descriptors(Streams *streams);

/* The rest need the lock. A stream's handle is its first socket. `rings` is a file of two rings a lane, or -1, and
 * the end that `is_first` writes the first of each pair. */
int streams_open(Streams *streams, uint64_t number, const int *sockets, int count, int rings, bool is_first,
                 bool is_checked);
Stream *streams_find(Streams *streams, int handle);
void streams_submit(Streams *streams, Stream *stream, Job *job);
void streams_close(Streams *streams, Stream *stream);
void streams_resume(Streams *streams); /* a buffer has become free */

/* In frames.c. Each moves some bytes, dropping the lock meanwhile, and returns 0, EAGAIN or a fault. That
 * is EBADMSG if a checksum did not match. */
int receive_some(Jobs *jobs, Lane *lane); /* ENOSPC when it must wait for a buffer */
int send_some(Jobs *jobs, Lane *lane); /* ENODATA when there is nothing to send */
