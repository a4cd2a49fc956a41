/* The links' control connections, and the inbox in which what happens on them waits for the core.
 *
 * A channel frames and checks messages, keeps what its socket will not yet take, and answers heartbeats. Nothing
 * here blocks or needs the GIL, and all of it needs the board's lock. */
#pragma once

#include "list.h"
#include "msgpack.h"
#include "table.h"

#include <stdatomic.h>

enum { RECEIVE_BYTES = 64 << 10, MAX_NOTICE_FIELDS = 10 };

/* Bytes that are only ever appended to, and so can be shared by the messages that wait to carry them. */
typedef struct {
    size_t references, size, capacity;
    size_t summed_from, summed_to; /* the last long range to be shared, and its CRC */
    uint32_t crc;
    char bytes[];
} Blob;

/* `runtime/connection.py` turns each into an event. */
typedef enum { MESSAGE, BROKE, FOUND, SENDING, COMMITTED, FORFEITED, UNPUBLISHED, STALLED } NoticeKind;

typedef struct {
    List in_inbox;
    NoticeKind kind;
    int count;
    uint64_t fields[MAX_NOTICE_FIELDS];
    double time;
    size_t size;
    char payload[];
} Notice;

typedef struct {
    Entry by_link;
    uint64_t link;
    int socket, stream; /* the latter is the handle of its data connection among the workers', or -1 */
    uint32_t watched;   /* the events for which it is in the epoll */
    uint64_t peer;      /* names its engine, or is 0 if the board may not answer its Wants */
    bool reads, sends;
    bool has_spoken; /* since the peer's last beat */
    size_t readers;
    size_t unweighed_bytes; /* held by the sends begun since `offers.c` last weighed them all */

    char *unparsed;
    size_t unparsed_size, unparsed_capacity;
    size_t unheard_bytes; /* what it has cost the inbox */
    List in_unheard;

    List backlog;
    size_t backlog_bytes, copied_bytes; /* the latter leaves out what is shared */
    double moved_at;
    List in_overfull;
    char *header; /* of the message that is being put */
    uint32_t size, crc;
} Channel;

typedef struct Channels {
    size_t max_message_bytes, max_backlog_bytes, max_unheard_bytes;
    double stall_seconds;
    /* True if it has dealt with the message, of which the array's length and the tag have been unpacked. */
    bool (*answer)(struct Channels *channels, Channel *channel, Span tag, uint64_t fields, Unpacker *rest);

    int epoll;
    Table by_link;
    List inbox, unheard, overfull;
    _Atomic bool has_news; /* a hint for those without the lock, which they take to read the inbox */
    bool is_urgent;        /* some of the news waits for the core to act, and not only to hear */
    bool is_out_of_memory; /* and so some news is lost, and the engine must stop */
    char received[RECEIVE_BYTES];
} Channels;

Blob *blob_append(Blob *blob, Span more); /* It takes the reference, and may give another blob, or NULL. */
void blob_release(Blob *blob);

void channels_init(Channels *channels);
void channels_clear(Channels *channels);
int channel_open(Channels *channels, uint64_t link, int socket, int stream); /* returns 0 or an errno */
Channel *channel_find(Channels *channels, uint64_t link);
void channel_close(Channels *channels, Channel *channel);
void channel_copy_backlog(const Channel *channel, char *to);

/* Gives a turn to each channel that is ready, up to a limit. False if none was. */
bool channels_serve(Channels *channels);
bool channel_receive(Channels *channels, Channel *channel); /* false if there was nothing */
void channels_cut_off_stalled(Channels *channels);
void channel_cut_off_unread(Channels *channels, Channel *channel, size_t bytes); /* that wait for it to read */

/* A message is put in parts, between a beginning and an end. It leaves at the next flush. */
void channel_begin(Channels *channels, Channel *channel);
void channel_put(Channels *channels, Channel *channel, Span bytes);
void channel_share(Channels *channels, Channel *channel, Blob *blob, size_t offset);
void channel_end(Channels *channels, Channel *channel);
void channel_flush(Channels *channels, Channel *channel);

/* `channel` pays for the notice, and for `held_bytes` more, until the inbox is taken. It may be NULL. */
void channels_notify(Channels *channels, Channel *channel, NoticeKind kind, const uint64_t *fields, int count,
                     Span payload, size_t held_bytes);
#define NOTIFY(channels, channel, kind, held_bytes, ...) \
    channels_notify(channels, channel, kind, (const uint64_t[]){__VA_ARGS__}, \
                    sizeof((uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t), span_of(""), held_bytes)
void channels_take(Channels *channels, List *taken);
