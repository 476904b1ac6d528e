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

/* On TCP, UCX emulates gets without checking bounds, so that lane sends these messages instead. */
enum { MESSAGE_REQUEST = 1, MESSAGE_REPLY };
typedef struct { uint64_t flight; uint8_t token[TOKEN_BYTES]; } request_header_t;
typedef struct { uint64_t flight, served; } reply_header_t;
/* A reply fits one of UCX's TCP segments, so UCX never has to reassemble it. */
#define REPLY_BYTES (512 * KIB)

typedef struct region {
    struct region *next;
    char *base;
    uint64_t size;
    uint8_t token[TOKEN_BYTES];
    ucp_mem_h handle; /* these three on one-sided lanes only */
    void *key;
    size_t key_bytes;
} region_t;

/* A UCX worker and the thread that drives it. Any use of the worker needs the lock. */
typedef struct driver {
    ucp_worker_h worker;
    pthread_t thread;
    pthread_mutex_t lock;
    atomic_int lock_waiters;
    int worker_fd, wake_fd;
    bool running;
    /* Called before each progress. Returns whether there is work that waits for the network. */
    bool (*pump)(struct driver *);
    struct link *links;
} driver_t;

bool driver_start(driver_t *driver, ucp_context_h context, unsigned message,
                  ucp_am_recv_callback_t on_message, void *argument, fault_t *fault);
void driver_lock(driver_t *driver);
void driver_unlock(driver_t *driver);
void driver_wake(driver_t *driver);
void driver_stop(driver_t *driver);

typedef struct {
    ucp_context_h context;
    bool one_sided;
    /* Apart, so that UCX never merges our endpoint to a peer with that peer's endpoint to us. */
    driver_t server, client;
    region_t *regions; /* guarded by the server's lock */
    pthread_mutex_t links_lock;
    struct link *open_links;
    ucp_address_t *address;
    size_t address_bytes;
} lane_t;

bool ucx_check(ucs_status_t status, const char *doing, fault_t *fault);
bool ucx_load(const char *path, unsigned version[3], fault_t *fault);
/* `settings` holds names and values in turn, and ends with NULL. */
lane_t *lane_open(bool one_sided, const char **settings, fault_t *fault);
region_t *lane_register(lane_t *, char *base, uint64_t size, bool on_gpu, const uint8_t *token,
                        fault_t *fault);
void lane_close(lane_t *lane);

bool server_start(lane_t *lane, fault_t *fault);

bool client_start(lane_t *lane, fault_t *fault);
/* `key` is a packed remote key on a one-sided lane, and the region's token otherwise. */
reader_t *client_connect(lane_t *, const void *address, const void *key, uint64_t remote_base,
                         fault_t *fault);
void client_close_links(lane_t *lane);
