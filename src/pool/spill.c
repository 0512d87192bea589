/* A spill is a data file of the pool's segment, so it goes at the latest when the pool does. It has
 * the set's bytes, and then one byte that says that they are whole. The file is complete before its
 * ticket is voided, so whoever brings the ticket finds the one or the other. */
#include "pool/spill.h"

#include "pool/tickets.h"

#include <string.h>
#include <unistd.h>

enum { FIRST_SPILL_FILE = 2 }; /* the storage has data file 1 */

static wc_path spill_path(const wc_storage *storage, uint64_t ticket) {
    return wc_path_data_file(&storage->segment.path, FIRST_SPILL_FILE + ticket % WC_TICKET_LIMIT);
}

static size_t spill_size(const wc_storage *storage) {
    return wc_round_up(storage->groups->layout.size_bytes + 1, WC_LARGEST_PAGE_BYTES);
}

/* The ticket may be redeemed, and the set reused, during the copy. If the ticket is still there
 * afterwards, that has not happened. */
static void spill_ticket(const wc_storage *storage, wc_hold_id id, uint64_t word) {
    _Atomic uint64_t *hold = wc_hold_at(storage, id);
    size_t size_bytes = storage->groups->layout.size_bytes;
    wc_path path = spill_path(storage, wc_ticket_of(storage, id.set, word));
    wc_mapping file = {0};
    if (wc_file_create(&path, spill_size(storage), NULL, &file) != WCAST_OK)
        return;
    memcpy(file.base, wc_storage_set(storage, storage->groups, id.set), size_bytes);
    file.base[size_bytes] = (char)wc_hold_replace(hold, word, word); /* orders the copy's reads */
    wc_file_unmap(&file);
    if (!wc_hold_replace(hold, word, 0))
        unlink(path.text);
}

/* Taking the place of a ticket's dead sender makes this handle the only one to spill it. If this
 * one dies too, the next starts again. */
void wc_spill_set(const wc_storage *storage, uint32_t index) {
    wc_set_control *set = wc_set_at(storage, index);
    for (uint32_t hold = 1; hold < WCAST_MAX_HOLDS; hold++) {
        uint64_t word = atomic_load(&set->holds[hold]);
        if (!(word & WC_HOLD_SENT) ||
            wc_robust_trylock(&storage->segment, &set->senders[hold]) == WC_ROBUST_BUSY)
            continue;
        if (atomic_load(&set->holds[hold]) == word) /* else the lock is a later ticket's */
            spill_ticket(storage, (wc_hold_id){index, hold}, word);
        wc_robust_unlock(&storage->segment, &set->senders[hold]);
    }
}

static wcast_status copy_out(const wc_storage *storage, const wc_mapping *file,
                             const wcast_tensor *tensors, size_t count, void *stream) {
    wc_memory memory = wc_memory_on_host(file->base, file->size_bytes, true);
    wc_copier copier = wc_copier_for(&storage->groups->layout, "", WC_OUT_OF_SLOT);
    wc_failure failure = {0};
    wcast_status status = wc_bind(&copier.binding, tensors, count);
    if (status == WCAST_OK)
        status = wc_copier_run_to_end(&copier, &(wc_transfer){.memory = &memory, .stream = stream});
    wc_failure_keep(&failure, status);
    wc_failure_keep(&failure, wc_copier_close(&copier));
    wc_memory_close(&memory);
    return wc_failure_take(&failure);
}

static wcast_status recover(const wc_storage *storage, const wc_path *path, wc_mapping *file,
                            const wcast_tensor *tensors, size_t count, void *stream) {
    WC_TRY(wc_file_map(path, true, file));
    if (file->size_bytes != spill_size(storage) || !file->base[storage->groups->layout.size_bytes])
        return WCAST_ERR_NOT_FOUND;
    WC_TRY(copy_out(storage, file, tensors, count, stream));
    return unlink(path->text) == 0 ? WCAST_OK : WCAST_ERR_NOT_FOUND; /* only one caller succeeds */
}

wcast_status wc_spill_recover(const wc_storage *storage, uint64_t ticket,
                              const wcast_tensor *tensors, size_t count, void *stream) {
    wc_path path = spill_path(storage, ticket);
    wc_mapping file = {0};
    wcast_status status = recover(storage, &path, &file, tensors, count, stream);
    wc_file_unmap(&file);
    if (status == WCAST_ERR_NOT_FOUND)
        return wc_fail(status, "the ticket's set was not spilled, or has been recovered already");
    return status;
}
