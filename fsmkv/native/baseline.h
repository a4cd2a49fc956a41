/* What `fsmkv bench` measures the engine against. None of it is shared with the engine's own loops, so that tuning
 * the engine cannot move the mark. */
#pragma once

#include "glue.h"

PyObject *memcpy_pieces(PyObject *module, PyObject *arguments);
PyObject *spin_until(PyObject *module, PyObject *arguments);
