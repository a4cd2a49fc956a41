/* The life of a stream, and the threads that wait on its sockets. */
#include "streams.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { EVENTS_A_WAIT = 64, CALLS_A_TURN = 8 };

static bool is_waiting(const Lane *lane) { return !list_is_empty(&lane->in_waiting); }

static int watch(Lane *lane, int operation) {
    uint32_t events = (is_waiting(lane) ? 0 : EPOLLIN) | (lane->sending ? EPOLLOUT : 0);
    /* A hang-up is reported even unasked, and would be over and over. */
    struct epoll_event event = {.events = events ? events : EPOLLONESHOT, .data.fd = lane->socket};
    return epoll_ctl(lane->thread->epoll, operation, lane->socket, &event) ? errno : 0;
}

static void set_sending(Lane *lane, bool sending) {
    if (lane->sending == sending) return;
    lane->sending = sending;
    watch(lane, EPOLL_CTL_MOD);
}

static void wait_for_a_buffer(Streams *streams, Lane *lane) {
    if (is_waiting(lane)) return;
    list_append(&streams->waiting_lanes, &lane->in_waiting);
    watch(lane, EPOLL_CTL_MOD);
}

/* A slot's payload is not in the socket, so no input will announce what is left of it. */
static bool has_unread_slot(const Lane *lane) { return lane->ring.slots && lane->in.left && !is_waiting(lane); }

/* A ring's socket always has room, so asking to send brings the thread back at once. */
static void return_for_unread_slot(Lane *lane) {
    if (has_unread_slot(lane)) set_sending(lane, true);
}

static void halt_stream(Streams *streams, Stream *stream, int error) {
    if (stream->error) return;
    stream->error = error;
    for (int index = 0; index < stream->lane_count; index++) watch(&stream->lanes[index], EPOLL_CTL_DEL);
    while (!list_is_empty(&stream->jobs))
        jobs_halt(streams->jobs, LIST_OWNER(stream->jobs.next, Job, in_stream), error);
}

/* A bounded turn in one direction, so that one busy lane cannot starve the others. */
static int take_turn(Jobs *jobs, Lane *lane, int (*move_some)(Jobs *, Lane *)) {
    int error = 0;
    for (int calls = 0; calls < CALLS_A_TURN && !error && !lane->stream->error; calls++) {
        if (calls && calls % 2 == 0) jobs_give_way(jobs);
        error = lane->stream->error ? 0 : move_some(jobs, lane);
    }
    return error == EAGAIN || error == EINTR ? 0 : error;
}

static void serve(Streams *streams, Lane *lane, uint32_t events) {
    Stream *stream = lane->stream;
    int error = 0;
    lane->busy = true;
    if (events & ~(uint32_t)EPOLLOUT || has_unread_slot(lane)) error = take_turn(streams->jobs, lane, receive_some);
    if (error == ENOSPC) {
        wait_for_a_buffer(streams, lane);
        error = 0;
    }
    bool may_send = lane->sending || lane->ring.slots; /* a slot may have come back */
    if (!error && may_send && (error = take_turn(streams->jobs, lane, send_some)) == ENODATA) {
        set_sending(lane, false);
        error = 0;
    }
    return_for_unread_slot(lane);
    lane->busy = false;
    if (error && !stream->error) {
        halt_stream(streams, stream, error);
        list_append(&streams->broken, &stream->in_broken);
        jobs_announce(streams->jobs);
    }
    if (stream->error) pthread_cond_broadcast(&streams->lane_idle);
}

static Lane *lane_of(Streams *streams, int socket) {
    return socket >= 0 && (size_t)socket < streams->socket_slots ? streams->by_socket[socket] : NULL;
}

static void *run_thread(void *argument) {
    SocketThread *thread = argument;
    Streams *streams = thread->streams;
    for (bool closing = false; !closing;) {
        struct epoll_event events[EVENTS_A_WAIT];
        int count = epoll_wait(thread->epoll, events, EVENTS_A_WAIT, -1);
        pthread_mutex_lock(&streams->jobs->lock);
        for (int index = 0; index < count; index++) {
            /* Since the wait, the socket may have been closed and its number given to another lane. */
            Lane *lane = lane_of(streams, events[index].data.fd);
            if (lane && lane->thread == thread) serve(streams, lane, events[index].events);
        }
        closing = streams->jobs->closing;
        pthread_mutex_unlock(&streams->jobs->lock);
    }
    return NULL;
}

static int add_thread(Streams *streams) {
    SocketThread *thread = &streams->threads[streams->started];
    thread->streams = streams;
    if (!(thread->bounce = aligned_alloc(4096, BOUNCE_BYTES))) return ENOMEM;
    int error = start_thread(&thread->id, "fsmkv-socket", run_thread, thread);
    if (error) free(thread->bounce);
    else streams->started++;
    return error;
}

static int make_slot(Streams *streams, size_t socket) {
    if (socket < streams->socket_slots) return streams->by_socket[socket] ? EEXIST : 0;
    size_t slots = 2 * socket + 1;
    Lane **grown = realloc(streams->by_socket, slots * sizeof(Lane *));
    if (!grown) return ENOMEM;
    memset(grown + streams->socket_slots, 0, (slots - streams->socket_slots) * sizeof(Lane *));
    streams->by_socket = grown;
    streams->socket_slots = slots;
    return 0;
}

static int map_rings(Stream *stream, int file, int lanes) {
    struct stat status;
    size_t bytes = (size_t)lanes * 2 * RING_BYTES;
    if (fstat(file, &status)) return errno;
    if ((size_t)status.st_size < bytes) return EPROTO;
    char *rings = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (rings == MAP_FAILED) return errno;
    madvise(rings, bytes, MADV_DONTFORK);
    stream->rings = rings;
    stream->rings_bytes = bytes;
    return 0;
}

static int add_lane(Streams *streams, Stream *stream, int socket, bool is_first) {
    int error = streams->started < streams->wanted ? add_thread(streams) : 0;
    if (!streams->started) return error;
    streams->next_thread = (streams->next_thread + 1) % streams->started;
    Lane *lane = &stream->lanes[stream->lane_count];
    *lane = (Lane){.stream = stream, .thread = &streams->threads[streams->next_thread], .socket = socket};
    list_init(&lane->in_waiting);
    lane->in.header_left = DELIMITER_BYTES;
    if (stream->rings) {
        char *pair = stream->rings + (size_t)stream->lane_count * 2 * RING_BYTES;
        lane->ring = (Ring){.slots = pair + !is_first * RING_BYTES, .peers_slots = pair + is_first * RING_BYTES};
    }
    if ((error = watch(lane, EPOLL_CTL_ADD))) return error;
    if ((error = make_slot(streams, (size_t)socket))) {
        watch(lane, EPOLL_CTL_DEL);
        return error;
    }
    streams->by_socket[socket] = lane;
    stream->lane_count++;
    return 0;
}

int streams_open(Streams *streams, uint64_t number, const int *sockets, int count, int rings, bool is_first,
                 bool is_checked) {
    Stream *stream = calloc(1, sizeof(Stream));
    if (!stream) return ENOMEM;
    stream->number = number;
    stream->is_checked = is_checked;
    list_init(&stream->jobs);
    list_init(&stream->sends);
    list_init(&stream->in_broken);
    int error = rings < 0 ? 0 : map_rings(stream, rings, count);
    for (int index = 0; index < count && !error; index++) error = add_lane(streams, stream, sockets[index], is_first);
    if (error) streams_close(streams, stream);
    return error;
}

Stream *streams_find(Streams *streams, int handle) {
    Lane *lane = lane_of(streams, handle);
    return lane ? lane->stream : NULL;
}

void streams_submit(Streams *streams, Stream *stream, Job *job) {
    if (stream->error) {
        jobs_halt(streams->jobs, job, stream->error);
        return;
    }
    job->stream = stream;
    list_append(&stream->jobs, &job->in_stream);
    if (!job->source.count) return;
    list_append(&stream->sends, &job->in_queue);
    for (uint64_t woken = 0; woken < (uint64_t)stream->lane_count && woken * FRAME_BYTES < job->bytes; woken++) {
        stream->next_lane = (stream->next_lane + 1) % stream->lane_count;
        set_sending(&stream->lanes[stream->next_lane], true);
    }
}

void streams_close(Streams *streams, Stream *stream) {
    halt_stream(streams, stream, ECONNABORTED);
    list_remove(&stream->in_broken);
    for (int index = 0; index < stream->lane_count; index++) streams->by_socket[stream->lanes[index].socket] = NULL;
    for (Lane *lane = stream->lanes; lane < stream->lanes + stream->lane_count; lane++) {
        while (lane->busy) pthread_cond_wait(&streams->lane_idle, &streams->jobs->lock);
        list_remove(&lane->in_waiting);
    }
    if (stream->rings) munmap(stream->rings, stream->rings_bytes);
    free(stream);
}

void streams_resume(Streams *streams) {
    while (!list_is_empty(&streams->waiting_lanes)) {
        Lane *lane = LIST_OWNER(streams->waiting_lanes.next, Lane, in_waiting);
        list_remove(&lane->in_waiting);
        watch(lane, EPOLL_CTL_MOD);
        return_for_unread_slot(lane);
    }
}

int streams_init(Streams *streams, Jobs *jobs, int threads) {
    streams->jobs = jobs;
    list_init(&streams->broken);
    list_init(&streams->waiting_lanes);
    pthread_cond_init(&streams->lane_idle, NULL);
    if ((streams->exit_event = eventfd(0, EFD_CLOEXEC)) < 0) return errno;
    while (streams->wanted < threads) {
        struct epoll_event exit_event = {.events = EPOLLIN, .data.fd = -1};
        int epoll = epoll_create1(EPOLL_CLOEXEC);
        if (epoll < 0) return errno;
        streams->threads[streams->wanted++].epoll = epoll;
        if (epoll_ctl(epoll, EPOLL_CTL_ADD, streams->exit_event, &exit_event)) return errno;
    }
    return 0;
}

void streams_join(Streams *streams) {
    if (streams->started) eventfd_write(streams->exit_event, 1);
    for (int index = 0; index < streams->started; index++) {
        pthread_join(streams->threads[index].id, NULL);
        free(streams->threads[index].bounce);
    }
    pthread_mutex_lock(&streams->jobs->lock);
    for (size_t socket = 0; socket < streams->socket_slots; socket++)
        if (streams->by_socket[socket]) streams_close(streams, streams->by_socket[socket]->stream);
    free(streams->by_socket);
    streams->by_socket = NULL;
    streams->socket_slots = 0;
    pthread_mutex_unlock(&streams->jobs->lock);
}

void streams_close_descriptors(Streams *streams) {
    while (streams->wanted) close(streams->threads[--streams->wanted].epoll);
    close_descriptor(&streams->exit_event);
}
