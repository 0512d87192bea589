/* Copies a notice's message in and out, in relaxed order, between accesses to its status. */
#include "base/notice.h"

#include "base/clock.h"

#define WARNING_PAUSE_NS (60 * WCAST_SECOND)

void wc_notice_post(wc_notice *notice, wcast_status status, bool warns) {
    const char *text = wcast_last_error();
    size_t i = 0;
    for (; text[i] && i + 1 < sizeof notice->message; i++)
        atomic_store_explicit(&notice->message[i], text[i], memory_order_relaxed);
    atomic_store_explicit(&notice->message[i], '\0', memory_order_relaxed);
    atomic_store(&notice->status, status);
    atomic_fetch_add(&notice->count, warns);
}

wcast_status wc_notice_read(const wc_notice *notice) {
    uint32_t status = atomic_load(&notice->status);
    char text[sizeof notice->message] = "";
    for (size_t i = 0; i + 1 < sizeof text && (i == 0 || text[i - 1]); i++)
        text[i] = atomic_load_explicit(&notice->message[i], memory_order_relaxed);
    if (status == WCAST_OK)
        return WCAST_OK;
    return wc_fail(status <= WCAST_ERR_SYSTEM ? status : WCAST_ERR_SYSTEM, "%s", text);
}

void wc_notice_warn(const wc_notice *notice, wc_warnings *warnings, const char *name) {
    uint32_t count = atomic_load(&notice->count);
    if (count == warnings->count)
        return;
    warnings->count = count;
    int64_t now_ns = wc_now_ns();
    if (warnings->warned_ns != 0 && now_ns - warnings->warned_ns < WARNING_PAUSE_NS)
        return;
    warnings->warned_ns = now_ns;
    wc_notice_read(notice);
    wc_warn_about("channel", name);
}
