/* The source's side of staging: one blocking thread a reader, ended by shutting the socket down. */
#include "gpu.h"

#include <poll.h>
#include <stdlib.h>

/* As many requests as a reader can have open; see staging_reader.c. */
#define OPEN_REQUESTS (4 * SLOTS)
#define NEVER INT64_MAX

typedef struct {
    int socket;
    seals_t seals;
    reader_t *gatherer;
    uint64_t size;
    memory_t *ring;
    uint64_t received, answered, slots_filled;
    job_t *gathers[OPEN_REQUESTS]; /* NULL for a request that gathers nothing */
    uint64_t body[RING_REQUEST_WORDS];
} server_t;

static job_t *start_gather(server_t *server, uint32_t shape, fault_t *fault)
{
    grid_t *grid = wire_decode(shape, server->body, server->size, fault);
    if (grid && grid->bytes > SLOT_BYTES) {
        fail(fault, FAILED, "it asked for more than a slot holds");
        free(grid);
        return NULL;
    }
    if (grid)
        grid_pack(grid, LOCAL, server->slots_filled++ % SLOTS * SLOT_BYTES);
    job_t *job = job_of_grid(grid, server->ring, NEVER, fault);
    if (job)
        server->gatherer->submit(server->gatherer, job);
    return job;
}

/* False without a fault: the connection has ended. */
static bool take_request(server_t *server, fault_t *fault)
{
    uint32_t shape;
    job_t *job = NULL;
    if (!socket_receive(server->socket, &shape, sizeof shape, 0))
        return false;
    if (shape && !wire_bytes(shape)) {
        *fault = FAULT_NOT_A_REQUEST;
        return false;
    }
    seals_t *seals = &server->seals;
    seals->requests.nonce[1] = shape;
    if (!socket_receive(server->socket, server->body, wire_bytes(shape) + tag_bytes(seals), 0) ||
        !unseal(seals, &seals->requests, server->body, server->body, wire_bytes(shape), fault))
        return false;
    if (shape && !(job = start_gather(server, shape, fault)))
        return false;
    server->gathers[server->received++ % OPEN_REQUESTS] = job;
    return true;
}

static bool answer_what_has_landed(server_t *server, fault_t *fault)
{
    char answers[OPEN_REQUESTS * (1 + TAG_BYTES)];
    struct iovec part = {answers, 0};
    for (; server->answered < server->received && fault->outcome == OK; server->answered++) {
        job_t *job = server->gathers[server->answered % OPEN_REQUESTS];
        if (job && !job->done)
            break;
        if (job) {
            *fault = job->fault;
            job_drop(job);
        }
        seal(&server->seals, &server->seals.replies, answers + part.iov_len, "", 1);
        part.iov_len += ring_answer_bytes(&server->seals);
    }
    return fault->outcome == OK &&
           socket_send(server->socket, &(struct msghdr){.msg_iov = &part, .msg_iovlen = part.iov_len > 0});
}

/* Sleeps until the oldest gather has landed or a request has come. True for a request. */
static bool sleep_until_news(server_t *server)
{
    uint64_t open = server->received - server->answered;
    struct pollfd events[] = {
        {open < OPEN_REQUESTS ? server->socket : -1, POLLIN, 0},
        {open ? job_event_fd(server->gathers[server->answered % OPEN_REQUESTS]) : -1, POLLIN, 0},
    };
    poll(events, 2, open ? TICK_MS : -1);
    return events[0].revents;
}

bool staging_serve(int socket, seals_t seals, reader_t *gatherer, uint64_t size, memory_t *ring, fault_t *fault)
{
    server_t *server = malloc(sizeof *server);
    if (!server)
        return fail(fault, FAILED, "no memory for a reader");
    server->socket = socket;
    server->seals = seals;
    server->gatherer = gatherer;
    server->size = size;
    server->ring = ring;
    server->received = server->answered = server->slots_filled = 0;
    fault->outcome = OK;
    while (answer_what_has_landed(server, fault))
        if (sleep_until_news(server) && !take_request(server, fault))
            break;
    gatherer->close(gatherer); /* the ring goes to another reader next, so nothing may still write to it */
    for (; server->answered < server->received; server->answered++)
        if (server->gathers[server->answered % OPEN_REQUESTS])
            job_drop(server->gathers[server->answered % OPEN_REQUESTS]);
    free(server);
    return fault->outcome == OK;
}
