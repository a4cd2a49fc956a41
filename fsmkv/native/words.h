/* A buffer that other processes share, seen as atomic words. */
#pragma once

#include "glue.h"

#include <stdatomic.h>
#include <stdint.h>

_Static_assert(ATOMIC_INT_LOCK_FREE == 2 && ATOMIC_LLONG_LOCK_FREE == 2, "a lock would not be shared");

typedef struct {
    PyObject_HEAD
    Py_buffer buffer;
} Words;

/* The word of `width` bytes at `offset`. Raises and returns NULL unless it is aligned and in bounds. */
void *words_find(const Words *words, Py_ssize_t offset, size_t width, int writing);

int futex_wait(void *word, int32_t expected, double seconds); /* returns 0 or an errno */
long futex_wake(void *word);
