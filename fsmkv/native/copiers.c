#include "copiers.h"
#include "crc.h"
#include "guard.h"

#include <limits.h>

enum {
    SHARE_BYTES = 1 << 20,   /* what a stop, or a small job, may have to wait for */
    SUMMED_BYTES = 64 << 10, /* at a time, so that the sum and the copy share the core's cache */
};

/* A staging slot, which has a byte for each token, is about to be read, and is best left in the cache. */
static bool is_a_slot(const Side *side) { return side->count == 1 && side->plans[0].row_bytes == 1; }

bool copy_here(const Job *job, uint64_t offset, uint64_t length) {
    bool uncached = job->target.bytes >= UNCACHED_JOB_BYTES && !is_a_slot(&job->target);
    Cursor from, to;
    cursor_seek(&from, &job->source, job->source_start + offset);
    cursor_seek(&to, &job->target, job->target_start + offset);
    return guarded_copy(&to, &from, length, uncached);
}

/* One side is a slot, and it is the slot's bytes that are summed: after packing them, or while unpacking them. */
static bool copy_and_sum(const Job *job, uint64_t offset, uint64_t length, uint32_t *share) {
    bool packs = is_a_slot(&job->target), uncached = job->target.bytes >= UNCACHED_JOB_BYTES;
    uint32_t crc = 0;
    Cursor from, to;
    cursor_seek(&from, &job->source, job->source_start + offset);
    cursor_seek(&to, &job->target, job->target_start + offset);
    for (uint64_t left = length, step; left; left -= step) {
        step = least(least(left, SUMMED_BYTES), packs ? to.left : from.left);
        struct iovec packed = {to.at, step};
        if (packs ? !guarded_copy(&to, &from, step, false) || !guarded_sum(&packed, 0, step, &crc)
                  : !guarded_unpack(&to, from.at, step, uncached, &crc))
            return false;
        if (!packs) cursor_advance(&from, step);
    }
    *share = crc_share(crc, job->bytes - offset - length + job->following);
    return true;
}

static void add_share(const Job *job, uint32_t share) {
    uint32_t sum;
    memcpy(&sum, job->sum.buf, sizeof sum);
    sum ^= share;
    memcpy(job->sum.buf, &sum, sizeof sum);
}

static int copy_from_process(const Job *job, pid_t pid, uint64_t offset, uint64_t length) {
    struct iovec sources[IOV_MAX], targets[IOV_MAX];
    while (length) {
        Cursor from, to;
        size_t source_count = IOV_MAX, target_count = IOV_MAX;
        cursor_seek(&from, &job->source, job->source_start + offset);
        cursor_seek(&to, &job->target, job->target_start + offset);
        uint64_t listed = cursor_list(&to, length, targets, &target_count);
        cursor_list(&from, listed, sources, &source_count);
        ssize_t copied = process_vm_readv(pid, targets, target_count, sources, source_count, 0);
        if (copied <= 0) return copied ? errno : EFAULT;
        offset += (uint64_t)copied;
        length -= (uint64_t)copied;
    }
    return 0;
}

static void *run_copier(void *argument) {
    Copiers *copiers = argument;
    Jobs *jobs = copiers->jobs;
    pthread_mutex_lock(&jobs->lock);
    while (!jobs->closing) {
        uint64_t offset, length;
        Job *job = jobs_claim(&copiers->queue, SHARE_BYTES, &offset, &length);
        if (!job) {
            pthread_cond_wait(&copiers->wake, &jobs->lock);
            continue;
        }
        job->busy++;
        pthread_mutex_unlock(&jobs->lock);
        pid_t pid = job->source.plans[0].layers->pid;
        uint32_t share = 0;
        int error = 0;
        if (pid)
            error = copy_from_process(job, pid, offset, length);
        else if (!(job->sum.obj ? copy_and_sum(job, offset, length, &share) : copy_here(job, offset, length)))
            error = EFAULT;
        pthread_mutex_lock(&jobs->lock);
        if (share) add_share(job, share);
        if (error) jobs_halt(jobs, job, error);
        jobs_leave(jobs, job, length);
        if (!list_is_empty(&copiers->queue)) jobs_give_way(jobs);
    }
    pthread_mutex_unlock(&jobs->lock);
    return NULL;
}

void copiers_init(Copiers *copiers, Jobs *jobs, int threads) {
    copiers->jobs = jobs;
    copiers->wanted = threads;
    list_init(&copiers->queue);
    pthread_cond_init(&copiers->wake, NULL);
}

void copiers_submit(Copiers *copiers, Job *job) {
    int error = 0;
    while (!error && copiers->started < copiers->wanted)
        if (!(error = start_thread(&copiers->threads[copiers->started], "fsmkv-copy", run_copier, copiers)))
            copiers->started++;
    if (!copiers->started) {
        jobs_halt(copiers->jobs, job, error);
        return;
    }
    list_append(&copiers->queue, &job->in_queue);
    if (job->bytes > SHARE_BYTES)
        pthread_cond_broadcast(&copiers->wake);
    else
        pthread_cond_signal(&copiers->wake);
}

void copiers_join(Copiers *copiers) {
    pthread_cond_broadcast(&copiers->wake);
    while (copiers->started) pthread_join(copiers->threads[--copiers->started], NULL);
}
