/* The file through which rank 0 hands an NCCL id to the other ranks. It is replaced whole, and
 * exists only while rank 0 waits for them, unless that was killed. */
#ifndef WC_RELAY_ID_FILE_H
#define WC_RELAY_ID_FILE_H

#include <weightcast/relay.h>

/* WCAST_ERR_NOT_FOUND if there is none. An empty file, as mktemp leaves, counts as none. */
wcast_status wc_id_file_read(const char *path, wcast_nccl_id *id);

/* Refuses to replace a file that holds anything else. */
wcast_status wc_id_file_write(const char *path, const wcast_nccl_id *id);

#endif
