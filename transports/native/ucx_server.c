/* Answers read requests on the TCP lane. On one-sided lanes it only accepts connections. */
#include "ucx.h"

#include <stdlib.h>
#include <string.h>

typedef struct { reply_header_t header; ucp_dt_iov_t pieces[]; } reply_t;

static void on_sent(void *request, ucs_status_t status, void *reply)
{
    free(reply);
    ucx.ucp_request_free(request);
}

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

static bool gather(reply_t *reply, const region_t *region, const char *extents, size_t count)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        extent_t extent;
        memcpy(&extent, extents + i * sizeof extent, sizeof extent); /* UCX does not align data */
        if (!extent_fits(extent, region->size) || (bytes += extent.length) > REPLY_BYTES)
            return false;
        reply->pieces[i] = (ucp_dt_iov_t){region->base + extent.offset, extent.length};
    }
    return true;
}

static ucs_status_t on_request(void *lane, const void *header_bytes, size_t header_length,
                               void *data, size_t length, const ucp_am_recv_param_t *received)
{
    request_header_t header;
    size_t count = length / sizeof(extent_t);
    if (header_length != sizeof header || count > SLICE_SPANS ||
        !(received->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) ||
        (received->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        return UCS_OK;
    memcpy(&header, header_bytes, sizeof header);
    reply_t *reply = malloc(sizeof *reply + count * sizeof(ucp_dt_iov_t));
    if (!reply)
        return UCS_OK; /* the reader's deadline reports it */
    const region_t *region = find_region(lane, header.token);
    bool served = region && count && gather(reply, region, data, count);
    reply->header = (reply_header_t){header.flight, served};
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_FLAGS |
                        UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        .cb.send = on_sent,
        .user_data = reply,
        .datatype = served ? ucp_dt_make_iov() : ucp_dt_make_contig(1),
        .flags = UCP_AM_SEND_FLAG_EAGER,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    ucs_status_ptr_t request =
        ucx.ucp_am_send_nbx(received->reply_ep, MESSAGE_REPLY, &reply->header, sizeof reply->header,
                            reply->pieces, served ? count : 0, &params);
    if (!UCS_PTR_IS_PTR(request))
        free(reply);
    return UCS_OK;
}

bool server_start(lane_t *lane, fault_t *fault)
{
    driver_t *server = &lane->server;
    if (!driver_start(server, lane->context, MESSAGE_REQUEST, lane->one_sided ? NULL : on_request,
                      lane, fault))
        return false;
    driver_lock(server);
    ucs_status_t status =
        ucx.ucp_worker_get_address(server->worker, &lane->address, &lane->address_bytes);
    driver_unlock(server);
    return ucx_check(status, "tell its address", fault);
}
