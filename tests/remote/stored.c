/* Reads a log's files as its format describes them. */
#include "stored.h"

#include "kernels/host/isa.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

bool file_exists(file_path path) {
    struct stat file;
    return lstat(path.text, &file) == 0;
}

size_t read_file(file_path path, void *bytes, size_t room_bytes) {
    int fd = open(path.text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    ssize_t size_bytes = read(fd, bytes, room_bytes);
    close(fd);
    CHECK(size_bytes >= 0);
    return (size_t)size_bytes;
}

void write_file(file_path path, const void *bytes, size_t size_bytes) {
    file_path next = outside_file("next");
    int fd = open(next.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    CHECK(fd >= 0);
    CHECK_EQ(write(fd, bytes, size_bytes), size_bytes);
    close(fd);
    CHECK_EQ(rename(next.text, path.text), 0);
}

void flip_bit(file_path path, uint64_t index) {
    int fd = open(path.text, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return;
    off_t size_bytes = lseek(fd, 0, SEEK_END);
    off_t at = size_bytes ? (off_t)(index / 8 % (uint64_t)size_bytes) : 0;
    uint8_t byte;
    if (pread(fd, &byte, 1, at) == 1) {
        byte ^= 1 << index % 8;
        lseek(fd, at, SEEK_SET);
        CHECK_EQ(write(fd, &byte, 1), 1);
    }
    close(fd);
}

const stored_head *read_head(const char *key) {
    static stored_head head;
    uint32_t crc = 0;
    size_t size_bytes = read_file(log_file(key), &head, sizeof head);
    CHECK(size_bytes < sizeof head);
    size_t end = size_bytes > sizeof head.is ? size_bytes - sizeof crc : 0;
    memcpy(&crc, (char *)&head + end, sizeof crc);
    if (end == 0 || crc != wc_isa_portable.crc32c(0, &head, end))
        head.is = (wc_head_fields){0};
    return &head;
}

wc_log_entry stored_entry(wcast_version version, bool is_patch) {
    const stored_head *head = read_head(WC_HEAD_KEY);
    for (uint32_t i = head->is.entry_count; i-- > 0;)
        if (wc_entry_is_of(&head->entries[i], version.channel_id, version.number) &&
            (head->entries[i].base != 0) == is_patch)
            return head->entries[i];
    return (wc_log_entry){0};
}

bool log_has(wcast_version version) {
    return stored_entry(version, true).id != 0 || stored_entry(version, false).id != 0;
}

file_path part_file(wc_log_entry entry, uint32_t part) {
    return log_file(wc_part_key(read_head(WC_HEAD_KEY)->is.log_id, entry.id, part).text);
}

size_t check_log(void) {
    wcast_log *log;
    if (!file_exists(log_file(WC_HEAD_KEY)))
        return 0;
    CHECK_OK(wcast_log_open(NAME, remote_folder(), &remote_options, &log));
    size_t count = 0;
    for (const wcast_log_entry *entry = wcast_log_list(log)->entries; entry; entry = entry->next) {
        const wcast_snapshot *read;
        CHECK_OK(wcast_log_read(log, &entry->version, NULL, NULL, &read));
        CHECK_EQ(read->version.number, entry->version.number);
        check_version(read->version, read->tensors, read->count, read->meta);
        count++;
    }
    wcast_log_close(log);
    return count;
}

size_t check_finished_log(wcast_version last) {
    const stored_head *head = read_head(WC_HEAD_KEY);
    CHECK_EQ(head->is.learner, WCAST_LEARNER_FINISHED);
    CHECK_EQ(head->is.last_number, last.number);
    CHECK(wc_entry_is_of(&head->entries[head->is.entry_count - 1], last.channel_id, last.number));
    CHECK_EQ(count_strays(true), 0);
    return check_log();
}

typedef struct key_list {
    wc_key keys[4 * MOST_ENTRIES];
    size_t count;
} key_list;

static void add_key(key_list *list, wc_key key) {
    CHECK(list->count < sizeof list->keys / sizeof key);
    list->keys[list->count++] = key;
}

static size_t count_others(const char *folder_key, const key_list *named, bool prints) {
    size_t count = 0;
    DIR *folder = opendir(log_file(folder_key).text);
    for (const struct dirent *file; folder && (file = readdir(folder));) {
        bool is_named = file->d_type == DT_DIR;
        for (size_t i = 0; i < named->count && !is_named; i++)
            is_named = strcmp(named->keys[i].text, file->d_name) == 0;
        if (!is_named && prints)
            printf("no head names %s%s\n", folder_key, file->d_name);
        count += !is_named;
    }
    if (folder)
        closedir(folder);
    return count;
}

size_t count_strays(bool prints) {
    static key_list named;
    named.count = 0;
    add_key(&named, (wc_key){WC_BACKUP_KEY});
    for (wc_key key = {WC_HEAD_KEY}; *key.text;) {
        add_key(&named, key);
        const stored_head *head = read_head(key.text);
        for (uint32_t i = 0; i < head->is.entry_count; i++)
            for (uint32_t part = 0; part < head->entries[i].part_count; part++)
                add_key(&named, wc_part_key(head->is.log_id, head->entries[i].id, part));
        key = head->is.archive ? wc_archive_key(head->is.log_id, head->is.archive) : (wc_key){""};
    }
    return count_others("", &named, prints) + count_others("pending/", &named, prints);
}
