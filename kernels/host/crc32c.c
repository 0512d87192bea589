/* Fills the tables for CRC-32C at first use. */
#include "kernels/host/crc32c.h"

#include <pthread.h>

#define POLYNOMIAL 0x82f63b78U /* Castagnoli's, lowest bit first */

wc_crc32c_tables wc_crc32c;

static void fill_tables(void) {
    uint32_t *last = wc_crc32c.word[7];
    for (uint32_t byte = 0; byte < 256; byte++) {
        last[byte] = byte;
        for (int bit = 0; bit < 8; bit++)
            last[byte] = last[byte] >> 1 ^ (last[byte] & 1 ? POLYNOMIAL : 0);
    }
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = last[byte];
        for (int following = 1; following < WC_CRC32C_LANE_BYTES; following++) {
            crc = crc >> 8 ^ last[crc & 0xff];
            if (following < 8)
                wc_crc32c.word[7 - following][byte] = crc;
            if (following >= WC_CRC32C_LANE_BYTES - 4)
                wc_crc32c.lane[WC_CRC32C_LANE_BYTES - 1 - following][byte] = crc;
        }
    }
}

void wc_crc32c_prepare(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_tables);
}
