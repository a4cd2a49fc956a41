/* A prefill process that knows nothing but the layouts in specs/signals.md. It obeys one command a line. */
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/stat.h>
#include <unistd.h>

static _Atomic int32_t *step_word, *layer_word;
static int queue;
static struct { long type; int32_t text[1538]; } message = {.type = 1};

static void *map(int descriptor) {
    struct stat status;
    if (descriptor < 0 || fstat(descriptor, &status)) exit(2);
    return mmap(NULL, (size_t)status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
}

static void *open_word(const char *word, const char *suffix) {
    char name[256];
    snprintf(name, sizeof name, "splitwise_complete_prefilled_%s_%s", word, suffix);
    int descriptor = shm_open(name, O_CREAT | O_RDWR, 0666);
    if (ftruncate(descriptor, 4)) exit(2);
    return map(descriptor);
}

static void begin_step(void) {
    *layer_word = -1;
    *step_word = (*step_word + 1) % 100003;
}

static void dawdle(void) {
    for (volatile int spins = rand() % 64; spins > 0; spins--) {}
}

/* `truth[0]` counts the layers that are really written, and `truth[1]` is how many steps may be begun. */
static void race(long steps, int layers, _Atomic int64_t *truth) {
    for (long step = 0; step < steps; step++) {
        while (truth[1] <= step) sched_yield();
        begin_step();
        for (int layer = 0; layer < layers; layer++) {
            dawdle();
            if (rand() % 64 == 0) sched_yield(); /* so that the reader also gets in on a single core */
            truth[0]++;
            *layer_word = layer;
        }
    }
}

int main(void) {
    char line[4096], text[2048];
    unsigned char *cache = NULL;
    for (long a, b, c; fgets(line, sizeof line, stdin); fflush(stdout)) {
        if (sscanf(line, "words %s", text) == 1) {
            layer_word = open_word("layer", text);
            step_word = open_word("step", text);
        } else if (sscanf(line, "queue %ld %s", &a, text) == 2) {
            if ((queue = msgget(ftok(text, 1024 + (int)a), IPC_CREAT | 0666)) < 0) return 2;
        } else if (sscanf(line, "cache %s", text) == 1) {
            cache = map(open(text, O_RDWR));
        } else if (sscanf(line, "fill %ld %ld %ld", &a, &b, &c) == 3) {
            for (long at = a; at < a + b; at++) cache[at] = (unsigned char)(at % 251 + c);
        } else if (!strcmp(line, "step\n")) {
            begin_step();
        } else if (sscanf(line, "layer %ld", &a) == 1) {
            *layer_word = (int32_t)a;
        } else if (!strcmp(line, "batch\n")) {
            message.text[0] = 0;
        } else if (sscanf(line, "chunk %ld %ld %ld", &a, &b, &c) == 3) {
            int32_t *entry = &message.text[2 + 3 * message.text[0]++];
            entry[0] = (int32_t)a, entry[1] = (int32_t)b, entry[2] = (int32_t)c;
        } else if (sscanf(line, "send %ld", &a) == 1) {
            message.text[1] = (int32_t)a;
            if (msgsnd(queue, &message, 6152, 0)) return 2;
        } else if (sscanf(line, "race %ld %ld %s", &a, &b, text) == 3) {
            race(a, (int)b, map(open(text, O_RDWR)));
        } else {
            return 2;
        }
        printf("%d\n", step_word ? *step_word : 0);
    }
    return 0;
}
