/* The Python face of the C core; _core.pyi documents it. Anything that may block drops the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "ucx.h"

#include <stdlib.h>

#define WITHOUT_GIL(statement) \
    do { Py_BEGIN_ALLOW_THREADS statement; Py_END_ALLOW_THREADS } while (0)
#define MAX_SOCKETS 64
#define MAX_SETTINGS 32

static PyObject *raise_fault(PyObject *type, const fault_t *fault)
{
    return PyErr_Format(type, "%s", fault->text);
}

static int64_t after(double seconds)
{
    return now_ns() + (int64_t)((seconds < 1e9 ? seconds : 1e9) * 1e9);
}

/* ---- span tables ---- */

static void drop_table(PyObject *capsule) { table_drop(PyCapsule_GetPointer(capsule, "table")); }

static PyObject *pack(PyObject *module, PyObject *args)
{
    Py_buffer remote, local, length;
    if (!PyArg_ParseTuple(args, "y*y*y*", &remote, &local, &length))
        return NULL;
    fault_t fault;
    table_t *table = NULL;
    size_t count = remote.len / sizeof(int64_t);
    bool one_length = length.len == sizeof(int64_t);
    if (local.len != remote.len || (length.len != remote.len && !one_length))
        fail(&fault, FAILED, "got %zu remote offsets, %zu local offsets and %zu lengths", count,
             local.len / sizeof(int64_t), length.len / sizeof(int64_t));
    else
        table = table_new(remote.buf, local.buf, length.buf, one_length, count, &fault);
    PyBuffer_Release(&remote);
    PyBuffer_Release(&local);
    PyBuffer_Release(&length);
    if (!table)
        return raise_fault(PyExc_ValueError, &fault);
    return Py_BuildValue("Nnkkk", PyCapsule_New(table, "table", drop_table),
                         (Py_ssize_t)table->count, table->bytes, table->remote_end, table->local_end);
}

static PyObject *unpack(PyObject *module, PyObject *capsule)
{
    table_t *table = PyCapsule_GetPointer(capsule, "table");
    return table ? PyBytes_FromStringAndSize((char *)table->spans, table->count * sizeof(span_t))
                 : NULL;
}

static PyObject *copy_window(PyObject *args, bool gathers)
{
    PyObject *capsule;
    unsigned long from, to, start, size;
    if (!PyArg_ParseTuple(args, "Okkkk", &capsule, &from, &to, &start, &size))
        return NULL;
    table_t *table = PyCapsule_GetPointer(capsule, "table");
    if (!table)
        return NULL;
    WITHOUT_GIL(table_copy(table, (char *)from, (char *)to, start, start + size, gathers));
    Py_RETURN_NONE;
}

static PyObject *gather(PyObject *module, PyObject *args) { return copy_window(args, true); }
static PyObject *scatter(PyObject *module, PyObject *args) { return copy_window(args, false); }

/* ---- transfers ---- */

typedef struct { PyObject_HEAD job_t *job; } Transfer;
static PyTypeObject *transfer_type;
#define JOB(object) (((Transfer *)(object))->job)

static void transfer_dealloc(PyObject *self)
{
    if (JOB(self))
        job_drop(JOB(self));
    PyObject_Free(self);
    Py_DECREF(transfer_type);
}

static PyObject *transfer_done(PyObject *self, PyObject *unused)
{
    return PyBool_FromLong(JOB(self)->done);
}

static PyObject *transfer_wait(PyObject *self, PyObject *unused)
{
    for (bool done = JOB(self)->done; !done;) {
        WITHOUT_GIL(done = job_wait(JOB(self), after(0.1)));
        if (PyErr_CheckSignals() < 0)
            return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *transfer_cancel(PyObject *self, PyObject *unused)
{
    job_stop(JOB(self), &FAULT_CANCELLED);
    Py_RETURN_NONE;
}

static PyObject *transfer_fileno(PyObject *self, PyObject *unused)
{
    int descriptor = job_event_fd(JOB(self));
    return descriptor < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(descriptor);
}

static PyObject *transfer_fault(PyObject *self, PyObject *unused)
{
    static const char *kinds[] = {
        [CANCELLED] = "cancelled", [TIMED_OUT] = "timeout", [FAILED] = "failed"};
    const fault_t *fault = &JOB(self)->fault;
    if (!JOB(self)->done || fault->outcome == OK)
        Py_RETURN_NONE;
    return Py_BuildValue("sN", kinds[fault->outcome], PyUnicode_FromFormat("%s", fault->text));
}

static PyMethodDef transfer_methods[] = {
    {"done", transfer_done, METH_NOARGS, NULL},     {"wait", transfer_wait, METH_NOARGS, NULL},
    {"cancel", transfer_cancel, METH_NOARGS, NULL}, {"fileno", transfer_fileno, METH_NOARGS, NULL},
    {"fault", transfer_fault, METH_NOARGS, NULL},   {0},
};

static PyType_Spec transfer_spec = {
    "kvfabric.transports._core.Transfer", sizeof(Transfer), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){{Py_tp_dealloc, transfer_dealloc}, {Py_tp_methods, transfer_methods}, {0}},
};

/* ---- readers: each keeps alive what its threads use, and lets go only once they have ended ---- */

static void drop_reader(PyObject *capsule)
{
    reader_t *reader = PyCapsule_GetPointer(capsule, "reader");
    WITHOUT_GIL(reader->destroy(reader));
    Py_XDECREF(PyCapsule_GetContext(capsule));
}

static PyObject *wrap_reader(reader_t *reader, PyObject *keep, const fault_t *fault)
{
    if (!reader)
        return raise_fault(PyExc_OSError, fault);
    PyObject *capsule = PyCapsule_New(reader, "reader", drop_reader);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(keep));
    return capsule;
}

static PyObject *start_read(PyObject *module, PyObject *args)
{
    PyObject *reader_capsule, *table_capsule;
    unsigned long local, handle;
    double timeout;
    if (!PyArg_ParseTuple(args, "OOkkd", &reader_capsule, &table_capsule, &local, &handle, &timeout))
        return NULL;
    reader_t *reader = PyCapsule_GetPointer(reader_capsule, "reader");
    table_t *table = reader ? PyCapsule_GetPointer(table_capsule, "table") : NULL;
    Transfer *transfer = table ? PyObject_New(Transfer, transfer_type) : NULL;
    if (!transfer)
        return NULL;
    if (!(transfer->job = job_new(table, (char *)local, (void *)handle, after(timeout)))) {
        Py_DECREF(transfer);
        return PyErr_NoMemory();
    }
    WITHOUT_GIL(reader->submit(reader, transfer->job));
    return (PyObject *)transfer;
}

static PyObject *close_reader(PyObject *module, PyObject *capsule)
{
    reader_t *reader = PyCapsule_GetPointer(capsule, "reader");
    if (!reader)
        return NULL;
    WITHOUT_GIL(reader->close(reader));
    Py_RETURN_NONE;
}

static PyObject *py_shm_reader(PyObject *module, PyObject *args)
{
    unsigned long remote;
    int pid, lifeline, threads;
    PyObject *keep;
    fault_t fault;
    if (!PyArg_ParseTuple(args, "kiiiO", &remote, &pid, &lifeline, &threads, &keep))
        return NULL;
    return wrap_reader(shm_reader(remote, pid, lifeline, threads, &fault), keep, &fault);
}

typedef struct { cipher_t cipher; const uint8_t *keys; Py_ssize_t sockets; } sealing_t;

static int to_sealing(PyObject *given, sealing_t *sealing)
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

static bool has_keys_for(const sealing_t *sealing, Py_ssize_t sockets)
{
    return !sealing->keys || sealing->sockets == sockets ||
           PyErr_Format(PyExc_ValueError, "each socket takes two keys");
}

static PyObject *py_stream_reader(PyObject *module, PyObject *args)
{
    PyObject *list;
    sealing_t sealing;
    if (!PyArg_ParseTuple(args, "O!O&", &PyList_Type, &list, to_sealing, &sealing) ||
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
    reader_t *reader = sealing.keys ? sealed_reader(sockets, count, sealing.cipher, sealing.keys, &fault)
                                    : stream_reader(sockets, count, &fault);
    return wrap_reader(reader, args, &fault);
}

static PyObject *py_stream_serve(PyObject *module, PyObject *args)
{
    int socket;
    unsigned long address, size;
    fault_t fault;
    bool ok;
    sealing_t sealing;
    if (!PyArg_ParseTuple(args, "ikkO&", &socket, &address, &size, to_sealing, &sealing) ||
        !has_keys_for(&sealing, 1))
        return NULL;
    WITHOUT_GIL(ok = sealing.keys
                         ? sealed_serve(socket, (char *)address, size, sealing.cipher, sealing.keys, &fault)
                         : stream_serve(socket, (char *)address, size, &fault));
    return ok ? Py_NewRef(Py_None) : raise_fault(PyExc_OSError, &fault);
}

static PyObject *choose_copy(PyObject *module, PyObject *args)
{
    const char *wanted = NULL;
    return PyArg_ParseTuple(args, "|z", &wanted) ? Py_BuildValue("z", copy_choose(wanted)) : NULL;
}

/* ---- UCX ---- */

static PyObject *py_ucx_load(PyObject *module, PyObject *args)
{
    const char *path;
    unsigned version[3];
    fault_t fault;
    if (!PyArg_ParseTuple(args, "s", &path))
        return NULL;
    if (!ucx_load(path, version, &fault))
        return raise_fault(PyExc_OSError, &fault);
    return Py_BuildValue("III", version[0], version[1], version[2]);
}

static void drop_lane(PyObject *capsule)
{
    lane_t *lane = PyCapsule_GetPointer(capsule, "lane");
    WITHOUT_GIL(lane_close(lane));
    free(lane);
    Py_XDECREF(PyCapsule_GetContext(capsule));
}

static int to_open_lane(PyObject *capsule, lane_t **lane)
{
    if ((*lane = PyCapsule_GetPointer(capsule, "lane")) && !(*lane)->context)
        PyErr_SetString(PyExc_OSError, "the transport is closed");
    return !PyErr_Occurred();
}

static int to_token(PyObject *bytes, const uint8_t **token)
{
    if ((*token = (uint8_t *)PyBytes_AsString(bytes)) && PyBytes_Size(bytes) != TOKEN_BYTES)
        PyErr_Format(PyExc_ValueError, "a token has %d bytes", TOKEN_BYTES);
    return !PyErr_Occurred();
}

static PyObject *ucx_open(PyObject *module, PyObject *args)
{
    int one_sided, streams, count = 0;
    PyObject *wanted, *keep, *name, *value;
    if (!PyArg_ParseTuple(args, "piO!O", &one_sided, &streams, &PyDict_Type, &wanted, &keep))
        return NULL;
    if (!ucx.ucp_init_version || PyDict_Size(wanted) > MAX_SETTINGS)
        return PyErr_Format(PyExc_ValueError, "load UCX first; give at most %d settings", MAX_SETTINGS);
    const char *settings[2 * MAX_SETTINGS + 1] = {0};
    for (Py_ssize_t at = 0; PyDict_Next(wanted, &at, &name, &value);)
        if (!(settings[count++] = PyUnicode_AsUTF8AndSize(name, NULL)) ||
            !(settings[count++] = PyUnicode_AsUTF8AndSize(value, NULL)))
            return NULL;
    fault_t fault;
    lane_t *lane;
    WITHOUT_GIL(lane = lane_open(one_sided, streams, settings, &fault));
    if (!lane)
        return raise_fault(PyExc_OSError, &fault);
    PyObject *capsule = PyCapsule_New(lane, "lane", drop_lane);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(keep));
    PyObject *addresses = PyTuple_New(lane->streams);
    for (int i = 0; addresses && i < lane->streams; i++) {
        const driver_t *server = &lane->servers[i];
        PyTuple_SetItem(addresses, i,
                        PyBytes_FromStringAndSize((char *)server->address, server->address_bytes));
    }
    return Py_BuildValue("NN", capsule, addresses);
}

static PyObject *ucx_register(PyObject *module, PyObject *args)
{
    lane_t *lane;
    unsigned long address, size;
    int on_gpu;
    const uint8_t *token;
    if (!PyArg_ParseTuple(args, "O&kkpO&", to_open_lane, &lane, &address, &size, &on_gpu, to_token,
                          &token))
        return NULL;
    fault_t fault;
    region_t *region;
    WITHOUT_GIL(region = lane_register(lane, (char *)address, size, on_gpu, token, &fault));
    if (!region)
        return raise_fault(PyExc_OSError, &fault);
    return Py_BuildValue("y#k", lane->one_sided ? region->key : (void *)token,
                         (Py_ssize_t)(lane->one_sided ? region->key_bytes : TOKEN_BYTES),
                         (unsigned long)region->handle);
}

static PyObject *ucx_connect(PyObject *module, PyObject *args)
{
    lane_t *lane;
    PyObject *workers;
    const char *addresses[MAX_STREAMS], *key;
    Py_ssize_t key_bytes;
    unsigned long remote_base;
    if (!PyArg_ParseTuple(args, "O&O!y#k", to_open_lane, &lane, &PyTuple_Type, &workers, &key,
                          &key_bytes, &remote_base))
        return NULL;
    Py_ssize_t count = PyTuple_Size(workers);
    bool whole = count > 0 && count <= MAX_STREAMS &&
                 (lane->one_sided ? key_bytes >= 8 : key_bytes == TOKEN_BYTES);
    for (int i = 0; whole && i < count; i++) {
        if (!(addresses[i] = PyBytes_AsString(PyTuple_GetItem(workers, i))))
            return NULL;
        whole = PyBytes_Size(PyTuple_GetItem(workers, i)) > 0;
    }
    if (!whole)
        return PyErr_Format(PyExc_OSError, "the peer's UCX address or key is cut short");
    fault_t fault;
    reader_t *reader;
    WITHOUT_GIL(reader = lane->one_sided
                             ? gets_reader(lane, addresses[0], key, remote_base, &fault)
                             : messages_reader(lane, addresses, count, (uint8_t *)key, &fault));
    return wrap_reader(reader, args, &fault);
}

static PyObject *ucx_close(PyObject *module, PyObject *capsule)
{
    lane_t *lane = PyCapsule_GetPointer(capsule, "lane");
    if (!lane)
        return NULL;
    WITHOUT_GIL(lane_close(lane));
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"pack", pack, METH_VARARGS, NULL},
    {"unpack", unpack, METH_O, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"scatter", scatter, METH_VARARGS, NULL},
    {"read", start_read, METH_VARARGS, NULL},
    {"close_reader", close_reader, METH_O, NULL},
    {"shm_reader", py_shm_reader, METH_VARARGS, NULL},
    {"stream_reader", py_stream_reader, METH_VARARGS, NULL},
    {"stream_serve", py_stream_serve, METH_VARARGS, NULL},
    {"choose_copy", choose_copy, METH_VARARGS, NULL},
    {"ucx_load", py_ucx_load, METH_VARARGS, NULL},
    {"ucx_open", ucx_open, METH_VARARGS, NULL},
    {"ucx_register", ucx_register, METH_VARARGS, NULL},
    {"ucx_connect", ucx_connect, METH_VARARGS, NULL},
    {"ucx_close", ucx_close, METH_O, NULL},
    {0},
};

PyMODINIT_FUNC PyInit__core(void)
{
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, .m_name = "_core", .m_size = -1, .m_methods = functions};
    copy_choose(NULL);
    transfer_type = (PyTypeObject *)PyType_FromSpec(&transfer_spec);
    return transfer_type ? PyModule_Create(&definition) : NULL;
}
