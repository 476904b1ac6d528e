/* The module itself, and the reads that every lane has. */
#include "py.h"

#include "gpu.h"
#include "writes.h"

#define FOREVER 1e9 /* seconds */

static int64_t after(double seconds)
{
    return now_ns() + (int64_t)((seconds < FOREVER ? seconds : FOREVER) * 1e9);
}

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

static PyObject *transfer_wait(PyObject *self, PyObject *args)
{
    job_t *job = JOB(self);
    double timeout = FOREVER;
    if (!PyArg_ParseTuple(args, "|d", &timeout))
        return NULL;
    int64_t until = after(timeout);
    if (job->assist && !job->done)
        WITHOUT_GIL(job->assist(job, timeout >= FOREVER));
    while (!job->done && now_ns() < until) {
        WITHOUT_GIL(job_wait(job, lesser(until, after(0.1))));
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
    {"done", transfer_done, METH_NOARGS, NULL},     {"wait", transfer_wait, METH_VARARGS, NULL},
    {"cancel", transfer_cancel, METH_NOARGS, NULL}, {"fileno", transfer_fileno, METH_NOARGS, NULL},
    {"fault", transfer_fault, METH_NOARGS, NULL},   {0},
};

static PyType_Spec transfer_spec = {
    "kvfabric.transports._core.Transfer", sizeof(Transfer), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){{Py_tp_dealloc, transfer_dealloc}, {Py_tp_methods, transfer_methods}, {0}},
};

/* ---- readers ---- */

int to_reader(PyObject *capsule, reader_t **reader) { return (*reader = PyCapsule_GetPointer(capsule, "reader")) != NULL; }

static void drop_reader(PyObject *capsule)
{
    reader_t *reader = PyCapsule_GetPointer(capsule, "reader");
    WITHOUT_GIL(reader->destroy(reader));
    Py_XDECREF(PyCapsule_GetContext(capsule));
}

PyObject *wrap_reader(reader_t *reader, PyObject *keep, const fault_t *fault)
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
    reader_t *reader;
    table_t *table;
    memory_t *local;
    double timeout;
    if (!PyArg_ParseTuple(args, "O&O&O&d", to_reader, &reader, to_table, &table, to_memory, &local, &timeout))
        return NULL;
    if (table->ends.local > local->size)
        return PyErr_Format(PyExc_ValueError, "a span lies outside the destination");
    Transfer *transfer = PyObject_New(Transfer, transfer_type);
    if (!transfer)
        return NULL;
    if (!(transfer->job = job_new(table, local, after(timeout)))) {
        Py_DECREF(transfer);
        return PyErr_NoMemory();
    }
    WITHOUT_GIL(reader->submit(reader, transfer->job));
    return (PyObject *)transfer;
}

static PyObject *close_reader(PyObject *module, PyObject *capsule)
{
    reader_t *reader;
    if (!to_reader(capsule, &reader))
        return NULL;
    WITHOUT_GIL(reader->close(reader));
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"read", start_read, METH_VARARGS, NULL},
    {"close_reader", close_reader, METH_O, NULL},
    {0},
};

PyMODINIT_FUNC PyInit__core(void)
{
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, .m_name = "_core", .m_size = -1, .m_methods = functions};
    copy_choose(NULL);
    transfer_type = (PyTypeObject *)PyType_FromSpec(&transfer_spec);
    PyObject *module = transfer_type ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddType(module, transfer_type) || PyModule_AddFunctions(module, span_functions) ||
                   PyModule_AddFunctions(module, lane_functions) || PyModule_AddFunctions(module, ucx_functions) ||
                   PyModule_AddFunctions(module, gpu_functions) || PyModule_AddIntMacro(module, WIRE_SPANS) ||
                   PyModule_AddIntMacro(module, WIRE_WORDS) || PyModule_AddIntMacro(module, MAX_BUFFERS) ||
                   PyModule_AddFunctions(module, write_functions) || PyModule_AddIntMacro(module, WRITE_ENTRIES) ||
                   PyModule_AddIntMacro(module, WRITE_GRACE_NS) ||
                   PyModule_AddIntConstant(module, "RING_BYTES", SLOTS * SLOT_BYTES)))
        Py_CLEAR(module);
    return module;
}
