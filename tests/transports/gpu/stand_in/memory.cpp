// Device memory, sharing it between processes, and pinning host memory.
#include "stand_in.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fcntl.h>
#include <map>
#include <mutex>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <vector>

constexpr size_t GRANULE = 2 << 20;
constexpr int ANY_GPU = -1, NO_GPU = -2;

// The first five are emulated.py's kinds of allocation.
enum Kind { LEGACY, FILE_VMM, FABRIC_VMM, PRIVATE_VMM, BOTH_VMM, IMPORTED, PINNED, TABLES };
struct Range { uint64_t size; Kind kind; int gpu; bool is_writable; int file; };
struct Token { int pid, file, host, cluster, clique; };

static std::mutex &mutex = *new std::mutex;
static auto &ranges = *new std::map<uint64_t, Range>; // by device address
static auto &kinds_of_handles = *new std::map<int, Kind>;
struct Pin { uint64_t size, on_device; };
static auto &pins = *new std::map<uint64_t, Pin>; // by host address
#define LOCKED() std::lock_guard<std::mutex> lock(mutex)

static void *on_host(uint64_t address) { return (void *)(address ^ ON_DEVICE); }

template <typename Value> static std::pair<const uint64_t, Value> *find_in(std::map<uint64_t, Value> &map, uint64_t address)
{
    auto after = map.upper_bound(address);
    if (after == map.begin())
        return nullptr;
    --after;
    return address - after->first < after->second.size ? &*after : nullptr;
}

static std::pair<const uint64_t, Range> *range_at(uint64_t address) { return find_in(ranges, address); }

bool is_reachable(int gpu, uint64_t address, uint64_t size, bool for_writing)
{
    LOCKED();
    for (uint64_t end = address + size; address < end;) {
        auto *found = range_at(address);
        if (!found || (found->second.gpu != gpu && found->second.gpu != ANY_GPU) ||
            (for_writing && !found->second.is_writable))
            return false;
        address = found->first + found->second.size;
    }
    return true;
}

bool is_pinned_table(const void *address)
{
    LOCKED();
    auto *found = range_at((uint64_t)address | ON_DEVICE);
    return found && found->second.kind == TABLES;
}

static uint64_t reserve(size_t size)
{
    return (uint64_t)mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) | ON_DEVICE;
}

static size_t size_of(int file)
{
    struct stat status;
    fstat(file, &status);
    return status.st_size;
}

static int open_token(const void *handle)
{
    Token token;
    char path[64];
    memcpy(&token, handle, sizeof token);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", token.pid, token.file);
    return open(path, O_RDONLY | O_CLOEXEC);
}

static void write_token(void *handle, int file)
{
    Token token = {getpid(), file, probe.host, probe.cluster, probe.clique};
    memcpy(handle, &token, sizeof token);
}

static int handle_types_of(Kind kind)
{
    return (kind == FILE_VMM || kind == BOTH_VMM ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0) |
           (kind == FABRIC_VMM || kind == BOTH_VMM ? CU_MEM_HANDLE_TYPE_FABRIC : 0);
}

extern "C" {

// VMM memory is a run of allocations of one granule each.
uint64_t stand_in_allocate(size_t size, int kind)
{
    LOCKED();
    size = (size + GRANULE - 1) / GRANULE * GRANULE;
    uint64_t base = reserve(size), piece = kind == LEGACY ? size : GRANULE;
    for (uint64_t start = base; start < base + size; start += piece) {
        int file = memfd_create("gpu", MFD_CLOEXEC);
        if (ftruncate(file, piece) != 0)
            abort();
        mmap(on_host(start), piece, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
        ranges[start] = {piece, (Kind)kind, current_context()->gpu, true, file};
    }
    return base;
}

void stand_in_free(uint64_t base, size_t size)
{
    LOCKED();
    for (auto at = ranges.find(base); at != ranges.end() && at->first < base + size; at = ranges.erase(at)) {
        munmap(on_host(at->first), at->second.size);
        close(at->second.file);
    }
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size)
{
    CALL_IN_CONTEXT();
    *address = stand_in_allocate(size, LEGACY);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address)
{
    CALL_IN_CONTEXT();
    stand_in_free(address, 1);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
    CALL_IN_CONTEXT();
    LOCKED();
    auto *found = range_at(address);
    if (!found)
        return CUDA_ERROR_NOT_FOUND;
    *base = found->first;
    *size = found->second.size;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    CALL_IN_CONTEXT();
    LOCKED();
    if (attribute != CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE || !range_at(address))
        return CUDA_ERROR_INVALID_VALUE;
    *(bool *)value = range_at(address)->second.kind == LEGACY;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr address)
{
    CALL();
    LOCKED();
    auto *found = range_at(address);
    bool is_on_gpu = found && found->second.gpu >= 0, is_pinned = find_in(pins, address);
    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned *)values[i] = is_on_gpu ? CU_MEMORYTYPE_DEVICE : is_pinned ? CU_MEMORYTYPE_HOST : 0;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *(int *)values[i] = is_on_gpu ? gpu_with_ordinal(found->second.gpu) : is_pinned ? 0 : CU_DEVICE_INVALID;
        else
            return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

// ---- cudaMalloc's memory between processes ----

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr base)
{
    CALL_IN_CONTEXT();
    LOCKED();
    write_token(handle, ranges.at(base).file);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *base, CUipcMemHandle handle, unsigned flags)
{
    CALL_IN_CONTEXT();
    LOCKED();
    if (((Token *)&handle)->pid == getpid() || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return violate("a process cannot open its own handle, nor one without peer access");
    if (((Token *)&handle)->host != probe.host)
        return violate("a legacy handle was opened on another host");
    int file = open_token(&handle);
    if (file < 0)
        return CUDA_ERROR_INVALID_VALUE;
    *base = (uint64_t)mmap(nullptr, size_of(file), PROT_READ, MAP_SHARED, file, 0) | ON_DEVICE;
    ranges[*base] = {size_of(file), IMPORTED, current_context()->gpu, false, -1};
    close(file);
    probe.mappings++;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr base)
{
    CALL_IN_CONTEXT();
    LOCKED();
    munmap(on_host(base), ranges.at(base).size);
    ranges.erase(base);
    probe.mappings--;
    return CUDA_SUCCESS;
}

// ---- VMM memory between processes. An allocation's handle is an open file. ----

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    CALL_IN_CONTEXT();
    LOCKED();
    const Range &range = range_at((uint64_t)address)->second;
    *handle = dup(range.file);
    kinds_of_handles[*handle] = range.kind;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties, CUmemGenericAllocationHandle handle)
{
    CALL_IN_CONTEXT();
    LOCKED();
    properties->requestedHandleTypes = (CUmemAllocationHandleType)handle_types_of(kinds_of_handles.at(handle));
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shared, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long)
{
    CALL_IN_CONTEXT();
    LOCKED();
    if (!(handle_types_of(kinds_of_handles.at(handle)) & type))
        return violate("an allocation was exported in a way that its allocator did not ask for");
    if (type == CU_MEM_HANDLE_TYPE_FABRIC)
        write_token(shared, dup(handle)); // a fabric handle is never given back
    else
        *(int *)shared = dup(handle);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
                                        CUmemAllocationHandleType type)
{
    CALL_IN_CONTEXT();
    const Token *token = (Token *)shared;
    if (type == CU_MEM_HANDLE_TYPE_FABRIC && token->host != probe.host) {
        if (!probe.cluster || token->cluster != probe.cluster || token->clique != probe.clique)
            return violate("a fabric handle was imported outside its NVLink domain");
        if (probe.lacks_imex_daemon)
            return CUDA_ERROR_NOT_PERMITTED;
    }
    int file = type == CU_MEM_HANDLE_TYPE_FABRIC ? open_token(shared) : dup((intptr_t)shared);
    *handle = file;
    return file < 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    CALL_IN_CONTEXT();
    close(handle);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *base, size_t size, size_t, CUdeviceptr, unsigned long long)
{
    CALL_IN_CONTEXT();
    LOCKED();
    *base = reserve(size);
    probe.mappings++;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t, CUmemGenericAllocationHandle handle, unsigned long long)
{
    CALL_IN_CONTEXT();
    LOCKED();
    if (size != size_of(handle))
        return violate("an allocation is mapped whole");
    mmap(on_host(start), size, PROT_READ, MAP_SHARED | MAP_FIXED, handle, 0);
    ranges[start] = {size, IMPORTED, NO_GPU, false, -1};
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr base, size_t size, const CUmemAccessDesc *access, size_t)
{
    CALL_IN_CONTEXT();
    CUcontext context;
    cuDevicePrimaryCtxRetain(&context, access->location.id);
    LOCKED();
    for (auto at = ranges.find(base); at != ranges.end() && at->first < base + size; ++at)
        at->second.gpu = context->gpu;
    return access->flags == CU_MEM_ACCESS_FLAGS_PROT_READ ? CUDA_SUCCESS : violate("a peer's pool was made writable");
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size)
{
    CALL_IN_CONTEXT();
    LOCKED();
    mmap(on_host(start), size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    ranges.erase(start);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr base, size_t size)
{
    CALL_IN_CONTEXT();
    LOCKED();
    munmap(on_host(base), size);
    probe.mappings--;
    return CUDA_SUCCESS;
}

// ---- pinned host memory. Its device address is not its host address, which CUDA allows. ----

CUresult cuMemHostAlloc(void **address, size_t size, unsigned)
{
    CALL_IN_CONTEXT();
    LOCKED();
    *address = malloc(size);
    ranges[(uint64_t)*address | ON_DEVICE] = {size, TABLES, ANY_GPU, true, -1};
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *address, size_t size, unsigned flags)
{
    CALL_IN_CONTEXT();
    LOCKED();
    uint64_t start = (uint64_t)address | ON_DEVICE;
    auto next = pins.lower_bound((uint64_t)address);
    bool is_read_only = flags & CU_MEMHOSTREGISTER_READ_ONLY;
    if (find_in(pins, (uint64_t)address) || (next != pins.end() && next->first < (uint64_t)address + size))
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    if (is_read_only && probe.refuses_read_only_pins)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (probe.most_pins && probe.pins >= probe.most_pins)
        return CUDA_ERROR_OUT_OF_MEMORY;
    std::vector<unsigned char> is_present((size + 4095) / 4096);
    if (mincore(address, size, is_present.data()) == 0)
        probe.pages_absent_at_pin += std::count(is_present.begin(), is_present.end(), 0);
    if (!is_read_only && madvise((void *)((uint64_t)address & ~4095ull), 4096, MADV_POPULATE_WRITE) != 0)
        return CUDA_ERROR_INVALID_VALUE;
    int gpu = flags & CU_MEMHOSTREGISTER_PORTABLE ? ANY_GPU : current_context()->gpu;
    if (probe.scatters_pins) { // A second mapping of shared memory, with a gap after it.
        void *elsewhere = on_host(reserve(size + 4096));
        if (mremap(address, 0, size, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) != elsewhere)
            return violate("only shared memory can be scattered");
        start = (uint64_t)elsewhere | ON_DEVICE;
    }
    pins[(uint64_t)address] = {size, start};
    probe.largest_pin = std::max<int>(probe.largest_pin, size);
    ranges[start] = {size, PINNED, gpu, !is_read_only, -1};
    probe.pins++;
    probe.pins_made++;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *address)
{
    CALL_IN_CONTEXT();
    LOCKED();
    auto pin = pins.extract((uint64_t)address);
    if (!pin)
        return violate("memory that was not pinned was unpinned");
    ranges.erase(pin.mapped().on_device);
    if (on_host(pin.mapped().on_device) != address)
        munmap(on_host(pin.mapped().on_device), pin.mapped().size + 4096);
    probe.pins--;
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *on_device, void *address, unsigned)
{
    CALL_IN_CONTEXT();
    LOCKED();
    auto *pin = find_in(pins, (uint64_t)address);
    if (!pin)
        return CUDA_ERROR_INVALID_VALUE;
    *on_device = pin->second.on_device + ((uint64_t)address - pin->first);
    return CUDA_SUCCESS;
}
}
