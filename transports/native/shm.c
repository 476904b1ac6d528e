/* Reads from a process on this host. The peer's CPU does no work. */
#include "core.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

typedef struct { uint64_t remote; int pid, lifeline; } peer_t;

static void copy_mapped(const peer_t *peer, const slice_t *slice)
{
    const char *remote = (const char *)peer->remote;
    for (size_t i = 0; i < slice->count; i++) {
        span_t span = slice_span(slice, i);
        /* Hardware prefetch cannot guess the next page. */
        if (i + 1 < slice->count)
            for (int line = 0; line < 4; line++)
                __builtin_prefetch(remote + slice->spans[i + 1].remote + 64 * line);
        copy_streaming(slice->job->local + span.local, remote + span.remote, span.length);
    }
    copy_fence();
}

static bool copy_through_kernel(const peer_t *peer, const slice_t *slice, fault_t *fault)
{
    struct iovec ours[SLICE_SPANS], theirs[SLICE_SPANS];
    for (size_t i = 0; i < slice->count; i++) {
        span_t span = slice_span(slice, i);
        ours[i] = (struct iovec){slice->job->local + span.local, span.length};
        theirs[i] = (struct iovec){(void *)(peer->remote + span.remote), span.length};
    }
    ssize_t copied = process_vm_readv(peer->pid, ours, slice->count, theirs, slice->count, 0);
    if (copied == (ssize_t)slice->bytes)
        return true;
    if (copied < 0 && (errno == EPERM || errno == ENOSYS))
        return fail(fault, FAILED,
                    "process_vm_readv is forbidden. Run both as one user with "
                    "kernel.yama.ptrace_scope=0, and in a container add the capability SYS_PTRACE");
    return fail(fault, FAILED, "process_vm_readv: %s", strerror(copied < 0 ? errno : EFAULT));
}

static step_t step(void *state, int channel, const slice_t *slice, bool first, bool patient,
                   fault_t *fault)
{
    const peer_t *peer = state;
    if (!peer->pid)
        copy_mapped(peer, slice);
    else if (!copy_through_kernel(peer, slice, fault))
        return BROKEN;
    /* Asked after the copy: a peer that is here now still owned its pid and memory during it. */
    struct pollfd lifeline = {.fd = peer->lifeline, .events = POLLIN};
    if (poll(&lifeline, 1, 0) > 0) {
        fail(fault, FAILED, "the peer has gone");
        return BROKEN;
    }
    return MOVED;
}

reader_t *shm_reader(uint64_t remote, int pid, int lifeline, int threads, fault_t *fault)
{
    static const mover_t mover = {step, free, MIB};
    peer_t *peer = malloc(sizeof *peer);
    if (peer)
        *peer = (peer_t){remote, pid, lifeline};
    return crew_start(&mover, peer, threads + 1, fault);
}
