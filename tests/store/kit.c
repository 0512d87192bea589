/* Opens the stores of a test, and removes its folder afterwards. */
#include "store/kit.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

wc_store writer, reader;
wc_bytes got;

static char folder_path[] = "/dev/shm/weightcast-store-XXXXXX";
static pid_t folder_owner;

static int remove_one(const char *path, const struct stat *file, int kind, struct FTW *place) {
    (void)file, (void)kind, (void)place;
    return remove(path);
}

static void remove_scratch(void) {
    if (getpid() == folder_owner)
        nftw(folder_path, remove_one, 8, FTW_DEPTH | FTW_PHYS);
}

const char *scratch(void) {
    if (!folder_owner) {
        CHECK(mkdtemp(folder_path));
        folder_owner = getpid();
        CHECK_EQ(atexit(remove_scratch), 0);
    }
    return folder_path;
}

void open_store(wc_store *store, const char *remote, const char *name) {
    wc_store_config config;
    CHECK_OK(wc_store_configure(&config, remote, name, 60 * WCAST_SECOND));
    CHECK_OK(wc_store_open(store, &config));
}

void open_stores(const char *name) {
    const char *written = getenv("STORE_WRITTEN"), *read = getenv("STORE_READ");
    wc_store_close(&writer);
    wc_store_close(&reader);
    open_store(&writer, written ? written : scratch(), name);
    open_store(&reader, read ? read : writer.config.remote, name);
}

wc_tag open_log(const char *name) {
    open_stores(name);
    wc_tag tag = {""};
    CHECK_OK(wc_store_replace(&writer, "head", "first", strlen("first"), &tag));
    return tag;
}

bool has_text(const char *key, const char *text) {
    CHECK_OK(wc_store_get(&reader, key, 100, &got, NULL));
    return got.size == strlen(text) && memcmp(got.buffer.at, text, got.size) == 0;
}

enum { MOST_KEYS = 1200, KEY_ROOM = 128 };

static char keys[MOST_KEYS][KEY_ROOM];

static void note_key(const char *key, void *context) {
    size_t *count = context;
    CHECK(*count < MOST_KEYS && strlen(key) + 1 < KEY_ROOM);
    snprintf(keys[(*count)++], KEY_ROOM, "%s ", key);
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(a, b);
}

const char *listed(const char *folder) {
    static char text[sizeof keys];
    size_t count = 0;
    CHECK_OK(wc_store_list(&writer, folder, note_key, &count));
    qsort(keys, count, KEY_ROOM, compare_keys);
    char *end = stpcpy(text, "");
    for (size_t i = 0; i < count; i++)
        end = stpcpy(end, keys[i]);
    return text;
}
