/* Moves frames between a socket and a cache.
 *
 * A frame names its job by number, and the job is looked up for each system call. Once it has gone, the frame is
 * void: a sender pads the rest and a receiver discards it, so neither needs its peer in order to stop.
 * A frame counts for its receiver only once the trailer has vouched for it. On a lane with a ring, only headers
 * cross the socket, and there are no trailers. */
#include "guard.h"
#include "streams.h"

#include <limits.h>
#include <sys/socket.h>

enum {
    MAX_FRAME_BYTES = 16 << 20,
    SMALL_PIECE_BYTES = 1024,     /* below this, packing pieces costs less than listing them for the kernel */
    PAYLOAD_PIECES = IOV_MAX - 2, /* the header and the trailer go in the same call */
};

/* The job whose memory a frame may touch now, if there is one. It is marked busy. */
static int enter_job(Jobs *jobs, const Lane *lane, Frame *frame, Job **entered) {
    Job *job = frame->is_void ? NULL : jobs_find(jobs, frame->job);
    *entered = NULL;
    if ((frame->is_void = !job || job->error || job->stream != lane->stream)) return 0;
    const Side *side = frame == &lane->in ? &job->target : &job->source;
    if (frame->offset > side->bytes || frame->left > side->bytes - frame->offset) return EPROTO;
    job->busy++;
    *entered = job;
    return 0;
}

/* A frame that has turned void inside its job could not reach the job's memory. The stream goes on without it. */
static void leave_job(Jobs *jobs, const Frame *frame, Job *job, uint64_t moved) {
    if (!job) return;
    if (frame->is_void) jobs_halt(jobs, job, EFAULT);
    jobs_leave(jobs, job, moved);
}

static void advance(Frame *frame, uint64_t moved) {
    frame->offset += moved;
    frame->left -= moved;
}

static bool pack(char *buffer, Cursor *source, uint64_t bytes) {
    Cursor flat = cursor_on(buffer);
    return guarded_copy(&flat, source, bytes, false);
}

static bool unpack(const Job *job, Cursor *target, char *buffer, uint64_t bytes, uint32_t *crc) {
    return guarded_unpack(target, buffer, bytes, job->bytes >= UNCACHED_JOB_BYTES, crc);
}

static struct iovec rest_of(Delimiter *delimiter, size_t left) {
    return (struct iovec){(char *)(delimiter + 1) - left, left};
}

/* Takes what it can of `*bytes` off `*left`. */
static void count_off(size_t *left, uint64_t *bytes) {
    uint64_t taken = least(*left, *bytes);
    *left -= taken;
    *bytes -= taken;
}

/* Receiving. The functions that move a payload run without the lock, and return its bytes or a negative errno. */

/* Fills pieces that hold `room` bytes. If the payload ends there, its trailer and the next header may come too. */
static ssize_t receive_pieces(Lane *lane, struct iovec *pieces, size_t count, uint64_t room) {
    Frame *frame = &lane->in;
    if (room == frame->left) {
        pieces[count++] = rest_of(&frame->trailer, frame->trailer_left);
        pieces[count++] = rest_of(&frame->header, frame->header_left);
    }
    ssize_t received = recvmsg(lane->socket, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = count}, MSG_DONTWAIT);
    if (received <= 0) return received ? -errno : -ECONNRESET;
    uint64_t payload = least((uint64_t)received, room), beyond = (uint64_t)received - payload;
    count_off(&frame->trailer_left, &beyond);
    count_off(&frame->header_left, &beyond);
    return (ssize_t)payload;
}

static ssize_t receive_flat(Lane *lane, char *buffer, uint64_t room) {
    return receive_pieces(lane, (struct iovec[3]){{buffer, room}}, 1, room);
}

static ssize_t receive_in_place(Lane *lane, Cursor *target) {
    struct iovec pieces[IOV_MAX];
    size_t count = PAYLOAD_PIECES;
    uint64_t room = cursor_list(target, lane->in.left, pieces, &count);
    ssize_t received = receive_pieces(lane, pieces, count, room);
    return (lane->in.is_void = received == -EFAULT) ? 0 : received;
}

/* Checked bytes go by way of the bounce buffer. To sum them on their way out of it costs less than to have the
 * kernel put them in place, and to read them back from there. */
static ssize_t receive_payload(Lane *lane, const Job *job) {
    Frame *frame = &lane->in;
    uint32_t *crc = lane->stream->is_checked ? &frame->sum : NULL;
    char *bounce = lane->thread->bounce;
    Cursor cursor;
    if (job) cursor_seek(&cursor, &job->target, frame->offset);
    if (lane->ring.slots && frame->left) {
        if (job) frame->is_void = !unpack(job, &cursor, ring_unread(&lane->ring), frame->left, NULL);
        return ring_read(&lane->ring, lane->socket, frame->left, frame->left);
    }
    if (job && !crc && cursor.piece >= SMALL_PIECE_BYTES) return receive_in_place(lane, &cursor);
    ssize_t received = receive_flat(lane, bounce, least(frame->left, BOUNCE_BYTES));
    if (job && received > 0) frame->is_void = !unpack(job, &cursor, bounce, (uint64_t)received, crc);
    return received;
}

static ssize_t receive_in_buffer(Lane *lane, char *place, uint64_t room) {
    if (lane->ring.slots) {
        memcpy(place, ring_unread(&lane->ring), room);
        return ring_read(&lane->ring, lane->socket, room, lane->in.left);
    }
    ssize_t received = receive_flat(lane, place, room);
    if (received > 0 && lane->stream->is_checked) lane->in.sum = crc_extend(lane->in.sum, place, (size_t)received);
    return received;
}

static int end_incoming_frame(Jobs *jobs, Lane *lane) {
    Frame *frame = &lane->in;
    uint64_t length = frame->length;
    frame->length = 0;
    if (!lane->ring.slots) {
        if (!delimiter_is_intact(&frame->trailer)) return EBADMSG;
        frame->is_void |= delimiter_word(&frame->trailer, 1) != 0;
        if (!frame->is_void && delimiter_word(&frame->trailer, 0) != frame->sum) return EBADMSG;
    }
    Job *job;
    int error = enter_job(jobs, lane, frame, &job);
    leave_job(jobs, frame, job, length);
    return error;
}

static int begin_incoming_frame(Lane *lane) {
    Frame *frame = &lane->in;
    if (!delimiter_is_intact(&frame->header)) return EBADMSG;
    uint64_t length = delimiter_word(&frame->header, 2);
    *frame = (Frame){
        .job = delimiter_word(&frame->header, 0),
        .offset = delimiter_word(&frame->header, 1),
        .length = length,
        .left = length,
        .sum = le32toh(frame->header.crc),
        .trailer_left = lane->ring.slots ? 0 : DELIMITER_BYTES,
        .header_left = DELIMITER_BYTES,
    };
    if (lane->ring.slots) return length > SLOT_BYTES ? EPROTO : length ? 0 : ring_take_back(&lane->ring);
    return length == 0 || length > MAX_FRAME_BYTES ? EPROTO : 0;
}

int receive_some(Jobs *jobs, Lane *lane) {
    Frame *frame = &lane->in;
    ReceiveBuffers *buffers = &lane->thread->streams->buffers;
    Job *job = NULL;
    ReceiveBuffer *buffer = NULL;
    int error = frame->left ? enter_job(jobs, lane, frame, &job) : 0;
    if (error) return error;
    if (job && job->is_buffered && !(buffer = buffers_enter(buffers, job->number, frame->offset))) {
        leave_job(jobs, frame, job, 0);
        jobs_announce(jobs); /* so that buffers which slow peers have half filled are emptied too */
        return ENOSPC;
    }
    uint64_t room = least(frame->left, RECEIVE_BUFFER_BYTES - frame->offset % RECEIVE_BUFFER_BYTES);
    char *place = buffer ? buffers->memory + buffers_place(buffers, buffer, frame->offset) : NULL;

    pthread_mutex_unlock(&jobs->lock);
    ssize_t received = buffer ? receive_in_buffer(lane, place, room) : receive_payload(lane, job);
    pthread_mutex_lock(&jobs->lock);

    uint64_t moved = received > 0 ? (uint64_t)received : 0;
    if (buffer) buffers_leave(buffer, moved);
    if (buffer && moved == room) jobs_announce(jobs);
    advance(frame, moved);
    leave_job(jobs, frame, job, 0);
    if (received < 0) return (int)-received;
    if (frame->length && !frame->left && !frame->trailer_left) error = end_incoming_frame(jobs, lane);
    return error || frame->header_left ? error : begin_incoming_frame(lane);
}

/* Sending. The functions that move a payload are as for receiving. */

static ssize_t send_through_ring(Lane *lane, const Job *job) {
    Frame *frame = &lane->out;
    Cursor cursor;
    cursor_seek(&cursor, &job->source, frame->offset); /* the frame has only just begun, so its job is there */
    frame->is_void = !pack(ring_vacant(&lane->ring), &cursor, frame->left);
    int error = frame->is_void ? 0 : ring_lend(&lane->ring, lane->socket, &frame->header);
    return error ? -error : (ssize_t)frame->left;
}

/* Bytes are summed just before they are first given to the kernel, which then finds them in the core's cache.
 * The socket may take only some, so the sum can be ahead of the frame. */
static bool sum_ahead(Lane *lane, const struct iovec *pieces, uint64_t listed) {
    Frame *frame = &lane->out;
    uint64_t ahead = frame->summed_to - frame->offset;
    if (!lane->stream->is_checked || listed <= ahead) return true;
    frame->summed_to = frame->offset + listed;
    return guarded_sum(pieces, ahead, listed - ahead, &frame->sum);
}

/* Lists the next of a frame's bytes, or padding if it is void, and returns how many. */
static uint64_t list_payload(Lane *lane, const Job *job, struct iovec *pieces, size_t *count) {
    Frame *frame = &lane->out;
    struct iovec bounce = {lane->thread->bounce, least(frame->left, BOUNCE_BYTES)};
    Cursor cursor;
    if (job) cursor_seek(&cursor, &job->source, frame->offset);
    if (job && cursor.piece >= SMALL_PIECE_BYTES) {
        uint64_t listed = cursor_list(&cursor, frame->left, pieces, count);
        if (sum_ahead(lane, pieces, listed)) return listed;
        frame->is_void = true;
    } else if (job) {
        frame->is_void = !(pack(bounce.iov_base, &cursor, bounce.iov_len) && sum_ahead(lane, &bounce, bounce.iov_len));
    }
    if (frame->is_void) memset(bounce.iov_base, 0, bounce.iov_len);
    pieces[0] = bounce;
    *count = 1;
    return bounce.iov_len;
}

static ssize_t send_through_socket(Lane *lane, const Job *job) {
    Frame *frame = &lane->out;
    struct iovec pieces[IOV_MAX];
    size_t count = PAYLOAD_PIECES;
    pieces[0] = rest_of(&frame->header, frame->header_left);
    uint64_t listed = list_payload(lane, job, pieces + 1, &count);
    if (listed == frame->left) {
        frame->trailer = delimiter_of(frame->is_void ? 0 : frame->sum, frame->is_void, 0);
        pieces[++count] = rest_of(&frame->trailer, frame->trailer_left);
    }
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = count + 1};
    ssize_t result = sendmsg(lane->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (result < 0 && errno == EFAULT) {
        frame->is_void = true;
        return 0;
    }
    if (result < 0) return -errno;
    uint64_t sent = (uint64_t)result;
    count_off(&frame->header_left, &sent);
    uint64_t payload = least(sent, listed);
    frame->trailer_left -= sent - payload;
    return (ssize_t)payload;
}

static bool begin_outgoing_frame(Lane *lane) {
    uint64_t offset, length, most = lane->ring.slots ? SLOT_BYTES : FRAME_BYTES;
    const Job *job = ring_is_full(&lane->ring) ? NULL : jobs_claim(&lane->stream->sends, most, &offset, &length);
    if (!job) return false;
    Delimiter header = delimiter_of(job->tag, job->target_start + offset, length);
    lane->out = (Frame){
        .job = job->number,
        .offset = offset,
        .left = length,
        .sum = le32toh(header.crc),
        .summed_to = offset,
        .header = header,
        .header_left = DELIMITER_BYTES,
        .trailer_left = lane->ring.slots ? 0 : DELIMITER_BYTES,
    };
    return true;
}

int send_some(Jobs *jobs, Lane *lane) {
    Frame *frame = &lane->out;
    Job *job = NULL;
    if (!frame->left && !frame->trailer_left && !begin_outgoing_frame(lane)) return ENODATA;
    int error = frame->left ? enter_job(jobs, lane, frame, &job) : 0;
    if (error) return error;

    pthread_mutex_unlock(&jobs->lock);
    ssize_t sent = lane->ring.slots ? send_through_ring(lane, job) : send_through_socket(lane, job);
    pthread_mutex_lock(&jobs->lock);

    uint64_t moved = sent > 0 ? (uint64_t)sent : 0;
    advance(frame, moved);
    leave_job(jobs, frame, job, moved);
    return sent < 0 ? (int)-sent : 0;
}
