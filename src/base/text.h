/* Keeps users' text from being taken for anything else, by a terminal or by a JSON parser. */
#ifndef WC_BASE_TEXT_H
#define WC_BASE_TEXT_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* Reads the character at `text`, of which `size` > 0 bytes may be read. Returns its length, or 0
 * if it is not valid UTF-8. */
size_t wc_utf8_decode(const char *text, size_t size, uint32_t *code);

/* Writes a character, and returns its length. */
size_t wc_utf8_encode(uint32_t code, char bytes[4]);

bool wc_is_utf8(const char *text, size_t size);

/* Whether a terminal would act on the character: a control, or a change of writing direction. */
bool wc_is_control(uint32_t code);

/* Writes a JSON string, which cannot hold a byte that is not UTF-8: each becomes U+FFFD. */
void wc_put_json_string(FILE *out, const char *text);

#endif
