/* What a thread that looks for news needs of `native.CudaEventWaiter`. */
#pragma once

#include "glue.h"

#include <stdbool.h>

/* Reports the launches that have left their mark, and says whether `finished` has anything to give.
 * It needs no GIL, and makes no call to CUDA. */
bool waiter_look(PyObject *waiter);
