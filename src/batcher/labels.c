/* Checking labels, and translating between them and buffer groups. */
#include "batcher/labels.h"

#include "batcher/queue.h"

#include <stdlib.h>
#include <string.h>

#define DEFAULT_BUFFERS 3

typedef struct field_list {
    size_t count;
    wcast_tensor tensors[WCAST_MAX_FIELDS];
    int64_t shapes[WCAST_MAX_FIELDS][WCAST_MAX_RANK];
} field_list;

static wcast_tensor row_of(const wcast_tensor *field) {
    return (wcast_tensor){.name = field->name,
                          .dtype = field->dtype,
                          .rank = field->rank - 1,
                          .shape = field->shape + 1};
}

static wcast_status add_use(wcast_tensor *field, const wcast_tensor *row, uint32_t use) {
    wcast_tensor input = row_of(field);
    if (field->flags & use)
        return wc_fail(WCAST_ERR_INVALID, "it is given twice");
    if (input.dtype != row->dtype || !wc_tensor_same_shape(&input, row))
        return wc_fail(WCAST_ERR_INVALID, "it is %s as an input and %s as a reply",
                       wc_tensor_format(&input).text, wc_tensor_format(row).text);
    field->flags |= use;
    return WCAST_OK;
}

static wcast_status add_field(field_list *list, const wcast_tensor *row, uint32_t use,
                              uint32_t batch_size) {
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->tensors[i].name, row->name) == 0)
            return add_use(&list->tensors[i], row, use);
    if (list->count == WCAST_MAX_FIELDS)
        return wc_fail(WCAST_ERR_LIMIT, "it is past the limit of %d fields", WCAST_MAX_FIELDS);
    if (row->rank == WCAST_MAX_RANK)
        return wc_fail(WCAST_ERR_LIMIT, "a row can have rank %d at most", WCAST_MAX_RANK - 1);
    int64_t *shape = list->shapes[list->count];
    shape[0] = batch_size;
    for (int axis = 0; axis < row->rank; axis++)
        shape[axis + 1] = row->shape[axis];
    list->tensors[list->count++] = (wcast_tensor){.name = row->name,
                                                  .dtype = row->dtype,
                                                  .rank = row->rank + 1,
                                                  .shape = shape,
                                                  .flags = use};
    return WCAST_OK;
}

static wcast_status add_fields(field_list *list, const wcast_tensor *rows, size_t count,
                               uint32_t use, uint32_t batch_size) {
    WC_TRY(wc_tensors_check(rows, count));
    for (size_t i = 0; i < count; i++)
        WC_TRY(wc_about(add_field(list, &rows[i], use, batch_size), "field", rows[i].name));
    return WCAST_OK;
}

static wcast_status lay_out(const wcast_label *label, field_list *list, wc_buffer_group *group) {
    uint32_t rows = label->batch_size;
    if (strnlen(label->name, sizeof group->shape.name) > WCAST_MAX_LABEL_NAME)
        return wc_fail(WCAST_ERR_LIMIT, "its name is longer than %d bytes", WCAST_MAX_LABEL_NAME);
    if (rows == 0 || rows > WCAST_MAX_BATCH_SIZE)
        return wc_fail(rows ? WCAST_ERR_LIMIT : WCAST_ERR_INVALID,
                       "a batch can have 1 to %d rows, not %u", WCAST_MAX_BATCH_SIZE, rows);
    if (label->buffers > WCAST_MAX_BUFFERS)
        return wc_fail(WCAST_ERR_LIMIT, "it can have %d buffers at most, not %u", WCAST_MAX_BUFFERS,
                       label->buffers);
    memcpy(group->shape.name, label->name, strlen(label->name));
    group->shape.rows = rows;
    group->shape.sets = (label->buffers ? label->buffers : DEFAULT_BUFFERS) + 1;
    list->count = 0;
    WC_TRY(add_fields(list, label->inputs, label->input_count, WC_FIELD_INPUT, rows));
    WC_TRY(add_fields(list, label->replies, label->reply_count, WC_FIELD_REPLY, rows));
    return wc_layout_create(&group->layout, list->tensors, list->count, WCAST_DTYPE_NONE);
}

static wcast_status check_names(const wcast_label *labels, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (!labels[i].name)
            return wc_fail(WCAST_ERR_INVALID, "a label has no name");
        for (size_t earlier = 0; earlier < i; earlier++)
            if (strcmp(labels[earlier].name, labels[i].name) == 0)
                return wc_fail(WCAST_ERR_INVALID, "label \"%.200s\" is given twice",
                               labels[i].name);
    }
    return WCAST_OK;
}

wcast_status wc_labels_lay_out(const wcast_label *labels, size_t count, wc_buffer_group *groups) {
    WC_TRY(check_names(labels, count));
    field_list *list = malloc(sizeof *list);
    wcast_status status = list ? WCAST_OK : wc_fail_memory();
    for (size_t i = 0; status == WCAST_OK && i < count; i++)
        status = wc_about(lay_out(&labels[i], list, &groups[i]), "label", labels[i].name);
    free(list);
    return status;
}

bool wc_label_fits(const wc_buffer_group *group) {
    const wc_layout *layout = &group->layout;
    uint32_t rows = group->shape.rows;
    bool fits = rows > 0 && rows <= WCAST_MAX_BATCH_SIZE && wc_label_buffers(group) > 0 &&
                wc_label_buffers(group) <= WCAST_MAX_BUFFERS && layout->count <= WCAST_MAX_FIELDS;
    for (uint32_t i = 0; fits && i < layout->count; i++)
        fits = layout->tensors[i].rank > 0 && layout->tensors[i].shape[0] == rows;
    return fits;
}

static size_t list_rows(const wc_layout *layout, uint32_t use, wcast_tensor *rows) {
    size_t count = 0;
    for (uint32_t i = 0; i < layout->count; i++)
        if (layout->tensors[i].flags & use)
            rows[count++] = row_of(&layout->tensors[i]);
    return count;
}

wcast_status wc_label_describe(const wc_buffer_group *group, wcast_label *label) {
    wcast_tensor *rows = calloc(2 * group->layout.count + 1, sizeof *rows);
    if (!rows)
        return wc_fail_memory();
    size_t inputs = list_rows(&group->layout, WC_FIELD_INPUT, rows);
    *label = (wcast_label){.name = group->shape.name,
                           .inputs = rows,
                           .input_count = inputs,
                           .replies = rows + inputs,
                           .reply_count = list_rows(&group->layout, WC_FIELD_REPLY, rows + inputs),
                           .batch_size = group->shape.rows,
                           .buffers = wc_label_buffers(group)};
    return WCAST_OK;
}

wcast_status wc_label_match(const wc_buffer_group *group, uint32_t use, bool all,
                            const wcast_tensor *tensors, size_t count,
                            uint8_t fields[WCAST_MAX_FIELDS]) {
    const wc_layout *layout = &group->layout;
    const char *noun = use == WC_FIELD_INPUT ? "input" : "reply";
    bool given[WCAST_MAX_FIELDS] = {0};
    WC_TRY(wc_tensors_check(tensors, count));
    for (size_t i = 0; i < count; i++) {
        uint32_t field = wc_layout_find(layout, "", tensors[i].name);
        if (field == WC_NO_TENSOR)
            return wc_fail(WCAST_ERR_MISMATCH, "there is no %s \"%.200s\"%s", noun, tensors[i].name,
                           wc_layout_nearest(layout, "", tensors[i].name).text);
        if (!(layout->tensors[field].flags & use))
            return wc_fail(WCAST_ERR_MISMATCH, "there is no %s \"%.200s\"", noun, tensors[i].name);
        if (given[field])
            return wc_fail(WCAST_ERR_INVALID, "%s \"%.200s\" is given twice", noun,
                           tensors[i].name);
        given[field] = true;
        fields[i] = (uint8_t)field;
    }
    for (uint32_t field = 0; all && field < layout->count; field++)
        if (layout->tensors[field].flags & use && !given[field])
            return wc_fail(WCAST_ERR_MISMATCH, "%s \"%.200s\" is missing", noun,
                           layout->tensors[field].name);
    return WCAST_OK;
}
