/* The bare loops that transports are measured against: no queue, no checks, no cancelling.
   They are called through ctypes, and are an extension module only so that setuptools builds them. */
#include <Python.h>

#include <sys/socket.h>
#include <sys/uio.h>

#include "core.h"

#define BATCH 1024
#define EXPORT __attribute__((visibility("default")))

static size_t fill(struct iovec *vectors, char *base, const int64_t *offsets, size_t left, size_t page)
{
    size_t count = left < BATCH ? left : BATCH;
    if (count > 1 && count * page > 64 * MIB) /* one call moves under 2 GiB */
        count = 1 + 64 * MIB / (page + 1);
    for (size_t i = 0; i < count; i++)
        vectors[i] = (struct iovec){base + offsets[i], page};
    return count;
}

EXPORT int limit_copy(char *to, const int64_t *local, char *from, const int64_t *remote,
                      size_t pages, size_t page)
{
    for (size_t i = 0; i < pages; i++)
        copy_streaming(to + local[i], from + remote[i], page);
    copy_fence();
    return 0;
}

EXPORT int limit_cma(char *to, const int64_t *local, char *from, const int64_t *remote,
                     size_t pages, size_t page, size_t pid)
{
    struct iovec ours[BATCH], theirs[BATCH];
    for (size_t done = 0, count; done < pages; done += count) {
        count = fill(ours, to, local + done, pages - done, page);
        fill(theirs, from, remote + done, pages - done, page);
        if (process_vm_readv(pid, ours, count, theirs, count, 0) < 0)
            return -1;
    }
    return 0;
}

EXPORT int limit_socket(char *base, const int64_t *offsets, size_t pages, size_t page,
                        size_t socket, size_t sending)
{
    struct iovec vectors[BATCH];
    for (size_t done = 0, count; done < pages; done += count) {
        count = fill(vectors, base, offsets + done, pages - done, page);
        struct msghdr message = {.msg_iov = vectors, .msg_iovlen = count};
        ssize_t moved = sending ? sendmsg(socket, &message, MSG_NOSIGNAL)
                                : recvmsg(socket, &message, MSG_WAITALL);
        if (moved != (ssize_t)(count * page))
            return -1;
    }
    return 0;
}

PyMODINIT_FUNC PyInit__limits(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_limits", .m_size = -1};
    copy_choose(NULL);
    return PyModule_Create(&definition);
}
