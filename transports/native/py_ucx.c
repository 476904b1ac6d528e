/* The UCX lanes, for Python. */
#include "py.h"

#include "ucx.h"

#include <stdlib.h>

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
    if ((*lane = PyCapsule_GetPointer(capsule, "lane")) && !(*lane)->is_open)
        PyErr_SetString(PyExc_OSError, "the transport is closed");
    return !PyErr_Occurred();
}

static int to_token(PyObject *bytes, const uint8_t **token)
{
    if ((*token = (uint8_t *)PyBytes_AsString(bytes)) && PyBytes_Size(bytes) != TOKEN_BYTES)
        PyErr_Format(PyExc_OSError, "a token has %d bytes", TOKEN_BYTES);
    return !PyErr_Occurred();
}

static bool list_settings(PyObject *wanted, settings_t settings)
{
    if (!PyDict_Check(wanted) || PyDict_Size(wanted) > MAX_SETTINGS)
        return PyErr_Format(PyExc_ValueError, "a rail has a dict of at most %d settings", MAX_SETTINGS);
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(wanted, &at, &name, &value);)
        if (!(*settings++ = PyUnicode_AsUTF8AndSize(name, NULL)) ||
            !(*settings++ = PyUnicode_AsUTF8AndSize(value, NULL)))
            return false;
    return true;
}

static PyObject *ucx_open(PyObject *module, PyObject *args)
{
    int one_sided, streams;
    PyObject *wanted, *keep;
    if (!PyArg_ParseTuple(args, "piO!O", &one_sided, &streams, &PyTuple_Type, &wanted, &keep))
        return NULL;
    Py_ssize_t rails = PyTuple_Size(wanted);
    if (!ucx.ucp_init_version || rails < 1 || rails > MAX_STREAMS)
        return PyErr_Format(PyExc_ValueError, "load UCX first; give 1 to %d rails", MAX_STREAMS);
    settings_t settings[MAX_STREAMS] = {0};
    for (int rail = 0; rail < rails; rail++)
        if (!list_settings(PyTuple_GetItem(wanted, rail), settings[rail]))
            return NULL;
    fault_t fault;
    lane_t *lane;
    WITHOUT_GIL(lane = lane_open(one_sided, streams, settings, rails, &fault));
    if (!lane)
        return raise_fault(PyExc_OSError, &fault);
    PyObject *capsule = PyCapsule_New(lane, "lane", drop_lane);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(keep));
    PyObject *addresses = PyTuple_New(lane->server_count);
    for (int i = 0; addresses && i < lane->server_count; i++) {
        const driver_t *server = &lane->servers[i];
        PyTuple_SetItem(addresses, i,
                        PyBytes_FromStringAndSize((char *)server->address, server->address_bytes));
    }
    return Py_BuildValue("NN", capsule, addresses);
}

static PyObject *ucx_register(PyObject *module, PyObject *args)
{
    lane_t *lane;
    memory_t *memory;
    int on_gpu;
    const uint8_t *token;
    if (!PyArg_ParseTuple(args, "O&O&pO&", to_open_lane, &lane, to_memory, &memory, &on_gpu, to_token, &token))
        return NULL;
    fault_t fault;
    region_t *region;
    WITHOUT_GIL(region = lane_register(lane, memory, on_gpu, token, &fault));
    if (!region)
        return raise_fault(PyExc_OSError, &fault);
    size_t count = lane->one_sided ? memory->count * lane->rails : 0;
    PyObject *keys = PyTuple_New(count);
    for (size_t i = 0; keys && i < count; i++)
        PyTuple_SetItem(keys, i, PyBytes_FromStringAndSize(region->mappings[i].key, region->mappings[i].key_bytes));
    return Py_BuildValue("NNN", PyCapsule_New(region, "region", NULL), keys,
                         wrap_memory(memory_hold(region->memory), &fault));
}

static PyObject *ucx_unregister(PyObject *module, PyObject *args)
{
    lane_t *lane;
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "O&O", to_open_lane, &lane, &capsule))
        return NULL;
    region_t *region = PyCapsule_GetPointer(capsule, "region");
    if (!region)
        return NULL;
    bool is_gone;
    WITHOUT_GIL(is_gone = lane_unregister(lane, region));
    return PyBool_FromLong(is_gone);
}

/* Lists the contents of a tuple of `least` to `most` strings, none shorter than 8 bytes. */
static bool list_strings(PyObject *tuple, size_t least, size_t most, const char **strings)
{
    size_t count = PyTuple_Size(tuple);
    bool whole = least <= count && count <= most;
    for (size_t i = 0; whole && i < count; i++) {
        if (!(strings[i] = PyBytes_AsString(PyTuple_GetItem(tuple, i))))
            return false;
        whole = PyBytes_Size(PyTuple_GetItem(tuple, i)) >= 8;
    }
    return whole || PyErr_Format(PyExc_OSError, "the peer's UCX address or key is cut short");
}

static PyObject *ucx_gets_reader(PyObject *module, PyObject *args)
{
    lane_t *lane;
    PyObject *workers, *given_keys;
    const char *addresses[MAX_STREAMS], *eventless;
    source_t source = {.addresses = addresses};
    if (!PyArg_ParseTuple(args, "O&O!O&O!is", to_open_lane, &lane, &PyTuple_Type, &workers, to_memory,
                          &source.memory, &PyTuple_Type, &given_keys, &source.lifeline, &eventless) ||
        !list_strings(workers, 1, MAX_STREAMS, addresses))
        return NULL;
    source.rails = PyTuple_Size(workers);
    size_t key_count = source.memory->count * source.rails;
    if (!(source.keys = malloc(key_count * sizeof *source.keys)))
        return PyErr_NoMemory();
    fault_t fault;
    reader_t *reader = NULL;
    bool whole = list_strings(given_keys, key_count, key_count, source.keys);
    if (whole)
        WITHOUT_GIL(reader = gets_reader(lane, &source, eventless, &fault));
    free(source.keys);
    PyObject *wrapped = whole ? wrap_reader(reader, args, &fault) : NULL;
    if (!wrapped)
        return NULL;
    int links = 0;
    while (gets_transports(reader, links))
        links++;
    PyObject *transports = PyTuple_New(links);
    for (int link = 0; transports && link < links; link++)
        PyTuple_SetItem(transports, link, PyUnicode_FromString(gets_transports(reader, link)));
    return Py_BuildValue("NN", wrapped, transports);
}

static PyObject *ucx_messages_reader(PyObject *module, PyObject *args)
{
    lane_t *lane;
    PyObject *workers;
    const char *addresses[MAX_STREAMS];
    const uint8_t *token;
    unsigned long slice_bytes;
    if (!PyArg_ParseTuple(args, "O&O!O&k", to_open_lane, &lane, &PyTuple_Type, &workers, to_token, &token,
                          &slice_bytes) ||
        !list_strings(workers, 1, MAX_STREAMS, addresses))
        return NULL;
    int count = PyTuple_Size(workers);
    fault_t fault;
    reader_t *reader;
    WITHOUT_GIL(reader = messages_reader(lane, addresses, count, token, slice_bytes, &fault));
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

PyMethodDef ucx_functions[] = {
    {"ucx_load", py_ucx_load, METH_VARARGS, NULL},
    {"ucx_open", ucx_open, METH_VARARGS, NULL},
    {"ucx_register", ucx_register, METH_VARARGS, NULL},
    {"ucx_unregister", ucx_unregister, METH_VARARGS, NULL},
    {"ucx_gets_reader", ucx_gets_reader, METH_VARARGS, NULL},
    {"ucx_messages_reader", ucx_messages_reader, METH_VARARGS, NULL},
    {"ucx_close", ucx_close, METH_O, NULL},
    {0},
};
