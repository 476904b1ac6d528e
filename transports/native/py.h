/* The Python face of the C core; _core.pyi documents it. Anything that may block drops the GIL. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "core.h"

#define WITHOUT_GIL(statement) \
    do { Py_BEGIN_ALLOW_THREADS statement; Py_END_ALLOW_THREADS } while (0)

static inline PyObject *raise_fault(PyObject *type, const fault_t *fault)
{
    return PyErr_Format(type, "%s", fault->text);
}

/* Converters for PyArg_ParseTuple's "O&". */
int to_table(PyObject *capsule, table_t **table);
int to_memory(PyObject *capsule, memory_t **memory);
int to_reader(PyObject *capsule, reader_t **reader);
/* It is all zeros for None. */
typedef struct { cipher_t cipher; const uint8_t *keys; Py_ssize_t sockets; } sealing_t;
int to_sealing(PyObject *given, sealing_t *sealing);
bool has_keys_for(const sealing_t *sealing, Py_ssize_t sockets);

/* Each takes over what it is given, and raises the fault if that is NULL. */
PyObject *wrap_table(table_t *table, const fault_t *fault);
PyObject *wrap_memory(memory_t *memory, const fault_t *fault);
/* A reader holds `keep`, which is what its threads use, until they have ended. */
PyObject *wrap_reader(reader_t *reader, PyObject *keep, const fault_t *fault);

extern PyMethodDef span_functions[], lane_functions[], ucx_functions[], gpu_functions[], write_functions[];
