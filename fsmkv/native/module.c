#include "baseline.h"
#include "crc.h"
#include "deferral.h"
#include "guard.h"
#include "pieces.h"
#include "workers.h"

PyTypeObject *board_type, *layers_type, *mutex_type, *outcome_cell_type, *poller_type;
PyTypeObject *waiter_type, *words_type, *workers_type;

/* The reference is never dropped: the types last as long as the process. */
static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

static PyObject *crc32c(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer bytes;
    unsigned int crc = 0, method = 0;
    if (!PyArg_ParseTuple(arguments, "y*|II", &bytes, &crc, &method)) return NULL;
    Crc *extend = method < CRC_METHODS ? crc_methods[method] : NULL;
    if (extend) crc = extend(crc, bytes.buf, (size_t)bytes.len, bytes.buf);
    PyBuffer_Release(&bytes);
    return extend ? PyLong_FromUnsignedLong(crc) : raise_value("this processor has no such method");
}

static PyMethodDef functions[] = {
    {"catch_faults", catch_faults, METH_NOARGS, NULL},
    {"copy_at_once", copy_at_once, METH_VARARGS, NULL},
    {"crc32c", crc32c, METH_VARARGS, NULL},
    {"layers_at", layers_at, METH_VARARGS, NULL},
    {"list_pieces", list_pieces, METH_VARARGS, NULL},
    {"locate", locate, METH_O, NULL},
    {"memcpy_pieces", memcpy_pieces, METH_VARARGS, NULL},
    {"number_pieces", number_pieces, METH_VARARGS, NULL},
    {"pair_pieces", pair_pieces, METH_VARARGS, NULL},
    {"read_process", read_process, METH_VARARGS, NULL},
    {"remote_layers", remote_layers, METH_VARARGS, NULL},
    {"spin_until", spin_until, METH_VARARGS, NULL},
    {"uninterrupted", uninterrupted, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    crc_init();
    PyObject *module = PyModule_Create(&definition);
    if (module && !(PyModule_AddIntMacro(module, RING_BYTES) == 0 &&
                    deferral_init() && (board_type = add_type(module, &board_spec)) &&
                    (layers_type = add_type(module, &layers_spec)) && add_type(module, &mapping_spec) &&
                    (waiter_type = add_type(module, &waiter_spec)) && add_type(module, &signal_writer_spec) &&
                    (poller_type = add_type(module, &poller_spec)) && (mutex_type = add_type(module, &mutex_spec)) &&
                    add_type(module, &block_counts_spec) &&
                    (outcome_cell_type = add_type(module, &outcome_cell_spec)) &&
                    add_type(module, &outcome_queue_spec) &&
                    add_type(module, &heartbeat_sender_spec) && add_type(module, &heartbeat_monitor_spec) &&
                    (words_type = add_type(module, &words_spec)) && (workers_type = add_type(module, &workers_spec))))
        Py_CLEAR(module);
    return module;
}
