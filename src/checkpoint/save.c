/* Saves a version: finds it in a channel or a log, and writes it to a file or a model's folder. */
#include "base/util.h"
#include "checkpoint/config.h"
#include "checkpoint/folder_save.h"
#include "checkpoint/hub.h"
#include "checkpoint/safetensors.h"
#include "shm/wait.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <weightcast/checkpoint.h>

/* An interrupt check may be slow, as Python's is, so it does not follow every small tensor. */
enum { BYTES_PER_CHECK = 16 << 20 };

typedef struct save_job {
    const char *name, *path;
    wcast_save_options options;
    wc_atomic_file *file;   /* for the tensors */
    wc_folder_save *folder; /* NULL if only that file is written */
    wcast_saved saved;
    uint64_t written_bytes, checked_bytes;
} save_job;

static void report(const save_job *job, wcast_save_stage stage, const wcast_progress *progress) {
    if (job->options.on_progress)
        job->options.on_progress(stage, progress, job->options.context);
}

/* The header counts as written too, but is not in the total. */
static wcast_status note_written(size_t size_bytes, void *context) {
    save_job *job = context;
    uint64_t done = job->written_bytes += size_bytes, total = job->saved.size_bytes;
    report(job, WCAST_SAVE_WRITING,
           &(wcast_progress){job->saved.version, done < total ? done : total, total});
    if (done - job->checked_bytes < BYTES_PER_CHECK)
        return WCAST_OK;
    job->checked_bytes = done;
    return wc_check_interrupt();
}

/* `tensors` are the snapshot's, or some of them. */
static wcast_status write_tensors(save_job *job, const wcast_snapshot *snapshot,
                                  const wcast_tensor *tensors, size_t count) {
    job->saved = (wcast_saved){.version = snapshot->version, .count = count};
    for (size_t i = 0; i < count; i++)
        job->saved.size_bytes += wcast_tensor_size(&tensors[i]);
    /* Without their prefix, the tensors are not the model that the meta describes. */
    bool is_whole = !job->options.prefix || !*job->options.prefix;
    if (job->folder)
        WC_TRY(
            wc_folder_save_prepare(job->folder, tensors, count, is_whole ? snapshot->meta : NULL));
    WC_TRY(note_written(0, job));
    return wc_about_path(wc_safetensors_write(job->file->fd, tensors, count, &snapshot->version,
                                              snapshot->meta, note_written, job),
                         job->path);
}

static wcast_status pin(const save_job *job, wcast_subscriber *subscriber,
                        const wcast_snapshot **snapshot) {
    const wcast_save_options *options = &job->options;
    WC_TRY(
        wcast_subscriber_snapshot_of(subscriber, options->version, options->timeout_ns, snapshot));
    if (options->run == 0 || options->run == (*snapshot)->version.channel_id)
        return WCAST_OK;
    return wc_about(wc_fail(WCAST_ERR_NOT_FOUND, "its version %" PRIu64 " is of another run",
                            (*snapshot)->version.number),
                    "channel", job->name);
}

/* Writes straight from the pinned slot, and lets go of it before the slow sync to the disk. */
static wcast_status write_from_channel(save_job *job) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.prefix = job->options.prefix;
    options.timeout_ns = job->options.timeout_ns;
    options.device = WCAST_HOST;
    options.role = "save"; /* so that no learner takes it for an actor */
    wcast_subscriber *subscriber = NULL;
    const wcast_snapshot *snapshot = NULL;
    WC_TRY(wcast_subscriber_open(job->name, &options, &subscriber));
    wcast_status status = pin(job, subscriber, &snapshot);
    if (status == WCAST_OK)
        status = write_tensors(job, snapshot, snapshot->tensors, snapshot->count);
    wc_failure failure = {0};
    wc_failure_keep(&failure, status);
    wc_failure_keep(&failure, wcast_snapshot_release(snapshot, NULL));
    wc_failure_keep(&failure, wcast_subscriber_close(subscriber));
    return wc_failure_take(&failure);
}

/* A log's snapshot has every tensor, so this applies the prefix as a subscriber would. */
static wcast_status write_with_prefix(save_job *job, const wcast_snapshot *snapshot) {
    const char *prefix = job->options.prefix ? job->options.prefix : "";
    wcast_tensor *tensors = calloc(snapshot->count, sizeof *tensors);
    if (!tensors)
        return wc_fail_memory();
    size_t count = 0, length = strlen(prefix);
    for (size_t i = 0; i < snapshot->count; i++) {
        if (strncmp(snapshot->tensors[i].name, prefix, length) != 0)
            continue;
        tensors[count] = snapshot->tensors[i];
        tensors[count++].name += length;
    }
    wcast_status status = count > 0
                              ? write_tensors(job, snapshot, tensors, count)
                              : wc_about(wc_fail(WCAST_ERR_MISMATCH,
                                                 "no tensor's name begins with \"%.200s\"", prefix),
                                         "channel", job->name);
    free(tensors);
    return status;
}

static void note_fetched(const wcast_progress *progress, void *job) {
    report(job, WCAST_SAVE_FETCHING, progress);
}

static wcast_status write_from_log(save_job *job) {
    wcast_remote_options options = WCAST_REMOTE_OPTIONS_INIT;
    options.timeout_ns = job->options.timeout_ns;
    wcast_version wanted = {.number = job->options.version, .channel_id = job->options.run};
    wcast_log *log = NULL;
    const wcast_snapshot *snapshot = NULL;
    WC_TRY(wcast_log_open(job->name, job->options.remote, &options, &log));
    wcast_status status = wcast_log_read(log, &wanted, note_fetched, job, &snapshot);
    if (status == WCAST_OK)
        status = write_with_prefix(job, snapshot);
    wc_failure failure = {0};
    wc_failure_keep(&failure, status);
    wcast_log_close(log);
    return wc_failure_take(&failure);
}

static wcast_status write_and_commit(save_job *job) {
    WC_TRY((job->options.remote ? write_from_log : write_from_channel)(job));
    report(job, WCAST_SAVE_SYNCING, &(wcast_progress){.version = job->saved.version});
    return job->folder ? wc_folder_save_commit(job->folder)
                       : wc_about_path(wc_atomic_file_commit(job->file), job->path);
}

/* The file is opened first, here and below, so that a bad path fails before any wait. */
static wcast_status save_file(save_job *job) {
    wc_atomic_file file;
    wcast_status status = wc_about_path(wc_atomic_file_open(&file, job->path), job->path);
    job->file = &file;
    if (status == WCAST_OK)
        status = write_and_commit(job);
    wc_atomic_file_close(&file);
    job->file = NULL;
    return status;
}

static wcast_status save_folder(save_job *job, const char *folder) {
    wc_folder_save save;
    wcast_status status = wc_folder_save_open(&save, folder);
    job->folder = &save;
    job->file = &save.weights;
    if (status == WCAST_OK)
        status = write_and_commit(job);
    wc_folder_save_close(&save);
    job->folder = NULL;
    job->file = NULL;
    return status;
}

/* A model's index stands for its folder. So does its one file, if a configuration is beside it. */
static wcast_status save_to_path(save_job *job) {
    if (wc_hub_is_folder(job->path))
        return save_folder(job, job->path);
    char folder[PATH_MAX], config[PATH_MAX];
    const char *name = wc_hub_split(folder, job->path);
    bool has_config =
        wc_hub_join(config, folder, WC_MODEL_CONFIG) == WCAST_OK && access(config, F_OK) == 0;
    if (strcmp(name, WC_HUB_INDEX) == 0 || (strcmp(name, WC_HUB_FILE) == 0 && has_config))
        return save_folder(job, folder);
    if (fnmatch("*.json", name, 0) == 0)
        return wc_about_path(wc_fail(WCAST_ERR_INVALID, "a checkpoint is not JSON; name a "
                                                        ".safetensors file or a folder"),
                             job->path);
    return save_file(job);
}

wcast_status wcast_save(const char *name, const char *path, const wcast_save_options *options,
                        wcast_saved *saved) {
    WC_REQUIRE(name && path);
    save_job job = {.name = name, .path = path, .options = WCAST_SAVE_OPTIONS_INIT};
    WC_TRY(wc_read_options(&job.options, options));
    WC_TRY(save_to_path(&job));
    if (saved)
        *saved = job.saved;
    return WCAST_OK;
}
