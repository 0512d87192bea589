/* Finds the text of elements in S3's replies, whose XML is flat and has no CDATA or comments. Text
 * cannot be taken for an element there, since it has every '<' escaped. */
#ifndef WC_REMOTE_STORE_XML_H
#define WC_REMOTE_STORE_XML_H

#include <stdbool.h>
#include <stddef.h>

/* What is left to search. */
typedef struct wc_xml {
    const char *at, *end;
} wc_xml;

/* Moves past the next element called `name`, and returns false if there is none. It unescapes the
 * element's text into `text`, which is left empty if that does not fit, is not valid or has a NUL.
 */
bool wc_xml_next(wc_xml *xml, const char *name, char *text, size_t room);

/* The same for the first such element, without moving. */
static inline bool wc_xml_first(wc_xml xml, const char *name, char *text, size_t room) {
    return wc_xml_next(&xml, name, text, room);
}

#endif
