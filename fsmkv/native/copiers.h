/* Threads that copy from a job's source to its target, a share at a time. */
#pragma once

#include "jobs.h"

typedef struct {
    Jobs *jobs;
    List queue;
    pthread_cond_t wake;
    int wanted, started;
    pthread_t threads[MAX_THREADS];
} Copiers;

bool copy_here(const Job *job, uint64_t offset, uint64_t length); /* within this process; false on a fault */

void copiers_init(Copiers *copiers, Jobs *jobs, int threads);
void copiers_submit(Copiers *copiers, Job *job); /* with the lock */
void copiers_join(Copiers *copiers);             /* without it, once the jobs are closing */
