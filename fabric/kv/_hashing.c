/* The keys of all of a prompt's blocks, in one call. _hashing.pyi documents the functions.
 *
 * Each key is the SHA-256 of the one before it and a block. A call to hashlib would cost several
 * times what so short a message does, and Python exports no SHA-256 to C. So it is here, as FIPS
 * 180-4 defines it. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

#define KEY_BYTES 32
#define ROUND_BYTES 64

static const uint32_t FIRST_STATE[8] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};

static const uint32_t ROUND_CONSTANTS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

typedef void compress_t(uint32_t state[8], const uint8_t *message, size_t size);

static uint32_t rotated(uint32_t word, int by) { return word >> by | word << (32 - by); }

static void compress_plainly(uint32_t state[8], const uint8_t *message, size_t size)
{
    for (; size; size -= ROUND_BYTES, message += ROUND_BYTES) {
        uint32_t w[64];
        memcpy(w, message, ROUND_BYTES);
        for (int t = 0; t < 16; t++)
            w[t] = __builtin_bswap32(w[t]);
        for (int t = 16; t < 64; t++) {
            uint32_t sigma0 = rotated(w[t - 15], 7) ^ rotated(w[t - 15], 18) ^ w[t - 15] >> 3;
            uint32_t sigma1 = rotated(w[t - 2], 17) ^ rotated(w[t - 2], 19) ^ w[t - 2] >> 10;
            w[t] = w[t - 16] + sigma0 + w[t - 7] + sigma1;
        }
        uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
        uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
        for (int t = 0; t < 64; t++) {
            uint32_t sum0 = rotated(a, 2) ^ rotated(a, 13) ^ rotated(a, 22);
            uint32_t sum1 = rotated(e, 6) ^ rotated(e, 11) ^ rotated(e, 25);
            uint32_t first = h + sum1 + ((e & f) ^ (~e & g)) + ROUND_CONSTANTS[t] + w[t];
            uint32_t second = sum0 + ((a & b) ^ (a & c) ^ (b & c));
            h = g, g = f, f = e, e = d + first;
            d = c, c = b, b = a, a = first + second;
        }
        const uint32_t added[8] = {a, b, c, d, e, f, g, h};
        for (int at = 0; at < 8; at++)
            state[at] += added[at];
    }
}

static compress_t *fastest = compress_plainly;

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

/* The SHA instructions keep the state as the words A, B, E, F and C, D, G, H, highest first. */
__attribute__((target("sha,sse4.1")))
static void compress_with_sha_ni(uint32_t state[8], const uint8_t *message, size_t size)
{
    const __m128i swap_bytes = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
    __m128i abef = _mm_set_epi32(state[0], state[1], state[4], state[5]);
    __m128i cdgh = _mm_set_epi32(state[2], state[3], state[6], state[7]);
    for (; size; size -= ROUND_BYTES, message += ROUND_BYTES) {
        __m128i abef_before = abef, cdgh_before = cdgh, w[16]; /* four words in each */
#pragma GCC unroll 16
        for (int at = 0; at < 16; at++) {
            if (at < 4) {
                w[at] = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)message + at), swap_bytes);
            } else {
                __m128i seven_back = _mm_alignr_epi8(w[at - 1], w[at - 2], 4);
                __m128i partial = _mm_add_epi32(_mm_sha256msg1_epu32(w[at - 4], w[at - 3]), seven_back);
                w[at] = _mm_sha256msg2_epu32(partial, w[at - 1]);
            }
            __m128i terms = _mm_add_epi32(w[at], _mm_loadu_si128((const __m128i *)ROUND_CONSTANTS + at));
            cdgh = _mm_sha256rnds2_epu32(cdgh, abef, terms);
            abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_unpackhi_epi64(terms, terms));
        }
        abef = _mm_add_epi32(abef, abef_before);
        cdgh = _mm_add_epi32(cdgh, cdgh_before);
    }
    _mm_storeu_si128((__m128i *)state, _mm_shuffle_epi32(_mm_unpackhi_epi64(cdgh, abef), 0x1B));
    _mm_storeu_si128((__m128i *)state + 1, _mm_shuffle_epi32(_mm_unpacklo_epi64(cdgh, abef), 0x1B));
}

static void choose_fastest(void)
{
    unsigned eax, ebx, ecx, edx;
    if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ebx & bit_SHA)
        fastest = compress_with_sha_ni;
}
#else
static void choose_fastest(void) {}
#endif

/* All of a call's messages are equally long, so they share one buffer, which is padded once. */
static uint8_t *new_message(size_t size, size_t *padded)
{
    *padded = (size + 8) / ROUND_BYTES * ROUND_BYTES + ROUND_BYTES;
    uint8_t *message = PyMem_Calloc(*padded, 1);
    if (message) {
        uint64_t length = __builtin_bswap64(8 * size);
        message[size] = 0x80;
        memcpy(message + *padded - sizeof length, &length, sizeof length);
    }
    return message;
}

static void hash(compress_t *compress, const uint8_t *message, size_t padded, char *digest)
{
    uint32_t state[8];
    memcpy(state, FIRST_STATE, sizeof state);
    compress(state, message, padded);
    for (int at = 0; at < 8; at++)
        state[at] = __builtin_bswap32(state[at]);
    memcpy(digest, state, KEY_BYTES);
}

static PyObject *chain(PyObject *module, PyObject *args)
{
    const uint8_t *start, *tokens;
    Py_ssize_t start_size, tokens_size, step, named;
    int is_plain = 0;
    if (!PyArg_ParseTuple(args, "y#y#nn|p", &start, &start_size, &tokens, &tokens_size, &step, &named, &is_plain))
        return NULL;
    if (start_size < KEY_BYTES || step < 1 || named < 0)
        return PyErr_Format(PyExc_ValueError, "a chain needs a key to start from, and blocks of some size");
    if (tokens_size < named)
        return PyBytes_FromString("");

    size_t padded;
    uint8_t *message = new_message(start_size + named, &padded);
    if (!message)
        return PyErr_NoMemory();
    memcpy(message, start, start_size);

    Py_ssize_t count = (tokens_size - named) / step + 1;
    PyObject *keys = PyBytes_FromStringAndSize(NULL, count * KEY_BYTES);
    char *key = keys ? PyBytes_AsString(keys) : NULL;
    for (Py_ssize_t block = 0; keys && block < count; block++, key += KEY_BYTES) {
        memcpy(message + start_size, tokens + block * step, named);
        hash(is_plain ? compress_plainly : fastest, message, padded, key);
        memcpy(message + start_size - KEY_BYTES, key, KEY_BYTES);
    }
    PyMem_Free(message);
    return keys;
}

static PyObject *each(PyObject *module, PyObject *args)
{
    const uint8_t *before, *keys, *after;
    Py_ssize_t before_size, keys_size, after_size;
    if (!PyArg_ParseTuple(args, "y#y#y#", &before, &before_size, &keys, &keys_size, &after, &after_size))
        return NULL;
    if (keys_size % KEY_BYTES)
        return PyErr_Format(PyExc_ValueError, "a key has %d bytes", KEY_BYTES);

    size_t size = before_size + KEY_BYTES + after_size, padded;
    uint8_t *message = new_message(size, &padded);
    if (!message)
        return PyErr_NoMemory();
    memcpy(message, before, before_size);
    memcpy(message + before_size + KEY_BYTES, after, after_size);

    PyObject *digests = PyBytes_FromStringAndSize(NULL, keys_size);
    char *digest = digests ? PyBytes_AsString(digests) : NULL;
    for (Py_ssize_t at = 0; digests && at < keys_size; at += KEY_BYTES) {
        memcpy(message + before_size, keys + at, KEY_BYTES);
        hash(fastest, message, padded, digest + at);
    }
    PyMem_Free(message);
    return digests;
}

static PyObject *pack(PyObject *module, PyObject *list)
{
    Py_ssize_t count = PyList_Size(list);
    PyObject *packed = count < 0 ? NULL : PyBytes_FromStringAndSize(NULL, count * sizeof(uint32_t));
    uint32_t *tokens = packed ? (uint32_t *)PyBytes_AsString(packed) : NULL;
    for (Py_ssize_t at = 0; packed && at < count; at++) {
        PyObject *item = PyList_GetItem(list, at);
        long token = item && !PyBool_Check(item) ? PyLong_AsLong(item) : -1;
        tokens[at] = token;
        if (token < 0 || token > UINT32_MAX) {
            if (!PyErr_Occurred())
                PyErr_Format(PyExc_OverflowError, "%ld is no token id", token);
            Py_CLEAR(packed);
        }
    }
    return packed;
}

static PyMethodDef functions[] = {
    {"chain", chain, METH_VARARGS, NULL}, {"each", each, METH_VARARGS, NULL}, {"pack", pack, METH_O, NULL}, {0}};

PyMODINIT_FUNC PyInit__hashing(void)
{
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, .m_name = "_hashing", .m_size = -1, .m_methods = functions};
    _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the byte swaps assume this");
    choose_fastest();
    return PyModule_Create(&definition);
}
