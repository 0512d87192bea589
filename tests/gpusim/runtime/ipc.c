/* Shares device memory between processes. An exported block moves into an anonymous file, which
 * importers open through the exporter's /proc entry. Record locks on that file say who is still
 * there: they end with their process and a fork does not inherit them. Nobody ever waits for one.
 */
#include "block.h"
#include "queue.h"

#include <assert.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { EXPORTER_BYTE, IMPORTERS_BYTE, EXPORT_GRAIN = 2 << 20 };

typedef struct ticket {
    uint64_t inode, file_system, size_bytes;
    int32_t pid, fd, gpu, unused;
} ticket;
static_assert(sizeof(ticket) <= sizeof(cudaIpcMemHandle_t), "a ticket travels in a handle");

static bool take_lock(int fd, int byte, short type) {
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    return fcntl(fd, F_SETLK, &lock) == 0;
}

static bool exporter_lives(int fd) {
    struct flock lock = {
        .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = EXPORTER_BYTE, .l_len = 1};
    return fcntl(fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

/* This process's block of that file: on `device`, or with -1 on any. */
static block *block_of_file(uint64_t inode, int device) {
    block *each = NULL;
    for (size_t i = 0; (each = block_number(i)); i++)
        if (inode && each->inode == inode && (device < 0 || each->device == device))
            break;
    return each;
}

/* Closing any descriptor would drop the process's lock, so the blocks of one file share one. */
static void close_if_unused(int fd, uint64_t inode) {
    if (!block_of_file(inode, -1))
        close(fd);
}

static cudaError_t begin_export(block *memory) {
    struct stat file;
    void *bytes = MAP_FAILED;
    int fd = memfd_create("gpusim", MFD_CLOEXEC);
    REQUIRE(fd >= 0, cudaErrorMemoryAllocation);
    if (ftruncate(fd, (off_t)memory->size_bytes) == 0 && fstat(fd, &file) == 0 &&
        take_lock(fd, EXPORTER_BYTE, F_WRLCK))
        bytes = mmap(NULL, memory->size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE,
                     fd, 0);
    if (bytes == MAP_FAILED) {
        close(fd);
        return cudaErrorMemoryAllocation;
    }
    memcpy(bytes, memory->bytes, memory->size_bytes);
    free(memory->bytes);
    memory->bytes = bytes;
    memory->fd = fd;
    memory->inode = file.st_ino;
    return cudaSuccess;
}

void end_export(block *exported) {
    if (!take_lock(exported->fd, IMPORTERS_BYTE, F_WRLCK))
        gpusim_violation("cudaFree of an exported block that an importer has not closed");
    munmap(exported->bytes, exported->size_bytes);
    close(exported->fd);
}

void check_exporter(const block *memory) {
    if (memory->kind != BLOCK_IMPORTED || exporter_lives(memory->fd))
        return;
    counters.orphan_accesses++;
    if (settings.orphan_faults)
        device_error = cudaErrorIllegalAddress;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *devPtr) {
    CALL(ORDINARY);
    block *memory = block_starting_at(devPtr, BLOCK_DEVICE, __func__);
    if (memory->size_bytes % EXPORT_GRAIN != 0)
        gpusim_violation("cudaIpcGetMemHandle: a block that is not a multiple of 2 MiB would share "
                         "its neighbours");
    REQUIRE(settings.ipc_refused < 2, cudaErrorNotSupported);
    if (!memory->inode)
        TRY(begin_export(memory));
    struct stat file;
    REQUIRE(fstat(memory->fd, &file) == 0, cudaErrorUnknown);
    ticket issued = {.inode = file.st_ino,
                     .file_system = file.st_dev,
                     .size_bytes = memory->size_bytes,
                     .pid = getpid(),
                     .fd = memory->fd,
                     .gpu = gpu_of(memory->device)};
    memset(handle, 0, sizeof *handle);
    memcpy(handle, &issued, sizeof issued);
    return cudaSuccess;
}

static bool is_file_of(const ticket *wanted, const struct stat *file) {
    return file->st_ino == wanted->inode && file->st_dev == wanted->file_system;
}

/* Process and descriptor numbers are reused, so the file is identified before and after. */
static int open_file(const ticket *wanted) {
    char path[64];
    struct stat file;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", wanted->pid, wanted->fd);
    if (stat(path, &file) != 0 || !is_file_of(wanted, &file))
        return -1;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0 || (fstat(fd, &file) == 0 && is_file_of(wanted, &file)))
        return fd;
    close(fd);
    return -1;
}

/* A dying process loses its program before it loses its files. */
static bool is_running(pid_t pid) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/exe", pid);
    return access(path, F_OK) == 0;
}

static block *import(const ticket *wanted) {
    block *twin = block_of_file(wanted->inode, -1);
    int fd = twin ? twin->fd : open_file(wanted);
    if (fd < 0 && is_running(wanted->pid))
        gpusim_violation("cudaIpcOpenMemHandle of a freed block, which may open a later one");
    if (fd < 0)
        return NULL;
    int sharing = settings.ipc_zeros ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    void *bytes = MAP_FAILED;
    if (take_lock(fd, IMPORTERS_BYTE, F_RDLCK) && exporter_lives(fd))
        bytes = mmap(NULL, wanted->size_bytes, PROT_READ | PROT_WRITE, sharing, fd, 0);
    if (bytes == MAP_FAILED) {
        close_if_unused(fd, wanted->inode);
        return NULL;
    }
    return add_block((block){.address = new_device_address(wanted->size_bytes),
                             .size_bytes = wanted->size_bytes,
                             .bytes = bytes,
                             .kind = BLOCK_IMPORTED,
                             .device = current_device,
                             .inode = wanted->inode,
                             .fd = fd});
}

cudaError_t cudaIpcOpenMemHandle(void **devPtr, cudaIpcMemHandle_t handle, unsigned flags) {
    CALL(ORDINARY | UNSAFE);
    ticket wanted;
    memcpy(&wanted, &handle, sizeof wanted);
    if (wanted.pid == getpid())
        gpusim_violation("cudaIpcOpenMemHandle of this process's own handle");
    REQUIRE(flags == cudaIpcMemLazyEnablePeerAccess, cudaErrorInvalidValue);
    REQUIRE(!settings.ipc_refused, cudaErrorNotSupported);
    REQUIRE(wanted.gpu == gpu_of(current_device) || settings.peer_access,
            cudaErrorPeerAccessUnsupported);
    block *mapping = block_of_file(wanted.inode, current_device);
    mapping = mapping ? mapping : import(&wanted);
    REQUIRE(mapping, cudaErrorInvalidResourceHandle);
    mapping->opens++;
    counters.ipc_opens++;
    counters.live_ipc_opens++;
    *devPtr = as_pointer(mapping->address);
    return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void *devPtr) {
    CALL(RELEASES | UNSAFE);
    block *mapping = block_starting_at(devPtr, BLOCK_IMPORTED, __func__);
    if (mapping->device != current_device)
        gpusim_violation("cudaIpcCloseMemHandle on device %d of a mapping opened on device %d",
                         current_device, mapping->device);
    if (--mapping->opens == 0) {
        block old = *mapping;
        remove_block(mapping);
        munmap(old.bytes, old.size_bytes);
        close_if_unused(old.fd, old.inode);
    }
    counters.live_ipc_opens--;
    wait_to_release(current_device);
    return call_status();
}
