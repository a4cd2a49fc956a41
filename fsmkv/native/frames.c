/* Moves frames between a socket and a cache.
 *
 * A frame names its job by number, and the job is looked up for each system call. Once it has gone, a
 * sender pads the rest of the frame and a receiver discards it, so neither needs its peer in order to stop.
 * On a lane with a ring, only headers cross the socket. */
#include "kernel.h"
#include "streams.h"

#include <endian.h>
#include <limits.h>
#include <sys/socket.h>

enum {
    MAX_FRAME_BYTES = 16 << 20,
    SMALL_PIECE_BYTES = 1024, /* below this, packing pieces costs less than listing them for the kernel */
};

/* The job whose memory a frame may touch now, if there is one. It is marked busy. */
static int enter_job(Jobs *jobs, const Lane *lane, const Frame *frame, Job **entered) {
    Job *job = jobs_find(jobs, frame->job);
    *entered = NULL;
    if (!job || job->error || job->stream != lane->stream) return 0;
    const Route *route = frame == &lane->in ? &job->target : &job->source;
    if (frame->offset > route->bytes || frame->left > route->bytes - frame->offset) return EPROTO;
    job->busy++;
    *entered = job;
    return 0;
}

static void leave_job(Jobs *jobs, Frame *frame, Job *job, uint64_t moved) {
    frame->offset += moved;
    frame->left -= moved;
    if (job) jobs_leave(jobs, job, moved);
}

static void pack(char *buffer, Cursor *source, uint64_t bytes) {
    Cursor flat = cursor_on(buffer);
    copy_along(&flat, source, bytes, false);
}

static void unpack(const Job *job, Cursor *target, char *buffer, uint64_t bytes) {
    Cursor flat = cursor_on(buffer);
    copy_along(target, &flat, bytes, job->bytes >= UNCACHED_JOB_BYTES);
}

/* Returns the bytes received, or a negative errno. */
static ssize_t receive_pieces(int socket, struct iovec *pieces, size_t count) {
    ssize_t received = recvmsg(socket, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = count}, MSG_DONTWAIT);
    return received > 0 ? received : received == 0 ? -ECONNRESET : -errno;
}

static ssize_t receive_payload(Lane *lane, const Job *job) {
    struct iovec pieces[IOV_MAX];
    Cursor cursor;
    if (job) cursor_seek(&cursor, &job->target, lane->in.offset);
    if (lane->ring.slots) {
        if (job) unpack(job, &cursor, ring_unread(&lane->ring), lane->in.left);
        return ring_read(&lane->ring, lane->socket, lane->in.left, lane->in.left);
    }
    if (job && cursor.run >= SMALL_PIECE_BYTES) {
        size_t count = IOV_MAX;
        cursor_list(&cursor, lane->in.left, pieces, &count);
        return receive_pieces(lane->socket, pieces, count);
    }
    pieces[0] = (struct iovec){lane->porter->bounce, least(lane->in.left, BOUNCE_BYTES)};
    ssize_t received = receive_pieces(lane->socket, pieces, 1);
    if (job && received > 0) unpack(job, &cursor, lane->porter->bounce, (uint64_t)received);
    return received;
}

static int receive_header(Jobs *jobs, Lane *lane) {
    Frame *frame = &lane->in;
    if (!frame->header_left) frame->header_left = FRAME_HEADER_BYTES;
    struct iovec rest = {frame->header + FRAME_HEADER_BYTES - frame->header_left, frame->header_left};
    pthread_mutex_unlock(&jobs->lock);
    ssize_t received = receive_pieces(lane->socket, &rest, 1);
    pthread_mutex_lock(&jobs->lock);
    if (received < 0) return (int)-received;
    if ((frame->header_left -= (size_t)received)) return 0;
    uint64_t words[3];
    memcpy(words, frame->header, sizeof words);
    frame->job = le64toh(words[0]);
    frame->offset = le64toh(words[1]);
    frame->left = le64toh(words[2]);
    if (lane->ring.slots) return frame->left > SLOT_BYTES ? EPROTO : frame->left ? 0 : ring_take_back(&lane->ring);
    return frame->left == 0 || frame->left > MAX_FRAME_BYTES ? EPROTO : 0;
}

static int receive_into_berth(Jobs *jobs, Lane *lane, Job *job) {
    Landing *landing = &lane->porter->streams->landing;
    Frame *frame = &lane->in;
    Berth *berth = landing_enter(landing, job->number, frame->offset);
    if (!berth) {
        leave_job(jobs, frame, job, 0);
        jobs_announce(jobs); /* so that berths which slow peers have half filled are emptied too */
        return ENOSPC;
    }
    uint64_t wanted = least(frame->left, BERTH_BYTES - frame->offset % BERTH_BYTES);
    struct iovec room = {landing->memory + landing_place(landing, berth, frame->offset), wanted};
    pthread_mutex_unlock(&jobs->lock);
    if (lane->ring.slots) memcpy(room.iov_base, ring_unread(&lane->ring), wanted);
    ssize_t received = lane->ring.slots ? ring_read(&lane->ring, lane->socket, wanted, frame->left)
                                        : receive_pieces(lane->socket, &room, 1);
    pthread_mutex_lock(&jobs->lock);
    uint64_t moved = received > 0 ? (uint64_t)received : 0;
    landing_leave(berth, moved);
    if (moved == wanted) jobs_announce(jobs);
    leave_job(jobs, frame, job, moved);
    return received > 0 ? 0 : (int)-received;
}

int receive_some(Jobs *jobs, Lane *lane) {
    if (!lane->in.left) return receive_header(jobs, lane);
    Job *job;
    int error = enter_job(jobs, lane, &lane->in, &job);
    if (error) return error;
    if (job && job->lands) return receive_into_berth(jobs, lane, job);
    pthread_mutex_unlock(&jobs->lock);
    ssize_t received = receive_payload(lane, job);
    pthread_mutex_lock(&jobs->lock);
    leave_job(jobs, &lane->in, job, received > 0 ? (uint64_t)received : 0);
    return received > 0 ? 0 : (int)-received;
}

/* Returns the bytes sent, header included, or a negative errno. */
static ssize_t send_frame(Lane *lane, const Job *job) {
    Frame *frame = &lane->out;
    struct iovec pieces[IOV_MAX];
    size_t count = IOV_MAX - 1;
    Cursor cursor;
    pieces[0] = (struct iovec){frame->header + FRAME_HEADER_BYTES - frame->header_left, frame->header_left};
    if (job) cursor_seek(&cursor, &job->source, frame->offset);
    if (lane->ring.slots) { /* the frame has only just begun, so its job is there */
        pack(ring_vacant(&lane->ring), &cursor, frame->left);
        int error = ring_lend(&lane->ring, lane->socket, frame->header);
        return error ? -error : (ssize_t)(FRAME_HEADER_BYTES + frame->left);
    }
    if (job && cursor.run >= SMALL_PIECE_BYTES) {
        cursor_list(&cursor, frame->left, pieces + 1, &count);
    } else {
        count = 1;
        pieces[1] = (struct iovec){lane->porter->bounce, least(frame->left, BOUNCE_BYTES)};
        if (job)
            pack(lane->porter->bounce, &cursor, pieces[1].iov_len);
        else
            memset(lane->porter->bounce, 0, pieces[1].iov_len);
    }
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = count + 1};
    ssize_t sent = sendmsg(lane->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    return sent < 0 ? -errno : sent;
}

static bool begin_frame(Lane *lane) {
    Frame *frame = &lane->out;
    if (ring_is_full(&lane->ring)) return false;
    uint64_t most = lane->ring.slots ? SLOT_BYTES : FRAME_BYTES;
    const Job *job = jobs_claim(&lane->stream->sends, most, &frame->offset, &frame->left);
    if (!job) return false;
    const uint64_t words[3] = {htole64(job->tag), htole64(job->target_start + frame->offset),
                               htole64(frame->left)};
    memcpy(frame->header, words, sizeof words);
    frame->header_left = FRAME_HEADER_BYTES;
    frame->job = job->number;
    return true;
}

int send_some(Jobs *jobs, Lane *lane) {
    Frame *frame = &lane->out;
    if (!frame->left && !begin_frame(lane)) return ENODATA;
    Job *job;
    int error = enter_job(jobs, lane, frame, &job);
    if (error) return error;
    pthread_mutex_unlock(&jobs->lock);
    ssize_t result = send_frame(lane, job);
    pthread_mutex_lock(&jobs->lock);
    uint64_t sent = result > 0 ? (uint64_t)result : 0;
    uint64_t of_header = least(sent, frame->header_left);
    frame->header_left -= of_header;
    leave_job(jobs, frame, job, sent - of_header);
    return result < 0 ? (int)-result : 0;
}
