#include "jobs.h"
#include "yield_policy.h"

#include <signal.h>
#include <sys/eventfd.h>

Job *job_create(uint64_t number) {
    Job *job = calloc(1, sizeof(Job));
    if (!job) return NULL;
    job->number = number;
    list_init(&job->in_queue);
    list_init(&job->in_stream);
    return job;
}

Job *jobs_find(Jobs *jobs, uint64_t number) {
    Entry *entry = table_find_number(&jobs->by_number, number);
    return entry ? LIST_OWNER(entry, Job, by_number) : NULL;
}

void jobs_add(Jobs *jobs, Job *job) { table_add_number(&jobs->by_number, &job->by_number, job->number); }

void jobs_announce(Jobs *jobs) {
    jobs->has_news = true;
    eventfd_write(jobs->news, 1);
}

void jobs_give_way(Jobs *jobs) {
    pthread_mutex_unlock(&jobs->lock);
    give_way();
    pthread_mutex_lock(&jobs->lock);
}

static void finish_if_done(Jobs *jobs, Job *job) {
    if (job->busy || !(job->error || job->moved >= job->bytes)) return;
    table_remove(&jobs->by_number, &job->by_number);
    list_remove(&job->in_stream);
    list_remove(&job->in_queue);
    if (list_is_empty(&jobs->finished)) jobs_announce(jobs);
    list_append(&jobs->finished, &job->in_queue);
}

void jobs_halt(Jobs *jobs, Job *job, int error) {
    if (!job->error) job->error = error;
    list_remove(&job->in_stream);
    list_remove(&job->in_queue);
    finish_if_done(jobs, job);
}

static void halt_entry(void *jobs, Entry *entry) { jobs_halt(jobs, LIST_OWNER(entry, Job, by_number), ECANCELED); }

void jobs_halt_all(Jobs *jobs) { table_clear(&jobs->by_number, halt_entry, jobs); }

void jobs_leave(Jobs *jobs, Job *job, uint64_t moved) {
    job->busy--;
    job->moved += moved;
    finish_if_done(jobs, job);
}

Job *jobs_claim(List *queue, uint64_t most, uint64_t *offset, uint64_t *length) {
    if (list_is_empty(queue)) return NULL;
    Job *job = LIST_OWNER(queue->next, Job, in_queue);
    *offset = job->claimed;
    *length = least(most, job->bytes - job->claimed);
    job->claimed += *length;
    list_remove(&job->in_queue);
    if (job->claimed < job->bytes) list_append(queue, &job->in_queue);
    return job;
}

int start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *argument) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) pthread_setname_np(*thread, name);
    return error;
}
