#include "glue.h"
#include "channels.h"
#include "clock.h"
#include "crc.h"

#include <endian.h>
#include <sys/epoll.h>
#include <sys/socket.h>

enum { CHANNELS_A_TURN = 64, PIECES_A_SEND = 64, PIECE_BYTES = 960, LONG_RANGE_BYTES = 64 << 10 };

/* The length has a checksum of its own: were it wrong, the reader would wait for bytes that never come. */
typedef struct {
    uint32_t size, crc, own_crc;
} Header;

/* Part of a backlog. Only one that `is_copied` may grow. */
typedef struct {
    List in_backlog;
    Blob *blob;
    size_t start, end;
    bool is_copied;
} Piece;

static Blob *new_blob(size_t capacity) {
    Blob *blob = malloc(sizeof(Blob) + capacity);
    if (blob) *blob = (Blob){.references = 1, .capacity = capacity};
    return blob;
}

void blob_release(Blob *blob) {
    if (blob && !--blob->references) free(blob);
}

Blob *blob_append(Blob *blob, Span more) {
    if (!blob || more.size > blob->capacity - blob->size) {
        Blob *grown = new_blob(blob ? 2 * blob->size + more.size : more.size);
        if (grown && blob) memcpy(grown->bytes, blob->bytes, grown->size = blob->size);
        blob_release(blob);
        if (!(blob = grown)) return NULL;
    }
    memcpy(blob->bytes + blob->size, more.at, more.size);
    blob->size += more.size;
    return blob;
}

/* A channel that waits for nothing leaves the epoll, which would report a hang-up over and over. */
static int watch(Channels *channels, Channel *channel) {
    bool reads = channel->reads && channel->unheard_bytes < channels->max_unheard_bytes;
    uint32_t events = (reads ? EPOLLIN : 0) | (channel->backlog_bytes ? EPOLLOUT : 0), before = channel->watched;
    if (events == before) return 0;
    struct epoll_event event = {events, {.u64 = channel->link}};
    int operation = !before ? EPOLL_CTL_ADD : events ? EPOLL_CTL_MOD : EPOLL_CTL_DEL;
    if (epoll_ctl(channels->epoll, operation, channel->socket, &event)) return errno;
    channel->watched = events;
    return 0;
}

/* The inbox. */

void channels_notify(Channels *channels, Channel *channel, NoticeKind kind, const uint64_t *fields, int count,
                     Span payload, size_t held_bytes) {
    Notice *notice = malloc(sizeof(Notice) + payload.size);
    channels->has_news = true;
    channels->is_out_of_memory |= !notice;
    channels->is_urgent |= !notice || !(kind == FOUND || kind == SENDING || kind == COMMITTED);
    if (!notice) return;
    *notice = (Notice){.kind = kind, .count = count, .time = monotonic_seconds(), .size = payload.size};
    memcpy(notice->fields, fields, (size_t)count * sizeof *fields);
    memcpy(notice->payload, payload.at, payload.size);
    list_append(&channels->inbox, &notice->in_inbox);
    if (!channel) return;
    if (!channel->unheard_bytes) list_append(&channels->unheard, &channel->in_unheard);
    channel->unheard_bytes += sizeof(Notice) + payload.size + held_bytes;
}

/* The last news of a channel: 0 for the end of its stream, or an errno and perhaps a size. */
static void break_off(Channels *channels, Channel *channel, int error, size_t size) {
    if (channel->reads) NOTIFY(channels, NULL, BROKE, 0, channel->link, (uint64_t)error, size);
    channel->reads = false;
}

static void rewatch(Channels *channels, Channel *channel) {
    int error = watch(channels, channel);
    if (error) break_off(channels, channel, error, 0);
}

void channels_take(Channels *channels, List *taken) {
    list_move_all(taken, &channels->inbox);
    channels->has_news = channels->is_urgent = false;
    while (!list_is_empty(&channels->unheard)) {
        Channel *channel = LIST_OWNER(channels->unheard.next, Channel, in_unheard);
        list_remove(&channel->in_unheard);
        channel->unheard_bytes = 0;
        rewatch(channels, channel);
    }
}

/* Sending. */

static Piece *piece_at(const List *node) { return LIST_OWNER(node, Piece, in_backlog); }

static void drop_sent(Channel *channel, size_t bytes) {
    channel->backlog_bytes -= bytes;
    while (bytes) {
        Piece *piece = piece_at(channel->backlog.next);
        size_t left = piece->end - piece->start, taken = bytes < left ? bytes : left;
        piece->start += taken;
        bytes -= taken;
        if (taken < left) return;
        channel->copied_bytes -= piece->is_copied ? piece->blob->capacity : sizeof(Piece);
        list_remove(&piece->in_backlog);
        blob_release(piece->blob);
        free(piece);
    }
}

static void give_up_sending(Channel *channel) {
    channel->sends = false;
    drop_sent(channel, channel->backlog_bytes);
    list_remove(&channel->in_overfull);
}

static void cut_off(Channels *channels, Channel *channel, int error) {
    break_off(channels, channel, error, channel->backlog_bytes);
    give_up_sending(channel);
    rewatch(channels, channel);
}

void channel_cut_off_unread(Channels *channels, Channel *channel, size_t bytes) {
    break_off(channels, channel, ENOBUFS, bytes);
    cut_off(channels, channel, ENOBUFS);
}

/* It takes the reference to the blob. */
static Piece *add_piece(Channels *channels, Channel *channel, Blob *blob, bool is_copied) {
    Piece *piece = blob ? malloc(sizeof(Piece)) : NULL;
    if (!piece) {
        blob_release(blob);
        cut_off(channels, channel, ENOMEM);
        return NULL;
    }
    *piece = (Piece){.blob = blob, .is_copied = is_copied};
    list_append(&channel->backlog, &piece->in_backlog);
    channel->copied_bytes += is_copied ? blob->capacity : sizeof(Piece);
    return piece;
}

/* Room at the end of the backlog, which stays where it is until it is sent. */
static char *reserve(Channels *channels, Channel *channel, size_t size) {
    if (!channel->sends || !size) return NULL;
    Piece *last = channel->backlog_bytes ? piece_at(channel->backlog.previous) : NULL;
    if (!(last && last->is_copied && size <= last->blob->capacity - last->end) &&
        !(last = add_piece(channels, channel, new_blob(size < PIECE_BYTES ? PIECE_BYTES : size), true)))
        return NULL;
    channel->backlog_bytes += size;
    last->end += size;
    return last->blob->bytes + last->end - size;
}

static void count_in_message(Channel *channel, Span bytes) {
    channel->size += (uint32_t)bytes.size;
    channel->crc = crc_extend(channel->crc, bytes.at, bytes.size);
}

void channel_begin(Channels *channels, Channel *channel) {
    if (!channel->backlog_bytes) channel->moved_at = monotonic_seconds();
    channel->header = reserve(channels, channel, sizeof(Header));
    channel->size = channel->crc = 0;
}

void channel_put(Channels *channels, Channel *channel, Span bytes) {
    char *room = reserve(channels, channel, bytes.size);
    if (room) count_in_message(channel, (Span){memcpy(room, bytes.at, bytes.size), bytes.size});
}

/* A long range is summed once for all readers. Else one read's worth of Wants could hold the lock for seconds. */
static void count_in_long_range(Channel *channel, Blob *blob, size_t offset) {
    size_t size = blob->size - offset;
    if (blob->summed_from != offset || blob->summed_to != blob->size) {
        blob->crc = crc_extend(0, blob->bytes + offset, size);
        blob->summed_from = offset, blob->summed_to = blob->size;
    }
    channel->size += (uint32_t)size;
    channel->crc = crc_share(channel->crc, size) ^ blob->crc;
}

void channel_share(Channels *channels, Channel *channel, Blob *blob, size_t offset) {
    Span bytes = {blob->bytes + offset, blob->size - offset};
    if (bytes.size < PIECE_BYTES || !channel->sends) {
        channel_put(channels, channel, bytes);
        return;
    }
    blob->references++;
    Piece *piece = add_piece(channels, channel, blob, false);
    if (!piece) return;
    piece->start = offset, piece->end = blob->size;
    channel->backlog_bytes += bytes.size;
    if (bytes.size < LONG_RANGE_BYTES)
        count_in_message(channel, bytes);
    else
        count_in_long_range(channel, blob, offset);
}

void channel_end(Channels *channels, Channel *channel) {
    if (!channel->sends) return;
    Header header = {.size = htole32(channel->size), .crc = htole32(channel->crc)};
    header.own_crc = htole32(crc_extend(0, &header, offsetof(Header, own_crc)));
    memcpy(channel->header, &header, sizeof header);
    channel->has_spoken = true;
    if (channel->copied_bytes > channels->max_backlog_bytes)
        cut_off(channels, channel, ENOBUFS);
    else if (channel->backlog_bytes > channels->max_backlog_bytes && list_is_empty(&channel->in_overfull))
        list_append(&channels->overfull, &channel->in_overfull);
}

void channel_flush(Channels *channels, Channel *channel) {
    struct iovec pieces[PIECES_A_SEND];
    struct msghdr message = {.msg_iov = pieces};
    for (List *node = channel->backlog.next; node != &channel->backlog; node = node->next) {
        const Piece *piece = piece_at(node);
        pieces[message.msg_iovlen++] = (struct iovec){piece->blob->bytes + piece->start, piece->end - piece->start};
        if (message.msg_iovlen == PIECES_A_SEND) break;
    }
    ssize_t sent = message.msg_iovlen ? sendmsg(channel->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) : 0;
    if (sent > 0) drop_sent(channel, (size_t)sent);
    if (sent > 0 && channel->backlog_bytes) channel->moved_at = monotonic_seconds();
    if (sent < 0 && errno != EAGAIN) give_up_sending(channel); /* Reading finds the fault, after the last words. */
    rewatch(channels, channel);
}

/* What is shared may pile up to any size, so long as the peer keeps reading. */
void channels_cut_off_stalled(Channels *channels) {
    for (List *node = channels->overfull.next, *next; node != &channels->overfull; node = next) {
        Channel *channel = LIST_OWNER(node, Channel, in_overfull);
        next = node->next;
        if (channel->backlog_bytes <= channels->max_backlog_bytes)
            list_remove(node);
        else if (monotonic_seconds() - channel->moved_at >= channels->stall_seconds)
            cut_off(channels, channel, ENOBUFS);
    }
}

void channel_copy_backlog(const Channel *channel, char *to) {
    for (const List *node = channel->backlog.next; node != &channel->backlog; node = node->next) {
        const Piece *piece = piece_at(node);
        to = mempcpy(to, piece->blob->bytes + piece->start, piece->end - piece->start);
    }
}

/* Receiving. */

/* A beat is answered too if the core has said nothing since the one before, as when Python has stalled. */
static void answer_heartbeat(Channels *channels, Channel *channel, bool is_a_ping) {
    bool answers = is_a_ping || !channel->has_spoken;
    channel->has_spoken = false;
    if (!answers) return;
    channel_begin(channels, channel);
    channel_put(channels, channel, span_of("\x91\xa4" "Beat"));
    channel_end(channels, channel);
}

static void hear(Channels *channels, Channel *channel, Span payload) {
    Unpacker message = {.rest = payload};
    uint64_t items = unpack_array(&message, 1, UINT32_MAX);
    Span tag = unpack_text(&message);
    bool is_a_ping = spans_are_equal(tag, span_of("Ping"));
    if (is_a_ping || spans_are_equal(tag, span_of("Beat"))) answer_heartbeat(channels, channel, is_a_ping);
    if (channels->is_out_of_memory || !channels->answer(channels, channel, tag, items - 1, &message))
        channels_notify(channels, channel, MESSAGE, &channel->link, 1, payload, 0);
}

/* Gives what is left after the whole messages. */
static Span parse(Channels *channels, Channel *channel, Span input) {
    Header header;
    while (channel->reads && input.size >= sizeof header) {
        memcpy(&header, input.at, sizeof header);
        Span payload = {input.at + sizeof header, le32toh(header.size)};
        if (le32toh(header.own_crc) != crc_extend(0, &header, offsetof(Header, own_crc)))
            break_off(channels, channel, EBADMSG, 0);
        else if (payload.size > channels->max_message_bytes)
            break_off(channels, channel, EMSGSIZE, payload.size);
        else if (payload.size > input.size - sizeof header)
            break;
        else if (le32toh(header.crc) != crc_extend(0, payload.at, payload.size))
            break_off(channels, channel, EBADMSG, 0);
        else {
            hear(channels, channel, payload);
            input = (Span){payload.at + payload.size, input.size - sizeof header - payload.size};
        }
    }
    return input;
}

static bool keep_unparsed(Channels *channels, Channel *channel, Span more) {
    size_t size = channel->unparsed_size + more.size;
    if (size > channel->unparsed_capacity) {
        char *grown = realloc(channel->unparsed, size + size / 2);
        if (!grown) break_off(channels, channel, ENOMEM, 0);
        if (!grown) return false;
        channel->unparsed = grown, channel->unparsed_capacity = size + size / 2;
    }
    memcpy(channel->unparsed + channel->unparsed_size, more.at, more.size);
    channel->unparsed_size = size;
    return true;
}

static void parse_with_earlier(Channels *channels, Channel *channel) {
    Span rest = parse(channels, channel, (Span){channel->unparsed, channel->unparsed_size});
    if (rest.size == channel->unparsed_size) return;
    char *used = channel->unparsed; /* It may be large, and is not kept. */
    channel->unparsed = NULL, channel->unparsed_size = channel->unparsed_capacity = 0;
    if (rest.size) keep_unparsed(channels, channel, rest);
    free(used);
}

bool channel_receive(Channels *channels, Channel *channel) {
    if (!channel->reads) return false;
    ssize_t size = recv(channel->socket, channels->received, RECEIVE_BYTES, MSG_DONTWAIT);
    Span input = {channels->received, (size_t)size};
    if (size < 0 && errno == EAGAIN) return false;
    if (size <= 0)
        break_off(channels, channel, size ? errno : 0, 0);
    else if (!channel->unparsed_size && (input = parse(channels, channel, input)).size)
        keep_unparsed(channels, channel, input);
    else if (channel->unparsed_size && keep_unparsed(channels, channel, input))
        parse_with_earlier(channels, channel);
    channel_flush(channels, channel); /* Messages that came together are answered together. */
    return size > 0;
}

bool channels_serve(Channels *channels) {
    struct epoll_event events[CHANNELS_A_TURN];
    int count = epoll_wait(channels->epoll, events, CHANNELS_A_TURN, 0);
    for (int index = 0; index < count; index++) {
        Channel *channel = channel_find(channels, events[index].data.u64);
        bool is_readable = channel->watched & EPOLLIN && events[index].events & ~(uint32_t)EPOLLOUT;
        if (!(is_readable && channel_receive(channels, channel))) channel_flush(channels, channel);
    }
    return count > 0;
}

/* A channel's life. */

Channel *channel_find(Channels *channels, uint64_t link) {
    Entry *entry = table_find_number(&channels->by_link, link);
    return entry ? LIST_OWNER(entry, Channel, by_link) : NULL;
}

int channel_open(Channels *channels, uint64_t link, int socket, int stream) {
    if (channel_find(channels, link)) return EEXIST;
    Channel *channel = malloc(sizeof(Channel));
    if (!channel) return ENOMEM;
    *channel = (Channel){.link = link, .socket = socket, .stream = stream};
    channel->reads = channel->sends = channel->has_spoken = true;
    list_init(&channel->backlog);
    list_init(&channel->in_unheard);
    list_init(&channel->in_overfull);
    int error = watch(channels, channel);
    if (error)
        free(channel);
    else
        table_add_number(&channels->by_link, &channel->by_link, link);
    return error;
}

void channel_close(Channels *channels, Channel *channel) {
    channel->reads = false;
    give_up_sending(channel);
    watch(channels, channel);
    list_remove(&channel->in_unheard);
    table_remove(&channels->by_link, &channel->by_link);
    free(channel->unparsed);
    free(channel);
}

void channels_init(Channels *channels) {
    list_init(&channels->inbox);
    list_init(&channels->unheard);
    list_init(&channels->overfull);
}

static void close_entry(void *channels, Entry *entry) { channel_close(channels, LIST_OWNER(entry, Channel, by_link)); }

void channels_clear(Channels *channels) {
    table_clear(&channels->by_link, close_entry, channels);
    while (!list_is_empty(&channels->inbox)) {
        Notice *notice = LIST_OWNER(channels->inbox.next, Notice, in_inbox);
        list_remove(&notice->in_inbox);
        free(notice);
    }
    channels->has_news = false;
}
