/* What the lanes do alike with their sockets. */
#include "core.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <unistd.h>

void socket_wake_each_tick(int socket)
{
    struct timeval tick = {.tv_usec = TICK_MS * 1000};
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &tick, sizeof tick);
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &tick, sizeof tick);
}

step_t socket_stalled(ssize_t result, fault_t *fault)
{
    if (result < 0 && (errno == EAGAIN || errno == EINTR))
        return PENDING;
    fail(fault, FAILED, "%s", result < 0 ? strerror(errno) : "the peer closed the connection");
    return BROKEN;
}

step_t socket_ask(int socket, const void *request, size_t bytes, size_t *sent, bool patient, fault_t *fault)
{
    if (*sent == bytes)
        return MOVED;
    ssize_t more = send(socket, (char *)request + *sent, bytes - *sent,
                        MSG_NOSIGNAL | (patient ? 0 : MSG_DONTWAIT));
    if (more <= 0)
        return socket_stalled(more, fault);
    return (*sent += more) == bytes ? MOVED : PENDING;
}

bool lifeline_holds(int lifeline, fault_t *fault)
{
    return lifeline < 0 || poll(&(struct pollfd){lifeline, POLLIN, 0}, 1, 0) <= 0 ||
           fail(fault, FAILED, "the peer has gone, or has closed the region");
}

void message_consume(struct msghdr *message, size_t bytes)
{
    while (message->msg_iovlen && bytes >= message->msg_iov->iov_len) {
        bytes -= message->msg_iov->iov_len;
        message->msg_iov++;
        message->msg_iovlen--;
    }
    if (bytes) {
        message->msg_iov->iov_base = (char *)message->msg_iov->iov_base + bytes;
        message->msg_iov->iov_len -= bytes;
    }
}

bool socket_receive(int socket, void *into, size_t bytes, int64_t poll_until)
{
    while (bytes) {
        bool polling = poll_until && now_ns() < poll_until;
        ssize_t got = recv(socket, into, bytes, polling ? MSG_DONTWAIT : MSG_WAITALL);
        if (got > 0) {
            into = (char *)into + got;
            bytes -= got;
        } else if (got < 0 && (errno == EINTR || (polling && errno == EAGAIN))) {
            sched_yield();
        } else {
            return false;
        }
    }
    return true;
}

bool socket_send(int socket, struct msghdr *message)
{
    while (message->msg_iovlen) {
        ssize_t sent = sendmsg(socket, message, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR)
            return false;
        if (sent > 0)
            message_consume(message, sent);
    }
    return true;
}

void pipe_close(pipe_t *pipe)
{
    if (pipe->state == OPEN) {
        close(pipe->ends[0]);
        close(pipe->ends[1]);
    }
    pipe->state = UNUSABLE;
}

static void open_pipe(pipe_t *pipe)
{
    sigset_t broken_pipe; /* splice() has no MSG_NOSIGNAL */
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, NULL);
    pipe->state = pipe2(pipe->ends, O_CLOEXEC) == 0 ? OPEN : UNUSABLE;
    if (pipe->state == OPEN && fcntl(pipe->ends[0], F_SETPIPE_SZ, (int)MIB) < 0)
        pipe_close(pipe);
}

void socket_lend(int socket, pipe_t *pipe, struct msghdr *message)
{
    ssize_t left = 0;
    for (size_t i = 0; i < message->msg_iovlen; i++)
        left += message->msg_iov[i].iov_len;
    if (pipe->state == UNOPENED)
        open_pipe(pipe);
    while (pipe->state == OPEN && message->msg_iovlen) {
        ssize_t lent = vmsplice(pipe->ends[1], message->msg_iov, message->msg_iovlen, SPLICE_F_NONBLOCK);
        if (lent <= 0)
            pipe_close(pipe);
        while (pipe->state == OPEN && lent) {
            ssize_t sent = splice(pipe->ends[0], NULL, socket, NULL, lent, lent < left ? SPLICE_F_MORE : 0);
            if (sent > 0) {
                message_consume(message, sent);
                lent -= sent;
                left -= sent;
            } else if (sent == 0 || errno != EINTR) {
                pipe_close(pipe);
            }
        }
    }
}
