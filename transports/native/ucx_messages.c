/* Reads on UCX's TCP lane. Each channel has a worker of its own, which only a step drives, so
   nothing writes between steps. */
#include "ucx.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    ucp_worker_h worker;
    const char *address;
    ucp_ep_h endpoint;
    int events, futile_wakes;
    fault_t broken;
    const slice_t *slice; /* set during a step */
    walk_t walk;
    uint64_t received;
    request_header_t header;
    uint64_t body[WIRE_WORDS];
} channel_t;

typedef struct { int count; channel_t channel[]; } channels_t;

static void on_peer_failure(void *channel, ucp_ep_h endpoint, ucs_status_t status)
{
    ucx_check(status, "read from the peer", &((channel_t *)channel)->broken);
}

static void scatter(channel_t *channel, const char *data, size_t length)
{
    channel->received += length;
    for (const char *end = data + length; data < end;) {
        struct iovec part = walk_take(&channel->walk, LOCAL, channel->slice->job->local, end - data);
        copy_streaming(part.iov_base, data, part.iov_len);
        data += part.iov_len;
    }
    copy_fence();
}

static ucs_status_t on_reply(void *argument, const void *header_bytes, size_t header_length,
                             void *data, size_t length, const ucp_am_recv_param_t *received)
{
    channel_t *channel = argument;
    reply_header_t header = {0};
    if (!channel->slice || channel->broken.outcome != OK)
        return UCS_OK;
    if (header_length == sizeof header && !(received->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        memcpy(&header, header_bytes, sizeof header);
    size_t payload = length - REPLY_LEAD_BYTES - 1;
    if (!header.served)
        fail(&channel->broken, FAILED,
             "the peer refused the read: it has no such region, or a span lies outside it");
    else if (header.offset != channel->received || length <= REPLY_LEAD_BYTES ||
             payload > channel->slice->grid->bytes - header.offset)
        fail(&channel->broken, FAILED, "the peer sent bytes that were not asked for");
    else if (!((char *)data)[length - 1])
        fail(&channel->broken, FAILED, "the peer has closed the region");
    else
        scatter(channel, (char *)data + REPLY_LEAD_BYTES, payload);
    return UCS_OK;
}

static void send_request(channel_t *channel, const slice_t *slice)
{
    /* Not sooner, or the peer would wait for our half of the greeting until the channel's first step. */
    if (!channel->endpoint && !ucx_dial(channel->worker, channel->address, on_peer_failure, channel,
                                        &channel->endpoint, &channel->broken))
        return;
    channel->walk = walk_start(slice->grid);
    channel->received = 0;
    channel->header.shape = wire_encode(slice->grid, channel->body);
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        .flags = UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    ucs_status_ptr_t request =
        ucx.ucp_am_send_nbx(channel->endpoint, MESSAGE_REQUEST, &channel->header, sizeof channel->header,
                            channel->body, wire_bytes(channel->header.shape), &params);
    if (UCS_PTR_IS_PTR(request))
        ucx.ucp_request_free(request); /* it goes on; a reply or a failure tells how it ended */
    else
        ucx_check(UCS_PTR_STATUS(request), "ask the peer", &channel->broken);
}

static step_t step(void *state, int index, const slice_t *slice, bool first, bool patient,
                   fault_t *fault)
{
    channel_t *channel = &((channels_t *)state)->channel[index];
    channel->slice = slice;
    if (first && channel->broken.outcome == OK)
        send_request(channel, slice);
    /* Callbacks can run in a progress that reports no event, so look again after each. */
    for (bool idle = false; channel->received < slice->grid->bytes && channel->broken.outcome == OK;) {
        if (idle) {
            if (patient && ucx.ucp_worker_arm(channel->worker) == UCS_OK)
                ucx_sleep(channel->events, -1, TICK_MS, &channel->futile_wakes);
            break;
        }
        idle = !ucx.ucp_worker_progress(channel->worker);
        if (!idle)
            channel->futile_wakes = 0;
    }
    channel->slice = NULL;
    if (channel->broken.outcome == OK)
        return channel->received == slice->grid->bytes ? MOVED : PENDING;
    *fault = channel->broken;
    return BROKEN;
}

static void release(void *state)
{
    channels_t *all = state;
    for (int i = 0; all && i < all->count && all->channel[i].worker; i++) {
        channel_t *channel = &all->channel[i];
        void *closing = channel->endpoint ? ucx_hang_up(channel->endpoint) : NULL;
        while (closing && ucx.ucp_request_check_status(closing) == UCS_INPROGRESS)
            ucx.ucp_worker_progress(channel->worker);
        if (closing)
            ucx.ucp_request_free(closing);
        ucx.ucp_worker_destroy(channel->worker);
    }
    free(all);
}

reader_t *messages_reader(lane_t *lane, const char **addresses, int count, const uint8_t *token,
                          uint64_t slice_bytes, fault_t *fault)
{
    static const mover_t mover = {step, release};
    int channels = lane->streams + 1;
    channels_t *all = calloc(1, sizeof *all + channels * sizeof(channel_t));
    if (all)
        all->count = channels;
    for (int i = 0; all && i < channels; i++) {
        channel_t *channel = &all->channel[i];
        channel->address = addresses[i % count];
        memcpy(channel->header.token, token, TOKEN_BYTES);
        if (!ucx_worker(lane->contexts[0], MESSAGE_REPLY, on_reply, channel, &channel->worker, &channel->events, fault)) {
            release(all);
            return NULL;
        }
    }
    return reader_pool_start(&mover, all, channels, slice_bytes, fault);
}
