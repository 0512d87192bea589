/* The tables for CRC-32C, the checksum of iSCSI and ext4. crc32c_loops.h uses them. */
#ifndef WC_KERNELS_HOST_CRC32C_H
#define WC_KERNELS_HOST_CRC32C_H

#include <stdint.h>

/* The CPU's instruction must wait for its last result, so three lanes are summed side by side. */
enum { WC_CRC32C_LANE_BYTES = 256, WC_CRC32C_BLOCK_BYTES = 3 * WC_CRC32C_LANE_BYTES };

/* Each table gives what a byte adds to the checksum's register when others follow it. */
typedef struct wc_crc32c_tables {
    uint32_t word[8][256]; /* byte i of a word of eight */
    uint32_t lane[4][256]; /* byte i of a lane */
} wc_crc32c_tables;

/* Filled by wc_crc32c_prepare, which any thread may call any number of times. */
extern wc_crc32c_tables wc_crc32c;
void wc_crc32c_prepare(void);

#endif
