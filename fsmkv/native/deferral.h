/* Python runs a signal's handler on the main thread between any two calls, and the handler may raise. That would
 * leave the core half way through a step. So for the length of one such call, each handler that is written in
 * Python is replaced by one that only notes its signal, and is called afterwards. The kernel's handlers stay. */
#pragma once

#include "glue.h"

#include <stdbool.h>

bool deferral_init(void);

/* Calls `arguments[0]` with the rest, between `before` and `after` if they are given. Handlers run after all three. */
PyObject *call_uninterrupted(PyObject *arguments, bool (*before)(void *), void (*after)(void *), void *context);
PyObject *uninterrupted(PyObject *module, PyObject *arguments);

/* In mutex.c. */
PyObject *mutex_run(PyObject *mutex, PyObject *arguments);
bool mutex_is_held_here(PyObject *mutex);
