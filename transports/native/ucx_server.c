/* Answers read requests on the TCP lane. */
#include "ucx.h"

#include <stdlib.h>
#include <string.h>

/* A reply fits one of UCX's TCP segments and one of its vectored sends (see ucx_settings.py), so
   UCX neither gathers nor reassembles it. */
#define REPLY_BYTES (512 * KIB)
#define REPLY_IOVECS 128
#define LARGEST_REQUEST (16 * MIB)

typedef struct {
    region_t *region; /* NULL in a refusal */
    reply_header_t header;
    size_t count;
    ucp_dt_iov_t iovecs[REPLY_IOVECS + 2];
} reply_t;

static region_t *find_region(const lane_t *lane, const uint8_t *token)
{
    for (region_t *region = lane->regions; region; region = region->next) {
        uint8_t difference = 0; /* in constant time: the token is what grants a read */
        for (int i = 0; i < TOKEN_BYTES; i++)
            difference |= region->token[i] ^ token[i];
        if (!difference && region->is_open)
            return region;
    }
    return NULL;
}

static void free_reply(reply_t *reply)
{
    if (reply->region)
        reply->region->replies--;
    free(reply);
}

static void on_sent(void *request, ucs_status_t status, void *reply)
{
    free_reply(reply);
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
        reader, MESSAGE_REPLY, &reply->header, sizeof reply->header, reply->iovecs, reply->count, &params);
    if (!UCS_PTR_IS_PTR(request))
        free_reply(reply);
}

/* Without memory for a reply, none is sent, and the reader's deadline reports it. */
static void refuse(ucp_ep_h reader)
{
    static char nothing;
    reply_t *reply = calloc(1, sizeof *reply);
    if (!reply)
        return;
    reply->iovecs[reply->count++] = (ucp_dt_iov_t){&nothing, sizeof nothing};
    send_reply(reader, reply);
}

static void send_grid(ucp_ep_h reader, region_t *region, const grid_t *grid)
{
    static char lead[REPLY_LEAD_BYTES];
    walk_t walk = walk_start(grid);
    for (uint64_t sent = 0; sent < grid->bytes;) {
        reply_t *reply = malloc(sizeof *reply);
        if (!reply)
            return;
        reply->region = region;
        region->replies++;
        reply->header = (reply_header_t){true, sent};
        reply->iovecs[0] = (ucp_dt_iov_t){lead, sizeof lead};
        reply->count = 1;
        for (uint64_t end = lesser(sent + REPLY_BYTES, grid->bytes); sent < end && reply->count <= REPLY_IOVECS;) {
            struct iovec part = walk_take(&walk, REMOTE, region->memory, end - sent);
            reply->iovecs[reply->count++] = (ucp_dt_iov_t){part.iov_base, part.iov_len};
            sent += part.iov_len;
        }
        reply->iovecs[reply->count++] = (ucp_dt_iov_t){(void *)&region->is_open, sizeof region->is_open};
        send_reply(reader, reply);
    }
}

static grid_t *decode(const region_t *region, uint32_t shape, const void *data, size_t length)
{
    fault_t ignored;
    uint64_t *body = length && length == wire_bytes(shape) ? malloc(length) : NULL;
    if (!body)
        return NULL;
    memcpy(body, data, length); /* UCX does not align data */
    grid_t *grid = wire_decode(shape, body, region->memory->size, &ignored);
    free(body);
    return grid;
}

ucs_status_t serve_request(void *argument, const void *header_bytes, size_t header_length, void *data,
                           size_t length, const ucp_am_recv_param_t *received)
{
    driver_t *driver = argument;
    request_header_t header;
    if (header_length != sizeof header || !(received->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) ||
        (received->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        return UCS_OK;
    memcpy(&header, header_bytes, sizeof header);
    region_t *region = find_region(driver->lane, header.token);
    grid_t *grid = region ? decode(region, header.shape, data, length) : NULL;
    if (grid && grid->bytes <= LARGEST_REQUEST) {
        send_grid(received->reply_ep, region, grid);
        driver->poll_until = patience_after(grid->bytes);
    } else {
        refuse(received->reply_ep);
    }
    free(grid);
    return UCS_OK;
}
