/* A worker that knows only the documented offsets, and goes one step at a time.
 * It reads commands from its standard input, and answers each with a number on a line. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define WORD(type, offset) (*(_Atomic type *)(segment + (offset)))
#define LOCK(device) WORD(uint64_t, 256 + 8 * (device))
#define MAILBOX WORD(uint64_t, 384)
#define BEAT(slot) WORD(uint64_t, 448 + 64 * (slot))
#define OWNER(slot) WORD(int32_t, 456 + 64 * (slot))

static char *segment;
static int64_t slot = -1;

static void *map(const char *suffix) {
    char name[300];
    snprintf(name, sizeof name, "%s%s", getenv("VLLM_VNPU_SHM_NAME"), suffix);
    void *memory = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_SHARED, shm_open(name, O_RDWR, 0), 0);
    if (memory == MAP_FAILED) exit(2);
    return memory;
}

static void *beat(void *unused) {
    for (struct timespec now;; usleep(1000)) {
        clock_gettime(CLOCK_MONOTONIC, &now);
        BEAT(slot) = (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
    }
    return unused;
}

static void claim(void) {
    for (uint64_t idle = 0; !atomic_compare_exchange_strong(&MAILBOX, &idle, 1); idle = 0) usleep(200);
}

static void fill(long device) {
    WORD(uint32_t, 392) = 1;
    WORD(int32_t, 396) = getpid();
    WORD(uint64_t, 400) = (uint64_t)device;
}

static int await_answer(void) {
    for (int naps = 0; naps < 50000 && MAILBOX != 3; naps++) usleep(100);
    return MAILBOX == 3;
}

static int64_t take(void) {
    slot = (int64_t)WORD(uint64_t, 408);
    MAILBOX = 0;
    return slot;
}

static int64_t enrol(long device) {
    pthread_t heart;
    claim();
    fill(device);
    MAILBOX = 2;
    if (!await_answer() || take() < 0) return slot;
    if (OWNER(slot) != getpid()) return -1;
    pthread_create(&heart, NULL, beat, NULL);
    return slot;
}

/* Returns the last holder. */
static int64_t lock(long device) {
    for (;; usleep(500)) {
        uint64_t word = LOCK(device);
        if (!(word >> 32) && atomic_compare_exchange_strong(&LOCK(device), &word, 1ull << 32 | getpid()))
            return (int64_t)word;
    }
}

/* As `take_turns` in churn.py does. */
static void take_turns(long turns) {
    _Atomic uint64_t *pool = map(".pool"), me = (uint64_t)getpid();
    if (nice(19) < 0 || enrol(0) < 0) exit(3);
    for (; turns--; usleep(50000)) {
        if (lock(0) == getpid() && pool[0] != me) pool[1] = me;
        pool[0] = me;
        usleep(300);
        if (pool[0] != me) pool[1] = me;
        pool[2]++;
        LOCK(0) = me;
    }
    exit(0);
}

static int64_t obey(const char *command, long number) {
    if (!strcmp(command, "pid")) return getpid();
    if (!strcmp(command, "register")) return enrol(number);
    if (!strcmp(command, "await")) return await_answer();
    if (!strcmp(command, "take")) return take();
    if (!strcmp(command, "lock")) return lock(number);
    if (!strcmp(command, "claim")) claim();
    else if (!strcmp(command, "fill")) fill(number);
    else if (!strcmp(command, "submit")) MAILBOX = 2;
    else if (!strcmp(command, "unlock")) LOCK(number) = (uint64_t)getpid();
    else if (!strcmp(command, "leave")) OWNER(slot) = 0;
    else exit(2);
    return 0;
}

int main(int count, char **arguments) {
    char command[16];
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    segment = map("");
    if (count > 1) take_turns(atol(arguments[1]));
    for (long number; scanf("%15s %ld", command, &number) == 2; fflush(stdout))
        printf("%lld\n", (long long)obey(command, number));
}
