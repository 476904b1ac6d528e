/* Reads from a process on this host. The peer's CPU does no work. */
#include "core.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

typedef struct { const memory_t *remote; int pid, lifeline; } peer_t;

static bool explain_failure(int error, fault_t *fault)
{
    if (error == EPERM || error == ENOSYS)
        return fail(fault, FAILED,
                    "process_vm_readv is forbidden. Run both as one user with "
                    "kernel.yama.ptrace_scope=0, and in a container add the capability SYS_PTRACE");
    return fail(fault, FAILED, "process_vm_readv: %s", strerror(error));
}

static bool copy_through_kernel(const peer_t *peer, const slice_t *slice, fault_t *fault)
{
    struct iovec ours[MAX_IOVECS], theirs[MAX_IOVECS];
    for (walk_t walk = walk_start(slice->grid); walk.rest.length;) {
        size_t count = walk_take_pairs(&walk, peer->remote, slice->job->local, theirs, ours, MAX_IOVECS);
        ssize_t bytes = 0;
        for (size_t i = 0; i < count; i++)
            bytes += ours[i].iov_len;
        if (now_ns() > slice->job->deadline) { /* as after a freeze */
            *fault = FAULT_DEADLINE;
            return false;
        }
        ssize_t copied = process_vm_readv(peer->pid, ours, count, theirs, count, 0);
        if (copied != bytes)
            return explain_failure(copied < 0 ? errno : EFAULT, fault);
    }
    return true;
}

static step_t step(void *state, int channel, const slice_t *slice, bool first, bool patient,
                   fault_t *fault)
{
    const peer_t *peer = state;
    if (!job_fits(slice->job, peer->remote, fault))
        return BROKEN;
    if (!peer->pid)
        copy_grid(slice->grid, peer->remote, slice->job->local, true);
    else if (!copy_through_kernel(peer, slice, fault))
        return BROKEN;
    return lifeline_holds(peer->lifeline, fault) ? MOVED : BROKEN;
}

reader_t *shm_reader(const memory_t *remote, int pid, int lifeline, int threads, fault_t *fault)
{
    static const mover_t mover = {step, free};
    peer_t *peer = malloc(sizeof *peer);
    if (peer)
        *peer = (peer_t){remote, pid, lifeline};
    return reader_pool_start(&mover, peer, threads + 1, MIB, fault);
}
