/* Searches XML for an element, and undoes the escapes in its text. */
#include "remote/store/xml.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

/* The character that the reference between '&' and ';' stands for, or 0. */
static uint32_t look_up(const char *from, size_t length) {
    static const struct {
        const char *name;
        char character;
    } names[] = {{"amp", '&'}, {"lt", '<'}, {"gt", '>'}, {"quot", '"'}, {"apos", '\''}};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (length == strlen(names[i].name) && memcmp(from, names[i].name, length) == 0)
            return (uint32_t)names[i].character;
    if (*from != '#')
        return 0;
    char *end; /* the ';' stops strtoul at the latest */
    unsigned long code = from[1] == 'x' ? strtoul(from + 2, &end, 16) : strtoul(from + 1, &end, 10);
    return end == from + length && code <= 0x10ffff ? (uint32_t)code : 0;
}

static bool unescape(const char *at, const char *end, char *text, size_t room) {
    for (; at < end; at++) {
        char bytes[4] = {*at};
        size_t length = 1;
        if (*at == '&') {
            const char *name = at + 1;
            at = memchr(name, ';', (size_t)(end - name));
            if (!at)
                return false;
            length = wc_utf8_encode(look_up(name, (size_t)(at - name)), bytes);
        }
        if (*bytes == '\0' || length >= room)
            return false;
        text = mempcpy(text, bytes, length);
        room -= length;
    }
    *text = '\0';
    return true;
}

bool wc_xml_next(wc_xml *xml, const char *name, char *text, size_t room) {
    char tag[64];
    size_t length = (size_t)snprintf(tag, sizeof tag, "<%s>", name);
    *text = '\0';
    const char *start = memmem(xml->at, (size_t)(xml->end - xml->at), tag, length);
    if (!start)
        return false;
    start += length;
    const char *end = memchr(start, '<', (size_t)(xml->end - start));
    if (!end)
        return false;
    xml->at = end;
    if (!unescape(start, end, text, room))
        *text = '\0';
    return true;
}
