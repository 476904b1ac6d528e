// What NVML says of NVLink. A device's handle is the number of its GPU on this host, plus one.
#include "stand_in.h"

#include <cstdio>
#include <cstring>

enum { SUCCESS, INVALID_ARGUMENT = 2, NOT_FOUND = 6, VERSION_MISMATCH = 25 };
struct FabricInfo { unsigned version; unsigned char cluster[16]; int status; unsigned clique; unsigned char state; unsigned health; };

extern "C" {

int nvmlInit_v2() { return SUCCESS; }
int nvmlShutdown() { return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *device) { return *device = index + 1, SUCCESS; }

int nvmlDeviceGetHandleByUUID(const char *name, intptr_t *device)
{
    unsigned number;
    if (sscanf(name, "GPU-%2x", &number) != 1 || number / GPUS != probe.host)
        return NOT_FOUND;
    return *device = number % GPUS + 1, SUCCESS;
}

int nvmlDeviceGetP2PStatus(intptr_t one, intptr_t other, int capability, int *status)
{
    const int NVLINK = 2, OK = 0, NOT_SUPPORTED = 5;
    *status = probe.has_only_pcie ? NOT_SUPPORTED : OK;
    return capability == NVLINK && one != other ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetGpuFabricInfoV(intptr_t, FabricInfo *info)
{
    const int COMPLETED = 3;
    if (info->version != 0x02000024)
        return VERSION_MISMATCH;
    *info = {info->version, {}, SUCCESS, (unsigned)probe.clique, COMPLETED};
    info->cluster[15] = probe.cluster; // It begins with zeros, as a UUID may.
    return SUCCESS;
}
}
