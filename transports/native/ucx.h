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
   request is a token and a slice. Its bytes come back in order, in as many replies as it takes. */
enum { MESSAGE_REQUEST = 1, MESSAGE_REPLY };
typedef struct { uint8_t token[TOKEN_BYTES]; uint32_t shape; } request_header_t;
/* Padded so that, with UCX's 13 bytes in front and 24 behind, the pages lie on cache lines in the
   kernel's buffers. That only affects speed. */
typedef struct { uint64_t served, offset, padding[3]; } reply_header_t;
#define REPLY_LEAD_BYTES 51

typedef struct { void *bytes; size_t size; } remote_key_t;

typedef struct region {
    struct region *next;
    memory_t *memory; /* a copy of its own, whose buffers carry this lane's handles */
    uint8_t token[TOKEN_BYTES];
    /* A reply to a frozen reader can wait in UCX until after the region has closed. So each reply
       ends with this byte, which the kernel reads after the pages. */
    _Atomic uint8_t is_open;
    atomic_int replies;
    remote_key_t keys[]; /* on one-sided lanes, one for each buffer */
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

/* Sleeps until the armed worker has news, `wake_fd` is readable, or the time is up. Either may be
   -1. `futile_wakes` counts the calls since the worker last made progress; the caller resets it. */
void ucx_sleep(int worker_fd, int wake_fd, int timeout_ms, int *futile_wakes);
bool driver_start(driver_t *driver, lane_t *lane, ucp_am_recv_callback_t on_request, fault_t *fault);
void driver_lock(driver_t *driver);
void driver_unlock(driver_t *driver);
void driver_wake(driver_t *driver);
void driver_stop(driver_t *driver);

/* ---- ucx_lane.c ---- */

struct lane {
    ucp_context_h context;
    bool one_sided;
    int streams, server_count;
    /* Apart, so that UCX never merges our endpoint to a peer with that peer's endpoint to us.
       Only one-sided lanes have clients, which start with the first link. */
    driver_t servers[MAX_STREAMS], clients[MAX_STREAMS];
    region_t *regions; /* changing the list needs the lock of every server */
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
region_t *lane_register(lane_t *, const memory_t *, bool on_gpu, const uint8_t *token, fault_t *fault);
/* Stops serving it. False: replies still point into its memory, so keep that and call again later. */
bool lane_unregister(lane_t *lane, region_t *region);
/* The readers from messages_reader() must have been closed. */
void lane_close(lane_t *lane);

/* ---- ucx_gets.c ---- */

/* `keys` has one for each buffer of `remote`. Only one thread at a time may call this. */
reader_t *gets_reader(lane_t *, const void *address, const memory_t *remote, const char **keys,
                      int lifeline, fault_t *);
void gets_close_links(driver_t *client);

/* ---- ucx_messages.c and ucx_server.c: the two ends of the TCP lane ---- */

/* The addresses must last as long as the reader. */
reader_t *messages_reader(lane_t *, const char **addresses, int count, const uint8_t *token,
                          uint64_t slice_bytes, fault_t *);
ucs_status_t serve_request(void *driver, const void *header, size_t header_bytes, void *body,
                           size_t length, const ucp_am_recv_param_t *received);
