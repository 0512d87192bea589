/* Tells JSON from other text. */
#ifndef WC_BASE_JSON_H
#define WC_BASE_JSON_H

#include "base/status.h"

#define WC_JSON_MAX_DEPTH 256

/* WCAST_ERR_INVALID, with the place, unless `text` is one JSON value in UTF-8. */
wcast_status wc_json_check(const char *text);

#endif
