/* UCX, loaded at run time. A context carries one lane, so the lane we name is the one used. */
#pragma once
#include "core.h"

#include <ucp/api/ucp.h>

#define UCX_FUNCTIONS(X)                                                                         \
    X(ucp_get_version) X(ucp_config_read) X(ucp_config_modify) X(ucp_config_release)             \
    X(ucp_init_version) X(ucp_cleanup) X(ucp_mem_map) X(ucp_mem_unmap) X(ucp_rkey_pack)          \
    X(ucp_rkey_buffer_release) X(ucp_ep_rkey_unpack) X(ucp_rkey_destroy) X(ucp_worker_create)    \
    X(ucp_worker_destroy) X(ucp_worker_get_address) X(ucp_worker_release_address)                \
    X(ucp_worker_get_efd) X(ucp_worker_arm) X(ucp_worker_progress)                               \
    X(ucp_worker_set_am_recv_handler) X(ucp_am_send_nbx) X(ucp_get_nbx) X(ucp_ep_create)         \
    X(ucp_ep_close_nbx) X(ucp_request_check_status) X(ucp_request_free) X(ucs_status_string)

#define DECLARE(name) __typeof__(name) *name;
extern struct ucx_functions { UCX_FUNCTIONS(DECLARE) } ucx;
#undef DECLARE

#define TOKEN_BYTES 16
#define MAX_STREAMS 8

/* On TCP, UCX emulates gets without checking bounds, so that lane sends messages instead. A
   request is a token and extents. Their bytes come back in order, in as many replies as it takes. */
enum { MESSAGE_REQUEST = 1, MESSAGE_REPLY };
/* Padded so that, with UCX's 13 bytes in front and 24 behind, the pages lie on cache lines in the
   kernel's buffers. That only affects speed. */
typedef struct { uint64_t served, offset, padding[3]; } reply_header_t;
#define REPLY_LEAD_BYTES 51

typedef struct region {
    struct region *next;
    char *base;
    uint64_t size;
    uint8_t token[TOKEN_BYTES];
    ucp_mem_h handle; /* these three on one-sided lanes only */
    void *key;
    size_t key_bytes;
} region_t;

typedef struct lane lane_t;

/* ---- ucx_driver.c: a worker and the thread that drives it. Using the worker needs the lock. ---- */

typedef struct driver {
    lane_t *lane;
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t address_bytes;
    pthread_t thread;
    pthread_mutex_t lock;
    atomic_int lock_waiters;
    int worker_fd, wake_fd;
    bool running;
    int64_t poll_until; /* it does not sleep before then */
    /* A client's. Called before each progress; returns whether work waits for the network. */
    bool (*pump)(struct driver *);
    struct link *links;
} driver_t;

bool driver_start(driver_t *driver, lane_t *lane, ucp_am_recv_callback_t on_request, fault_t *fault);
void driver_lock(driver_t *driver);
void driver_unlock(driver_t *driver);
void driver_wake(driver_t *driver);
void driver_stop(driver_t *driver);

/* ---- ucx_lane.c ---- */

struct lane {
    ucp_context_h context;
    bool one_sided;
    int streams;
    /* Apart, so that UCX never merges our endpoint to a peer with that peer's endpoint to us. */
    driver_t servers[MAX_STREAMS], client;
    _Atomic(region_t *) regions; /* only ever added to, until the servers have stopped */
};

bool ucx_check(ucs_status_t status, const char *doing, fault_t *fault);
bool ucx_load(const char *path, unsigned version[3], fault_t *fault);
bool ucx_worker(lane_t *, unsigned message, ucp_am_recv_callback_t on_message_or_null,
                void *argument, ucp_worker_h *worker, int *events, fault_t *fault);
bool ucx_dial(ucp_worker_h, const void *address, ucp_err_handler_cb_t on_failure, void *argument,
              ucp_ep_h *endpoint, fault_t *fault);
/* Closes by force. Returns the request to wait for, if there is one. */
void *ucx_hang_up(ucp_ep_h endpoint);

/* `settings` holds names and values in turn, and ends with NULL. */
lane_t *lane_open(bool one_sided, int streams, const char **settings, fault_t *fault);
region_t *lane_register(lane_t *, char *base, uint64_t size, bool on_gpu, const uint8_t *token,
                        fault_t *fault);
/* The readers from messages_reader() must have been closed. */
void lane_close(lane_t *lane);

/* ---- ucx_gets.c ---- */

bool gets_start(lane_t *lane, fault_t *fault);
reader_t *gets_reader(lane_t *, const void *address, const void *key, uint64_t remote_base, fault_t *);
void gets_close_links(lane_t *lane);

/* ---- ucx_messages.c and ucx_server.c: the two ends of the TCP lane ---- */

reader_t *messages_reader(lane_t *, const char **addresses, int count, const uint8_t *token, fault_t *);
ucs_status_t serve_request(void *driver, const void *token, size_t token_bytes, void *extents,
                           size_t length, const ucp_am_recv_param_t *received);
