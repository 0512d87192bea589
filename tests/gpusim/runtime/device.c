/* The machine's GPUs: which are visible, what they report, and which can reach each other. */
#include "sim.h"

#include <stdio.h>

enum { UUID_TEXT = 41 };

_Thread_local int current_device;
_Thread_local bool context_bound;
static int device_count = -1, gpus[GPUSIM_MAX_GPUS];
static bool peer_enabled[GPUSIM_MAX_GPUS][GPUSIM_MAX_GPUS];

static cudaUUID_t uuid_of(int gpu) {
    cudaUUID_t uuid;
    for (size_t i = 0; i < sizeof uuid.bytes; i++)
        uuid.bytes[i] = (char)(0xa0 + gpu + 0x11 * i);
    return uuid;
}

static void spell_uuid(int gpu, char text[UUID_TEXT]) {
    cudaUUID_t uuid = uuid_of(gpu);
    int length = snprintf(text, UUID_TEXT, "GPU");
    for (int i = 0; i < 16; i++) {
        const char *dash = i <= 10 && i != 2 && i % 2 == 0 ? "-" : "";
        length += snprintf(text + length, UUID_TEXT - length, "%s%02x", dash, uuid.bytes[i] & 0xff);
    }
}

/* An entry of CUDA_VISIBLE_DEVICES is an index or the start of a UUID. Returns -1 for neither. */
static int gpu_named(const char *entry, size_t length) {
    for (int gpu = 0; gpu < settings.gpus; gpu++) {
        char uuid[UUID_TEXT];
        spell_uuid(gpu, uuid);
        if ((length == 1 && *entry == '0' + gpu) ||
            (length >= strlen("GPU-a0") && strncmp(entry, uuid, length) == 0))
            return gpu;
    }
    return -1;
}

/* The list ends at its first entry that names no GPU. */
static void list_visible(const char *list) {
    for (device_count = 0; device_count < settings.gpus; device_count++) {
        size_t length = strcspn(list, ",");
        gpus[device_count] = gpu_named(list, length);
        if (gpus[device_count] < 0)
            return;
        list += length + (list[length] == ',');
    }
}

cudaError_t find_devices(void) {
    REQUIRE(!settings.no_driver, cudaErrorInsufficientDriver);
    if (device_count < 0) {
        const char *list = getenv("CUDA_VISIBLE_DEVICES");
        if (settings.gpus > GPUSIM_MAX_GPUS)
            gpusim_violation("GPUSIM_GPUS may be at most %d", GPUSIM_MAX_GPUS);
        list_visible(list ? list : "0,1,2,3,4,5,6,7");
    }
    return device_count ? cudaSuccess : cudaErrorNoDevice;
}

bool is_device(int device) {
    return device >= 0 && device < device_count;
}

int gpu_of(int device) {
    return gpus[device];
}

bool has_peer_enabled(int device, int peer) {
    return peer_enabled[device][peer];
}

int gpusim_current_device(void) {
    return current_device;
}

cudaError_t cudaDriverGetVersion(int *driverVersion) {
    LOCKED;
    *driverVersion = settings.no_driver ? 0 : CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *runtimeVersion) {
    *runtimeVersion = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    CALL(FALLIBLE | CACHED);
    *count = device_count;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    CALL(0);
    *device = current_device;
    return cudaSuccess;
}

/* Only the first visit to a device, which creates its context, can fail. */
cudaError_t cudaSetDevice(int device) {
    CALL(is_device(device) && counters.context_on[device] ? 0 : FALLIBLE);
    REQUIRE(is_device(device), cudaErrorInvalidDevice);
    current_device = device;
    context_bound = true;
    counters.context_on[device] = 1;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device) {
    CALL(FALLIBLE);
    REQUIRE(is_device(device), cudaErrorInvalidDevice);
    *prop = (struct cudaDeviceProp){
        .name = "Simulated GPU",
        .uuid = uuid_of(gpus[device]),
        .totalGlobalMem = (size_t)settings.memory_mib << 20,
        .major = 9,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .multiProcessorCount = MULTIPROCESSORS,
        .maxThreadsPerMultiProcessor = THREADS_PER_MULTIPROCESSOR,
        .pciBusID = 1 + gpus[device],
        .unifiedAddressing = 1,
        .canMapHostMemory = 1,
        .hostRegisterSupported = 1,
        .hostRegisterReadOnlySupported = !settings.no_read_only,
    };
    return cudaSuccess;
}

static int attribute_of(enum cudaDeviceAttr attribute, int gpu) {
    switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
        return MULTIPROCESSORS;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
        return THREADS_PER_MULTIPROCESSOR;
    case cudaDevAttrWarpSize:
        return 32;
    case cudaDevAttrComputeCapabilityMajor:
        return 9;
    case cudaDevAttrPciBusId:
        return 1 + gpu;
    case cudaDevAttrHostRegisterReadOnlySupported:
        return !settings.no_read_only;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCanMapHostMemory:
    case cudaDevAttrHostRegisterSupported:
    case cudaDevAttrIpcEventSupport:
        return 1;
    case cudaDevAttrComputeCapabilityMinor:
    case cudaDevAttrComputeMode:
    case cudaDevAttrIntegrated:
    case cudaDevAttrCanUseHostPointerForRegisteredMem:
    case cudaDevAttrHostNativeAtomicSupported:
    case cudaDevAttrPageableMemoryAccess:
        return 0;
    default:
        gpusim_violation("device attribute %d is not simulated", attribute);
    }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device) {
    CALL(FALLIBLE);
    REQUIRE(is_device(device), cudaErrorInvalidDevice);
    *value = attribute_of(attr, gpus[device]);
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *canAccessPeer, int device, int peerDevice) {
    CALL(FALLIBLE);
    REQUIRE(is_device(device) && is_device(peerDevice), cudaErrorInvalidDevice);
    *canAccessPeer = device != peerDevice && settings.peer_access;
    return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peerDevice, unsigned flags) {
    CALL(ORDINARY);
    REQUIRE(is_device(peerDevice) && peerDevice != current_device, cudaErrorInvalidDevice);
    REQUIRE(flags == 0, cudaErrorInvalidValue);
    REQUIRE(settings.peer_access, cudaErrorPeerAccessUnsupported);
    REQUIRE(!peer_enabled[current_device][peerDevice], cudaErrorPeerAccessAlreadyEnabled);
    peer_enabled[current_device][peerDevice] = true;
    counters.context_on[peerDevice] = 1;
    return cudaSuccess;
}
