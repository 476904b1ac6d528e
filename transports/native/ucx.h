/* UCX, loaded at run time. A context carries one rail of one lane: UCX itself would give all small
   gets to its first device. */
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
    X(ucp_ep_query)                                                                              \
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

/* What one rail has made of one buffer: a handle for our own gets, and a key for peers. */
typedef struct { ucp_mem_h handle; void *key; size_t key_bytes; } mapping_t;

typedef struct region {
    struct region *next;
    memory_t *memory; /* a copy of its own, in which each buffer's handle is its first mapping */
    uint8_t token[TOKEN_BYTES];
    /* A reply to a frozen reader can wait in UCX until after the region has closed. So each reply
       ends with this byte, which the kernel reads after the pages. */
    _Atomic uint8_t is_open;
    atomic_int replies;
    mapping_t mappings[]; /* on one-sided lanes, each buffer has one for each rail */
} region_t;

typedef struct lane lane_t;

/* ---- ucx_driver.c: a worker and the thread that drives it. Using the worker needs the lock. ---- */

typedef struct driver {
    lane_t *lane;
    int rail;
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
    bool must_poll; /* the pump sets this while it waits for a transport that has no events */
    struct link *links;
    int link_count;
    int gets; /* those of all its links that UCX has not completed */
} driver_t;

/* Sleeps until the armed worker has news, `wake_fd` is readable, or the time is up. Either may be
   -1. `futile_wakes` counts the calls since the worker last made progress; the caller resets it. */
void ucx_sleep(int worker_fd, int wake_fd, int timeout_ms, int *futile_wakes);
bool driver_start(driver_t *driver, lane_t *lane, int rail, ucp_am_recv_callback_t on_request, fault_t *fault);
void driver_lock(driver_t *driver);
void driver_unlock(driver_t *driver);
void driver_wake(driver_t *driver);
void driver_stop(driver_t *driver);

/* ---- ucx_lane.c ---- */

struct lane {
    ucp_context_h contexts[MAX_STREAMS];
    bool one_sided, is_open;
    int rails, streams, server_count;
    /* Apart, so that UCX never merges our endpoint to a peer with that peer's endpoint to us.
       Only one-sided lanes have clients, which start with the first link. */
    driver_t servers[MAX_STREAMS], clients[MAX_STREAMS];
    region_t *regions; /* changing the list needs the lock of every server */
};

bool ucx_check(ucs_status_t status, const char *doing, fault_t *fault);
bool ucx_load(const char *path, unsigned version[3], fault_t *fault);
bool ucx_worker(ucp_context_h, unsigned message, ucp_am_recv_callback_t on_message_or_null,
                void *argument, ucp_worker_h *worker, int *events, fault_t *fault);
bool ucx_dial(ucp_worker_h, const void *address, ucp_err_handler_cb_t on_failure, void *argument,
              ucp_ep_h *endpoint, fault_t *fault);
/* Closes by force. Returns the request to wait for, if there is one. */
void *ucx_hang_up(ucp_ep_h endpoint);

/* Each rail's settings are names and values in turn, and end with NULL. Several rails each have
   one stream. */
#define MAX_SETTINGS 32
typedef const char *settings_t[2 * MAX_SETTINGS + 1];
lane_t *lane_open(bool one_sided, int streams, settings_t *settings, int rails, fault_t *fault);
region_t *lane_register(lane_t *, const memory_t *, bool on_gpu, const uint8_t *token, fault_t *fault);
/* Stops serving it. False: replies still point into its memory, so keep that and call again later. */
bool lane_unregister(lane_t *lane, region_t *region);
/* The readers from messages_reader() must have been closed. */
void lane_close(lane_t *lane);

/* ---- ucx_gets.c ---- */

typedef struct {
    int rails;
    const char **addresses; /* one for each of its rails */
    const char **keys; /* for each buffer of `memory`, one for each rail */
    const memory_t *memory;
    int lifeline;
} source_t;

/* Only one thread at a time may call this. Gets over `eventless`, a transport, are polled for. */
reader_t *gets_reader(lane_t *, const source_t *, const char *eventless, fault_t *);
/* The transports that UCX has chosen for one of the reader's links, each followed by a space.
   NULL after the last link. */
const char *gets_transports(const reader_t *, int link);
void gets_close_links(driver_t *client);

/* ---- ucx_messages.c and ucx_server.c: the two ends of the TCP lane ---- */

/* The addresses must last as long as the reader. */
reader_t *messages_reader(lane_t *, const char **addresses, int count, const uint8_t *token,
                          uint64_t slice_bytes, fault_t *);
ucs_status_t serve_request(void *driver, const void *header, size_t header_bytes, void *body,
                           size_t length, const ucp_am_recv_param_t *received);
