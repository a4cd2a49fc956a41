#pragma once

#include "glue.h"
#include "condition.h"

/* As `condition_wait`. But if it can, the caller does the progress thread's work meanwhile. `poller` may be NULL. */
bool attend_or_wait(PyObject *poller, Condition *condition, double deadline);
