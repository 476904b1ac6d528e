// Devices, contexts, and finding functions by name.
#include "stand_in.h"

#define CAPTURE_MODE CUstreamCaptureMode
#include "native/cuda_driver.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <string>
#include <type_traits>
#include <vector>

// The C core declares the driver's functions by itself.
#define CHECK(name, ...) static_assert(std::is_same_v<decltype(name), CUresult(__VA_ARGS__)>);
CUDA_FUNCTIONS(CHECK)
static_assert(+CUDA_NOT_READY == +CUDA_ERROR_NOT_READY && +CUDA_STREAM_NON_BLOCKING == +CU_STREAM_NON_BLOCKING &&
              +CUDA_EVENT_BLOCKING_SYNC == +CU_EVENT_BLOCKING_SYNC &&
              +CUDA_EVENT_DISABLE_TIMING == +CU_EVENT_DISABLE_TIMING && sizeof(CUresult) == sizeof(int) &&
              +CUDA_CAPTURE_MODE_RELAXED == +CU_STREAM_CAPTURE_MODE_RELAXED && sizeof(CAPTURE_MODE) == sizeof(int));

Probe probe;
static CUctx_st contexts[GPUS];
static bool is_initialized;
static thread_local std::vector<CUcontext> stack;
static thread_local std::string calls;
static thread_local bool lists_calls;

void count_call(const char *name)
{
    if (lists_calls)
        calls.append(name).append(" ");
}

CUcontext current_context() { return stack.empty() ? nullptr : stack.back(); }

CUresult violate(const char *what, CUresult status)
{
    fprintf(stderr, "The GPU stand-in objects: %s\n", what);
    snprintf(probe.violation, sizeof probe.violation, "%s", what);
    return status;
}

int gpu_with_ordinal(int ordinal)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && strcmp(visible, "1,0") == 0 ? 1 - ordinal : ordinal;
}

extern "C" {

// Returns the calls that this thread has made since it last asked, and whether to go on listing.
const char *stand_in_calls(int goes_on)
{
    static thread_local std::string listed;
    listed = std::move(calls);
    calls.clear();
    lists_calls = goes_on;
    return listed.c_str();
}

CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t, CUdriverProcAddressQueryResult *)
{
    Dl_info self;
    dladdr((void *)stand_in_calls, &self);
    void *library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(library, (std::string(name) + "_v2").c_str());
    *function = *function ? *function : dlsym(library, name);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult status, const char **name)
{
    *name = status == CUDA_ERROR_LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED" : "CUDA_ERROR_INVALID_VALUE";
    return CUDA_SUCCESS;
}

// NVRTC asks for this, to reach the driver's cache of compiled code.
CUresult cuGetExportTable(const void **, const CUuuid *) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuInit(unsigned) { return is_initialized = true, CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = probe.has_cuda_12 ? 12080 : CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = GPUS, is_initialized ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED; }

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    *device = ordinal;
    return !is_initialized ? CUDA_ERROR_NOT_INITIALIZED : ordinal < GPUS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device)
{
    memset(uuid, probe.host * GPUS + gpu_with_ordinal(device), sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *name, int length, CUdevice device)
{
    snprintf(name, length, "0000:%s:00.0", gpu_with_ordinal(device) ? "C1" : "1B");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice)
{
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = 9, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = 0, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = 20, CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    *context = &contexts[device];
    if (!contexts[device].is_active.exchange(true)) {
        contexts[device].gpu = gpu_with_ordinal(device);
        contexts[device].default_stream = new_stream(*context, 0);
        probe.contexts |= 1 << device;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
    *flags = 0;
    *active = contexts[device].is_active;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    CALL();
    stack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    CALL_IN_CONTEXT();
    *context = stack.back();
    stack.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    CALL_IN_CONTEXT();
    *module = (CUmodule)current_context();
    return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    CALL_IN_CONTEXT();
    *function = (CUfunction)module;
    return strcmp(name, "copy_grid") ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}
}
