/* The one look that the router takes at each streamed token. _events.pyi documents the function.
 *
 * A quote within a JSON string is escaped, so none of the patterns here can be the answer's text. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <string.h>

#define BEGINS(at, end, text) ((size_t)((end) - (at)) >= strlen(text) && !memcmp(at, text, strlen(text)))

/* If a field of token ids begins here, with its comma, this returns its end. */
static const char *end_of_token_ids(const char *at, const char *end)
{
    if (BEGINS(at, end, ",\"token_ids\":"))
        at += strlen(",\"token_ids\":");
    else if (BEGINS(at, end, ",\"prompt_token_ids\":"))
        at += strlen(",\"prompt_token_ids\":");
    else
        return NULL;
    if (BEGINS(at, end, "null"))
        return at + strlen("null");
    const char *bracket = BEGINS(at, end, "[") ? memchr(at, ']', end - at) : NULL;
    return bracket ? bracket + 1 : NULL;
}

static PyObject *plain(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    char *event;
    Py_ssize_t size;
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "plain takes two arguments");
    if (PyBytes_AsStringAndSize(args[0], &event, &size) < 0)
        return NULL;
    const char *end = event + size;
    if (size < 2 || memchr(event, '\n', size) != end - 2 || end[-1] != '\n' || !BEGINS(event, end, "data: {"))
        Py_RETURN_NONE;

    char *kept = PyMem_Malloc(size), *out = kept;
    if (!kept)
        return PyErr_NoMemory();
    bool hides = args[1] == Py_True, goes_on = false, needs_parsing = false;
    for (const char *at = event, *after; at < end;) {
        if (*at == '"') {
            goes_on |= BEGINS(at, end, "\"finish_reason\":null");
            needs_parsing |= BEGINS(at, end, "\":{}") || BEGINS(at, end, "\":{\"prompt_tokens\"");
        }
        if (*at == ',' && hides && (after = end_of_token_ids(at, end)))
            at = after;
        else
            *out++ = *at++;
    }
    PyObject *result = goes_on && !needs_parsing ? PyBytes_FromStringAndSize(kept, out - kept) : Py_NewRef(Py_None);
    PyMem_Free(kept);
    return result;
}

static PyMethodDef functions[] = {{"plain", (PyCFunction)(void (*)(void))plain, METH_FASTCALL, NULL}, {0}};

PyMODINIT_FUNC PyInit__events(void)
{
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, .m_name = "_events", .m_size = -1, .m_methods = functions};
    return PyModule_Create(&definition);
}
