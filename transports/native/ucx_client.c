/* Reads over UCX, with a bounded window of slices in flight to each peer. */
#include "ucx.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#define WINDOW 8
#define FLIGHTS (WINDOW + 2) /* the spare ones keep a small read from waiting for the window */
#define GET_BYTES (512 * KIB)
#define GET_SPANS 64

typedef struct link link_t;

typedef struct {
    link_t *link;
    slice_t slice; /* the flight is free while slice.job is NULL */
    uint64_t id;
    int operations; /* gets that UCX or the NIC may still write for */
} flight_t;

struct link {
    reader_t reader;
    lane_t *lane;
    /* One-sided links share the lane's worker, whose NIC queues are costly. A TCP link has its
       own: UCX keeps a socket of each closed endpoint until its worker ends. */
    driver_t *client, own_client;
    link_t *next, *next_open;
    uint64_t flights_started;
    ucp_ep_h endpoint;
    void *closing; /* UCX's request to close the endpoint */
    ucp_rkey_h key;
    uint8_t token[TOKEN_BYTES];
    uint64_t remote_base;
    queue_t queue;
    fault_t broken;
    int in_flight;
    flight_t flights[FLIGHTS];
};

/* Callbacks only note a fault. pump_link() acts on it, outside UCX's progress. */
static void note(link_t *link, ucs_status_t status)
{
    if (link->broken.outcome == OK)
        ucx_check(status, "read from the peer", &link->broken);
}

static void on_peer_failure(void *link, ucp_ep_h endpoint, ucs_status_t status)
{
    note(link, status);
}

static void land(flight_t *flight)
{
    link_t *link = flight->link;
    link->in_flight--;
    job_return(&flight->slice, link->broken.outcome == OK ? NULL : &link->broken);
}

/* ---- one-sided lanes ---- */

static void on_get_done(void *request, ucs_status_t status, void *argument)
{
    flight_t *flight = argument;
    note(flight->link, status);
    ucx.ucp_request_free(request);
    if (--flight->operations == 0)
        land(flight);
}

static void issue_gets(link_t *link, flight_t *flight)
{
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_MEMH,
        .cb.send = on_get_done,
        .user_data = flight,
        .memh = flight->slice.job->local_handle,
    };
    flight->operations = 1; /* ours, so that the flight cannot land while we still issue */
    for (size_t i = 0; i < flight->slice.count && link->broken.outcome == OK; i++) {
        span_t span = slice_span(&flight->slice, i);
        flight->operations++;
        ucs_status_ptr_t request =
            ucx.ucp_get_nbx(link->endpoint, flight->slice.job->local + span.local, span.length,
                            link->remote_base + span.remote, link->key, &params);
        if (!UCS_PTR_IS_PTR(request)) {
            flight->operations--;
            note(link, UCS_PTR_STATUS(request));
        }
    }
    if (--flight->operations == 0)
        land(flight);
}

/* ---- the TCP lane: only on_reply() writes, so forgetting a flight is enough to stop it ---- */

typedef struct { request_header_t header; extent_t extents[]; } request_t;

static void on_request_sent(void *request, ucs_status_t status, void *message)
{
    free(message); /* a failure also reaches on_peer_failure() */
    ucx.ucp_request_free(request);
}

static void send_request(link_t *link, flight_t *flight)
{
    size_t bytes = flight->slice.count * sizeof(extent_t);
    request_t *message = malloc(sizeof *message + bytes);
    if (!message) {
        note(link, UCS_ERR_NO_MEMORY);
        return;
    }
    message->header.flight = flight->id;
    memcpy(message->header.token, link->token, TOKEN_BYTES);
    for (size_t i = 0; i < flight->slice.count; i++) {
        span_t span = slice_span(&flight->slice, i);
        message->extents[i] = (extent_t){span.remote, span.length};
    }
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        .cb.send = on_request_sent,
        .user_data = message,
        .flags = UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    ucs_status_ptr_t request =
        ucx.ucp_am_send_nbx(link->endpoint, MESSAGE_REQUEST, &message->header,
                            sizeof message->header, message->extents, bytes, &params);
    if (!UCS_PTR_IS_PTR(request)) {
        free(message);
        note(link, UCS_PTR_STATUS(request));
    }
}

static flight_t *find_flight(link_t *link, uint64_t id)
{
    for (int i = 0; i < FLIGHTS; i++)
        if (link->flights[i].slice.job && link->flights[i].id == id)
            return &link->flights[i];
    return NULL;
}

static ucs_status_t on_reply(void *argument, const void *header_bytes, size_t header_length,
                             void *data, size_t length, const ucp_am_recv_param_t *received)
{
    link_t *link = argument;
    reply_header_t header;
    if (header_length != sizeof header || (received->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        return UCS_OK;
    memcpy(&header, header_bytes, sizeof header);
    flight_t *flight = find_flight(link, header.flight);
    if (!flight)
        return UCS_OK;
    if (!header.served || length != flight->slice.bytes) {
        fail(&link->broken, FAILED,
             "the peer refused the read: it has no such region, or a span lies outside it");
    } else {
        const char *next = data;
        for (size_t i = 0; i < flight->slice.count; i++) {
            span_t span = slice_span(&flight->slice, i);
            copy_streaming(flight->slice.job->local + span.local, next, span.length);
            next += span.length;
        }
        copy_fence();
    }
    land(flight);
    return UCS_OK;
}

/* ---- both ---- */

static void fill_window(link_t *link)
{
    bool one_sided = link->lane->one_sided;
    for (int i = 0; i < FLIGHTS && link->queue.head && link->broken.outcome == OK;) {
        flight_t *flight = &link->flights[i];
        if (flight->slice.job) {
            i++;
            continue;
        }
        if (link->in_flight >= WINDOW && !job_is_small(link->queue.head))
            return;
        if (!queue_take(&link->queue, &flight->slice, one_sided ? GET_BYTES : REPLY_BYTES,
                        one_sided ? GET_SPANS : SLICE_SPANS))
            return;
        flight->id = ++link->flights_started;
        link->in_flight++;
        (one_sided ? issue_gets : send_request)(link, flight);
    }
}

/* Gets cannot be recalled. Closing by force makes UCX complete each one once the NIC has let go. */
static void tear_down(link_t *link)
{
    queue_stop(&link->queue, &link->broken);
    if (link->endpoint) {
        ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                      .flags = UCP_EP_CLOSE_FLAG_FORCE};
        ucs_status_ptr_t request = ucx.ucp_ep_close_nbx(link->endpoint, &params);
        link->closing = UCS_PTR_IS_PTR(request) ? request : NULL;
        link->endpoint = NULL;
    }
    if (link->closing && ucx.ucp_request_check_status(link->closing) != UCS_INPROGRESS) {
        ucx.ucp_request_free(link->closing);
        link->closing = NULL;
    }
    for (int i = 0; i < FLIGHTS; i++)
        if (link->flights[i].slice.job && !link->flights[i].operations)
            land(&link->flights[i]);
    if (link->key && !link->in_flight) {
        ucx.ucp_rkey_destroy(link->key);
        link->key = NULL;
    }
}

static bool pump_link(link_t *link)
{
    fill_window(link);
    if (link->in_flight) {
        int64_t now = now_ns();
        queue_expire(&link->queue, now);
        for (int i = 0; i < FLIGHTS && link->broken.outcome == OK; i++)
            if (link->flights[i].slice.job && now > link->flights[i].slice.job->deadline)
                link->broken = FAULT_DEADLINE;
    }
    if (link->broken.outcome != OK)
        tear_down(link);
    return link->in_flight || link->closing;
}

static bool pump(driver_t *client)
{
    bool expecting = false;
    for (link_t *link = client->links; link; link = link->next)
        expecting |= pump_link(link);
    return expecting;
}

static void link_submit(reader_t *reader, job_t *job)
{
    link_t *link = (link_t *)reader;
    driver_t *client = link->client;
    driver_lock(client);
    if (link->broken.outcome != OK) {
        job_stop(job, &link->broken);
    } else {
        queue_add(&link->queue, job);
        if (job_is_small(job)) {
            for (int64_t until = now_ns() + PATIENCE_NS; !job->done && now_ns() < until;) {
                pump_link(link);
                if (!job->done && !ucx.ucp_worker_progress(client->worker))
                    sched_yield(); /* the peer may need this very core */
            }
        }
        /* Progress on this thread also disarms the worker for the reads of other links. */
        if (!job_is_small(job) || pump(client))
            driver_wake(client);
    }
    driver_unlock(client);
}

/* Needs the lane's links_lock. */
static void close_link(link_t *link)
{
    link_t **place = &link->lane->open_links;
    while (*place && *place != link)
        place = &(*place)->next_open;
    if (!*place)
        return;
    *place = link->next_open;
    driver_t *client = link->client;
    driver_lock(client);
    if (link->broken.outcome == OK)
        link->broken = FAULT_CLOSED;
    while (pump_link(link))
        if (!ucx.ucp_worker_progress(client->worker))
            sched_yield();
    for (place = &client->links; *place != link;)
        place = &(*place)->next;
    *place = link->next;
    driver_unlock(client);
    if (client == &link->own_client)
        driver_stop(client);
    else
        driver_wake(client);
}

static void link_close(reader_t *reader)
{
    link_t *link = (link_t *)reader;
    pthread_mutex_lock(&link->lane->links_lock);
    close_link(link);
    pthread_mutex_unlock(&link->lane->links_lock);
}

static void link_destroy(reader_t *reader)
{
    link_close(reader);
    free(reader);
}

void client_close_links(lane_t *lane)
{
    pthread_mutex_lock(&lane->links_lock);
    while (lane->open_links)
        close_link(lane->open_links);
    pthread_mutex_unlock(&lane->links_lock);
}

static bool open_endpoint(link_t *link, const void *address, const void *key, fault_t *fault)
{
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = address,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {on_peer_failure, link},
    };
    if (!ucx_check(ucx.ucp_ep_create(link->client->worker, &params, &link->endpoint),
                   "reach the peer", fault))
        return false;
    if (link->lane->one_sided)
        return ucx_check(ucx.ucp_ep_rkey_unpack(link->endpoint, key, &link->key),
                         "use the peer's key", fault);
    memcpy(link->token, key, TOKEN_BYTES);
    return true;
}

reader_t *client_connect(lane_t *lane, const void *address, const void *key, uint64_t remote_base,
                         fault_t *fault)
{
    link_t *link = calloc(1, sizeof *link);
    if (!link) {
        fail(fault, FAILED, "no memory for a link");
        return NULL;
    }
    *link = (link_t){.reader = {link_submit, link_close, link_destroy},
                     .lane = lane, .remote_base = remote_base, .own_client.pump = pump};
    for (int i = 0; i < FLIGHTS; i++)
        link->flights[i].link = link;
    pthread_mutex_init(&link->own_client.lock, NULL);
    driver_t *client = link->client = lane->one_sided ? &lane->client : &link->own_client;
    pthread_mutex_lock(&lane->links_lock);
    link->next_open = lane->open_links;
    lane->open_links = link;
    bool opened = lane->one_sided ||
                  driver_start(client, lane->context, MESSAGE_REPLY, on_reply, link, fault);
    driver_lock(client);
    link->next = client->links;
    client->links = link;
    opened = opened && open_endpoint(link, address, key, fault);
    driver_unlock(client);
    pthread_mutex_unlock(&lane->links_lock);
    if (opened)
        return &link->reader;
    link_destroy(&link->reader);
    return NULL;
}

bool client_start(lane_t *lane, fault_t *fault)
{
    lane->client.pump = pump;
    return !lane->one_sided || driver_start(&lane->client, lane->context, 0, NULL, NULL, fault);
}
