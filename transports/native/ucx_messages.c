/* Reads on UCX's TCP lane. Each channel has a worker of its own, which only a step drives, so
   nothing writes between steps. */
#include "ucx.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    ucp_worker_h worker;
    ucp_ep_h endpoint;
    int events;
    fault_t broken;
    const slice_t *slice; /* set during a step */
    size_t span;
    uint64_t within_span, received;
    extent_t extents[SLICE_SPANS];
} channel_t;

typedef struct { uint8_t token[TOKEN_BYTES]; int count; channel_t channel[]; } channels_t;

static void on_peer_failure(void *channel, ucp_ep_h endpoint, ucs_status_t status)
{
    ucx_check(status, "read from the peer", &((channel_t *)channel)->broken);
}

static void scatter(channel_t *channel, const char *data, size_t length)
{
    channel->received += length;
    while (length) {
        span_t span = slice_span(channel->slice, channel->span);
        uint64_t left = span.length - channel->within_span, taken = left < length ? left : length;
        copy_streaming(channel->slice->job->local + span.local + channel->within_span, data, taken);
        data += taken;
        length -= taken;
        channel->span += taken == left;
        channel->within_span = taken == left ? 0 : channel->within_span + taken;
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
    if (!header.served)
        fail(&channel->broken, FAILED,
             "the peer refused the read: it has no such region, or a span lies outside it");
    else if (header.offset != channel->received || length < REPLY_LEAD_BYTES ||
             length - REPLY_LEAD_BYTES > channel->slice->bytes - header.offset)
        fail(&channel->broken, FAILED, "the peer sent bytes that were not asked for");
    else
        scatter(channel, (char *)data + REPLY_LEAD_BYTES, length - REPLY_LEAD_BYTES);
    return UCS_OK;
}

static void send_request(channel_t *channel, const slice_t *slice, const uint8_t *token)
{
    channel->span = channel->within_span = channel->received = 0;
    for (size_t i = 0; i < slice->count; i++) {
        span_t span = slice_span(slice, i);
        channel->extents[i] = (extent_t){span.remote, span.length};
    }
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        .flags = UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    ucs_status_ptr_t request =
        ucx.ucp_am_send_nbx(channel->endpoint, MESSAGE_REQUEST, token, TOKEN_BYTES, channel->extents,
                            slice->count * sizeof(extent_t), &params);
    if (UCS_PTR_IS_PTR(request))
        ucx.ucp_request_free(request); /* it goes on; a reply or a failure tells how it ended */
    else
        ucx_check(UCS_PTR_STATUS(request), "ask the peer", &channel->broken);
}

static step_t step(void *state, int index, const slice_t *slice, bool first, bool patient,
                   fault_t *fault)
{
    channels_t *all = state;
    channel_t *channel = &all->channel[index];
    channel->slice = slice;
    if (first && channel->broken.outcome == OK)
        send_request(channel, slice, all->token);
    /* Callbacks can run in a progress that reports no event, so look again after each. */
    for (bool idle = false; channel->received < slice->bytes && channel->broken.outcome == OK;) {
        if (idle) {
            if (patient && ucx.ucp_worker_arm(channel->worker) == UCS_OK)
                poll(&(struct pollfd){channel->events, POLLIN, 0}, 1, TICK_MS);
            break;
        }
        idle = !ucx.ucp_worker_progress(channel->worker);
    }
    channel->slice = NULL;
    if (channel->broken.outcome == OK)
        return channel->received == slice->bytes ? MOVED : PENDING;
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
                          fault_t *fault)
{
    static const mover_t mover = {step, release, 8 * MIB};
    int channels = lane->streams + 1;
    channels_t *all = calloc(1, sizeof *all + channels * sizeof(channel_t));
    if (all) {
        all->count = channels;
        memcpy(all->token, token, TOKEN_BYTES);
    }
    for (int i = 0; all && i < channels; i++) {
        channel_t *channel = &all->channel[i];
        if (!ucx_worker(lane, MESSAGE_REPLY, on_reply, channel, &channel->worker, &channel->events, fault) ||
            !ucx_dial(channel->worker, addresses[i % count], on_peer_failure, channel,
                      &channel->endpoint, fault)) {
            release(all);
            return NULL;
        }
    }
    return crew_start(&mover, all, channels, fault);
}
