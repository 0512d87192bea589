/* Starts a thread for each further connection of a job, and collects the first failure. */
#include "remote/log/connections.h"

#include "base/workers.h"

#include <stdlib.h>

static bool should_stop(void *context) {
    wc_connections *all = context;
    return atomic_load(&all->has_failed) ||
           (all->config.should_stop && all->config.should_stop(all->config.context));
}

static wcast_status connect_once(wc_connections *all, wc_connection *connection) {
    if (connection->store.state)
        return WCAST_OK;
    wc_store_config config = all->config;
    config.should_stop = should_stop;
    config.context = connection->all = all;
    return wc_store_open(&connection->store, &config);
}

wcast_status wc_connections_open(wc_connections *connections, const wc_store_config *config) {
    *connections = (wc_connections){.config = *config};
    return connect_once(connections, &connections->at[0]);
}

static void *work(void *argument) {
    wc_connection *connection = argument;
    wc_connections *all = connection->all;
    wcast_status status = all->task(connection, all->job);
    if (status != WCAST_OK && !atomic_exchange(&all->has_failed, true))
        wc_failure_keep(&all->failure, status);
    atomic_fetch_sub(&all->running, 1);
    wc_futex_wake(&all->futex);
    return NULL;
}

/* The job is done by fewer threads if no more can be had. */
static bool start(wc_connections *all, wc_connection *connection) {
    if (connect_once(all, connection) != WCAST_OK)
        return false;
    atomic_fetch_add(&all->running, 1);
    if (wc_thread_start(&connection->thread, "wcast-transfer", work, connection) == 0)
        return true;
    atomic_fetch_sub(&all->running, 1);
    return false;
}

wcast_status wc_connections_run(wc_connections *connections, uint64_t count,
                                wc_connection_task *task, void *job) {
    connections->task = task;
    connections->job = job;
    atomic_store(&connections->running, 1);
    uint32_t started = 1;
    while (started < count && started < WC_MAX_CONNECTIONS &&
           start(connections, &connections->at[started]))
        started++;
    work(&connections->at[0]);
    for (wc_wait wait = wc_wait_firmly(); atomic_load(&connections->running) != 0;) {
        should_stop(connections); /* its owner may hear of an interrupt only on this thread */
        wc_wait_on(&wait, &connections->futex, "the other connections");
    }
    while (started-- > 1)
        pthread_join(connections->at[started].thread, NULL);
    atomic_store(&connections->has_failed, false);
    return wc_failure_take(&connections->failure);
}

void wc_connections_close(wc_connections *connections) {
    for (int i = 0; i < WC_MAX_CONNECTIONS; i++) {
        wc_connection *connection = &connections->at[i];
        wc_store_close(&connection->store);
        free(connection->bytes.buffer.at);
        wc_patcher_free(&connection->patcher);
        connection->bytes = (wc_bytes){0};
    }
}
