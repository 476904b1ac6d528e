/* Both ends of a channel for writes. A request is two records, a header and a grid's entries, and
   an answer is one. The reader needs no GIL once it has a link, and the writer gives it up once. */
#include "writes.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    link_key_t key;
    int64_t deadline;
    uint64_t run_count, axis_count, shift_counts[MAX_AXES];
} header_t;

static size_t entry_bytes(const grid_t *grid)
{
    size_t bytes = grid->run_count * sizeof(span_t);
    for (int axis = 0; axis < grid->axis_count; axis++)
        bytes += grid->axes[axis].count * sizeof(shift_t);
    return bytes;
}

/* ---- the writer ---- */

/* Sends or receives, as `event` says. What has arrived counts even after `until`. */
static verdict_t move_bytes(int socket, short event, char *data, size_t bytes, int64_t until)
{
    while (bytes) {
        ssize_t moved = event == POLLOUT ? send(socket, data, bytes, MSG_DONTWAIT | MSG_NOSIGNAL)
                                         : recv(socket, data, bytes, MSG_DONTWAIT);
        if (moved > 0) {
            data += moved;
            bytes -= moved;
        } else if (moved == 0 || (errno != EAGAIN && errno != EINTR)) {
            return CUT;
        } else if (now_ns() > until) {
            return SILENT;
        } else {
            poll(&(struct pollfd){socket, event, 0}, 1, TICK_MS);
        }
    }
    return WRITTEN;
}

static verdict_t send_request(write_channel_t *channel, header_t header, const grid_t *grid, int64_t until)
{
    size_t first = sizeof header + TAG_BYTES, second = grid ? entry_bytes(grid) + TAG_BYTES : 0;
    char *request = malloc(first + second);
    if (!request)
        return NOT_WRITTEN;
    if (grid) {
        header.run_count = grid->run_count;
        for (; header.axis_count < (uint64_t)grid->axis_count; header.axis_count++)
            header.shift_counts[header.axis_count] = grid->axes[header.axis_count].count;
    }
    seal(&channel->seals, &channel->seals.requests, request, &header, sizeof header);
    if (grid) {
        char *end = mempcpy(request + first, grid->runs, grid->run_count * sizeof(span_t));
        for (const axis_t *axis = grid->axes; axis < grid->axes + grid->axis_count; axis++)
            end = mempcpy(end, axis->shifts, axis->count * sizeof(shift_t));
        seal(&channel->seals, &channel->seals.requests, request + first, request + first, entry_bytes(grid));
    }
    verdict_t verdict = move_bytes(channel->socket, POLLOUT, request, first + second, until);
    free(request);
    return verdict;
}

answer_t write_ask(write_channel_t *channel, link_key_t key, const grid_t *grid, int64_t our_deadline,
                   int64_t their_deadline)
{
    int64_t until = our_deadline + WRITE_GRACE_NS;
    verdict_t verdict = send_request(channel, (header_t){key, their_deadline}, grid, until);
    if (verdict == NOT_WRITTEN)
        return (answer_t){CUT, .text = "no memory for a request"};
    while (verdict == WRITTEN) {
        char record[sizeof(answer_t) + TAG_BYTES];
        answer_t answer;
        fault_t fault;
        verdict = move_bytes(channel->socket, POLLIN, record, sizeof record, until);
        if (verdict != WRITTEN)
            break;
        if (!unseal(&channel->seals, &channel->seals.replies, &answer, record, sizeof answer, &fault))
            return (answer_t){CUT, .text = "an answer fails authentication"};
        answer.text[sizeof answer.text - 1] = 0;
        if (answer.verdict != DRAINING)
            return answer;
        until = greater(until, now_ns() + WRITE_GRACE_NS);
    }
    return (answer_t){verdict};
}

/* ---- the reader ---- */

typedef struct {
    write_channel_t *channel;
    write_link_t *links;
    find_link_t find;
    void *state;
    size_t next_slot;
} server_t;

static bool send_answer(write_channel_t *channel, verdict_t verdict, const char *text)
{
    answer_t answer = {verdict, now_ns()};
    char record[sizeof answer + TAG_BYTES];
    memcpy(answer.text, text, strnlen(text, sizeof answer.text - 1));
    seal(&channel->seals, &channel->seals.replies, record, &answer, sizeof answer);
    return socket_send(channel->socket, &(struct msghdr){.msg_iov = &(struct iovec){record, sizeof record}, .msg_iovlen = 1});
}

/* False without a fault: the connection has ended. */
static bool receive_record(write_channel_t *channel, void *plain, size_t bytes, fault_t *fault)
{
    char *record = malloc(bytes + TAG_BYTES);
    bool ok = record ? socket_receive(channel->socket, record, bytes + TAG_BYTES, 0) &&
                           unseal(&channel->seals, &channel->seals.requests, plain, record, bytes, fault)
                     : fail(fault, FAILED, "no memory for a request");
    free(record);
    return ok;
}

static table_t *receive_table(write_channel_t *channel, const header_t *header, fault_t *fault)
{
    axis_t axes[MAX_AXES];
    bool is_valid = header->run_count <= WRITE_ENTRIES && header->axis_count <= MAX_AXES;
    for (size_t axis = 0; is_valid && axis < header->axis_count; axis++) {
        axes[axis].count = header->shift_counts[axis];
        is_valid = axes[axis].count - 1 < WRITE_ENTRIES;
    }
    grid_t *grid = is_valid ? grid_new(header->run_count, header->axis_count, axes, fault) : NULL;
    if (grid && receive_record(channel, grid->runs, entry_bytes(grid), fault)) {
        for (size_t i = 0; i < grid->run_count; i++)
            is_valid &= grid->runs[i].length > 0;
        if (is_valid)
            return table_new(grid, fault);
    }
    if (!is_valid)
        *fault = FAULT_NOT_A_REQUEST;
    free(grid);
    return NULL;
}

static write_link_t *slot_for(server_t *server, link_key_t key)
{
    for (write_link_t *link = server->links; link < server->links + WRITE_LINKS; link++)
        if (link->holder && !memcmp(&link->key, &key, sizeof key))
            return link;
    write_link_t *slot = server->links + server->next_slot++ % WRITE_LINKS;
    *slot = (write_link_t){key, slot->holder};
    return slot;
}

/* A request may have waited in the socket while this process was frozen. */
static bool is_wanted(const write_channel_t *channel, int64_t deadline, fault_t *fault)
{
    if (now_ns() > deadline) {
        *fault = FAULT_DEADLINE;
        return false;
    }
    return poll(&(struct pollfd){channel->socket, POLLRDHUP, 0}, 1, 0) <= 0 ||
           fail(fault, CANCELLED, "the writer has gone");
}

/* Returns only once nothing of the read can touch either memory. */
static bool read_table(write_channel_t *channel, write_link_t *link, table_t *table, int64_t deadline, fault_t *fault)
{
    if (table->ends.remote > link->source_size || table->ends.local > link->target->size)
        return fail(fault, FAILED, "a span lies outside its region");
    job_t *job = job_new(table, link->target, deadline);
    if (!job)
        return fail(fault, FAILED, "no memory for a read");
    int64_t began = now_ns();
    link->reader->submit(link->reader, job);
    if (job->assist && !job->done)
        job->assist(job, false);
    while (!job_wait(job, now_ns() + TICK_MS * 1000000))
        if (!is_wanted(channel, deadline, fault)) {
            job_stop(job, fault);
            send_answer(channel, DRAINING, "");
        }
    *fault = job->fault;
    job_drop(job);
    link->has_failed = fault->outcome != OK;
    if (link->has_failed)
        return false;
    atomic_fetch_add(&link->totals[0], table->bytes);
    atomic_fetch_add(&link->totals[1], now_ns() - began);
    return true;
}

/* If the link breaks, the read is made once more, on the best lane that is left. */
static bool carry_out(server_t *server, const header_t *header, table_t *table)
{
    write_channel_t *channel = server->channel;
    write_link_t *link = slot_for(server, header->key);
    fault_t fault, ignored;
    for (int reads = 0; reads < 2 && is_wanted(channel, header->deadline, reads ? &ignored : &fault); reads++) {
        if (link->has_failed || now_ns() > link->valid_until) {
            verdict_t verdict = server->find(server->state, link, header->deadline, &fault);
            if (verdict != WRITTEN)
                return send_answer(channel, verdict, fault.text);
            if (!is_wanted(channel, header->deadline, &fault))
                break;
        }
        if (read_table(channel, link, table, header->deadline, &fault))
            return send_answer(channel, WRITTEN, link->route);
    }
    return send_answer(channel, NOT_WRITTEN, fault.text);
}

bool write_serve(write_channel_t *channel, write_link_t *links, find_link_t find, void *state, fault_t *fault)
{
    server_t server = {channel, links, find, state};
    header_t header;
    fault->outcome = OK;
    for (bool goes_on = true; goes_on && receive_record(channel, &header, sizeof header, fault);) {
        table_t *table = header.run_count ? receive_table(channel, &header, fault) : NULL;
        goes_on = table ? carry_out(&server, &header, table) : !header.run_count && send_answer(channel, WRITTEN, "");
        if (table)
            table_drop(table);
    }
    return fault->outcome == OK;
}
