/* Removes what dead jobs left in the folder without being asked, since nobody else would: a job
 * whose processes are all terminated, as daemon actors are, has no last one out.
 *
 * Both calls are given the path of one of the caller's own files, which they leave alone. They
 * never wait or fail, and keep the thread's message. */
#ifndef WC_SHM_RECLAIM_H
#define WC_SHM_RECLAIM_H

#include "shm/file.h"

/* Costs one listing of the folder, and a few system calls for each segment but none for a data
 * file. */
void wc_reclaim(const wc_path *own);

/* For every create. In a folder of many live objects only some of a process's calls look, so that
 * making n objects does not cost n * n system calls. */
void wc_reclaim_if_due(const wc_path *own);

#endif
