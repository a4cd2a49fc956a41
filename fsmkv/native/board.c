/* The board's thread, and its Python face. Python keeps the GIL while it has the lock, as nothing blocks there. */
#include "board.h"
#include "clock.h"
#include "yield_policy.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

enum { TURNS_TO_CATCH_UP = 256, MAX_PARTING_BYTES = 16 << 20 };

/* Long enough for a small copy. Waking an idle core takes longer than a message does. */
static const double SPIN_SECONDS = 300e-6;

/* The last must be well over the first, so that a turn that is merely late is no stall. */
static const double TICK_SECONDS = 0.05, WATCH_SECONDS = 0.5, LEAST_STALL_SECONDS = 0.25;

static Channels *channels_of(Board *board) { return &board->offers.channels; }

static double oldest_news(Board *board) { return LIST_OWNER(channels_of(board)->inbox.next, Notice, in_inbox)->time; }

static void announce(Board *board) {
    board->is_announced = true;
    board->watch.announced_at = monotonic_seconds();
    eventfd_write(board->news, 1);
}

/* The watch for stalls. All of it needs the lock. */

static void note_running(Watch *watch, double now) {
    if (!watch->ran_at) return;
    if (now - watch->ran_at >= LEAST_STALL_SECONDS) {
        if (!watch->frozen_for) watch->frozen_at = watch->ran_at;
        watch->frozen_for += now - watch->ran_at;
    }
    watch->ran_at = now;
}

/* While there is no news, it announces none, to see how soon Python comes. Returns a timeout in place of the other. */
static int keep_watch(Board *board, int timeout) {
    Watch *watch = &board->watch;
    if (!watch->until) return timeout;
    double now = monotonic_seconds();
    note_running(watch, now);
    bool is_on = now < watch->until || watch->frozen_for;
    if (is_on && !board->is_announced && now >= watch->taken_at + TICK_SECONDS) announce(board);
    watch->ran_at = is_on || board->is_announced || channels_of(board)->has_news ? now : 0;
    int tick = (int)(TICK_SECONDS * 1000);
    return watch->ran_at && (timeout < 0 || timeout > tick) ? tick : timeout;
}

typedef struct {
    double seconds, frozen_after, frozen_for;
} Stall;

/* The one that ends as Python takes the news. It has no seconds if there was none. */
static Stall take_stall(Board *board, double now) {
    Watch *watch = &board->watch;
    if (!watch->until) return (Stall){0};
    note_running(watch, now);
    double due_at = board->is_announced ? watch->announced_at : now;
    if (!list_is_empty(&channels_of(board)->inbox) && oldest_news(board) < due_at) due_at = oldest_news(board);
    double since = due_at - TICK_SECONDS > watch->taken_at ? due_at - TICK_SECONDS : watch->taken_at;
    Stall stall = {now - due_at >= LEAST_STALL_SECONDS ? now - since : 0, 0, 0};
    if (watch->frozen_for) {
        if (watch->frozen_at < since) since = watch->frozen_at;
        stall = (Stall){now - since, watch->frozen_at - since, watch->frozen_for};
    }
    watch->taken_at = now;
    watch->frozen_for = 0;
    return stall;
}

/* The thread. */

/* News that the core need only hear waits a little, so that Python wakes once for several transfers.
 * Returns the milliseconds after which to look again, or -1. */
static int announce_when_due(Board *board) {
    Channels *channels = channels_of(board);
    int timeout = list_is_empty(&channels->overfull) ? -1 : (int)(channels->stall_seconds * 250);
    if (!channels->has_news || board->is_announced) return timeout;
    if (!channels->is_urgent && !board->is_attended) {
        double left = oldest_news(board) + board->patience - monotonic_seconds();
        if (left > 0) return (int)(left * 1000) + 1;
    }
    announce(board);
    return timeout;
}

static void *run_thread(void *argument) {
    Board *board = argument;
    double spin_until = 0;
    for (int timeout = -1;;) {
        struct epoll_event events[2];
        while (!epoll_wait(board->epoll, events, 2, 0))
            if (!spin_once(spin_until)) {
                epoll_wait(board->epoll, events, 2, timeout);
                break;
            }
        pthread_mutex_lock(&board->lock);
        if (board->is_closing) break;
        board->offers.expects_a_message = false;
        if (!board->is_attended) channels_serve(channels_of(board));
        channels_cut_off_stalled(channels_of(board));
        board->has_a_timeout = (timeout = keep_watch(board, announce_when_due(board))) >= 0;
        /* Once Python is to run, a thread that sleeps gets the core back sooner than one that yields. */
        spin_until = board->offers.expects_a_message && !board->is_announced ? monotonic_seconds() + SPIN_SECONDS : 0;
        pthread_mutex_unlock(&board->lock);
    }
    pthread_mutex_unlock(&board->lock);
    return NULL;
}

static int watch(Board *board, int operation, int descriptor, uint32_t events) {
    return epoll_ctl(board->epoll, operation, descriptor, &(struct epoll_event){.events = events});
}

static void watch_channels(Board *board, bool watches) {
    watch(board, EPOLL_CTL_MOD, channels_of(board)->epoll, watches ? EPOLLIN : 0);
}

/* Whoever else has had the lock takes the news itself. But only the thread can time a stall. */
static void release(Board *board) {
    bool needs_a_timeout = !list_is_empty(&channels_of(board)->overfull) && !board->has_a_timeout;
    pthread_mutex_unlock(&board->lock);
    if (needs_a_timeout) eventfd_write(board->wakeup, 1);
}

void board_attend(Board *board, bool attends) {
    pthread_mutex_lock(&board->lock);
    board->is_attended = attends;
    watch_channels(board, !attends);
    pthread_mutex_unlock(&board->lock);
}

void board_serve(Board *board) {
    pthread_mutex_lock(&board->lock);
    channels_serve(channels_of(board));
    release(board);
}

/* Python. */

static Offers *acquire(PyObject *self) {
    Board *board = (Board *)self;
    if (!board->is_open) return (Offers *)raise_value("the board is closed");
    pthread_mutex_lock(&board->lock);
    return &board->offers;
}

static PyObject *finish(PyObject *self, int error) {
    release((Board *)self);
    return error == ENOMEM ? PyErr_NoMemory() : error ? raise_errno(error) : Py_NewRef(Py_None);
}

#define SPAN(name) &name.at, (Py_ssize_t *)&name.size

static PyObject *board_connect(PyObject *self, PyObject *arguments) {
    unsigned long long link;
    int socket, stream;
    Offers *offers = PyArg_ParseTuple(arguments, "Kii", &link, &socket, &stream) ? acquire(self) : NULL;
    return offers ? finish(self, channel_open(&offers->channels, link, socket, stream)) : NULL;
}

static PyObject *board_disconnect(PyObject *self, PyObject *arguments) {
    unsigned long long link;
    Offers *offers = PyArg_ParseTuple(arguments, "K", &link) ? acquire(self) : NULL;
    if (!offers) return NULL;
    Channel *channel = channel_find(&offers->channels, link);
    size_t size = channel && channel->backlog_bytes <= MAX_PARTING_BYTES ? channel->backlog_bytes : 0;
    char *unsent = size ? malloc(size) : NULL;
    if (unsent) channel_copy_backlog(channel, unsent);
    if (channel) channel_close(&offers->channels, channel);
    release((Board *)self);
    PyObject *result = PyBytes_FromStringAndSize(unsent, unsent ? (Py_ssize_t)size : 0);
    free(unsent);
    return result;
}

static PyObject *board_set_served(PyObject *self, PyObject *arguments) {
    unsigned long long link, peer;
    Offers *offers = PyArg_ParseTuple(arguments, "KK", &link, &peer) ? acquire(self) : NULL;
    if (!offers) return NULL;
    Channel *channel = channel_find(&offers->channels, link);
    if (channel) channel->peer = peer;
    return finish(self, channel ? 0 : ENOTCONN);
}

static PyObject *board_put(PyObject *self, PyObject *arguments) {
    unsigned long long link;
    Span payload;
    Offers *offers = PyArg_ParseTuple(arguments, "Ky#", &link, SPAN(payload)) ? acquire(self) : NULL;
    if (!offers) return NULL;
    Channel *channel = channel_find(&offers->channels, link);
    if (!channel) return finish(self, ENOTCONN);
    channel_begin(&offers->channels, channel);
    channel_put(&offers->channels, channel, payload);
    channel_end(&offers->channels, channel);
    return finish(self, 0);
}

static PyObject *board_flush(PyObject *self, PyObject *arguments) {
    unsigned long long link;
    Offers *offers = PyArg_ParseTuple(arguments, "K", &link) ? acquire(self) : NULL;
    if (!offers) return NULL;
    Channel *channel = channel_find(&offers->channels, link);
    if (channel) channel_flush(&offers->channels, channel);
    return finish(self, 0);
}

/* The peer's thread often runs on this very core, and has answered by the time that the write returns. Then no
 * other thread of this engine need wake. */
static PyObject *board_ask(PyObject *self, PyObject *arguments) {
    Board *board = (Board *)self;
    unsigned long long link;
    Offers *offers = PyArg_ParseTuple(arguments, "K", &link) ? acquire(self) : NULL;
    if (!offers) return NULL;
    Channel *channel = channel_find(&offers->channels, link);
    if (channel) {
        watch_channels(board, false);
        channel_flush(&offers->channels, channel);
        if (channel->watched & EPOLLIN) channel_receive(&offers->channels, channel);
        watch_channels(board, !board->is_attended);
    }
    return finish(self, 0);
}

static PyObject *board_catch_up(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Offers *offers = acquire(self);
    if (!offers) return NULL;
    for (int turn = 0; turn < TURNS_TO_CATCH_UP && channels_serve(&offers->channels); turn++) continue;
    return finish(self, 0);
}

/* Looking an integer up in a dictionary runs no Python. */
static Layers *find_layers(void *caches, uint64_t cache) {
    PyObject *number = PyLong_FromUnsignedLongLong(cache), *found = number ? PyDict_GetItem(caches, number) : NULL;
    Py_XDECREF(number);
    return found && Py_IS_TYPE(found, layers_type) && !((Layers *)found)->pid ? (Layers *)found : NULL;
}

static PyObject *board_publish(PyObject *self, PyObject *arguments) {
    unsigned long long offer, turns;
    Span key, sources, aux;
    int final;
    if (!PyArg_ParseTuple(arguments, "Ks#Ky#py#", &offer, SPAN(key), &turns, SPAN(sources), &final, SPAN(aux)))
        return NULL;
    Offers *offers = acquire(self);
    PyObject *caches = ((Board *)self)->caches;
    return offers ? finish(self, offers_publish(offers, offer, key, turns, sources, final, aux, find_layers, caches))
                  : NULL;
}

static PyObject *board_extend(PyObject *self, PyObject *arguments) {
    unsigned long long offer;
    Span sources, aux;
    int final;
    if (!PyArg_ParseTuple(arguments, "Ky#py#", &offer, SPAN(sources), &final, SPAN(aux))) return NULL;
    Offers *offers = acquire(self);
    return offers ? finish(self, offers_extend(offers, offer, sources, final, aux)) : NULL;
}

static PyObject *board_admit(PyObject *self, PyObject *arguments) {
    unsigned long long link;
    Span want;
    Offers *offers = PyArg_ParseTuple(arguments, "Ky#", &link, SPAN(want)) ? acquire(self) : NULL;
    if (offers) offers_admit(offers, link, want);
    return offers ? finish(self, 0) : NULL;
}

static PyObject *board_dismiss(PyObject *self, PyObject *arguments) {
    unsigned long long link, pull;
    Offers *offers = PyArg_ParseTuple(arguments, "KK", &link, &pull) ? acquire(self) : NULL;
    if (offers) offers_dismiss(offers, link, pull);
    return offers ? finish(self, 0) : NULL;
}

static PyObject *board_close_turn(PyObject *self, PyObject *arguments) {
    unsigned long long offer, turn;
    int reopens;
    Offers *offers = PyArg_ParseTuple(arguments, "KKp", &offer, &turn, &reopens) ? acquire(self) : NULL;
    if (offers) offers_close_turn(offers, offer, turn, reopens);
    return offers ? finish(self, 0) : NULL;
}

static PyObject *board_forfeit(PyObject *self, PyObject *arguments) {
    unsigned long long offer, rank, ranks, receiver, peer;
    bool is_parsed = PyArg_ParseTuple(arguments, "KKKKK", &offer, &rank, &ranks, &receiver, &peer);
    Offers *offers = is_parsed ? acquire(self) : NULL;
    return offers ? finish(self, offers_forfeit(offers, offer, rank, ranks, receiver, peer)) : NULL;
}

static PyObject *board_unpublish(PyObject *self, PyObject *arguments) {
    unsigned long long offer;
    Offers *offers = PyArg_ParseTuple(arguments, "K", &offer) ? acquire(self) : NULL;
    if (offers) offers_unpublish(offers, offer);
    return offers ? finish(self, 0) : NULL;
}

/* Its kind, and a tuple of its fields and then its payload or its age. */
static PyObject *as_pair(const Notice *notice, double now) {
    bool has_an_age = notice->kind == FOUND || notice->kind == COMMITTED;
    Py_ssize_t count = notice->count + (has_an_age || notice->kind == MESSAGE);
    PyObject *fields = PyTuple_New(count);
    for (Py_ssize_t index = 0; fields && index < count; index++) {
        PyObject *field = index >= notice->count && has_an_age ? PyFloat_FromDouble(now - notice->time)
                          : index >= notice->count ? PyBytes_FromStringAndSize(notice->payload, (Py_ssize_t)notice->size)
                          : index == notice->count - 1 && notice->kind == FOUND
                              ? PyBool_FromLong((long)notice->fields[index])
                              : PyLong_FromUnsignedLongLong(notice->fields[index]);
        if (!field || PyTuple_SetItem(fields, index, field)) Py_CLEAR(fields);
    }
    return fields ? Py_BuildValue("iN", notice->kind, fields) : NULL;
}

static PyObject *board_take(PyObject *self, PyObject *Py_UNUSED(unused)) {
    List taken;
    Offers *offers = acquire(self);
    if (!offers) return NULL;
    double now = monotonic_seconds();
    Stall stall = take_stall((Board *)self, now);
    channels_take(&offers->channels, &taken);
    ((Board *)self)->is_announced = false;
    bool has_lost_news = offers->channels.is_out_of_memory;
    release((Board *)self);
    PyObject *news = has_lost_news   ? PyErr_NoMemory()
                     : stall.seconds ? Py_BuildValue("[(i(ddd))]", STALLED, stall.seconds, stall.frozen_after,
                                                     stall.frozen_for)
                                     : PyList_New(0);
    while (!list_is_empty(&taken)) {
        Notice *notice = LIST_OWNER(taken.next, Notice, in_inbox);
        PyObject *pair = news ? as_pair(notice, now) : NULL;
        if (!pair || PyList_Append(news, pair)) Py_CLEAR(news);
        Py_XDECREF(pair);
        list_remove(&notice->in_inbox);
        free(notice);
    }
    return news;
}

static PyObject *board_announce(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Offers *offers = acquire(self);
    if (!offers) return NULL;
    offers->channels.is_urgent = offers->channels.has_news;
    announce_when_due((Board *)self);
    return finish(self, 0);
}

static PyObject *board_watch(PyObject *self, PyObject *Py_UNUSED(unused)) {
    if (!acquire(self)) return NULL;
    Board *board = (Board *)self;
    double now = monotonic_seconds();
    bool was_resting = !board->watch.ran_at;
    note_running(&board->watch, now);
    board->watch.ran_at = now;
    board->watch.until = now + WATCH_SECONDS;
    if (was_resting) eventfd_write(board->wakeup, 1);
    return finish(self, 0);
}

static PyObject *board_has_news(PyObject *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(channels_of((Board *)self)->has_news);
}

static void close_board(Board *board) {
    /* In a forked child there is no thread, the lock may be held, and the epolls are the parent's too. */
    if (board->is_open && board->owner == getpid()) {
        pthread_mutex_lock(&board->lock);
        board->is_closing = true;
        pthread_mutex_unlock(&board->lock);
        eventfd_write(board->wakeup, 1);
        pthread_join(board->thread, NULL);
        offers_clear(&board->offers);
    }
    board->is_open = false;
    channels_of(board)->has_news = false;
    close_descriptor(&board->epoll);
    close_descriptor(&board->wakeup);
    close_descriptor(&channels_of(board)->epoll);
}

static PyObject *board_close(PyObject *self, PyObject *Py_UNUSED(unused)) {
    close_board((Board *)self);
    return Py_NewRef(Py_None);
}

/* The wakeup is edge-triggered, so nobody need read it. Returns 0 or an errno. */
static int start(Board *board) {
    int *channels = &channels_of(board)->epoll;
    if ((*channels = epoll_create1(EPOLL_CLOEXEC)) < 0 || (board->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (board->wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
        watch(board, EPOLL_CTL_ADD, *channels, EPOLLIN) || watch(board, EPOLL_CTL_ADD, board->wakeup, EPOLLIN | EPOLLET))
        return errno;
    return start_thread(&board->thread, "fsmkv-board", run_thread, board);
}

static PyObject *board_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"", "", "seed", "patience", "max_readers", "max_message_bytes", "max_backlog_bytes",
                            "max_unheard_bytes", "stall_seconds", NULL};
    Board *board = (Board *)PyType_GenericAlloc(type, 0);
    if (!board) return NULL;
    Offers *offers = &board->offers;
    Channels *channels = &offers->channels;
    PyObject *workers, *caches;
    board->epoll = board->wakeup = channels->epoll = -1;
    offers_init(offers);
    pthread_mutex_init(&board->lock, NULL);
    if (PyArg_ParseTupleAndKeywords(arguments, keywords, "O!O!Kdnnnnd", names, workers_type, &workers, &PyDict_Type,
                                    &caches, &offers->seed, &board->patience, &offers->max_readers,
                                    &channels->max_message_bytes, &channels->max_backlog_bytes,
                                    &channels->max_unheard_bytes, &channels->stall_seconds)) {
        offers->workers = (Workers *)Py_NewRef(workers);
        board->caches = Py_NewRef(caches);
        board->news = offers->workers->jobs.news;
        board->owner = getpid();
        int error = offers->workers->open ? start(board) : EBADF;
        if ((board->is_open = !error)) return (PyObject *)board;
        raise_errno(error);
    }
    Py_DECREF(board);
    return NULL;
}

static void board_dealloc(PyObject *self) {
    Board *board = (Board *)self;
    close_board(board);
    Py_XDECREF((PyObject *)board->offers.workers);
    Py_XDECREF(board->caches);
    free_object(self);
}

static PyMethodDef methods[] = {
    {"connect", board_connect, METH_VARARGS, NULL},
    {"disconnect", board_disconnect, METH_VARARGS, NULL},
    {"serve", board_set_served, METH_VARARGS, NULL},
    {"put", board_put, METH_VARARGS, NULL},
    {"flush", board_flush, METH_VARARGS, NULL},
    {"ask", board_ask, METH_VARARGS, NULL},
    {"catch_up", board_catch_up, METH_NOARGS, NULL},
    {"publish", board_publish, METH_VARARGS, NULL},
    {"extend", board_extend, METH_VARARGS, NULL},
    {"admit", board_admit, METH_VARARGS, NULL},
    {"dismiss", board_dismiss, METH_VARARGS, NULL},
    {"close_turn", board_close_turn, METH_VARARGS, NULL},
    {"forfeit", board_forfeit, METH_VARARGS, NULL},
    {"unpublish", board_unpublish, METH_VARARGS, NULL},
    {"take", board_take, METH_NOARGS, NULL},
    {"announce", board_announce, METH_NOARGS, NULL},
    {"watch", board_watch, METH_NOARGS, NULL},
    {"close", board_close, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef attributes[] = {{"has_news", board_has_news, NULL, NULL, NULL}, {0}};

PyType_Spec board_spec = {
    .name = "fsmkv.native.Board",
    .basicsize = sizeof(Board),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, board_new},
                             {Py_tp_dealloc, board_dealloc},
                             {Py_tp_methods, methods},
                             {Py_tp_getset, attributes},
                             {0}},
};
