/* The three calls of NVIDIA's driver that signals use. Its one stream runs on a foreign thread. */
#include <pthread.h>
#include <stdint.h>

enum { CAPTURING = 7, BROKEN = 9, INVALID_HANDLE = 400, MOST = 1 << 14 };

static struct { void (*function)(void *); void *argument; } queued[MOST];
static int launched, run;

int cuStreamIsCapturing(void *stream, int *status) {
    *status = (uintptr_t)stream == CAPTURING;
    return 0;
}

int cuGetErrorName(int error, const char **name) {
    *name = error == INVALID_HANDLE ? "CUDA_ERROR_INVALID_HANDLE" : NULL;
    return 0;
}

int cuLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
    if ((uintptr_t)stream == BROKEN) return INVALID_HANDLE;
    queued[launched % MOST].function = function;
    queued[launched++ % MOST].argument = argument;
    return 0;
}

static void *run_some(void *count) {
    for (intptr_t left = (intptr_t)count; left && run < launched; left--, run++)
        queued[run % MOST].function(queued[run % MOST].argument);
    return NULL;
}

/* Called with the GIL held, this never returns if a callback wants it. */
void advance(int count) {
    pthread_t thread;
    pthread_create(&thread, NULL, run_some, (void *)(intptr_t)count);
    pthread_join(thread, NULL);
}
