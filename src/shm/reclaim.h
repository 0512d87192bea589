/* Removes the files that dead jobs left in the folder. The last process to close an object removes
 * its files, but if every process is killed, as daemon actors are, none closes it.
 *
 * Both calls are given the path of one of the caller's own files, which they leave alone. They
 * never wait or fail, and keep the thread's message. */
#ifndef WC_SHM_RECLAIM_H
#define WC_SHM_RECLAIM_H

#include "shm/file.h"

/* Costs one listing of the folder, and a few system calls for each segment but none for a data
 * file. */
void wc_reclaim(const wc_path *own);

/* Every create calls this. After a search that found many live objects, the process's next few
 * calls do nothing, so that making n objects does not cost n * n system calls. */
void wc_reclaim_if_due(const wc_path *own);

#endif
