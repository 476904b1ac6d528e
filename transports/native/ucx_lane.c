/* Loading libucp, and a lane's context and registered memory. */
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

static bool create_context(lane_t *lane, const char **settings, fault_t *fault)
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
    ok = ok && ucx_check(ucx.ucp_init_version(major, minor, &params, config, &lane->context),
                         "start", fault);
    ucx.ucp_config_release(config);
    return ok;
}

lane_t *lane_open(bool one_sided, const char **settings, fault_t *fault)
{
    lane_t *lane = calloc(1, sizeof *lane);
    if (!lane) {
        fail(fault, FAILED, "no memory for a lane");
        return NULL;
    }
    lane->one_sided = one_sided;
    pthread_mutex_init(&lane->server.lock, NULL);
    pthread_mutex_init(&lane->client.lock, NULL);
    pthread_mutex_init(&lane->links_lock, NULL);
    if (create_context(lane, settings, fault) && server_start(lane, fault) &&
        client_start(lane, fault))
        return lane;
    lane_close(lane);
    free(lane);
    return NULL;
}

static void free_region(lane_t *lane, region_t *region)
{
    if (region->key)
        ucx.ucp_rkey_buffer_release(region->key);
    if (region->handle)
        ucx.ucp_mem_unmap(lane->context, region->handle);
    free(region);
}

static bool map_region(lane_t *lane, region_t *region, bool on_gpu, fault_t *fault)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = region->base,
        .length = region->size,
        .memory_type = on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST,
    };
    return ucx_check(ucx.ucp_mem_map(lane->context, &params, &region->handle),
                     "register the memory", fault) &&
           ucx_check(ucx.ucp_rkey_pack(lane->context, region->handle, &region->key,
                                       &region->key_bytes),
                     "pack a remote key", fault);
}

region_t *lane_register(lane_t *lane, char *base, uint64_t size, bool on_gpu, const uint8_t *token,
                        fault_t *fault)
{
    region_t *region = calloc(1, sizeof *region);
    if (!region) {
        fail(fault, FAILED, "no memory for a region");
        return NULL;
    }
    *region = (region_t){.base = base, .size = size};
    memcpy(region->token, token, TOKEN_BYTES);
    if (lane->one_sided && !map_region(lane, region, on_gpu, fault)) {
        free_region(lane, region);
        return NULL;
    }
    driver_lock(&lane->server);
    region->next = lane->regions;
    lane->regions = region;
    driver_unlock(&lane->server);
    return region;
}

void lane_close(lane_t *lane)
{
    if (!lane->context)
        return;
    client_close_links(lane);
    driver_stop(&lane->client);
    if (lane->address)
        ucx.ucp_worker_release_address(lane->server.worker, lane->address);
    driver_stop(&lane->server);
    for (region_t *region; (region = lane->regions);) {
        lane->regions = region->next;
        free_region(lane, region);
    }
    ucx.ucp_cleanup(lane->context);
    lane->context = NULL;
}
