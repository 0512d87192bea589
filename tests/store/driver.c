/* Lets a test in Python use one store. `store_driver REMOTE NAME TIMEOUT_MS FILE` opens it, and
 * then obeys lines of input. Objects come from FILE and go to it.
 *
 *     get KEY      poll KEY    (a get with the tag)      remove KEY
 *     put KEY      replace KEY (on the tag's condition)  list [FOLDER]
 *     stop MS      (`should_stop` says so from that long after each call has begun)
 *
 * It answers the open and each line with a line of JSON. */
#include "base/clock.h"
#include "base/text.h"
#include "remote/store/store.h"

#include <stdlib.h>
#include <string.h>

enum { LIMIT_BYTES = 64 << 20 };

static wc_store store;
static wc_bytes bytes;
static wc_tag tag;
static const char *path;
static int64_t started_ns, stop_after_ns;
static _Atomic int64_t heard_ns;

static bool should_stop(void *context) {
    (void)context;
    return stop_after_ns > 0 && wc_now_ns() - started_ns > stop_after_ns;
}

static void print_key(const char *key, void *is_first) {
    fputs(*(bool *)is_first ? "" : ",", stdout);
    wc_put_json_string(stdout, key);
    *(bool *)is_first = false;
}

static wcast_status read_file(void) {
    WC_TRY(wc_reserve(bytes.buffer, LIMIT_BYTES));
    FILE *file = fopen(path, "rb");
    if (!file)
        return wc_fail_errno("cannot open %s", path);
    bytes.size = fread(bytes.buffer.at, 1, LIMIT_BYTES, file);
    fclose(file);
    started_ns = wc_now_ns();
    return WCAST_OK;
}

static void write_file(void) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(bytes.buffer.at, 1, bytes.size, file) != bytes.size || fclose(file) != 0)
        abort();
}

static wcast_status obey(const char *verb, const char *key) {
    if (strcmp(verb, "get") == 0 || strcmp(verb, "poll") == 0)
        return wc_store_get(&store, key, LIMIT_BYTES, &bytes, *verb == 'p' ? &tag : NULL);
    if (strcmp(verb, "remove") == 0)
        return wc_store_remove(&store, key);
    if (strcmp(verb, "list") == 0)
        return wc_store_list(&store, key, print_key, &(bool){true});
    if (strcmp(verb, "stop") == 0) {
        stop_after_ns = strtol(key, NULL, 10) * (WCAST_SECOND / 1000);
        return WCAST_OK;
    }
    WC_TRY(read_file());
    if (strcmp(verb, "put") == 0)
        return wc_store_put(&store, key, bytes.buffer.at, bytes.size);
    return wc_store_replace(&store, key, bytes.buffer.at, bytes.size, &tag);
}

static const char *name_of(wcast_status status) {
    static const struct {
        wcast_status status;
        const char *name;
    } names[] = {{WCAST_OK, "ok"},
                 {WCAST_ERR_NOT_FOUND, "not found"},
                 {WCAST_ERR_EXISTS, "exists"},
                 {WCAST_ERR_REFUSED, "refused"},
                 {WCAST_ERR_INVALID, "invalid"},
                 {WCAST_ERR_TIMEOUT, "timeout"},
                 {WCAST_ERR_INTERRUPTED, "interrupted"},
                 {WCAST_ERR_UNAVAILABLE, "unavailable"}};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (names[i].status == status)
            return names[i].name;
    return "other";
}

static void begin_answer(void) {
    fputs("{\"keys\":[", stdout);
    started_ns = wc_now_ns();
}

static void end_answer(wcast_status status) {
    printf("],\"status\":\"%s\",\"seconds\":%f,\"heard\":%s,\"message\":", name_of(status),
           (double)(wc_now_ns() - started_ns) / WCAST_SECOND,
           heard_ns > started_ns ? "true" : "false");
    wc_put_json_string(stdout, status == WCAST_OK ? store.shown : wcast_last_error());
    if (status == WCAST_OK && heard_ns > started_ns && bytes.buffer.at)
        write_file();
    puts("}");
    fflush(stdout);
}

static wcast_status open_store(char **words) {
    wc_store_config config;
    int64_t timeout_ns = strtol(words[3], NULL, 10) * (WCAST_SECOND / 1000);
    WC_TRY(wc_store_configure(&config, words[1], words[2], timeout_ns));
    config.should_stop = should_stop;
    config.heard_ns = &heard_ns;
    return wc_store_open(&store, &config);
}

int main(int count, char **words) {
    if (count != 5)
        return 2;
    path = words[4];
    begin_answer();
    end_answer(open_store(words));
    for (char line[256]; store.state && fgets(line, sizeof line, stdin);) {
        char *key = line;
        line[strcspn(line, "\n")] = '\0';
        strsep(&key, " ");
        begin_answer();
        end_answer(obey(line, key ? key : ""));
    }
    wc_store_close(&store);
    return 0;
}
