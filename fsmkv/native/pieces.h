#pragma once

#include "glue.h"

PyObject *pair_pieces(PyObject *module, PyObject *arguments);
PyObject *number_pieces(PyObject *module, PyObject *arguments);
