/* What this process holds, for finding leaks. */
#ifndef TESTS_FAULTS_USAGE_H
#define TESTS_FAULTS_USAGE_H

typedef struct usage {
    long descriptors;
    long shared_mappings;  /* of files in WEIGHTCAST_DIR */
    long device_resources; /* on the simulator: allocations, events, streams and mappings */
} usage;

usage usage_now(void);

/* Fails unless the process holds just what it did then. */
void check_usage(usage then);

/* How many files there are in WEIGHTCAST_DIR. */
long shared_files(void);

/* The path of a file there, until the next call. */
const char *shared_path(const char *file);

#endif
