#include "gpu.h"

#include <dlfcn.h>

struct cuda_functions cuda;
static int (*name_error)(int status, const char **name);

bool cuda_load(fault_t *fault)
{
    if (name_error)
        return true;
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail(fault, FAILED, "%s", dlerror());
#define LOOK_UP(name, ...)                    \
    if (!(cuda.name = dlsym(library, #name))) \
        return fail(fault, FAILED, "CUDA's driver has no %s", #name);
    CUDA_FUNCTIONS(LOOK_UP)
    name_error = dlsym(library, "cuGetErrorName");
    return name_error || fail(fault, FAILED, "CUDA's driver has no cuGetErrorName");
}

bool cuda_check(int status, const char *doing, fault_t *fault)
{
    if (status == 0)
        return true;
    const char *name = NULL;
    name_error(status, &name);
    return fail(fault, FAILED, "CUDA could not %s: %s", doing, name ? name : "an unknown error");
}
