/* The members of a JSON object as they are spelt, so that their text can move on unchanged. */
#ifndef WC_CHECKPOINT_MEMBERS_H
#define WC_CHECKPOINT_MEMBERS_H

#include "base/json_scanner.h"

#include <stdio.h>

typedef struct wc_member {
    wc_json_text key, value; /* the key has its quotes */
    size_t position;         /* in the order of reading */
} wc_member;

/* Start from zeros, and free `at`. */
typedef struct wc_members {
    wc_member *at;
    size_t count, room;
} wc_members;

bool wc_is_spelt(wc_json_text span, const char *text);

/* Gives the text of a value, if that is a string that has no NUL and fits. */
bool wc_unquote(wc_json_text value, char *text, size_t capacity);

/* Adds the members of the scanner's next value to the list. Fails unless it is an object. */
wcast_status wc_members_scan(wc_members *list, wc_json_scanner scanner);

/* The same for text that wc_json_check accepts. */
wcast_status wc_members_read(wc_members *list, wc_json_text object);

/* The first member with that key, which is given without quotes, or NULL. */
const wc_member *wc_members_find(const wc_members *list, const char *key);

/* Writes each member but `except`, with commas between them. */
void wc_members_put(FILE *out, const wc_members *list, const wc_member *except);

#endif
