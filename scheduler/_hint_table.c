/* A hash table from a hint to the mask of its holders, of which there are up to 32.
 *
 * It probes linearly, and closes the gap that a removal leaves. A mask of 0 marks a free slot.
 * _hint_table.pyi documents the methods. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>

#define FIRST_BITS 8
#define PREFETCHED 8 /* a lookup is a cache miss, so this many are kept under way */

typedef struct __attribute__((packed)) {
    int64_t hint;
    uint32_t mask;
} slot_t;

typedef struct {
    PyObject_HEAD
    slot_t *slots;
    int bits; /* there are 2^bits slots */
    Py_ssize_t used;
} Table;

typedef struct {
    Py_buffer view;
    const int64_t *values;
    Py_ssize_t count;
} hints_t;

static size_t last_slot(const Table *table) { return ((size_t)1 << table->bits) - 1; }

static size_t home_of(const Table *table, int64_t hint)
{
    return (uint64_t)hint * 0x9E3779B97F4A7C15u >> (64 - table->bits);
}

/* Returns the hint's slot, or else the free one where it belongs. */
static slot_t *find(const Table *table, int64_t hint)
{
    size_t at = home_of(table, hint);
    while (table->slots[at].mask && table->slots[at].hint != hint)
        at = (at + 1) & last_slot(table);
    return &table->slots[at];
}

static slot_t *find_nth(const Table *table, const hints_t *hints, Py_ssize_t index)
{
    if (index + PREFETCHED < hints->count)
        __builtin_prefetch(&table->slots[home_of(table, hints->values[index + PREFETCHED])]);
    return find(table, hints->values[index]);
}

static int resize(Table *table, int bits)
{
    slot_t *old = table->slots, *fresh = calloc((size_t)1 << bits, sizeof(slot_t));
    if (!fresh) {
        PyErr_NoMemory();
        return -1;
    }
    size_t old_count = old ? last_slot(table) + 1 : 0;
    table->slots = fresh;
    table->bits = bits;
    for (size_t at = 0; at < old_count; at++)
        if (old[at].mask)
            *find(table, old[at].hint) = old[at];
    free(old);
    return 0;
}

/* Takes a holder out of a slot that is in use. Another entry may then have moved into the slot. */
static void clear_bit(Table *table, slot_t *slot, uint32_t bit)
{
    slot->mask &= ~bit;
    if (slot->mask)
        return;
    table->used--;
    size_t last = last_slot(table), gap = slot - table->slots;
    for (size_t at = (gap + 1) & last; table->slots[at].mask; at = (at + 1) & last) {
        size_t displacement = (at - home_of(table, table->slots[at].hint)) & last;
        if (displacement >= ((at - gap) & last)) {
            table->slots[gap] = table->slots[at];
            table->slots[at].mask = 0;
            gap = at;
        }
    }
}

/* A converter for "O&". It must come last, so that no later one can fail and leak the view. */
static int to_hints(PyObject *object, hints_t *hints)
{
    if (PyObject_GetBuffer(object, &hints->view, PyBUF_SIMPLE) < 0)
        return 0;
    hints->values = hints->view.buf;
    hints->count = hints->view.len / sizeof(int64_t);
    return 1;
}

static PyObject *table_add(Table *table, PyObject *args)
{
    uint32_t bit;
    Py_ssize_t room, refused = 0;
    hints_t hints;
    if (!PyArg_ParseTuple(args, "InO&", &bit, &room, to_hints, &hints))
        return NULL;
    for (Py_ssize_t index = 0; index < hints.count; index++) {
        if ((size_t)table->used > last_slot(table) / 10 * 7 && resize(table, table->bits + 1) < 0)
            break;
        slot_t *slot = find_nth(table, &hints, index);
        if (slot->mask) {
            slot->mask |= bit;
        } else if (room > 0) {
            *slot = (slot_t){hints.values[index], bit};
            table->used++;
            room--;
        } else {
            refused++;
        }
    }
    PyBuffer_Release(&hints.view);
    return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(refused);
}

static PyObject *table_remove(Table *table, PyObject *args)
{
    uint32_t bit;
    hints_t hints;
    if (!PyArg_ParseTuple(args, "IO&", &bit, to_hints, &hints))
        return NULL;
    for (Py_ssize_t index = 0; index < hints.count; index++) {
        slot_t *slot = find_nth(table, &hints, index);
        if (slot->mask & bit)
            clear_bit(table, slot, bit);
    }
    PyBuffer_Release(&hints.view);
    Py_RETURN_NONE;
}

static PyObject *table_drop(Table *table, PyObject *args)
{
    uint32_t bit;
    if (!PyArg_ParseTuple(args, "I", &bit))
        return NULL;
    for (size_t at = 0; at <= last_slot(table); at++)
        while (table->slots[at].mask & bit)
            clear_bit(table, &table->slots[at], bit);
    Py_RETURN_NONE;
}

static PyObject *table_match(Table *table, PyObject *args)
{
    hints_t hints;
    if (!PyArg_ParseTuple(args, "O&", to_hints, &hints))
        return NULL;
    PyObject *found = PyList_New(0);
    uint32_t matching = hints.count ? find_nth(table, &hints, 0)->mask : 0;
    for (Py_ssize_t count = 1; found && matching; count++) {
        uint32_t next = count < hints.count ? find_nth(table, &hints, count)->mask : 0;
        if (matching & ~next) {
            PyObject *pair = Py_BuildValue("nI", count, matching & ~next);
            if (!pair || PyList_Append(found, pair) < 0)
                Py_CLEAR(found);
            Py_XDECREF(pair);
        }
        matching &= next;
    }
    PyBuffer_Release(&hints.view);
    return found;
}

static PyObject *table_masks(Table *table, PyObject *args)
{
    hints_t hints;
    if (!PyArg_ParseTuple(args, "O&", to_hints, &hints))
        return NULL;
    PyObject *packed = PyBytes_FromStringAndSize(NULL, hints.count * sizeof(uint32_t));
    if (packed) {
        uint32_t *masks = (uint32_t *)PyBytes_AsString(packed);
        for (Py_ssize_t index = 0; index < hints.count; index++)
            masks[index] = find_nth(table, &hints, index)->mask;
    }
    PyBuffer_Release(&hints.view);
    return packed;
}

static Py_ssize_t table_length(Table *table) { return table->used; }

static PyObject *table_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *table = PyType_GenericAlloc(type, 0);
    if (table && resize((Table *)table, FIRST_BITS) < 0)
        Py_CLEAR(table);
    return table;
}

static void table_dealloc(Table *table)
{
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)table);
    free(table->slots);
    PyObject_Free(table);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"add", (PyCFunction)table_add, METH_VARARGS, NULL},
    {"remove", (PyCFunction)table_remove, METH_VARARGS, NULL},
    {"drop", (PyCFunction)table_drop, METH_VARARGS, NULL},
    {"match", (PyCFunction)table_match, METH_VARARGS, NULL},
    {"masks", (PyCFunction)table_masks, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, table_new},
    {Py_tp_dealloc, table_dealloc},
    {Py_tp_methods, methods},
    {Py_sq_length, table_length},
    {0},
};

PyMODINIT_FUNC PyInit__hint_table(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_hint_table", .m_size = -1};
    static PyType_Spec spec = {
        "kvfabric.scheduler._hint_table.HintTable", sizeof(Table), 0, Py_TPFLAGS_DEFAULT, slots};
    PyObject *type = PyType_FromSpec(&spec);
    PyObject *module = type ? PyModule_Create(&definition) : NULL;
    if (module && PyModule_AddType(module, (PyTypeObject *)type) < 0)
        Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
