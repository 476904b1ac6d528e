/* Reads on one-sided lanes, with a bounded window of slices in flight to each peer. */
#include "ucx.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* With pages of 8 KiB or more, a full window lasts a rail of 400 Gbit/s for 150 us. */
#define WINDOW 16
#define FLIGHTS (WINDOW + 2) /* the spare ones keep a small read from waiting for the window */
#define GET_BYTES (512 * KIB)
#define GET_SPANS 64
/* UCX cancels gets with a flush, which needs a place in the link's send queue and one in the completion
   queue that a client's links share. Gets to a dead peer never give theirs back, so we fill neither. */
#define LINK_GETS 992 /* of the 1,024 places that lanes/ucx_settings.py asks for */
#define COMMON_GETS 2816 /* of its 4,096 completions, for any link */
#define RESERVED_GETS 1024 /* of the rest, in even shares, so that no link waits for another's peer */
/* A NIC tries a silent peer for about half a minute. A read waits only this long for any get to land,
   so that it still has time for another lane. Congestion never stops a link for as long. */
#define SILENCE_NS 10000000000
#define CANCELLED_SILENCE_NS 1000000000
#define MAX_TRANSPORTS 16

typedef struct link link_t;

typedef struct {
    link_t *link;
    slice_t slice; /* the flight is free while slice.job is NULL */
    walk_t unissued;
    int operations; /* gets that UCX or the NIC may still write for, and one more while any are unissued */
} flight_t;

/* One client's connection to the peer. */
struct link {
    driver_t *client;
    link_t *next;
    ucp_ep_h endpoint;
    void *closing; /* UCX's request to close the endpoint */
    const memory_t *remote;
    int lifeline;
    queue_t queue;
    fault_t broken;
    int in_flight, gets;
    int64_t last_news; /* when a flight last landed, or the first took off */
    int sharers; /* the number of the peer's links */
    bool is_eventless;
    char transports[128];
    flight_t flights[FLIGHTS];
    size_t key_count;
    ucp_rkey_h keys[];
};

/* Several clients share each read: one for each rail, or else for each thread that copies. */
typedef struct {
    reader_t reader;
    int count;
    atomic_uint small_reads;
    link_t *links[MAX_STREAMS];
} peer_t;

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
    link->last_news = now_ns();
    if (link->broken.outcome == OK)
        lifeline_holds(link->lifeline, &link->broken);
    job_return(&flight->slice, link->broken.outcome == OK ? NULL : &link->broken);
}

static void count_gets(flight_t *flight, int change)
{
    flight->operations += change;
    flight->link->gets += change;
    flight->link->client->gets += change;
}

static void on_get_done(void *request, ucs_status_t status, void *argument)
{
    flight_t *flight = argument;
    note(flight->link, status);
    ucx.ucp_request_free(request);
    count_gets(flight, -1);
    if (!flight->operations)
        land(flight);
}

/* How many more gets of this job the link may issue. It can be negative. */
static int room_for(const link_t *link, const job_t *job)
{
    const driver_t *client = link->client;
    int own = LINK_GETS - (job_is_small(job) ? 0 : GET_SPANS) - link->gets;
    int common = COMMON_GETS - client->gets;
    if (common >= own)
        return own;
    /* Shares shrink as links are added, so the reserve can run out before a link has its share. */
    int share = MIN(RESERVED_GETS / client->link_count - link->gets, common + RESERVED_GETS);
    /* Only a link with a get in flight is woken, so each may have one. */
    return MIN(own, MAX(MAX(common, share), 1 - link->gets));
}

/* Issues as many of the flight's gets as there is room for. A broken link gives up the rest. */
static void issue_gets(link_t *link, flight_t *flight)
{
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_MEMH,
        .cb.send = on_get_done,
        .user_data = flight,
    };
    walk_t walk = flight->unissued;
    int room = room_for(link, flight->slice.job), issued = 0;
    while (walk.rest.length && issued < room && link->broken.outcome == OK) {
        const buffer_t *theirs = memory_find(link->remote, walk.rest.remote);
        const buffer_t *ours = memory_find(flight->slice.job->local, walk.rest.local);
        uint64_t length = walk.rest.length;
        char *from = buffer_at(theirs, walk.rest.remote, &length), *to = buffer_at(ours, walk.rest.local, &length);
        walk_advance(&walk, length);
        params.memh = ((const mapping_t *)ours->handle)[link->client->rail].handle;
        ucs_status_ptr_t request = ucx.ucp_get_nbx(link->endpoint, to, length, (uint64_t)from,
                                                   link->keys[theirs - link->remote->buffers], &params);
        if (UCS_PTR_IS_PTR(request))
            issued++;
        else
            note(link, UCS_PTR_STATUS(request));
    }
    count_gets(flight, issued); /* their callbacks run only in UCX's progress */
    if (link->broken.outcome != OK)
        walk.rest.length = 0;
    flight->unissued = walk;
    if (!walk.rest.length && --flight->operations == 0)
        land(flight);
}

static void resume_flights(link_t *link)
{
    for (int i = 0; i < FLIGHTS && link->in_flight; i++)
        if (link->flights[i].unissued.rest.length)
            issue_gets(link, &link->flights[i]);
}

/* Otherwise the first link to wake would take all of a read that fits its window. */
static bool has_its_share(const link_t *link, const job_t *job)
{
    uint64_t slices = greater(job->table->bytes / GET_BYTES, job->table->spans / GET_SPANS), taken = 0;
    if (job_is_small(job) || link->sharers == 1 || slices >= (uint64_t)FLIGHTS * link->sharers)
        return false;
    for (int i = 0; i < FLIGHTS; i++)
        taken += link->flights[i].slice.job == job;
    return taken * link->sharers > slices - (slices > 0);
}

static void fill_window(link_t *link)
{
    const job_t *first_passed = NULL;
    resume_flights(link);
    for (int i = 0; i < FLIGHTS && link->queue.head && link->broken.outcome == OK;) {
        flight_t *flight = &link->flights[i];
        const job_t *next = link->queue.head->job;
        if (flight->slice.job) {
            i++;
            continue;
        }
        if (next == first_passed || (link->in_flight >= WINDOW && !job_is_small(next)) || room_for(link, next) <= 0)
            return;
        if (has_its_share(link, next)) {
            first_passed = first_passed ? first_passed : next;
            queue_pass(&link->queue);
            continue;
        }
        first_passed = NULL;
        if (!queue_take(&link->queue, &flight->slice, (limits_t){GET_BYTES, GET_SPANS, GET_SPANS}))
            return;
        if (!link->in_flight++)
            link->last_news = now_ns();
        flight->unissued = walk_start(flight->slice.grid);
        flight->operations = 1;
        issue_gets(link, flight);
    }
}

/* Gets cannot be recalled. Closing by force makes UCX complete each one once the NIC has let go. */
static void tear_down(link_t *link)
{
    queue_stop(&link->queue, &link->broken);
    resume_flights(link);
    if (link->endpoint) {
        link->closing = ucx_hang_up(link->endpoint);
        link->endpoint = NULL;
    }
    if (link->closing && ucx.ucp_request_check_status(link->closing) != UCS_INPROGRESS) {
        ucx.ucp_request_free(link->closing);
        link->closing = NULL;
    }
    while (link->key_count && !link->in_flight)
        ucx.ucp_rkey_destroy(link->keys[--link->key_count]);
}

static bool pump_link(link_t *link)
{
    fill_window(link);
    if (link->in_flight) {
        int64_t now = now_ns();
        queue_expire(&link->queue, now);
        for (int i = 0; i < FLIGHTS && link->broken.outcome == OK; i++) {
            job_t *job = link->flights[i].slice.job;
            if (job && now > job->deadline)
                link->broken = FAULT_DEADLINE;
            else if (job && now > link->last_news + (job_is_stopped(job) ? CANCELLED_SILENCE_NS : SILENCE_NS))
                fail(&link->broken, FAILED, "the peer's NIC has gone silent");
        }
    }
    if (link->broken.outcome != OK)
        tear_down(link);
    return link->in_flight || link->closing;
}

/* The first link to be pumped takes the room that has come free, so links take turns at being first. */
static void rotate_links(driver_t *client)
{
    link_t *first = client->links, **end = &first->next;
    while (*end)
        end = &(*end)->next;
    *end = first;
    client->links = first->next;
    first->next = NULL;
}

static bool pump(driver_t *client)
{
    bool expecting = false;
    client->must_poll = false;
    for (link_t *link = client->links; link; link = link->next) {
        bool is_busy = pump_link(link);
        expecting |= is_busy;
        client->must_poll |= is_busy && link->is_eventless;
    }
    if (client->gets >= COMMON_GETS)
        rotate_links(client);
    return expecting;
}

static void link_submit(link_t *link, job_t *job)
{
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

static void close_locked(link_t *link)
{
    driver_t *client = link->client;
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
    client->link_count--;
    driver_wake(client);
}

void gets_close_links(driver_t *client)
{
    driver_lock(client);
    while (client->links)
        close_locked(client->links);
    driver_unlock(client);
}

static void peer_submit(reader_t *reader, job_t *job)
{
    peer_t *peer = (peer_t *)reader;
    fault_t fault;
    if (!job_fits(job, peer->links[0]->remote, &fault)) {
        job_stop(job, &fault);
        return;
    }
    if (job_is_small(job)) {
        bool has_rails = peer->links[0]->client->lane->rails > 1;
        link_submit(peer->links[has_rails ? peer->small_reads++ % peer->count : 0], job);
        return;
    }
    for (int i = 0; i < peer->count; i++)
        link_submit(peer->links[i], job);
}

static void peer_close(reader_t *reader)
{
    peer_t *peer = (peer_t *)reader;
    for (int i = 0; i < peer->count; i++) {
        driver_lock(peer->links[i]->client);
        close_locked(peer->links[i]);
        driver_unlock(peer->links[i]->client);
    }
}

static void peer_destroy(reader_t *reader)
{
    peer_t *peer = (peer_t *)reader;
    peer_close(reader);
    while (peer->count)
        free(peer->links[--peer->count]);
    free(peer);
}

static bool start_client(driver_t *client, lane_t *lane, fault_t *fault)
{
    client->pump = pump;
    if (client->worker || driver_start(client, lane, (client - lane->clients) % lane->rails, NULL, fault))
        return true;
    driver_stop(client);
    return false;
}

static bool ask_transports(link_t *link, const char *eventless, fault_t *fault)
{
    ucp_transport_entry_t entries[MAX_TRANSPORTS];
    ucp_ep_attr_t answer = {
        .field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
        .transports = {entries, MAX_TRANSPORTS, sizeof *entries},
    };
    if (!ucx_check(ucx.ucp_ep_query(link->endpoint, &answer), "name its transports", fault))
        return false;
    for (unsigned i = 0; i < answer.transports.num_entries; i++) {
        size_t used = strlen(link->transports);
        snprintf(link->transports + used, sizeof link->transports - used, "%s ", entries[i].transport_name);
        link->is_eventless |= !strcmp(entries[i].transport_name, eventless);
    }
    return true;
}

/* Rails of the same number share a switch, as a rule. Any other that UCX can reach will do. */
static bool open_link(link_t *link, const source_t *source, const char *eventless, fault_t *fault)
{
    driver_t *client = link->client;
    for (int i = 0; i < FLIGHTS; i++)
        link->flights[i].link = link;
    driver_lock(client);
    link->next = client->links;
    client->links = link;
    client->link_count++;
    bool ok = false;
    int rail = 0;
    for (int tried = 0; !ok && tried < source->rails; tried++) {
        rail = (client->rail + tried) % source->rails;
        ok = ucx_dial(client->worker, source->addresses[rail], on_peer_failure, link, &link->endpoint, fault);
    }
    ok = ok && ask_transports(link, eventless, fault);
    while (ok && link->key_count < link->remote->count) {
        const char *key = source->keys[link->key_count * source->rails + rail];
        ok = ucx_check(ucx.ucp_ep_rkey_unpack(link->endpoint, key, &link->keys[link->key_count]),
                       "use the peer's key", fault);
        link->key_count += ok;
    }
    if (!ok)
        close_locked(link);
    driver_unlock(client);
    return ok;
}

static link_t *new_link(driver_t *client, lane_t *lane, const source_t *source, const char *eventless,
                        fault_t *fault)
{
    link_t *link = calloc(1, sizeof *link + source->memory->count * sizeof(ucp_rkey_h));
    if (!link) {
        fail(fault, FAILED, "no memory for a link");
        return NULL;
    }
    *link = (link_t){.client = client, .remote = source->memory, .lifeline = source->lifeline};
    if (start_client(client, lane, fault) && open_link(link, source, eventless, fault))
        return link;
    free(link);
    return NULL;
}

reader_t *gets_reader(lane_t *lane, const source_t *source, const char *eventless, fault_t *fault)
{
    peer_t *peer = calloc(1, sizeof *peer);
    if (!peer) {
        fail(fault, FAILED, "no memory for a link");
        return NULL;
    }
    peer->reader = (reader_t){peer_submit, peer_close, peer_destroy};
    /* A rail that reaches none of the peer's, being on another kind of network, is left out. */
    for (driver_t *client = lane->clients; client < lane->clients + lane->streams; client++)
        if ((peer->links[peer->count] = new_link(client, lane, source, eventless, fault)))
            peer->count++;
    for (int i = 0; i < peer->count; i++)
        peer->links[i]->sharers = peer->count;
    if (peer->count)
        return &peer->reader;
    free(peer);
    return NULL;
}

const char *gets_transports(const reader_t *reader, int link)
{
    const peer_t *peer = (const peer_t *)reader;
    return link < peer->count ? peer->links[link]->transports : NULL;
}
