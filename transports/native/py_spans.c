/* Tables of spans and maps of memory, for Python. */
#include "py.h"

#include <stdlib.h>

int to_table(PyObject *capsule, table_t **table) { return (*table = PyCapsule_GetPointer(capsule, "table")) != NULL; }
int to_memory(PyObject *capsule, memory_t **memory) { return (*memory = PyCapsule_GetPointer(capsule, "memory")) != NULL; }

static void drop_table(PyObject *capsule) { table_drop(PyCapsule_GetPointer(capsule, "table")); }
static void drop_memory(PyObject *capsule) { memory_drop(PyCapsule_GetPointer(capsule, "memory")); }

PyObject *wrap_table(table_t *table, const fault_t *fault)
{
    if (!table)
        return raise_fault(PyExc_ValueError, fault);
    return Py_BuildValue("Nkkkk", PyCapsule_New(table, "table", drop_table), table->spans, table->bytes,
                         table->ends.remote, table->ends.local);
}

PyObject *wrap_memory(memory_t *memory, const fault_t *fault)
{
    return memory ? PyCapsule_New(memory, "memory", drop_memory) : raise_fault(PyExc_ValueError, fault);
}

/* `fault` holds the outcome of making the grids. */
static PyObject *wrap_grids(grid_t *grids, fault_t *fault)
{
    if (fault->outcome == OK)
        return wrap_table(table_new(grids, fault), fault);
    grids_free(grids);
    return raise_fault(PyExc_ValueError, fault);
}

static size_t words_in(const Py_buffer *buffer) { return buffer->len / sizeof(int64_t); }

static PyObject *memory_map(PyObject *module, PyObject *args)
{
    Py_buffer places;
    fault_t fault = {FAILED, "there are no buffers"};
    if (!PyArg_ParseTuple(args, "y*", &places))
        return NULL;
    memory_t *memory = words_in(&places) < 2 ? NULL : memory_new(places.buf, words_in(&places) / 2, &fault);
    PyBuffer_Release(&places);
    return wrap_memory(memory, &fault);
}

static PyObject *table_of_spans(PyObject *module, PyObject *args)
{
    Py_buffer remote, local, length;
    if (!PyArg_ParseTuple(args, "y*y*y*", &remote, &local, &length))
        return NULL;
    fault_t fault = {OK};
    grid_t *grid = NULL;
    bool one_length = words_in(&length) == 1;
    if (local.len != remote.len || (length.len != remote.len && !one_length))
        fail(&fault, FAILED, "got %zu remote offsets, %zu local offsets and %zu lengths", words_in(&remote),
             words_in(&local), words_in(&length));
    else
        grid = grid_of_spans((columns_t){remote.buf, local.buf, words_in(&remote)}, length.buf, one_length, &fault);
    PyBuffer_Release(&remote);
    PyBuffer_Release(&local);
    PyBuffer_Release(&length);
    return wrap_grids(grid, &fault);
}

/* False: a Python error has been set. */
static bool build_grid(PyObject *given, grid_t **grid, fault_t *fault)
{
    PyObject *list;
    long long length;
    if (!PyArg_ParseTuple(given, "O!L", &PyList_Type, &list, &length))
        return false;
    Py_ssize_t count = PyList_Size(list), held = 0;
    if (count < 1 || count > MAX_AXES + 1)
        fail(fault, FAILED, "a grid has 1 to %d axes, not %zd", MAX_AXES + 1, count);
    Py_buffer remote[MAX_AXES + 1], local[MAX_AXES + 1];
    columns_t axes[MAX_AXES + 1];
    for (; held < count && fault->outcome == OK; held++) {
        if (!PyArg_ParseTuple(PyList_GetItem(list, held), "y*y*", &remote[held], &local[held]))
            break;
        axes[held] = (columns_t){remote[held].buf, local[held].buf, words_in(&remote[held])};
        if (remote[held].len != local[held].len)
            fail(fault, FAILED, "axis %zd has %zu remote offsets and %zu local offsets", held,
                 words_in(&remote[held]), words_in(&local[held]));
    }
    if (held == count && fault->outcome == OK)
        *grid = grid_of_axes(axes, count, length, fault);
    while (held--) {
        PyBuffer_Release(&remote[held]);
        PyBuffer_Release(&local[held]);
    }
    return !PyErr_Occurred();
}

static PyObject *table_of_grids(PyObject *module, PyObject *args)
{
    PyObject *list;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &list))
        return NULL;
    fault_t fault = {OK};
    grid_t *grids = NULL, **end = &grids;
    for (Py_ssize_t i = 0; i < PyList_Size(list) && fault.outcome == OK; i++) {
        if (!build_grid(PyList_GetItem(list, i), end, &fault)) {
            grids_free(grids);
            return NULL;
        }
        end = *end ? &(*end)->next : end;
    }
    return wrap_grids(grids, &fault);
}

static PyObject *folded(PyObject *module, PyObject *capsule)
{
    table_t *table;
    if (!to_table(capsule, &table))
        return NULL;
    fault_t fault = {OK};
    grid_t *grids = table->grids && !table->grids->next ? grid_fold(table->grids, &fault) : NULL;
    return grids || fault.outcome != OK ? wrap_grids(grids, &fault) : Py_NewRef(Py_None);
}

static PyObject *rows(PyObject *module, PyObject *capsule)
{
    table_t *table;
    PyObject *bytes = to_table(capsule, &table) ? PyBytes_FromStringAndSize(NULL, table->spans * sizeof(span_t)) : NULL;
    if (bytes)
        table_list(table, (span_t *)PyBytes_AsString(bytes));
    return bytes;
}

/* Returns how many rows there are. With NULL, it only counts them. */
static size_t list_addresses(const table_t *table, const memory_t *source, const memory_t *target, span_t *rows)
{
    size_t count = 0;
    struct iovec from, to;
    for (const grid_t *grid = table->grids; grid; grid = grid->next)
        for (walk_t walk = walk_start(grid); walk_take_pairs(&walk, source, target, &from, &to, 1); count++)
            if (rows)
                rows[count] = (span_t){(uint64_t)from.iov_base, (uint64_t)to.iov_base, to.iov_len};
    return count;
}

static bool lies_within(const table_t *table, const memory_t *source, const memory_t *target)
{
    return (table->ends.remote <= source->size && table->ends.local <= target->size) ||
           PyErr_Format(PyExc_ValueError, "a span lies outside the memory");
}

static PyObject *addresses(PyObject *module, PyObject *args)
{
    table_t *table;
    memory_t *source, *target;
    if (!PyArg_ParseTuple(args, "O&O&O&", to_table, &table, to_memory, &source, to_memory, &target) ||
        !lies_within(table, source, target))
        return NULL;
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, list_addresses(table, source, target, NULL) * sizeof(span_t));
    if (bytes)
        list_addresses(table, source, target, (span_t *)PyBytes_AsString(bytes));
    return bytes;
}

static PyObject *cut(PyObject *module, PyObject *args)
{
    table_t *table;
    Py_ssize_t grids_passed;
    cursor_t cursor;
    limits_t limits;
    if (!PyArg_ParseTuple(args, "O&(nnkk)kk", to_table, &table, &grids_passed, &cursor.run, &cursor.repeat,
                          &cursor.within, &limits.bytes, &limits.spans))
        return NULL;
    limits.entries = limits.spans;
    const grid_t *grid = table->grids;
    for (Py_ssize_t i = 0; grid && i < grids_passed; i++)
        grid = grid->next;
    if (!grid)
        Py_RETURN_NONE;
    if (!limits.bytes || !limits.spans)
        return PyErr_Format(PyExc_ValueError, "a slice must hold at least one byte of one span");
    cursor.grid = grid;
    fault_t fault = {OK};
    PyObject *slice = wrap_grids(cursor_cut(&cursor, limits, &fault), &fault);
    return Py_BuildValue("N(nnkk)", slice, grids_passed + (cursor.grid != grid), cursor.run, cursor.repeat,
                         cursor.within);
}

static int to_slice(PyObject *capsule, const grid_t **grid)
{
    table_t *table;
    if (!to_table(capsule, &table))
        return false;
    *grid = table->grids;
    return (*grid && !(*grid)->next && table->spans <= WIRE_SPANS) ||
           PyErr_Format(PyExc_ValueError, "this takes one slice of at most %d spans", WIRE_SPANS);
}

static PyObject *packed(PyObject *module, PyObject *args)
{
    const grid_t *slice;
    int packs_remote;
    if (!PyArg_ParseTuple(args, "O&p", to_slice, &slice, &packs_remote))
        return NULL;
    fault_t fault = {OK};
    grid_t *grid = grid_copy(slice, &fault);
    if (grid)
        grid_pack(grid, packs_remote ? REMOTE : LOCAL, 0);
    return wrap_grids(grid, &fault);
}

static PyObject *swapped(PyObject *module, PyObject *capsule)
{
    const grid_t *slice;
    if (!to_slice(capsule, &slice))
        return NULL;
    fault_t fault = {OK};
    grid_t *grid = grid_copy(slice, &fault);
    if (grid)
        grid_swap_sides(grid);
    return wrap_grids(grid, &fault);
}

static PyObject *encode(PyObject *module, PyObject *capsule)
{
    const grid_t *slice;
    if (!to_slice(capsule, &slice))
        return NULL;
    uint64_t *words = malloc((1 + WIRE_WORDS) * sizeof *words);
    if (!words)
        return PyErr_NoMemory();
    words[0] = wire_encode(slice, words + 1);
    PyObject *request = PyBytes_FromStringAndSize((char *)words, sizeof *words + wire_bytes(words[0]));
    free(words);
    return request;
}

static PyObject *decode(PyObject *module, PyObject *args)
{
    const uint64_t *words; /* the contents of a bytes object are aligned */
    Py_ssize_t bytes;
    unsigned long size;
    if (!PyArg_ParseTuple(args, "y#k", &words, &bytes, &size))
        return NULL;
    if ((size_t)bytes <= sizeof *words || bytes - sizeof *words != wire_bytes(words[0]))
        return raise_fault(PyExc_ValueError, &FAULT_NOT_A_REQUEST);
    fault_t fault = {OK};
    return wrap_grids(wire_decode(words[0], words + 1, size, &fault), &fault);
}

static PyObject *copy(PyObject *module, PyObject *args)
{
    table_t *table;
    memory_t *source, *target;
    int streaming;
    if (!PyArg_ParseTuple(args, "O&O&O&p", to_table, &table, to_memory, &source, to_memory, &target, &streaming) ||
        !lies_within(table, source, target))
        return NULL;
    WITHOUT_GIL(for (grid_t *grid = table->grids; grid; grid = grid->next) copy_grid(grid, source, target, streaming));
    Py_RETURN_NONE;
}

static PyObject *choose_copy(PyObject *module, PyObject *args)
{
    const char *wanted = NULL;
    return PyArg_ParseTuple(args, "|z", &wanted) ? Py_BuildValue("z", copy_choose(wanted)) : NULL;
}

PyMethodDef span_functions[] = {
    {"memory_map", memory_map, METH_VARARGS, NULL},
    {"table_of_spans", table_of_spans, METH_VARARGS, NULL},
    {"table_of_grids", table_of_grids, METH_VARARGS, NULL},
    {"folded", folded, METH_O, NULL},
    {"rows", rows, METH_O, NULL},
    {"addresses", addresses, METH_VARARGS, NULL},
    {"cut", cut, METH_VARARGS, NULL},
    {"packed", packed, METH_VARARGS, NULL},
    {"swapped", swapped, METH_O, NULL},
    {"encode", encode, METH_O, NULL},
    {"decode", decode, METH_VARARGS, NULL},
    {"copy", copy, METH_VARARGS, NULL},
    {"choose_copy", choose_copy, METH_VARARGS, NULL},
    {0},
};
