/* Lists, finds and writes the members of a JSON object. */
#include "checkpoint/members.h"

#include "base/util.h"

#include <string.h>

bool wc_is_spelt(wc_json_text span, const char *text) {
    return span.size == strlen(text) && memcmp(span.start, text, span.size) == 0;
}

bool wc_unquote(wc_json_text value, char *text, size_t capacity) {
    wc_json_scanner scanner = wc_json_scanner_of(value, "string");
    size_t length = 0;
    return wc_json_scan_string(&scanner, text, capacity, &length) == WCAST_OK &&
           strlen(text) == length;
}

static wcast_status read_member(wc_json_scanner *scanner, void *context) {
    wc_members *list = context;
    wc_member next = {.position = list->count};
    WC_TRY(wc_json_scan_text(scanner, &next.key));
    WC_TRY(wc_json_scan_expect(scanner, ':'));
    WC_TRY(wc_json_scan_text(scanner, &next.value));
    WC_TRY(wc_reserve(*list, list->count + 1));
    list->at[list->count++] = next;
    return WCAST_OK;
}

wcast_status wc_members_scan(wc_members *list, wc_json_scanner scanner) {
    return wc_json_scan_items(&scanner, '{', read_member, list);
}

wcast_status wc_members_read(wc_members *list, wc_json_text object) {
    wc_json_scanner scanner = wc_json_scanner_of(object, "object");
    scanner.allows_lone_surrogates = true;
    return wc_members_scan(list, scanner);
}

const wc_member *wc_members_find(const wc_members *list, const char *key) {
    for (size_t i = 0; i < list->count; i++) {
        wc_json_text quoted = list->at[i].key;
        if (quoted.size >= 2 && wc_is_spelt((wc_json_text){quoted.start + 1, quoted.size - 2}, key))
            return &list->at[i];
    }
    return NULL;
}

void wc_members_put(FILE *out, const wc_members *list, const wc_member *except) {
    const char *comma = "";
    for (size_t i = 0; i < list->count; i++) {
        const wc_member *each = &list->at[i];
        if (each == except)
            continue;
        fprintf(out, "%s%.*s:%.*s", comma, (int)each->key.size, each->key.start,
                (int)each->value.size, each->value.start);
        comma = ",";
    }
}
