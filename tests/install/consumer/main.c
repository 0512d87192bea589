/* Publishes a tensor and pulls it back, in the C that is also C++. */
#include <stdio.h>
#include <string.h>
#include <weightcast/weightcast.h>

/* FOUND and its parts are the release that find_package reported. pkg-config defines none. */
static bool is_one_release(void) {
#ifdef FOUND
#if WCAST_VERSION_MAJOR != FOUND_MAJOR || WCAST_VERSION_MINOR != FOUND_MINOR ||                    \
    WCAST_VERSION_PATCH != FOUND_PATCH
#error "the headers are not of the package's release"
#endif
    if (strcmp(WCAST_VERSION_STRING, FOUND) != 0)
        return false;
#endif
    return strcmp(WCAST_VERSION_STRING, wcast_release()) == 0;
}

int main(void) {
    float sent[] = {1, 2, 3}, received[] = {0, 0, 0};
    const int64_t shape[] = {3};
    wcast_tensor from = {"w", sent, WCAST_FLOAT32, 1, shape, NULL, WCAST_HOST, 0};
    wcast_tensor into = {"w", received, WCAST_FLOAT32, 1, shape, NULL, WCAST_HOST, 0};
    wcast_publisher_options creating = WCAST_PUBLISHER_OPTIONS_INIT;
    wcast_publish_options publishing = WCAST_PUBLISH_OPTIONS_INIT;
    wcast_subscriber_options opening = WCAST_SUBSCRIBER_OPTIONS_INIT;
    wcast_pull_options pulling = WCAST_PULL_OPTIONS_INIT;
    wcast_publisher *publisher = NULL;
    wcast_subscriber *subscriber = NULL;
    if (wcast_publisher_create("consumer", &from, 1, &creating, &publisher) ||
        wcast_publisher_publish(publisher, &from, 1, &publishing, NULL) ||
        wcast_subscriber_open("consumer", &opening, &subscriber) ||
        wcast_subscriber_pull(subscriber, &into, 1, &pulling, NULL) ||
        wcast_subscriber_close(subscriber) || wcast_publisher_close(publisher)) {
        fprintf(stderr, "%s\n", wcast_last_error());
        return 1;
    }
    return !is_one_release() || received[0] != 1 || received[1] != 2 || received[2] != 3;
}
