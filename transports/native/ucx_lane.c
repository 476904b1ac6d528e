/* Loading libucp, and a lane's contexts, workers and registered memory. */
#include "ucx.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

struct ucx_functions ucx;

bool ucx_check(ucs_status_t status, const char *doing, fault_t *fault)
{
    return status == UCS_OK ||
           fail(fault, FAILED, "UCX could not %s: %s", doing, ucx.ucs_status_string(status));
}

bool ucx_load(const char *path, unsigned version[3], fault_t *fault)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail(fault, FAILED, "%s", dlerror());
    struct ucx_functions found;
#define LOOK_UP(name)                          \
    if (!(found.name = dlsym(library, #name))) \
        return fail(fault, FAILED, "%s has no %s", path, #name);
    UCX_FUNCTIONS(LOOK_UP)
    ucx = found;
    ucx.ucp_get_version(&version[0], &version[1], &version[2]);
    return true;
}

bool ucx_worker(ucp_context_h context, unsigned message, ucp_am_recv_callback_t on_message, void *argument,
                ucp_worker_h *worker, int *events, fault_t *fault)
{
    ucp_worker_params_t params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = UCS_THREAD_MODE_SERIALIZED,
    };
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = message,
        .cb = on_message,
        .arg = argument,
    };
    return ucx_check(ucx.ucp_worker_create(context, &params, worker), "create a worker", fault) &&
           ucx_check(ucx.ucp_worker_get_efd(*worker, events), "wait for events", fault) &&
           (!on_message ||
            ucx_check(ucx.ucp_worker_set_am_recv_handler(*worker, &handler), "receive messages", fault));
}

bool ucx_dial(ucp_worker_h worker, const void *address, ucp_err_handler_cb_t on_failure,
              void *argument, ucp_ep_h *endpoint, fault_t *fault)
{
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = address,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {on_failure, argument},
    };
    return ucx_check(ucx.ucp_ep_create(worker, &params, endpoint), "reach the peer", fault);
}

void *ucx_hang_up(ucp_ep_h endpoint)
{
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                  .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucs_status_ptr_t request = ucx.ucp_ep_close_nbx(endpoint, &params);
    return UCS_PTR_IS_PTR(request) ? request : NULL;
}

static bool create_context(lane_t *lane, int rail, const char **settings, fault_t *fault)
{
    ucp_config_t *config;
    if (!ucx_check(ucx.ucp_config_read(NULL, NULL, &config), "read its UCX_* settings", fault))
        return false;
    bool ok = true;
    for (; ok && *settings; settings += 2)
        ok = ucx_check(ucx.ucp_config_modify(config, settings[0], settings[1]), "take a setting",
                       fault);
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = UCP_FEATURE_WAKEUP | (lane->one_sided ? UCP_FEATURE_RMA : UCP_FEATURE_AM),
        .mt_workers_shared = 1,
    };
    unsigned major, minor, release;
    ucx.ucp_get_version(&major, &minor, &release);
    /* Field masks keep the structures compatible across 1.x, so claim the loaded version. */
    ok = ok && ucx_check(ucx.ucp_init_version(major, minor, &params, config, &lane->contexts[rail]),
                         "start", fault);
    ucx.ucp_config_release(config);
    return ok;
}

lane_t *lane_open(bool one_sided, int streams, settings_t *settings, int rails, fault_t *fault)
{
    lane_t *lane = calloc(1, sizeof *lane);
    if (!lane) {
        fail(fault, FAILED, "no memory for a lane");
        return NULL;
    }
    lane->one_sided = one_sided;
    lane->is_open = true;
    lane->rails = rails;
    lane->streams = rails > 1 ? rails : lesser(greater(streams, 1), MAX_STREAMS);
    lane->server_count = one_sided ? rails : lane->streams; /* for gets, it only accepts connections */
    for (int i = 0; i < MAX_STREAMS; i++) {
        pthread_mutex_init(&lane->servers[i].lock, NULL);
        pthread_mutex_init(&lane->clients[i].lock, NULL);
    }
    bool ok = true;
    for (int rail = 0; ok && rail < rails; rail++)
        ok = create_context(lane, rail, settings[rail], fault);
    for (int i = 0; ok && i < lane->server_count; i++)
        ok = driver_start(&lane->servers[i], lane, i % rails, one_sided ? NULL : serve_request, fault);
    if (ok)
        return lane;
    lane_close(lane);
    free(lane);
    return NULL;
}

static void free_region(lane_t *lane, region_t *region)
{
    for (size_t i = 0; i < region->memory->count * lane->rails; i++) {
        if (region->mappings[i].key)
            ucx.ucp_rkey_buffer_release(region->mappings[i].key);
        if (region->mappings[i].handle)
            ucx.ucp_mem_unmap(lane->contexts[i % lane->rails], region->mappings[i].handle);
    }
    memory_drop(region->memory);
    free(region);
}

static bool map_buffer(ucp_context_h context, const buffer_t *buffer, mapping_t *mapping, bool on_gpu, fault_t *fault)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = buffer->address,
        .length = buffer[1].start - buffer->start,
        .memory_type = on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST,
    };
    ucp_mem_h handle;
    if (!ucx_check(ucx.ucp_mem_map(context, &params, &handle), "register the memory", fault))
        return false;
    mapping->handle = handle;
    return ucx_check(ucx.ucp_rkey_pack(context, handle, &mapping->key, &mapping->key_bytes), "pack a remote key",
                     fault);
}

static void for_each_server(lane_t *lane, void (*act)(driver_t *))
{
    for (int i = 0; i < lane->server_count; i++)
        act(&lane->servers[i]);
}

region_t *lane_register(lane_t *lane, const memory_t *memory, bool on_gpu, const uint8_t *token, fault_t *fault)
{
    region_t *region = calloc(1, sizeof *region + memory->count * lane->rails * sizeof(mapping_t));
    if (!region || !(region->memory = memory_copy(memory))) {
        free(region);
        fail(fault, FAILED, "no memory for a region");
        return NULL;
    }
    memcpy(region->token, token, TOKEN_BYTES);
    region->is_open = true;
    for (size_t i = 0; lane->one_sided && i < memory->count * lane->rails; i++) {
        buffer_t *buffer = &region->memory->buffers[i / lane->rails];
        buffer->handle = &region->mappings[i - i % lane->rails];
        if (!map_buffer(lane->contexts[i % lane->rails], buffer, &region->mappings[i], on_gpu, fault)) {
            free_region(lane, region);
            return NULL;
        }
    }
    for_each_server(lane, driver_lock);
    region->next = lane->regions;
    lane->regions = region;
    for_each_server(lane, driver_unlock);
    return region;
}

bool lane_unregister(lane_t *lane, region_t *region)
{
    for_each_server(lane, driver_lock);
    region->is_open = false;
    bool is_unused = region->replies == 0;
    region_t **place = &lane->regions;
    while (*place != region)
        place = &(*place)->next;
    if (is_unused)
        *place = region->next;
    for_each_server(lane, driver_unlock);
    if (is_unused)
        free_region(lane, region);
    return is_unused;
}

void lane_close(lane_t *lane)
{
    if (!lane->is_open)
        return;
    for (int i = 0; i < lane->streams; i++) {
        gets_close_links(&lane->clients[i]);
        driver_stop(&lane->clients[i]);
    }
    for_each_server(lane, driver_stop);
    for (region_t *region; (region = lane->regions);) {
        lane->regions = region->next;
        free_region(lane, region);
    }
    for (int rail = 0; rail < lane->rails && lane->contexts[rail]; rail++)
        ucx.ucp_cleanup(lane->contexts[rail]);
    lane->is_open = false;
}
