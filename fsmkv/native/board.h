/* The board: an engine's offers, and a thread that answers peers from them while Python is busy. */
#pragma once

#include "offers.h"

/* For a trace, the thread times stalls. A gap between its own turns is a freeze of the whole process, and a wait for
 * the news to be taken is Python's. */
typedef struct {
    double until;  /* 0 if it has never been asked to */
    double ran_at; /* when the process was last seen to run, or 0 while the thread is not looking */
    double announced_at, taken_at;
    double frozen_at, frozen_for; /* since the news was last taken */
} Watch;

typedef struct {
    PyObject_HEAD
    pid_t owner;
    bool is_open; /* It needs the GIL. */
    PyObject *caches;
    pthread_t thread;
    int epoll, wakeup; /* the thread's, which watches the channels' own epoll and that eventfd */
    int news;          /* the workers' eventfd, which says that the inbox is due too */
    double patience;

    pthread_mutex_t lock;
    bool is_closing, is_attended, is_announced, has_a_timeout;
    Watch watch;
    Offers offers;
} Board;

/* A caller that is waiting anyway serves the channels itself, which spares each answer a hop between threads.
 * It polls `offers.channels.epoll`. These two need neither the lock nor the GIL. */
void board_attend(Board *board, bool attends);
void board_serve(Board *board);
