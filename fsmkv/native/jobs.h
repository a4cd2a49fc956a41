/* The jobs in flight, and the one lock over them.
 *
 * A thread marks a job busy for as long as it touches that job's memory, and never waits for a peer while
 * it does. So a halted job ends promptly, and by the time that it is reported nothing can touch it. */
#pragma once

#include "plan.h"
#include "list.h"
#include "table.h"

#include <pthread.h>

enum { MAX_THREADS = 16 };

typedef struct Job {
    uint64_t number;
    uint64_t tag; /* a send's frames carry it */
    Side source, target;
    struct Stream *stream; /* a send has no target, and a receive no source */
    uint64_t source_start, target_start; /* a copy or a send may move a window of a longer side */
    uint64_t bytes, claimed, moved;
    bool is_buffered; /* a receive whose bytes wait in the receive buffers: its target is only a length */
    Py_buffer sum;      /* if a copy is given this word, it adds its share of a CRC there */
    uint64_t following; /* how many bytes that CRC covers after the job's */
    int busy;
    int error; /* not 0 once it is halted */
    Entry by_number;
    List in_queue; /* among those with bytes to claim, and at last among the finished */
    List in_stream;
} Job;

typedef struct {
    pthread_mutex_t lock;
    Table by_number; /* those that have not finished */
    List finished;
    int news;              /* an eventfd */
    _Atomic bool has_news; /* so that it can be known without a system call */
    bool closing;
} Jobs;

Job *job_create(uint64_t number); /* NULL if there is no memory */

/* All of these need the lock. */
Job *jobs_find(Jobs *jobs, uint64_t number);
void jobs_add(Jobs *jobs, Job *job);
void jobs_halt(Jobs *jobs, Job *job, int error);
void jobs_halt_all(Jobs *jobs); /* once no thread is left to be busy */
void jobs_leave(Jobs *jobs, Job *job, uint64_t moved); /* undoes `job->busy++` */
void jobs_announce(Jobs *jobs);
void jobs_give_way(Jobs *jobs); /* drops the lock meanwhile: see `yield_policy.h` */

/* Takes up to `most` bytes of the queue's first job, which then goes to the back, so that none starves. */
Job *jobs_claim(List *queue, uint64_t most, uint64_t *offset, uint64_t *length);

/* Starts a thread that takes no signals. Returns 0 or an errno. */
int start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);
