/* The GPU copier and staging, for Python. */
#include "py.h"

#include "gpu.h"

static PyObject *py_copier_start(PyObject *module, PyObject *args)
{
    unsigned long context, kernel, slice_bytes;
    unsigned blocks;
    if (!PyArg_ParseTuple(args, "kkIk", &context, &kernel, &blocks, &slice_bytes))
        return NULL;
    if (!blocks || slice_bytes < SLOT_BYTES || slice_bytes > 1024 * MIB)
        return PyErr_Format(PyExc_ValueError, "a copier needs a block, and slices of 4 MiB to 1 GiB");
    fault_t fault;
    copier_t *copier;
    WITHOUT_GIL(copier = copier_start((void *)context, (void *)kernel, blocks, slice_bytes, &fault));
    return copier ? PyCapsule_New(copier, "copier", NULL) : raise_fault(PyExc_OSError, &fault);
}

static PyObject *py_copier_reader(PyObject *module, PyObject *args)
{
    PyObject *capsule;
    memory_t *source;
    int lifeline;
    if (!PyArg_ParseTuple(args, "OO&i", &capsule, to_memory, &source, &lifeline))
        return NULL;
    copier_t *copier = PyCapsule_GetPointer(capsule, "copier");
    fault_t fault;
    return copier ? wrap_reader(copier_reader(copier, source, lifeline, &fault), args, &fault) : NULL;
}

static PyObject *py_staging_reader(PyObject *module, PyObject *args)
{
    reader_t *lane, *scatterer = NULL;
    memory_t *ring = NULL;
    int gatherer;
    sealing_t sealing;
    if (!PyArg_ParseTuple(args, "O&iO&|(O&O&)", to_reader, &lane, &gatherer, to_sealing, &sealing, to_memory, &ring,
                          to_reader, &scatterer) ||
        !has_keys_for(&sealing, 1))
        return NULL;
    fault_t fault;
    seals_t seals = seals_start(sealing.cipher, sealing.keys);
    return wrap_reader(staging_reader(lane, gatherer, seals, ring, scatterer, &fault), args, &fault);
}

static PyObject *py_staging_serve(PyObject *module, PyObject *args)
{
    int socket;
    reader_t *gatherer;
    unsigned long size;
    memory_t *ring;
    sealing_t sealing;
    if (!PyArg_ParseTuple(args, "iO&O&kO&", &socket, to_sealing, &sealing, to_reader, &gatherer, &size, to_memory,
                          &ring) ||
        !has_keys_for(&sealing, 1))
        return NULL;
    fault_t fault;
    bool ok;
    WITHOUT_GIL(ok = staging_serve(socket, seals_start(sealing.cipher, sealing.keys), gatherer, size, ring, &fault));
    return ok ? Py_NewRef(Py_None) : raise_fault(PyExc_OSError, &fault);
}

PyMethodDef gpu_functions[] = {
    {"copier_start", py_copier_start, METH_VARARGS, NULL},
    {"copier_reader", py_copier_reader, METH_VARARGS, NULL},
    {"staging_reader", py_staging_reader, METH_VARARGS, NULL},
    {"staging_serve", py_staging_serve, METH_VARARGS, NULL},
    {0},
};
