/* Reads on one-sided lanes, with a bounded window of slices in flight to each peer. */
#include "ucx.h"

#include <sched.h>
#include <stdlib.h>

#define WINDOW 8
#define FLIGHTS (WINDOW + 2) /* the spare ones keep a small read from waiting for the window */
#define GET_BYTES (512 * KIB)
#define GET_SPANS 64

typedef struct link link_t;

typedef struct {
    link_t *link;
    slice_t slice; /* the flight is free while slice.job is NULL */
    int operations; /* gets that UCX or the NIC may still write for */
} flight_t;

struct link {
    reader_t reader;
    lane_t *lane;
    link_t *next;
    ucp_ep_h endpoint;
    void *closing; /* UCX's request to close the endpoint */
    ucp_rkey_h key;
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

static void fill_window(link_t *link)
{
    for (int i = 0; i < FLIGHTS && link->queue.head && link->broken.outcome == OK;) {
        flight_t *flight = &link->flights[i];
        if (flight->slice.job) {
            i++;
            continue;
        }
        if (link->in_flight >= WINDOW && !job_is_small(link->queue.head))
            return;
        if (!queue_take(&link->queue, &flight->slice, GET_BYTES, GET_SPANS))
            return;
        link->in_flight++;
        issue_gets(link, flight);
    }
}

/* Gets cannot be recalled. Closing by force makes UCX complete each one once the NIC has let go. */
static void tear_down(link_t *link)
{
    queue_stop(&link->queue, &link->broken);
    if (link->endpoint) {
        link->closing = ucx_hang_up(link->endpoint);
        link->endpoint = NULL;
    }
    if (link->closing && ucx.ucp_request_check_status(link->closing) != UCS_INPROGRESS) {
        ucx.ucp_request_free(link->closing);
        link->closing = NULL;
    }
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
    driver_t *client = &link->lane->client;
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

static void close_locked(link_t *link)
{
    driver_t *client = &link->lane->client;
    link_t **place = &client->links;
    while (*place && *place != link)
        place = &(*place)->next;
    if (!*place)
        return;
    if (link->broken.outcome == OK)
        link->broken = FAULT_CLOSED;
    while (pump_link(link))
        if (!ucx.ucp_worker_progress(client->worker))
            sched_yield();
    *place = link->next;
    driver_wake(client);
}

static void link_close(reader_t *reader)
{
    link_t *link = (link_t *)reader;
    driver_lock(&link->lane->client);
    close_locked(link);
    driver_unlock(&link->lane->client);
}

static void link_destroy(reader_t *reader)
{
    link_close(reader);
    free(reader);
}

void gets_close_links(lane_t *lane)
{
    driver_lock(&lane->client);
    while (lane->client.links)
        close_locked(lane->client.links);
    driver_unlock(&lane->client);
}

reader_t *gets_reader(lane_t *lane, const void *address, const void *key, uint64_t remote_base,
                      fault_t *fault)
{
    link_t *link = calloc(1, sizeof *link);
    if (!link) {
        fail(fault, FAILED, "no memory for a link");
        return NULL;
    }
    *link = (link_t){.reader = {link_submit, link_close, link_destroy},
                     .lane = lane, .remote_base = remote_base};
    for (int i = 0; i < FLIGHTS; i++)
        link->flights[i].link = link;
    driver_lock(&lane->client);
    link->next = lane->client.links;
    lane->client.links = link;
    bool opened =
        ucx_dial(lane->client.worker, address, on_peer_failure, link, &link->endpoint, fault) &&
        ucx_check(ucx.ucp_ep_rkey_unpack(link->endpoint, key, &link->key), "use the peer's key", fault);
    driver_unlock(&lane->client);
    if (opened)
        return &link->reader;
    link_destroy(&link->reader);
    return NULL;
}

bool gets_start(lane_t *lane, fault_t *fault)
{
    lane->client.pump = pump;
    return driver_start(&lane->client, lane, NULL, fault);
}
