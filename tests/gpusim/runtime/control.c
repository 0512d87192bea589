/* Settings, counters and the seeded generator: what a test sets and reads. */
#include "sim.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

sim_settings settings = {.gpus = 2, .seed = 1, .peer_access = 1, .memory_mib = 16384};
gpusim_counters counters;
static _Thread_local uint64_t thread_syncs;

static const struct {
    const char *variable;
    long *value;
} setting_table[] = {
    {"GPUSIM_GPUS", &settings.gpus},
    {"GPUSIM_NO_DRIVER", &settings.no_driver},
    {"GPUSIM_SEED", &settings.seed},
    {"GPUSIM_PEER_ACCESS", &settings.peer_access},
    {"GPUSIM_MEMORY_MIB", &settings.memory_mib},
    {"GPUSIM_OUT_OF_MEMORY", &settings.out_of_memory},
    {"GPUSIM_IPC_REFUSED", &settings.ipc_refused},
    {"GPUSIM_IPC_ZEROS", &settings.ipc_zeros},
    {"GPUSIM_OLD_DRIVER", &settings.old_driver},
    {"GPUSIM_ORPHAN_FAULTS", &settings.orphan_faults},
    {"GPUSIM_REGISTER_FAILS", &settings.register_fails},
    {"GPUSIM_NO_READ_ONLY", &settings.no_read_only},
    {"GPUSIM_DEVICE_ERROR", &settings.device_error},
    {"GPUSIM_FAIL_CALL", &settings.fail_call},
};

#define COUNTER(field)                                                                             \
    { #field, offsetof(gpusim_counters, field), sizeof counters.field }
static const struct {
    const char *name;
    size_t offset, size_bytes;
} counter_table[] = {
    COUNTER(calls),
    COUNTER(launches),
    COUNTER(kernel_loads),
    COUNTER(cold_loads),
    COUNTER(syncs),
    COUNTER(thread_syncs),
    COUNTER(spin_waits),
    COUNTER(copies),
    COUNTER(copied_bytes),
    COUNTER(fills),
    COUNTER(allocations),
    COUNTER(device_allocations),
    COUNTER(pinned_allocations),
    COUNTER(pinned_bytes),
    COUNTER(events),
    COUNTER(streams),
    COUNTER(registrations),
    COUNTER(ipc_opens),
    COUNTER(orphan_accesses),
    COUNTER(live),
    COUNTER(live_device_allocations),
    COUNTER(live_pinned_allocations),
    COUNTER(live_events),
    COUNTER(live_streams),
    COUNTER(live_registrations),
    COUNTER(live_ipc_opens),
    COUNTER(initialised),
    COUNTER(contexts),
    COUNTER(divisions),
    COUNTER(loaded_bytes),
    COUNTER(stored_bytes),
    COUNTER(loaded_by_width),
    COUNTER(stored_by_width),
    COUNTER(context_on),
};

void gpusim_violation(const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "gpusim: %s\n", message);
    _exit(GPUSIM_VIOLATION);
}

void read_environment(void) {
    for (size_t i = 0; i < COUNT_OF(setting_table); i++) {
        const char *text = getenv(setting_table[i].variable);
        char *end = NULL;
        if (!text || !*text)
            continue;
        *setting_table[i].value = strtol(text, &end, 10);
        if (*end)
            gpusim_violation("%s is \"%s\", not a number", setting_table[i].variable, text);
    }
}

static long *find_setting(const char *name) {
    for (size_t i = 0; i < COUNT_OF(setting_table); i++)
        if (strcmp(setting_table[i].variable + strlen("GPUSIM_"), name) == 0)
            return setting_table[i].value;
    gpusim_violation("no setting is called %s", name);
}

void gpusim_set(const char *name, long value) {
    LOCKED;
    *find_setting(name) = value;
}

long gpusim_get(const char *name) {
    LOCKED;
    return *find_setting(name);
}

bool strikes(long *countdown) {
    return *countdown > 0 && --*countdown == 0;
}

uint64_t random_below(uint64_t limit) {
    static uint64_t draws;
    uint64_t bits = ((uint64_t)settings.seed << 32) + ++draws;
    for (int round = 0; round < 3; round++)
        bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93U;
    return (bits >> 16) % limit;
}

void count_sync(void) {
    counters.syncs++;
    thread_syncs++;
}

void gpusim_read_counters(gpusim_counters *out) {
    LOCKED;
    *out = counters;
    out->thread_syncs = thread_syncs;
    out->allocations = out->device_allocations + out->pinned_allocations + out->events +
                       out->streams + out->registrations;
    out->live = out->live_device_allocations + out->live_pinned_allocations + out->live_events +
                out->live_streams + out->live_registrations + out->live_ipc_opens;
    for (size_t i = 0; i < COUNT_OF(out->context_on); i++)
        out->contexts += out->context_on[i];
    for (size_t i = 0; i < COUNT_OF(out->loaded_by_width); i++) {
        out->loaded_bytes += out->loaded_by_width[i];
        out->stored_bytes += out->stored_by_width[i];
    }
}

uint64_t gpusim_counter(const char *name, int index) {
    gpusim_counters now;
    gpusim_read_counters(&now);
    for (size_t i = 0; i < COUNT_OF(counter_table); i++) {
        uint64_t value = 0;
        if (strcmp(counter_table[i].name, name) != 0 ||
            (size_t)index >= counter_table[i].size_bytes / sizeof value)
            continue;
        memcpy(&value, (char *)&now + counter_table[i].offset + index * sizeof value, sizeof value);
        return value;
    }
    gpusim_violation("there is no counter %s[%d]", name, index);
}
