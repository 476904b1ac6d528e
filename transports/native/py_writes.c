/* Writes by address, for Python: from lists of addresses to tables, and the channel's two ends. */
#include "py.h"
#include "writes.h"

#include <stdlib.h>
#include <string.h>

/* ---- from addresses to offsets ---- */

/* One buffer. A directory lists them by address, and each ends later than the one before it. */
typedef struct { uint64_t start, size, region, offset; } entry_t;
typedef struct { const entry_t *entries, *last_found; size_t count; const char *name; } directory_t;
typedef struct { uint64_t source, target; } regions_t;

static inline bool holds(const entry_t *entry, uint64_t address, uint64_t length)
{
    return address - entry->start < entry->size && length <= entry->size - (address - entry->start);
}

/* Turns the address into an offset. False: a Python error has been set. */
static inline bool look_up(directory_t *directory, uint64_t *address, uint64_t length, uint64_t *region)
{
    const entry_t *entry = directory->last_found;
    if (!entry || !holds(entry, *address, length)) {
        entry = directory->entries;
        for (size_t left = directory->count; left > 1; left -= left / 2)
            entry += entry[left / 2].start <= *address ? left / 2 : 0;
        if (!directory->count || !holds(entry, *address, length))
            return PyErr_Format(PyExc_LookupError, "the %lld bytes at %p lie within no buffer that %s has registered",
                                (long long)length, (void *)*address, directory->name);
        directory->last_found = entry;
    }
    *address += entry->offset - entry->start;
    *region = entry->region;
    return true;
}

/* Copies a list of numbers, or an array of 64-bit ones, to one field of each span. */
static bool take_column(PyObject *column, uint64_t *field, size_t count)
{
    const size_t stride = sizeof(span_t) / sizeof *field;
    if (PyList_Check(column)) {
        for (size_t i = 0; i < count; i++) {
            PyObject *item = PyList_GetItem(column, i);
            if (!item || ((field[i * stride] = PyLong_AsLongLong(item)) == UINT64_MAX && PyErr_Occurred()))
                return false;
        }
        return true;
    }
    Py_buffer array;
    if (PyObject_GetBuffer(column, &array, PyBUF_SIMPLE))
        return false;
    bool fits = (size_t)array.len == count * sizeof *field;
    for (size_t i = 0; fits && i < count; i++)
        field[i * stride] = ((uint64_t *)array.buf)[i];
    PyBuffer_Release(&array);
    return fits || PyErr_Format(PyExc_TypeError, "an array of addresses or lengths must have one axis");
}

/* Appends a table of the spans between the same regions as `spans[first]`, and empties those spans. */
static bool append_table(PyObject *tables, span_t *spans, const regions_t *regions, size_t first, size_t count)
{
    fault_t fault;
    grid_t *grid = grid_new(count - first, 0, NULL, &fault);
    if (!grid)
        return raise_fault(PyExc_MemoryError, &fault);
    grid->run_count = 0;
    for (size_t i = first; i < count; i++)
        if (spans[i].length && regions[i].source == regions[first].source && regions[i].target == regions[first].target) {
            grid->run_count = add_run(grid->runs, grid->run_count, spans[i]);
            spans[i].length = 0;
        }
    PyObject *item = Py_BuildValue("kkN", regions[first].source, regions[first].target,
                                   wrap_table(table_new(grid, &fault), &fault));
    bool ok = item && !PyList_Append(tables, item);
    Py_XDECREF(item);
    return ok;
}

static PyObject *locate(PyObject *module, PyObject *args)
{
    directory_t ours = {.name = "this process"}, theirs = {.name = "the peer"};
    PyObject *sources, *targets, *lengths;
    Py_ssize_t our_bytes, their_bytes, count;
    if (!PyArg_ParseTuple(args, "y#y#OOOn", &ours.entries, &our_bytes, &theirs.entries, &their_bytes, &sources,
                          &targets, &lengths, &count))
        return NULL;
    ours.count = our_bytes / sizeof(entry_t);
    theirs.count = their_bytes / sizeof(entry_t);
    span_t *spans = malloc(count * (sizeof(span_t) + sizeof(regions_t)) + 1);
    if (!spans)
        return PyErr_NoMemory();
    regions_t *regions = (regions_t *)(spans + count);
    PyObject *tables = PyList_New(0);
    bool ok = tables && take_column(sources, &spans->remote, count) && take_column(targets, &spans->local, count) &&
              take_column(lengths, &spans->length, count);
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = !spans[i].length || (look_up(&ours, &spans[i].remote, spans[i].length, &regions[i].source) &&
                                  look_up(&theirs, &spans[i].local, spans[i].length, &regions[i].target));
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = !spans[i].length || append_table(tables, spans, regions, i, count);
    free(spans);
    if (!ok)
        Py_CLEAR(tables);
    return tables;
}

/* ---- the channel ---- */

static int to_channel(PyObject *capsule, write_channel_t **channel)
{
    return (*channel = PyCapsule_GetPointer(capsule, "channel")) != NULL;
}

static void drop_channel(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, "channel")); }

static PyObject *write_channel(PyObject *module, PyObject *args)
{
    int socket;
    sealing_t sealing;
    if (!PyArg_ParseTuple(args, "iO&", &socket, to_sealing, &sealing) || !has_keys_for(&sealing, 1))
        return NULL;
    write_channel_t *channel = malloc(sizeof *channel);
    if (!channel)
        return PyErr_NoMemory();
    *channel = (write_channel_t){socket, seals_start(sealing.cipher, sealing.keys)};
    return PyCapsule_New(channel, "channel", drop_channel);
}

static PyObject *py_write_ask(PyObject *module, PyObject *args)
{
    write_channel_t *channel;
    link_key_t key;
    PyObject *slice;
    long long deadline, lead;
    table_t *table = NULL;
    if (!PyArg_ParseTuple(args, "O&(kkk)OLL", to_channel, &channel, &key.source, &key.target, &key.is_scattered, &slice,
                          &deadline, &lead) ||
        (slice != Py_None && !to_table(slice, &table)))
        return NULL;
    answer_t answer;
    WITHOUT_GIL(answer = write_ask(channel, key, table ? table->grids : NULL, deadline, deadline + lead);
                lead = answer.clock - now_ns());
    return Py_BuildValue("kNL", answer.verdict, PyUnicode_FromFormat("%s", answer.text), lead);
}

/* `state` is the Python function that _core.pyi describes at `write_serve`. */
static verdict_t ask_python(void *state, write_link_t *slot, int64_t deadline, fault_t *fault)
{
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *before = slot->holder, *unused;
    PyObject *found = PyObject_CallFunction(state, "kkkOd", slot->key.source, slot->key.target, slot->key.is_scattered,
                                            slot->has_failed ? before : Py_None, (deadline - now_ns()) / 1e9);
    verdict_t verdict = found == Py_None ? OUTDATED : NOT_WRITTEN;
    const char *cause = found && PyUnicode_Check(found) ? PyUnicode_AsUTF8AndSize(found, NULL) : NULL;
    fail(fault, FAILED, "%s", cause ? cause : "the reader found no link");
    write_link_t link = {slot->key, found};
    unsigned long totals;
    double seconds;
    if (found && PyTuple_Check(found) &&
        PyArg_ParseTuple(found, "O&O&kdksO", to_reader, &link.reader, to_memory, &link.target, &link.source_size,
                         &seconds, &totals, &link.route, &unused)) {
        link.valid_until = now_ns() + (int64_t)(seconds * 1e9);
        link.totals = (atomic_ulong *)totals;
        *slot = link;
        found = before;
        verdict = WRITTEN;
    }
    if (PyErr_Occurred())
        PyErr_WriteUnraisable(state);
    Py_XDECREF(found);
    PyGILState_Release(gil);
    return verdict;
}

static PyObject *py_write_serve(PyObject *module, PyObject *args)
{
    write_channel_t *channel;
    PyObject *find;
    if (!PyArg_ParseTuple(args, "O&O", to_channel, &channel, &find))
        return NULL;
    write_link_t links[WRITE_LINKS] = {0};
    fault_t fault;
    bool ok;
    WITHOUT_GIL(ok = write_serve(channel, links, ask_python, find, &fault));
    for (int i = 0; i < WRITE_LINKS; i++)
        Py_XDECREF(links[i].holder);
    return ok ? Py_NewRef(Py_None) : raise_fault(PyExc_OSError, &fault);
}

PyMethodDef write_functions[] = {
    {"locate", locate, METH_VARARGS, NULL},
    {"write_channel", write_channel, METH_VARARGS, NULL},
    {"write_ask", py_write_ask, METH_VARARGS, NULL},
    {"write_serve", py_write_serve, METH_VARARGS, NULL},
    {0},
};
