/* Sends ranges to NVTX and to the trace file. Each event is written at once, over the bracket that
 * closed the file before it. So the file is whole JSON however the process ends; Python's worker
 * processes, for one, run no exit handlers. */
#include "base/trace.h"

#include "base/clock.h"
#include "base/text.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

static nvtxDomainHandle_t domain; /* NULL without a profiler */

static bool nvtx_start(void) {
    domain = nvtxDomainCreateA("weightcast");
    return domain;
}

static void nvtx_push(const wc_range *range) {
    nvtxEventAttributes_t event = {.version = NVTX_VERSION,
                                   .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                   .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                   .message.ascii = range->name,
                                   .payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64,
                                   .payload.ullValue = range->version};
    if (domain)
        nvtxDomainRangePushEx(domain, &event);
}

static void nvtx_pop(void) {
    if (domain)
        nvtxDomainRangePop(domain);
}
#else
#define nvtx_start() false
#define nvtx_push(range) (void)(range)
#define nvtx_pop() (void)0
#endif

#define CLOSING "\n]\n"

_Atomic bool wc_tracing;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* guards the rest */
static FILE *file;
static _Thread_local pid_t
    named_thread; /* differs from the thread's id until its name is written */

static void lock(void) {
    pthread_mutex_lock(&mutex);
}

static void unlock(void) {
    pthread_mutex_unlock(&mutex);
}

/* A child gets a file of its own. Closing this stream would move the parent's position. */
static void in_child(void) {
    if (file) {
        close(fileno(file));
        fclose(file);
    }
    file = NULL;
    unlock();
}

static void start_once(void) {
    pthread_atfork(lock, unlock, in_child);
    atomic_store(&wc_tracing, nvtx_start());
}

static void put_name(const char *what, const char *name) {
    fprintf(file, "{\"ph\":\"M\",\"name\":\"%s\",\"pid\":%d,\"tid\":%d,\"args\":{\"name\":", what,
            getpid(), gettid());
    wc_put_json_string(file, name);
    fputs("}}", file);
}

static wcast_status open_file(const char *folder) {
    uint64_t id; /* pids repeat, and more so across containers */
    char path[PATH_MAX];
    WC_TRY(wc_random_id(&id));
    snprintf(path, sizeof path, "%s/weightcast-%d-%08" PRIx32 ".json", folder, getpid(),
             (uint32_t)id);
    mkdir(folder, 0777); /* if this matters, the open says so */
    file = fopen(path, "wxe");
    if (!file)
        return wc_fail_errno("cannot write a trace in \"%.300s\" (see WEIGHTCAST_TRACE)", folder);
    fputs("[\n", file);
    put_name("process_name", program_invocation_short_name);
    fputs(CLOSING, file);
    fflush(file);
    atomic_store(&wc_tracing, true);
    return WCAST_OK;
}

wcast_status wc_trace_start(void) {
    pthread_once(&once, start_once);
    const char *folder = getenv("WEIGHTCAST_TRACE");
    if (!folder || !*folder)
        return WCAST_OK;
    lock();
    wcast_status status = file ? WCAST_OK : open_file(folder);
    unlock();
    return status;
}

void wc_trace_push(wc_range *range) {
    nvtx_push(range);
    range->started_ns = wc_now_ns();
}

static void put_range(const wc_range *range, int64_t ended_ns) {
    fseek(file, -(long)(sizeof CLOSING - 1), SEEK_END);
    if (named_thread != gettid()) {
        char name[16] = "";
        named_thread = gettid();
        pthread_getname_np(pthread_self(), name, sizeof name);
        fputs(",\n", file);
        put_name("thread_name", name);
    }
    /* Microseconds, spelled without %f, whose decimal point follows the locale. */
    int64_t length_ns = ended_ns - range->started_ns;
    fprintf(file,
            ",\n{\"ph\":\"X\",\"cat\":\"weightcast\",\"name\":\"%s\",\"pid\":%d,\"tid\":%d,"
            "\"ts\":%" PRId64 ".%03d,\"dur\":%" PRId64 ".%03d,\"args\":{\"version\":%" PRIu64
            ",\"object\":",
            range->name, getpid(), named_thread, range->started_ns / 1000,
            (int)(range->started_ns % 1000), length_ns / 1000, (int)(length_ns % 1000),
            range->version);
    wc_put_json_string(file, range->object);
    fputs("}}" CLOSING, file);
    fflush(file);
}

void wc_trace_pop(const wc_range *range) {
    int64_t ended_ns = wc_now_ns();
    nvtx_pop();
    lock();
    if (file)
        put_range(range, ended_ns);
    unlock();
}
