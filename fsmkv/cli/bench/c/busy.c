/* Takes a core as a loop in Python does, but without the GIL. */
#include <stdatomic.h>

void spin_until(const atomic_bool *stop) {
    while (!atomic_load_explicit(stop, memory_order_relaxed)) {}
}
