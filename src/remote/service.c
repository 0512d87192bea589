/* Starts, paces and stops the threads of pushers and fetchers. */
#include "remote/service.h"

#include "base/util.h"
#include "base/workers.h"

#include <errno.h>
#include <sys/utsname.h>

#define SHORTEST_PAUSE_NS (WCAST_SECOND / 2000)
#define LONGEST_PAUSE_NS (WCAST_SECOND / 4)

wcast_status wc_service_start(wc_service *service, const char *name, void *(*run)(void *),
                              void *argument) {
    errno = wc_thread_start(&service->thread, name, run, argument);
    service->is_started = errno == 0;
    return service->is_started ? WCAST_OK : wc_fail_errno("cannot start a thread for the remote");
}

bool wc_service_should_stop(void *service) {
    return atomic_load(&((wc_service *)service)->is_stopping);
}

void wc_service_ask_stop(wc_service *service) {
    atomic_store(&service->is_stopping, true);
    wc_futex_wake(&service->futex);
}

void wc_service_stop(wc_service *service) {
    wc_service_ask_stop(service);
    if (service->is_started)
        pthread_join(service->thread, NULL);
    service->is_started = false;
    atomic_store(&service->is_stopping, false);
}

bool wc_service_sleep(wc_service *service, int64_t time_ns) {
    for (wc_wait wait = wc_wait_for(time_ns > 0 ? time_ns : 0); !wc_service_should_stop(service);)
        if (wc_wait_on(&wait, &service->futex, "the next look") != WCAST_OK)
            return true;
    return false;
}

int64_t wc_poll_pause_ns(int64_t wanted_ns, int64_t request_ns) {
    int64_t pause_ns = wanted_ns > 2 * request_ns ? wanted_ns : 2 * request_ns;
    return pause_ns < SHORTEST_PAUSE_NS  ? SHORTEST_PAUSE_NS
           : pause_ns > LONGEST_PAUSE_NS ? LONGEST_PAUSE_NS
                                         : pause_ns;
}

wcast_status wc_remote_host_id(const wc_path *path, uint64_t *id) {
    struct utsname machine = {0};
    WC_TRY(wc_host_id(path, id));
    uname(&machine);
    *id = wc_mix_text(*id, machine.nodename) | 1;
    return WCAST_OK;
}
