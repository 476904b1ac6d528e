/* The loops over a prompt's blocks that history.py needs. _history.pyi documents the functions. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

/* A slot is two entries that have nothing to do with each other: one is found by a block's hint,
   and the other by a block's digest. */
typedef struct {
    uint64_t hint;
    double computed, used;
    uint64_t digest, salt;
} slot_t;

typedef struct {
    Py_buffer table, hints, digests;
    unsigned long long variant, salt;
} trail_t;

#define TRAIL_FORMAT "w*y*Ky*K"
#define TRAIL_FIELDS(trail) &trail.table, &trail.hints, &trail.variant, &trail.digests, &trail.salt

static Py_ssize_t count_blocks(const trail_t *trail)
{
    if (trail->table.len < (Py_ssize_t)sizeof(slot_t))
        return 0;
    return Py_MIN(trail->hints.len, trail->digests.len) / sizeof(uint64_t);
}

static void release(trail_t *trail)
{
    PyBuffer_Release(&trail->table);
    PyBuffer_Release(&trail->hints);
    PyBuffer_Release(&trail->digests);
}

static uint64_t hint_at(const trail_t *trail, Py_ssize_t block)
{
    return ((const uint64_t *)trail->hints.buf)[block] ^ trail->variant;
}

static uint64_t digest_at(const trail_t *trail, Py_ssize_t block)
{
    return ((const uint64_t *)trail->digests.buf)[block];
}

/* The high half of a product spreads numbers over any count of slots, without a division. */
static slot_t *slot_of(const trail_t *trail, uint64_t number)
{
    return (slot_t *)trail->table.buf + (size_t)((__uint128_t)number * (trail->table.len / sizeof(slot_t)) >> 64);
}

static uint64_t scrambled(uint64_t number)
{
    __uint128_t product = (__uint128_t)number * 0x9E3779B97F4A7C15;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static PyObject *digests(PyObject *module, PyObject *args)
{
    const char *tokens;
    Py_ssize_t size, block_tokens;
    unsigned long long seed, sum, position;
    if (!PyArg_ParseTuple(args, "y#nKKK", &tokens, &size, &block_tokens, &seed, &sum, &position))
        return NULL;
    if (block_tokens < 1)
        return PyErr_Format(PyExc_ValueError, "a block needs a token");
    Py_ssize_t blocks = size / (Py_ssize_t)sizeof(uint32_t) / block_tokens;
    PyObject *result = PyBytes_FromStringAndSize(NULL, blocks * sizeof(uint64_t));
    uint64_t *out = result ? (uint64_t *)PyBytes_AsString(result) : NULL;
    /* Each token is scrambled together with its position, so a running sum names a prefix. */
    for (Py_ssize_t block = 0; result && block < blocks; block++) {
        for (Py_ssize_t at = 0; at < block_tokens; at++, position++, tokens += sizeof(uint32_t)) {
            uint32_t token;
            memcpy(&token, tokens, sizeof token);
            sum += scrambled(scrambled((position << 32 | token) ^ seed));
        }
        out[block] = sum;
    }
    return result;
}

static PyObject *recall(PyObject *module, PyObject *args)
{
    trail_t trail;
    if (!PyArg_ParseTuple(args, TRAIL_FORMAT, TRAIL_FIELDS(trail)))
        return NULL;
    Py_ssize_t count = count_blocks(&trail), times_size = 2 * count * sizeof(double);
    double *times = PyMem_Malloc(times_size + 2 * count);
    PyObject *result = NULL;
    if (times) {
        char *is_known = (char *)times + times_size, *has_other_salt = is_known + count;
        for (Py_ssize_t block = 0; block < count; block++) {
            uint64_t hint = hint_at(&trail, block), digest = digest_at(&trail, block);
            const slot_t *by_hint = slot_of(&trail, hint), *by_digest = slot_of(&trail, digest);
            is_known[block] = by_hint->hint == hint;
            has_other_salt[block] = (by_digest->digest == digest) & (by_digest->salt != trail.salt);
            times[2 * block] = by_hint->computed;
            times[2 * block + 1] = by_hint->used;
        }
        result = Py_BuildValue("y#y#y#", is_known, count, has_other_salt, count, times, times_size);
    }
    PyMem_Free(times);
    release(&trail);
    return times ? result : PyErr_NoMemory();
}

static PyObject *note(PyObject *module, PyObject *args)
{
    trail_t trail;
    Py_ssize_t count, reused;
    double now;
    if (!PyArg_ParseTuple(args, TRAIL_FORMAT "nnd", TRAIL_FIELDS(trail), &count, &reused, &now))
        return NULL;
    count = Py_MIN(count, count_blocks(&trail));
    for (Py_ssize_t block = 0; block < count; block++) {
        uint64_t hint = hint_at(&trail, block), digest = digest_at(&trail, block);
        slot_t *by_hint = slot_of(&trail, hint), *by_digest = slot_of(&trail, digest);
        if (block >= reused || by_hint->hint != hint)
            by_hint->computed = now;
        by_hint->hint = hint;
        by_hint->used = now;
        by_digest->digest = digest;
        by_digest->salt = trail.salt;
    }
    release(&trail);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"digests", digests, METH_VARARGS, NULL},
    {"recall", recall, METH_VARARGS, NULL},
    {"note", note, METH_VARARGS, NULL},
    {0},
};

PyMODINIT_FUNC PyInit__history(void)
{
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, .m_name = "_history", .m_size = -1, .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "SLOT_BYTES", sizeof(slot_t)) < 0)
        Py_CLEAR(module);
    return module;
}
