/* The shm and TCP lanes for Python, and lanes that are written in Python for the C core. */
#include "py.h"

#include <string.h>

#define MAX_SOCKETS 64

static PyObject *py_shm_reader(PyObject *module, PyObject *args)
{
    memory_t *remote;
    int pid, lifeline, threads;
    fault_t fault;
    if (!PyArg_ParseTuple(args, "O&iii", to_memory, &remote, &pid, &lifeline, &threads))
        return NULL;
    return wrap_reader(shm_reader(remote, pid, lifeline, threads, &fault), args, &fault);
}

int to_sealing(PyObject *given, sealing_t *sealing)
{
    unsigned long encrypt, decrypt;
    Py_ssize_t bytes;
    *sealing = (sealing_t){0};
    if (given == Py_None || !PyArg_ParseTuple(given, "kky#", &encrypt, &decrypt, &sealing->keys, &bytes))
        return given == Py_None;
    sealing->cipher = (cipher_t){(void *)encrypt, (void *)decrypt};
    sealing->sockets = bytes / (2 * SEALED_KEY_BYTES);
    return true;
}

bool has_keys_for(const sealing_t *sealing, Py_ssize_t sockets)
{
    return !sealing->keys || sealing->sockets == sockets ||
           PyErr_Format(PyExc_ValueError, "each socket takes two keys");
}

static PyObject *py_stream_reader(PyObject *module, PyObject *args)
{
    PyObject *list;
    unsigned long slice_bytes;
    sealing_t sealing;
    if (!PyArg_ParseTuple(args, "O!kO&", &PyList_Type, &list, &slice_bytes, to_sealing, &sealing) ||
        !has_keys_for(&sealing, PyList_Size(list)))
        return NULL;
    int sockets[MAX_SOCKETS];
    Py_ssize_t count = PyList_Size(list);
    if (count < 2 || count > MAX_SOCKETS)
        return PyErr_Format(PyExc_ValueError, "a reader takes 2 to %d sockets", MAX_SOCKETS);
    for (int i = 0; i < count; i++)
        if ((sockets[i] = PyObject_AsFileDescriptor(PyList_GetItem(list, i))) < 0)
            return NULL;
    fault_t fault;
    reader_t *reader = sealing.keys ? sealed_reader(sockets, count, slice_bytes, sealing.cipher, sealing.keys, &fault)
                                    : stream_reader(sockets, count, slice_bytes, &fault);
    return wrap_reader(reader, args, &fault);
}

static PyObject *py_stream_serve(PyObject *module, PyObject *args)
{
    int socket;
    memory_t *memory;
    fault_t fault;
    bool ok;
    sealing_t sealing;
    if (!PyArg_ParseTuple(args, "iO&O&", &socket, to_memory, &memory, to_sealing, &sealing) ||
        !has_keys_for(&sealing, 1))
        return NULL;
    WITHOUT_GIL(ok = sealing.keys
                         ? sealed_serve(socket, memory, sealing.cipher, sealing.keys, &fault)
                         : stream_serve(socket, memory, &fault));
    return ok ? Py_NewRef(Py_None) : raise_fault(PyExc_OSError, &fault);
}

/* A step calls `state`, a Python function that moves the slice and blocks until it has ended. */
static step_t call_python(void *state, int channel, const slice_t *slice, bool first, bool patient, fault_t *fault)
{
    grid_t *grid = grid_copy(slice->grid, fault);
    table_t *table = grid ? table_new(grid, fault) : NULL;
    if (!table)
        return BROKEN;
    PyGILState_STATE gil = PyGILState_Ensure();
    const char *kind, *text;
    PyObject *result = PyObject_CallFunction(state, "Nkd", wrap_table(table, fault), (unsigned long)slice->job->local,
                                             (slice->job->deadline - now_ns()) / 1e9);
    step_t step = result == Py_None ? MOVED : BROKEN;
    if (step == BROKEN && result && PyArg_ParseTuple(result, "ss", &kind, &text)) {
        fail(fault, !strcmp(kind, "timeout") ? TIMED_OUT : !strcmp(kind, "cancelled") ? CANCELLED : FAILED, "%s", text);
    } else if (step == BROKEN) {
        PyErr_WriteUnraisable(state);
        fail(fault, FAILED, "the transport raised an error");
    }
    Py_XDECREF(result);
    PyGILState_Release(gil);
    return step;
}

static void keep_callback(void *state) {}

static PyObject *callback_reader(PyObject *module, PyObject *callback)
{
    static const mover_t mover = {call_python, keep_callback};
    fault_t fault;
    reader_t *reader;
    WITHOUT_GIL(reader = reader_pool_start(&mover, callback, 2, 4 * MIB, &fault));
    return wrap_reader(reader, callback, &fault);
}

static PyObject *memory_id(PyObject *module, PyObject *capsule)
{
    memory_t *memory;
    return to_memory(capsule, &memory) ? PyLong_FromVoidPtr(memory) : NULL;
}

PyMethodDef lane_functions[] = {
    {"shm_reader", py_shm_reader, METH_VARARGS, NULL},
    {"stream_reader", py_stream_reader, METH_VARARGS, NULL},
    {"stream_serve", py_stream_serve, METH_VARARGS, NULL},
    {"callback_reader", callback_reader, METH_O, NULL},
    {"memory_id", memory_id, METH_O, NULL},
    {0},
};
