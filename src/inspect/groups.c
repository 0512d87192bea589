/* Finds the groups' control blocks from the catalogue, and checks that each lies in the file. */
#include "inspect/groups.h"

enum { DATA_FILE = 1, CONTROL_ALIGNMENT = 64 };

static wcast_status fail_damaged(const wc_segment *segment) {
    return wc_fail(WCAST_ERR_REFUSED, "%s is damaged or truncated",
                   wc_path_data_file(&segment->path, DATA_FILE).text);
}

/* Moves an offset on by a size, unless that would take it past the end of the file. */
static bool advance(const wc_mapping *file, uint64_t *offset, uint64_t size_bytes) {
    return !__builtin_add_overflow(*offset, size_bytes, offset) && *offset <= file->size_bytes;
}

/* The catalogue is the number of groups, their shapes, and then their tables of tensors. */
static wcast_status read_groups(wc_report *report, const wc_segment *segment,
                                const wc_group_reader *reader, const wc_mapping *file) {
    uint64_t count = *(const uint64_t *)file->base, offset = sizeof count;
    const wc_buffer_group_shape *shapes = (const void *)(file->base + offset);
    if (count == 0 || count > reader->max_groups || !advance(file, &offset, count * sizeof *shapes))
        return fail_damaged(segment);
    for (uint64_t i = 0; i < count; i++)
        if (!advance(file, &offset, shapes[i].table_size_bytes))
            return fail_damaged(segment);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t control = offset = wc_round_up(offset, CONTROL_ALIGNMENT);
        wc_buffer_group group = {.shape = shapes[i]};
        group.shape.name[WC_MAX_BUFFER_GROUP_NAME] = '\0';
        size_t size_bytes = reader->control_size(&group);
        if (size_bytes == 0 || !advance(file, &offset, size_bytes))
            return fail_damaged(segment);
        group.control = file->base + control;
        WC_TRY(reader->read(report, segment, &group));
    }
    return WCAST_OK;
}

wcast_status wc_report_groups(wc_report *report, const wc_segment *segment,
                              const wc_group_reader *reader) {
    const wc_storage_body *body = segment->body;
    wc_path path = wc_path_data_file(&segment->path, DATA_FILE);
    wc_mapping file;
    if (segment->mapping.size_bytes < sizeof *segment->header + sizeof *body)
        return wc_fail(WCAST_ERR_REFUSED, "%s is truncated", segment->path.text);
    if (atomic_load(&body->id) == 0)
        return wc_fail(WCAST_ERR_NOT_FOUND, "%s is being made", path.text);
    WC_TRY(wc_file_map(&path, false, &file));
    wcast_status status = read_groups(report, segment, reader, &file);
    wc_file_unmap(&file);
    return status;
}
