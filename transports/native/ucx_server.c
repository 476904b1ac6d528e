/* Answers read requests on the TCP lane. */
#include "ucx.h"

#include <stdlib.h>
#include <string.h>

/* A reply fits one of UCX's TCP segments and one of its vectored sends (see ucx_settings.py), so
   UCX neither gathers nor reassembles it. */
#define REPLY_BYTES (512 * KIB)
#define REPLY_PIECES 128
#define LARGEST_REQUEST (16 * MIB)

typedef struct { reply_header_t header; size_t count; ucp_dt_iov_t pieces[REPLY_PIECES]; } reply_t;

static const region_t *find_region(const lane_t *lane, const uint8_t *token)
{
    for (region_t *region = lane->regions; region; region = region->next) {
        uint8_t difference = 0; /* in constant time: the token is what grants a read */
        for (int i = 0; i < TOKEN_BYTES; i++)
            difference |= region->token[i] ^ token[i];
        if (!difference)
            return region;
    }
    return NULL;
}

static void on_sent(void *request, ucs_status_t status, void *reply)
{
    free(reply);
    ucx.ucp_request_free(request);
}

static void send_reply(ucp_ep_h reader, reply_t *reply)
{
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_FLAGS |
                        UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        .cb.send = on_sent,
        .user_data = reply,
        .datatype = ucp_dt_make_iov(),
        .flags = UCP_AM_SEND_FLAG_EAGER,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    ucs_status_ptr_t request = ucx.ucp_am_send_nbx(
        reader, MESSAGE_REPLY, &reply->header, sizeof reply->header, reply->pieces, reply->count, &params);
    if (!UCS_PTR_IS_PTR(request))
        free(reply);
}

/* Their bytes in all, or 0 if they are not to be served. */
static uint64_t measure(const region_t *region, const extent_t *extents, size_t count)
{
    uint64_t bytes = 0;
    for (size_t i = 0; region && i < count; i++)
        if (!extent_fits(extents[i], region->size) || (bytes += extents[i].length) > LARGEST_REQUEST)
            return 0;
    return bytes;
}

ucs_status_t serve_request(void *argument, const void *token, size_t token_bytes, void *data,
                           size_t length, const ucp_am_recv_param_t *received)
{
    static char lead[REPLY_LEAD_BYTES];
    driver_t *driver = argument;
    extent_t extents[SLICE_SPANS], *next = extents;
    if (token_bytes != TOKEN_BYTES || length > sizeof extents ||
        !(received->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) ||
        (received->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        return UCS_OK;
    memcpy(extents, data, length); /* UCX does not align data */
    const region_t *region = find_region(driver->lane, token);
    uint64_t total = measure(region, extents, length / sizeof(extent_t)), sent = 0;
    do {
        reply_t *reply = malloc(sizeof *reply);
        if (!reply)
            return UCS_OK; /* the reader's deadline reports it */
        reply->header = (reply_header_t){total > 0, sent};
        reply->pieces[0] = (ucp_dt_iov_t){lead, sizeof lead};
        reply->count = 1;
        for (uint64_t room = REPLY_BYTES; room && sent < total && reply->count < REPLY_PIECES;) {
            uint64_t taken = next->length < room ? next->length : room;
            reply->pieces[reply->count++] = (ucp_dt_iov_t){region->base + next->offset, taken};
            room -= taken;
            sent += taken;
            next->offset += taken;
            if (!(next->length -= taken))
                next++;
        }
        send_reply(received->reply_ep, reply);
    } while (sent < total);
    driver->poll_until = patience_after(total);
    return UCS_OK;
}
